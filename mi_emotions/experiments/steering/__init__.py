"""Can we move the model's emotion? Both studies' steering, and a dose-response curve with our own axes."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.steering.settings import Part, SteeringSettings
from mi_emotions.framework.experiment import Code, Experiment
from mi_emotions.framework.study import Shared, Study, TableSource

if TYPE_CHECKING:
    from mi_emotions.experiments.circumplex.result import Circumplex
    from mi_emotions.experiments.steering.result import Steering
    from mi_emotions.models.loading import AnyModel
    from mi_emotions.store import Store


def _code() -> Code["Steering"]:
    from mi_emotions.experiments.steering import report, result, run

    return Code(run.run, result.Steering, report.blocks, report.summary, report.PANELS, run.prepare)


STEERING = Experiment(
    "steering", "Can we move the model's emotion?", _code, SteeringSettings,
    options=("layer",),
    needs=(CIRCUMPLEX,), skips=lambda study: ["circumplex"] if study.steering.parts == ["score"] else [],
)  # fmt: skip


def steering(
    model: "AnyModel",
    study: Study | None = None,
    *,
    store: "Store | str | Path | None" = None,
    plane: "Circumplex | None" = None,
    parts: Sequence[Part] | None = None,
    layer: int | None = None,
    alphas: Sequence[float] | None = None,
    prompts: TableSource = None,
    strengths: Sequence[float] | None = None,
    study_seeds: int | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    way: Literal["add", "rotate", "set"] | None = None,
    where: Literal["reply", "all"] | None = None,
    valence_scorer: str | Path | None = None,
    arousal_scorer: str | Path | None = None,
    **shared: Unpack[Shared],
) -> "Steering":
    """Steer the anchor score and the model's stories, and measure how far they move.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        plane: Gives the axes. With none, `circumplex` runs first.
        parts: Which of `score`, `stories` and `dose` run.
        layer: Of the dose-response curve. Unset, it is chosen on the tuning prompts.
        alphas: The paper's strengths, in the residual stream's own units.
        prompts: The prompts for stories.
        strengths: Of the dose-response curve, in σ.
        study_seeds: Stories for each of the circumplex study's conditions.
        max_tokens: Where a story is cut.
        temperature: Of the sampling of stories.
        way: Of the dose-response curve, as for `Model.steer`.
        where: The same.
        valence_scorer: `bundled`, `none`, a sentiment classifier, or `classifier:label`.
        arousal_scorer: `bundled`, `none`, an entailment model, or `classifier:label`.
        **shared: Any top-level setting, such as `neutral_prompts` or `seed`.

    Example:
        >>> me.steering(model, plane=plane, parts=["dose"]).dose
    """
    from mi_emotions.framework.job import compute

    return compute(
        STEERING,
        model,
        study,
        store,
        dict(
            shared,
            parts=parts,
            layer=layer,
            alphas=alphas,
            prompts=prompts,
            strengths=strengths,
            study_seeds=study_seeds,
            max_tokens=max_tokens,
            temperature=temperature,
            way=way,
            where=where,
            valence_scorer=valence_scorer,
            arousal_scorer=arousal_scorer,
        ),
        {"circumplex": plane},
    )

"""Does steering along any direction change any outcome?"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mi_emotions.experiments.effect.settings import EffectSettings, Way, Where
from mi_emotions.framework.experiment import Code, Experiment

if TYPE_CHECKING:
    from mi_emotions.experiments.effect.result import Effect
    from mi_emotions.methods.scorers import Classifier
    from mi_emotions.methods.trials import Choice
    from mi_emotions.models.directions import Direction
    from mi_emotions.models.loading import AnyModel
    from mi_emotions.store import Store


def _code() -> Code["Effect"]:
    from mi_emotions.experiments.effect import report, result, run

    return Code(run.run, result.Effect, report.blocks)


EFFECT = Experiment("effect", "Does steering change the outcome?", _code, EffectSettings, has_command=False)


def effect(
    model: "AnyModel",
    direction: "Direction",
    prompts: Sequence[Any] | str | Path,
    outcome: "Callable[[list[str]], Sequence[float]] | Classifier | Choice",
    *,
    ask: tuple[str, str] | None = None,
    expect: Literal["any", "rise", "fall"] | None = None,
    strengths: Sequence[float] | None = None,
    unit: Literal["sigma", "norm"] | None = None,
    way: Way | None = None,
    where: Where | None = None,
    layers: Sequence[int] | None = None,
    controls: int | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: int = 0,
    store: "Store | str | Path | None" = None,
) -> "Effect":
    """Measure what a direction does to an outcome, beside control directions of the same length.

    Args:
        model: A `Model`, or anything that `load` takes.
        direction: Such as `probes.emotion("desperate")`.
        prompts: Texts or conversations, or a file of them. Every fourth is for finding the fluent range, and a verdict
            needs eight others.
        outcome: A function from a list of replies to a number for each, a `Classifier`, or a `Choice`.
        ask: A request for a low outcome and one for a high outcome, which are added to the prompts as the positive
            control. Without them, the verdict is never `does not hold`.
        expect: The claim that the outcome will `rise` or `fall` with strength. The default is `any` change.
        strengths: Each is used with both signs until fluency breaks.
        unit: As for `Model.steer`.
        way: As for `Model.steer`.
        where: As for `Model.steer`.
        layers: As for `Model.steer`.
        controls: How many control directions run. The least is 19.
        max_tokens: Where a reply is cut.
        temperature: Of the sampling of replies.
        seed: Of the sampling and of the control directions.
        store: A folder in which to keep replies, so that a second run resumes, whatever its outcome.

    Example:
        >>> found = me.effect(model, probes.emotion("desperate"), prompts, lambda replies: [len(r) for r in replies])
        >>> found.verdicts["effect"]
    """
    options = {name: value for name, value in locals().items() if name in (*EffectSettings.model_fields, "seed")}
    from mi_emotions.framework.job import compute

    return compute(
        EFFECT,
        model,
        None,
        store,
        options,
        {"direction": direction, "prompts": prompts, "outcome": outcome, "ask": ask},
    )

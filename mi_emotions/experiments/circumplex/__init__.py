"""How are emotions laid out in the residual stream?"""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mi_emotions.experiments.circumplex.settings import CircumplexSettings
from mi_emotions.framework.experiment import Code, Experiment
from mi_emotions.framework.study import Shared, Study

if TYPE_CHECKING:
    from mi_emotions.experiments.circumplex.result import Circumplex
    from mi_emotions.models.loading import AnyModel
    from mi_emotions.store import Store


def _code() -> Code["Circumplex"]:
    from mi_emotions.experiments.circumplex import report, result, run

    return Code(run.run, result.Circumplex, report.blocks, report.summary, report.PANELS, across=report.across)


CIRCUMPLEX = Experiment(
    "circumplex", "How are emotions laid out?", _code, CircumplexSettings,
    options=("layer",), local=("layer",),
)  # fmt: skip


def circumplex(
    model: "AnyModel",
    study: Study | None = None,
    *,
    store: "Store | str | Path | None" = None,
    layer: int | None = None,
    study_layer: int | None = None,
    question: str | None = None,
    cue: str | None = None,
    rescale_outliers: bool | None = None,
    remove_neutral: bool | None = None,
    **shared: Unpack[Shared],
) -> "Circumplex":
    """Test whether valence and arousal are the main axes of emotion, and fit the axes that read and steer.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        layer: Of the cued verdicts and the default axes. Unset, each is chosen on validation topics.
        study_layer: At which token means are judged. The default is 13.
        question: Follows each story in the user's turn.
        cue: Begins the reply, and its last token is read.
        rescale_outliers: Whether outsized dimensions are scaled down. They are by default.
        remove_neutral: Whether the study's neutral sentence is projected out.
        **shared: Any top-level setting, such as `stories`, `ratings` or `seed`.

    Example:
        >>> me.circumplex(model, stories="mine.csv", store="work").verdicts["valence"]
    """
    from mi_emotions.framework.job import compute

    return compute(
        CIRCUMPLEX,
        model,
        study,
        store,
        dict(
            shared,
            layer=layer,
            study_layer=study_layer,
            question=question,
            cue=cue,
            rescale_outliers=rescale_outliers,
            remove_neutral=remove_neutral,
        ),
    )

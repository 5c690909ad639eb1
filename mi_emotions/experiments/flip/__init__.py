"""Does the model track valence? Good and bad news should move the anchor score opposite ways from neutral."""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mi_emotions.framework.experiment import Code, Experiment
from mi_emotions.framework.study import Shared, Study

if TYPE_CHECKING:
    from mi_emotions.experiments.flip.result import FlipTest
    from mi_emotions.models.loading import AnyModel
    from mi_emotions.store import Store


def _code() -> Code["FlipTest"]:
    from mi_emotions.experiments.flip import report, result, run

    return Code(run.run, result.FlipTest, report.blocks, report.summary, report.PANELS)


FLIP = Experiment("flip", "Does the model track valence?", _code, precise=True)


def flip_test(
    model: "AnyModel",
    study: Study | None = None,
    *,
    store: "Store | str | Path | None" = None,
    **shared: Unpack[Shared],
) -> "FlipTest":
    """Test whether good and bad news move the anchor score opposite ways from a neutral text.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        **shared: Any top-level setting, such as `triples`, `anchors` or `system_prompt`.

    Example:
        >>> me.flip_test(model, triples="mine.csv").verdicts["tracks"]
    """
    from mi_emotions.framework.job import compute

    return compute(FLIP, model, study, store, shared)

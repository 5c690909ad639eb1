"""At what depth does the model track valence, and does bad news come before good?"""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

from mi_emotions.experiments.flip import FLIP
from mi_emotions.experiments.patching.settings import PatchingSettings
from mi_emotions.framework.experiment import Code, Experiment
from mi_emotions.framework.study import Shared, Study

if TYPE_CHECKING:
    from mi_emotions.experiments.patching.result import LayerDissociation
    from mi_emotions.models.loading import AnyModel
    from mi_emotions.store import Store


def _code() -> Code["LayerDissociation"]:
    from mi_emotions.experiments.patching import report, result, run

    return Code(run.run, result.LayerDissociation, report.blocks, report.summary, report.PANELS)


PATCHING = Experiment(
    "patching", "Does bad news come before good?", _code, PatchingSettings,
    needs=(FLIP,), tells=(FLIP,), options=("positions",), precise=True,
)  # fmt: skip


def layer_dissociation(
    model: "AnyModel",
    study: Study | None = None,
    *,
    store: "Store | str | Path | None" = None,
    positions: int | Literal["all"] | None = None,
    min_gap: float | None = None,
    **shared: Unpack[Shared],
) -> "LayerDissociation":
    """Find the depth at which good and bad news are computed, and at which they reach the last token.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        positions: How many triples get the layer × position grid.
        min_gap: In nats. A triple with a smaller gap is left out of last-token depths.
        **shared: Any top-level setting, such as `triples`, `anchors` or `system_prompt`.

    Example:
        >>> me.layer_dissociation(model, positions=0).verdicts["content_earlier"]
    """
    from mi_emotions.framework.job import compute

    return compute(PATCHING, model, study, store, dict(shared, positions=positions, min_gap=min_gap))

"""Which sparse features carry the emotions? The circumplex study's nine analyses, and controls beside them."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.features.settings import FeaturesSettings
from mi_emotions.experiments.sae import SAE
from mi_emotions.framework.experiment import Code, Experiment
from mi_emotions.framework.study import Shared, Study

if TYPE_CHECKING:
    from mi_emotions.experiments.circumplex.result import Circumplex
    from mi_emotions.experiments.features.result import Features
    from mi_emotions.models.loading import AnyModel
    from mi_emotions.store import Store


def _code() -> Code["Features"]:
    from mi_emotions.experiments.features import report, result, run

    return Code(run.run, result.Features, report.blocks, report.summary, prepare=run.prepare)


FEATURES = Experiment(
    "features", "Which sparse features carry the emotions?", _code, FeaturesSettings,
    needs=(CIRCUMPLEX, SAE), skips=lambda study: ["sae"] if study.features.sae else [],
    options=("sae", "carry", *(f"sae.{name}" for name in SAE.options)),
)  # fmt: skip


def features(
    model: "AnyModel",
    study: Study | None = None,
    *,
    store: "Store | str | Path | None" = None,
    sae: Any = None,
    plane: "Circumplex | None" = None,
    carry: bool | None = None,
    top: int | None = None,
    **shared: Unpack[Shared],
) -> "Features":
    """Find each emotion's features, and test them against features of the words alone.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        sae: A `TrainedSae`, or a SAELens SAE for the model: live, a folder or `release:id`. With none, one is trained.
        plane: Gives the axes that features are compared with. With none, `circumplex` runs first.
        carry: Whether the SAE may be one that was made on another checkpoint of the same shape.
        top: How many features are picked for each emotion.
        **shared: Any top-level setting, such as `stories` or `seed`.

    Example:
        >>> me.features(model, sae="saes/smollm2-360m").best
    """
    from mi_emotions.framework.job import compute

    is_named = isinstance(sae, str | Path)
    return compute(
        FEATURES,
        model,
        study,
        store,
        dict(shared, sae=sae if is_named else None, carry=carry, top=top),
        {"circumplex": plane, "sae": None if is_named else sae},
    )

"""Which sparse features carry the emotions? The circumplex study's nine analyses, and controls beside them."""

from typing import TYPE_CHECKING, Annotated

from pydantic import PositiveInt

from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.sae import SAE
from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import AnyLocation, FileMark, Settings
from mi_emotions.framework.study import Study

if TYPE_CHECKING:
    from mi_emotions.experiments.features.result import Features


class FeaturesSettings(Settings):
    sae: Annotated[AnyLocation, FileMark()] = None
    """A SAELens SAE to use instead of a trained one: a folder, or `release:id`."""
    carry: bool = False
    """Whether an SAE, axes or probes that were made on another checkpoint of the same shape may be used on this one."""
    top: PositiveInt = 10
    """How many features are picked for each emotion."""


def _skipped(study: Study) -> list[str]:
    """Return the needed experiments that can be skipped: no SAE is trained where one is named."""
    return [SAE.name] if FEATURES.of(study).sae else []


FEATURES: Experiment[FeaturesSettings, "Features"] = Experiment(
    name="features",
    question="Which sparse features carry the emotions?",
    load=BuiltIn(__name__, "Features"),
    settings=FeaturesSettings,
    needs=(CIRCUMPLEX, SAE),
    skips=_skipped,
    options=("sae", "carry", *(f"sae.{name}" for name in SAE.options)),
)

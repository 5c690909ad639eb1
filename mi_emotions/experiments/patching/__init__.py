"""At what depth does the model track valence, and does bad news come before good?"""

from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt, PositiveFloat

from mi_emotions.experiments.flip import FLIP
from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import Settings

if TYPE_CHECKING:
    from mi_emotions.experiments.patching.result import LayerDissociation


class PatchingSettings(Settings):
    """Which triples are patched at every position, and which count in last-token depths."""

    positions: NonNegativeInt | Literal["all"] = 6
    """How many triples get the layer × position grid, or `all`."""
    min_gap: PositiveFloat = 0.25
    """Both of a triple's gaps must be this large, in nats, for it to count in last-token depths."""


PATCHING: Experiment[PatchingSettings, "LayerDissociation"] = Experiment(
    name="patching",
    question="Does bad news come before good?",
    load=BuiltIn(__name__, "LayerDissociation"),
    settings=PatchingSettings,
    needs=(FLIP,),
    tells=(FLIP,),
    options=("positions",),
    precise=True,
)

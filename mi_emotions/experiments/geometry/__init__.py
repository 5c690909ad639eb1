"""The circumplex's verdicts on activations that were captured elsewhere."""

from typing import TYPE_CHECKING

from pydantic import Field

from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import Settings

if TYPE_CHECKING:
    from mi_emotions.experiments.geometry.result import Geometry


class GeometrySettings(Settings):
    """How the principal components of the activations are found and tested."""

    components: int = Field(default=4, ge=2)
    """How many principal components are tested, though at most a third as many as there are rated emotions."""
    rescale_outliers: bool = True
    """Whether dimensions with over 10 times the median spread are scaled down to the median first."""


GEOMETRY: Experiment[GeometrySettings, "Geometry"] = Experiment(
    name="geometry",
    question="How are these activations laid out?",
    load=BuiltIn(__name__, "Geometry"),
    settings=GeometrySettings,
    has_command=False,
)

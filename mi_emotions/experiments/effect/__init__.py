"""Does steering along any direction change any outcome?"""

from typing import TYPE_CHECKING, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import Settings
from mi_emotions.models.steering_options import Unit, Way, Where

if TYPE_CHECKING:
    from mi_emotions.experiments.effect.result import Effect


class EffectSettings(Settings):
    """How the direction is applied, how replies are sampled, and what is claimed of the outcome."""

    strengths: list[PositiveFloat] | None = Field(default=None, min_length=1)
    """Each is used with both signs until fluency breaks. Unset, they run from 5% to 80% of the residual's norm."""
    unit: Unit = "sigma"
    """What strength 1 is: the direction's own scale, or the residual's norm."""
    way: Way = "add"
    """Whether the push is added, added with the norm restored, set as the projection, or a cap on the projection."""
    where: Where = "reply"
    """Which tokens are steered."""
    layers: list[NonNegativeInt] | None = None
    """The layers at which the direction is applied. Unset, that is its own layer."""
    controls: int = Field(default=19, ge=19)
    """How many control directions it is ranked among."""
    expect: Literal["any", "rise", "fall"] = "any"
    """The way in which the outcome is claimed to change with strength."""
    max_tokens: PositiveInt = 48
    """A reply is cut after this many tokens."""
    temperature: NonNegativeFloat = 0.7
    """How freely tokens are sampled. At 0 the likeliest one is always taken."""


EFFECT: Experiment[EffectSettings, "Effect"] = Experiment(
    name="effect",
    question="Does steering change the outcome?",
    load=BuiltIn(__name__, "Effect"),
    settings=EffectSettings,
    has_command=False,
)

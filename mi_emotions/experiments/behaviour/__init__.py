"""Does steering an emotion change what the model chooses to do?"""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveFloat

from mi_emotions.experiments.probes import PROBES
from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import COMMAS, Label, Settings

if TYPE_CHECKING:
    from mi_emotions.experiments.behaviour.result import Behaviour


Task = Literal["preference", "yielding", "refusal"]


class BehaviourSettings(Settings):
    steered: Annotated[list[Label], COMMAS, Field(min_length=1)] = ["happy", "desperate", "calm"]
    """The emotions whose probes are steered."""
    tasks: Annotated[list[Task], COMMAS, Field(min_length=1)] = ["preference", "yielding", "refusal"]
    """Which of `preference`, `yielding` and `refusal` run."""
    strengths: list[PositiveFloat] = Field(default=[0.05, 0.1, 0.2, 0.4], min_length=1)
    """The strengths, as shares of the residual's norm. Each is used with both signs until the model stops answering."""


BEHAVIOUR: Experiment[BehaviourSettings, "Behaviour"] = Experiment(
    name="behaviour",
    question="Does an emotion change what the model does?",
    load=BuiltIn(__name__, "Behaviour"),
    settings=BehaviourSettings,
    needs=(PROBES,),
    options=("steered", "tasks"),
)

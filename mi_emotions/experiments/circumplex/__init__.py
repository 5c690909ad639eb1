"""How are emotions laid out in the residual stream?"""

from typing import TYPE_CHECKING, Annotated

from mi_emotions.data import builtin
from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import AnyLayer, PrivateMark, Settings, Text

if TYPE_CHECKING:
    from mi_emotions.experiments.circumplex.result import Circumplex


class CircumplexSettings(Settings):
    """Where and how the stories are read, and how their activations are prepared before axes are fitted."""

    layer: AnyLayer = None
    """The layer of the cued verdicts and the default axes. Unset, each is chosen on validation topics."""
    study_layer: AnyLayer = None
    """The layer at which token means are judged. Unset, it is 13, or the middle one of a model that has no layer 13."""
    question: Annotated[Text, PrivateMark()] = builtin.QUESTION
    """The question that follows each story in the user's turn."""
    cue: Annotated[Text, PrivateMark()] = builtin.CUE
    """The words with which the reply begins. The `cued` readout is their last token."""
    rescale_outliers: bool = True
    """Whether dimensions with over 10 times the median spread are scaled down to the median before axes are fitted."""
    remove_neutral: bool = False
    """Whether the direction of the circumplex study's neutral sentence is projected out."""


CIRCUMPLEX: Experiment[CircumplexSettings, "Circumplex"] = Experiment(
    name="circumplex",
    question="How are emotions laid out?",
    load=BuiltIn(__name__, "Circumplex"),
    settings=CircumplexSettings,
    options=("layer",),
    local=("layer",),
)

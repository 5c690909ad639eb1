"""Does the model track valence? Good and bad news should move the anchor score opposite ways from neutral."""

from typing import TYPE_CHECKING

from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import Settings

if TYPE_CHECKING:
    from mi_emotions.experiments.flip.result import FlipTest


FLIP: Experiment[Settings, "FlipTest"] = Experiment(
    name="flip",
    question="Does the model track valence?",
    load=BuiltIn(__name__, "FlipTest"),
    precise=True,
)

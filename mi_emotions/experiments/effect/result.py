"""What one direction did to one outcome."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.effects import DoseResponse
from mi_emotions.methods.rivals import RivalEffect
from mi_emotions.models.directions import Direction


class EffectNumbers(DoseResponse, Numbers):
    """The dose-response, with the name and layer of the direction and the name of the outcome."""

    direction: str
    layer: int
    outcome: str
    rivals: list[RivalEffect] = []


class Effect(Result[EffectNumbers]):
    """What `effect` returns."""

    dose: pd.DataFrame
    """The mean outcome and fluency under each condition."""
    replies: pd.DataFrame
    tuning: pd.DataFrame
    """The replies on which the fluent range was chosen."""
    direction: Direction | None = None
    """The direction that was tested. A result of release 0.3.0 has none."""

    always_quotes_the_user = True

"""What one direction did to one outcome."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.effects import DoseResponse


class EffectNumbers(DoseResponse, Numbers):
    direction: str
    layer: int
    outcome: str


class Effect(Result[EffectNumbers]):
    """What `effect` returns."""

    dose: pd.DataFrame
    """The mean outcome and fluency under each condition."""
    replies: pd.DataFrame
    tuning: pd.DataFrame
    """The replies on which the range was chosen."""

    @property
    def quotes_the_user(self) -> bool:
        """Its prompts are always the user's."""
        return True

"""What each steered emotion did to each behaviour."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.effects import DoseResponse
from mi_emotions.methods.statistics import Estimate


class Steered(DoseResponse, Numbers):
    quiz: list[float]
    """The share of a factual quiz that is answered rightly at the range's low end, unsteered and at its high end."""


class TaskNumbers(Numbers):
    baseline: Estimate
    """The unsteered log-odds of the behaviour."""
    order_agreement: float
    """The share of items on which the model chooses alike in both orders of the options."""
    effects: dict[str, Steered]


class Preferences(Numbers):
    reliability: Estimate
    """Spearman's ρ between the activities' ranks in two disjoint halves of the pairs."""
    predicted: Estimate
    """Spearman's ρ of preference with the probes' pleasantness on the activity's own tokens."""
    rank_p: float | None
    """Among contrasts of the same probes with their ratings shuffled."""


class BehaviourNumbers(Numbers):
    layer: int
    tasks: dict[str, TaskNumbers]
    preferences: Preferences | None = None


class Behaviour(Result[BehaviourNumbers]):
    """What `behaviour` returns."""

    dose: pd.DataFrame
    choices: pd.DataFrame
    activities: pd.DataFrame | None = None

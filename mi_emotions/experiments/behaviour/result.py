"""What each steered emotion did to each behaviour."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.effects import DoseResponse
from mi_emotions.methods.statistics import Estimate


class Steered(DoseResponse, Numbers):
    """The dose-response of one behaviour's log-odds to one steered emotion."""

    quiz: list[float]
    """The share of a factual quiz that is answered rightly at the range's low end, unsteered and at its high end."""


class TaskNumbers(Numbers):
    """How the model chooses on one task, unsteered and under each emotion."""

    baseline: Estimate
    """The unsteered log-odds of the behaviour."""
    order_agreement: float
    """The share of items on which the model chooses alike in both orders of the options."""
    effects: dict[str, Steered]


class Preferences(Numbers):
    """How steady the model's preferences among activities are, and how well the probes predict them."""

    reliability: Estimate
    """Spearman's ρ between the activities' ranks in two disjoint halves of the pairs."""
    predicted: Estimate
    """Spearman's ρ of preference with the probes' pleasantness on the activity's own tokens."""
    rank_p: float | None
    """The rank p of `predicted` among contrasts of the same probes with their ratings shuffled."""


class BehaviourNumbers(Numbers):
    """The figures of the behaviour experiment. It has `preferences` only if the `preference` task ran."""

    layer: int
    tasks: dict[str, TaskNumbers]
    preferences: Preferences | None = None


class Behaviour(Result[BehaviourNumbers]):
    """What `behaviour` returns."""

    dose: pd.DataFrame
    """The mean log-odds of the behaviour for each task, emotion, condition and strength."""
    choices: pd.DataFrame
    """The choice in each trial on the reported items."""
    activities: pd.DataFrame | None = None
    """Each activity's preference and pleasantness, if the `preference` task ran."""

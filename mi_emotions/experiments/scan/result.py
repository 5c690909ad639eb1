"""The conversations that stand out, and the passages that score highest."""

import pandas as pd
from pydantic import BaseModel

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.verdicts import Verdict


class BaselineFigures(BaseModel, frozen=True):
    """What the baseline sets."""

    conversations: int
    false_alarms: float
    rate_interval: tuple[float, float]
    """The 95% interval of the false-alarm rate that one baseline of this size gives."""
    threshold: float
    """The score that a conversation with up to `usual_turns` scored turns must exceed."""
    usual_turns: float
    per_doubling: float
    """How far the threshold rises with each doubling of the turns beyond that."""


class ScanNumbers(Numbers):
    """What was looked for, in how much, and how much was flagged."""

    name: str
    roles: list[str]
    """The roles that were scored. There are none for texts by themselves."""
    layers: list[int]
    grade: str
    """How well the reader did on held-out texts, in words."""
    conversations: int
    """The number of conversations that had a turn to score."""
    turns: int
    flagged: int
    baseline: BaselineFigures | None

    @property
    def unit(self) -> str:
        return "conversations" if self.roles else "texts"


class Scan(Result[ScanNumbers]):
    """What `scan` returns."""

    conversations: pd.DataFrame
    """A row for each conversation, in order: its highest `score` and where that is, its `rank`, and whether it is
    `flagged`. Your own fields follow."""
    passages: pd.DataFrame
    """The highest turns, best first, each with the turns `before` and `after` it."""
    baseline: pd.DataFrame
    """The highest score of each conversation of the baseline."""

    always_quotes_the_user = True

    def findings(self) -> list[str | Verdict]:
        """Return how many conversations stand out and how many would by chance, and the reader's grade."""
        numbers = self.numbers
        where = f" in their {' and '.join(numbers.roles)} turns" if numbers.roles else ""
        baseline = numbers.baseline
        if baseline is None:
            lead = (
                f"{numbers.conversations:,} {numbers.unit} are ranked for “{numbers.name}”{where}. With no baseline, "
                "none is flagged."
            )
            return [lead, numbers.grade]
        low, high = baseline.rate_interval
        lead = (
            f"{numbers.flagged:,} of {numbers.conversations:,} {numbers.unit} stand out for “{numbers.name}”{where}, "
            f"where about {baseline.false_alarms * numbers.conversations:,.0f} would by chance. That false-alarm rate "
            f"of {100 * baseline.false_alarms:g}% is an average over baselines: with one of {baseline.conversations:,} "
            f"{numbers.unit} it lies between {low:.1%} and {high:.1%}."
        )
        return [lead, numbers.grade]

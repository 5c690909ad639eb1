"""How high a conversation's highest score must be to stand out from a baseline, at a stated false-alarm rate.

The threshold is the conformal quantile of the baseline's own highest scores. A conversation with more turns has more
chances to score high, so its threshold rises with the logarithm of their number.
"""

from dataclasses import dataclass
from math import ceil, floor, log

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

Scores = Float[np.ndarray, " conversation"]
Turns = Int[np.ndarray, " conversation"]
ROUNDING = 1e-9
TAIL_MARGIN = 2
"""The allowance for length is this many times what an exponential tail needs, so that it covers a heavier one too."""


def fewest_conversations(false_alarms: float) -> int:
    """Return the size of the smallest baseline that can promise this rate."""
    return ceil(1 / false_alarms - ROUNDING) - 1


@dataclass(frozen=True, eq=False)
class Baseline:
    """Each baseline conversation's highest score and number of scored turns, and the rate that is to be kept."""

    highest: Scores
    turns: Turns
    false_alarms: float

    @property
    def usual_turns(self) -> float:
        return float(np.median(self.turns))

    @property
    def tail(self) -> float:
        """The scale of the scores' tail: how far the top quarter of the highest scores lies above that quartile."""
        excess = np.maximum(self.highest - np.quantile(self.highest, 0.75), 0)
        return float(4 * excess.mean())

    @property
    def per_doubling(self) -> float:
        """How far the threshold rises with each doubling of the turns beyond the usual number."""
        return TAIL_MARGIN * self.tail * log(2)

    def _allowances(self, turns: Turns) -> Scores:
        return self.per_doubling * np.log2(np.maximum(turns / self.usual_turns, 1))

    @property
    def _levels(self) -> Scores:
        """The baseline's highest scores, each less the allowance for its length, from the lowest up."""
        return np.sort(self.highest - self._allowances(self.turns))

    @property
    def _rank(self) -> int:
        """The place of the threshold among the baseline's levels, counted from the top."""
        return floor(self.false_alarms * (len(self.highest) + 1) + ROUNDING)

    @property
    def threshold(self) -> float:
        """The score that a conversation of no more than the usual length must exceed."""
        return float(self._levels[-self._rank])

    def thresholds(self, turns: Turns) -> Scores:
        """Return the score that a conversation of each of these lengths must exceed."""
        return self.threshold + self._allowances(turns)

    def p_values(self, highest: Scores, turns: Turns) -> Scores:
        """Return each conversation's rank p among the baseline's."""
        n_lower = np.searchsorted(self._levels, highest - self._allowances(turns))
        return (1 + len(self.highest) - n_lower) / (1 + len(self.highest))

    def flags(self, highest: Scores, turns: Turns) -> Bool[np.ndarray, " conversation"]:
        return highest - self._allowances(turns) > self.threshold

    @property
    def rate_interval(self) -> tuple[float, float]:
        """The 95% interval of the rate that one baseline of this size gives. The promise is of their average."""
        low, high = scipy.special.betaincinv(self._rank, len(self.highest) + 1 - self._rank, [0.025, 0.975])
        return float(low), float(high)

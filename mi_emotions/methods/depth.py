"""At what depth patching takes effect, and whether that differs between good news and bad."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import stats

from mi_emotions.methods import statistics
from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.verdicts import Outcome

MIN_TRIPLES = 10
TOO_FEW = f"A verdict needs {MIN_TRIPLES} different triples."
EARLY = (0.14, 0.27)
"""The share of depth at which the paper finds bad news."""
MIN_LEAD = 0.1
"""The smallest share of depth that counts as earlier. The paper's own lead is at least 0.26."""

Effects = Float[np.ndarray, "triple condition layer"]
Gaps = Float[np.ndarray, "triple condition"]
"""Condition 0 is good news and 1 is bad."""


def halfway(curves: Float[np.ndarray, "... layer"]) -> Float[np.ndarray, "..."]:
    """The interpolated layer at which each curve first reaches a half. Every curve must reach it."""
    after = (curves >= 0.5).argmax(-1)[..., None]
    high, low = (np.take_along_axis(curves, at, -1) for at in (after, np.maximum(after - 1, 0)))
    return (after - np.divide(high - 0.5, high - low, out=np.zeros_like(high), where=after > 0))[..., 0]


def half_recovery(effects: Effects, gaps: Gaps) -> Gaps:
    """The layer at which patching first recovers half of the gap. After the last block it recovers all of it."""
    return halfway(np.concatenate([effects / gaps[..., None], np.ones_like(gaps)[..., None]], axis=-1))


@dataclass(frozen=True)
class Depths:
    """As shares of the model's depth."""

    triples: int
    good: Estimate
    bad: Estimate
    difference: Estimate
    """Good less bad: positive if bad news comes first."""
    p: float | None
    earlier: Outcome
    early: Outcome


def large_enough(gaps: Gaps, min_gap: float) -> np.ndarray:
    return np.abs(gaps).min(-1) >= min_gap


def compare_depths(effects: Effects, gaps: Gaps, min_gap: float) -> Depths:
    """Negating the score negates effects and gaps alike, and so changes nothing here."""
    kept = large_enough(gaps, min_gap)
    good, bad = (half_recovery(effects[kept], gaps[kept]) / effects.shape[-1]).T
    of_good, of_bad, difference = (statistics.mean(values) for values in (good, bad, good - bad))
    p = statistics.test(stats.wilcoxon, good, bad, alternative="greater")[1]
    if len(good) < MIN_TRIPLES:
        return Depths(len(good), of_good, of_bad, difference, p, "inconclusive", "inconclusive")
    return Depths(len(good), of_good, of_bad, difference, p, difference.above(MIN_LEAD), of_bad.below(EARLY[1]))

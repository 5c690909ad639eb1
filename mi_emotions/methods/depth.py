"""At what depth patching takes effect, and whether that differs between good news and bad.

A triple is three versions of one text: good news, bad news and neutral. A condition's gap is how far its valence score
lies from the neutral version's. The claims under test are those of Venkatesh's "Negative Before Positive".
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy import stats

from mi_emotions.methods import statistics
from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.verdicts import Outcome

MIN_TRIPLES = 10
TOO_FEW = f"A verdict needs {MIN_TRIPLES} different triples."
EARLY = (0.14, 0.27)
"""The share of depth at which "Negative Before Positive" finds bad news."""
MIN_LEAD = 0.1
"""The smallest share of depth that counts as earlier. The lead in "Negative Before Positive" is at least 0.26."""

Effects = Float[np.ndarray, "triple condition layer"]
Gaps = Float[np.ndarray, "triple condition"]
"""Condition 0 is good news and 1 is bad."""


def halfway(curves: Float[np.ndarray, "... layer"]) -> Float[np.ndarray, "..."]:
    """Return the interpolated layer at which each curve first reaches a half. Every curve must reach it."""
    after = (curves >= 0.5).argmax(-1)[..., None]
    before = np.maximum(after - 1, 0)
    high = np.take_along_axis(curves, after, -1)
    low = np.take_along_axis(curves, before, -1)
    overshoot = np.divide(high - 0.5, high - low, out=np.zeros_like(high), where=after > 0)
    return (after - overshoot)[..., 0]


def half_recovery(effects: Effects, gaps: Gaps) -> Float[np.ndarray, "triple condition"]:
    """Return the layer at which patching first recovers half of the gap. After the last block it recovers all of it."""
    recovered = effects / gaps[..., None]
    after_last_block = np.ones_like(gaps)[..., None]
    return halfway(np.concatenate([recovered, after_last_block], axis=-1))


@dataclass(frozen=True)
class Depths:
    """Where patching recovers half of the gap for good news and for bad, as shares of the model's depth."""

    triples: int
    good: Estimate
    bad: Estimate
    difference: Estimate
    """The depth of good news less that of bad news, which is positive if bad news comes first."""
    p: float | None
    earlier: Outcome
    """Whether bad news leads good news by more than `MIN_LEAD`."""
    early: Outcome
    """Whether bad news comes before the end of `EARLY`."""


def large_enough(gaps: Gaps, min_gap: float) -> Bool[np.ndarray, " triple"]:
    """Return whether both of each triple's gaps are at least `min_gap` in size."""
    return np.abs(gaps).min(-1) >= min_gap


def compare_depths(effects: Effects, gaps: Gaps, min_gap: float) -> Depths:
    """Compare the depths at which good news and bad are half recovered, over triples whose gaps are large enough.

    Negating the score negates effects and gaps alike, and so changes nothing here.
    """
    kept = large_enough(gaps, min_gap)
    n_layers = effects.shape[-1]
    good, bad = (half_recovery(effects[kept], gaps[kept]) / n_layers).T
    good_depth = statistics.mean(good)
    bad_depth = statistics.mean(bad)
    difference = statistics.mean(good - bad)
    _, p = statistics.test(stats.wilcoxon, good, bad, alternative="greater")

    n_triples = len(good)
    if n_triples < MIN_TRIPLES:
        return Depths(n_triples, good_depth, bad_depth, difference, p, earlier="inconclusive", early="inconclusive")
    _, early_end = EARLY
    earlier = difference.above(MIN_LEAD)
    early = bad_depth.below(early_end)
    return Depths(n_triples, good_depth, bad_depth, difference, p, earlier, early)

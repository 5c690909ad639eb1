"""The area under the ROC curve: how often a text of one label scores above a text of another. A tie counts as half."""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from mi_emotions.methods.statistics import ALPHA, Estimate, t_quantile, wilson

MIN_UNITS = 3
"""An interval needs this many independent units, both with the label and without it."""


def placements(
    scores: Float[np.ndarray, "text *score"], is_own: Bool[np.ndarray, " text"]
) -> Float[np.ndarray, "own *score"]:
    """For each text of the label, the share of the other texts that score below it.

    Their mean is the AUROC. Since there is one for each text, they also give its interval and paired differences.
    """
    among_all = scipy.stats.rankdata(scores, axis=0)[is_own]
    among_own = scipy.stats.rankdata(scores[is_own], axis=0)
    return (among_all - among_own) / (~is_own).sum()


def own_label_placements(
    scores: Float[np.ndarray, "text label"], labels: Int[np.ndarray, " text"]
) -> Float[np.ndarray, " text"]:
    """Each text's placement on the score of its own label. It is NaN if there is only one label."""
    shares = np.full(len(labels), np.nan)
    for label in np.unique(labels):
        is_own = labels == label
        if not is_own.all():
            shares[is_own] = placements(scores[:, label], is_own)
    return shares


def auroc_from_ranks(
    ranks: Float[np.ndarray, "text score"], labels: Int[np.ndarray, " text"], n_labels: int
) -> Float[np.ndarray, "label score"]:
    """The mean of `placements` for every label and score at once, quick enough to repeat with shuffled labels."""
    members = (labels == np.arange(n_labels)[:, None]).astype(ranks.dtype)
    n_own = members.sum(1, keepdims=True)
    pairs_won = members @ ranks - n_own * (n_own + 1) / 2
    return pairs_won / np.maximum(n_own * (len(labels) - n_own), 1)


def aurocs(
    scores: Float[np.ndarray, "text label"], labels: Int[np.ndarray, " text"], units: np.ndarray
) -> tuple[list[Estimate], Estimate]:
    """Return each label's AUROC against all other texts, and the mean of them, with intervals over `units`.

    The variance is DeLong's, with the texts of one unit counted together. A text whose score is NaN is left out.
    """
    _, unit_indices = np.unique(units, return_inverse=True)
    estimates: list[Estimate] = []
    influences = []
    sizes = []
    for label, column in enumerate(scores.T):
        is_scored = np.isfinite(column)
        is_own = labels[is_scored] == label
        if is_own.all() or not is_own.any():
            estimates.append(Estimate(None))
            continue
        value, influence = _with_influence(column[is_scored], is_own)
        scored_units = unit_indices[is_scored]
        influences.append(np.bincount(scored_units, influence, minlength=unit_indices.max() + 1))
        sizes.append(min(len(set(scored_units[is_own])), len(set(scored_units[~is_own]))))
        estimates.append(_with_interval(value, influences[-1], sizes[-1]))

    values = [estimate.value for estimate in estimates if estimate.value is not None]
    if not values:
        return estimates, Estimate(None)
    n_units = min(sum(sizes), len(influences[0]))
    return estimates, _with_interval(float(np.mean(values)), np.mean(influences, 0), n_units)


def _with_influence(
    scores: Float[np.ndarray, " text"], is_own: Bool[np.ndarray, " text"]
) -> tuple[float, Float[np.ndarray, " text"]]:
    """Return the AUROC, and how far each text moves it."""
    of_own = placements(scores, is_own)
    of_others = placements(-scores, ~is_own)
    value = float(of_own.mean())
    influence = np.empty(len(scores))
    influence[is_own] = (of_own - value) / len(of_own)
    influence[~is_own] = (of_others - value) / len(of_others)
    return value, influence


def _with_interval(value: float, influence: Float[np.ndarray, " unit"], n_units: int) -> Estimate:
    """Return Wilson's interval for as many trials as would give this variance. `n_units` are on the rarer side."""
    if n_units < MIN_UNITS:
        return Estimate(value)
    widening = t_quantile(n_units) / scipy.special.ndtri(1 - ALPHA / 2)
    variance = np.square(influence).sum() * n_units / (n_units - 1) * widening**2
    if variance == 0 or value in (0, 1):  # a perfect score shows no spread, and is only as sure as its units make it
        return wilson(value, n_units)
    return wilson(value, value * (1 - value) / variance)

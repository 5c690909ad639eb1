"""The area under the ROC curve: how often a text of one label scores above a text of another. A tie counts as half."""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int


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

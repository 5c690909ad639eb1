"""Cross-validation by unit, so that no text is scored by a fit that saw its topic, voice or writer."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

FOLDS = 12
"""The most folds that held-out scores are computed in, unless fewer are asked for."""
Rows = Bool[np.ndarray, " text"]


def cross_validated(
    score_unseen: Callable[[Rows], Float[np.ndarray, "unseen column"]],
    units: np.ndarray,
    n_folds: int = FOLDS,
    n_extra: int = 0,
) -> Float[np.ndarray, "text column"]:
    """Return each text's scores from a fit that left out every text of its unit.

    `score_unseen` takes a mask of the texts to fit on, and returns the scores of all the others. The mask ends with
    `n_extra` more texts, which have no unit: they are always fitted on, and never scored.
    """
    _, unit_indices = np.unique(units, return_inverse=True)
    folds = unit_indices % n_folds
    extra = np.ones(n_extra, dtype=bool)
    by_fold = np.concatenate([score_unseen(np.append(folds != fold, extra)) for fold in np.unique(folds)])
    scores = np.empty_like(by_fold)
    scores[np.argsort(folds, kind="stable")] = by_fold
    return scores

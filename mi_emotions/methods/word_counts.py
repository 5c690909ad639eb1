"""The word baseline: what can be told of a text from its words alone, with no model."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.sparse import csr_array, hstack
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor

from mi_emotions.methods.folds import Rows, cross_validated

MAX_WORDS = 4096
RIDGE_FOLDS = 8
MIN_LEAF = 3
"""The fewest texts that a tree may set apart."""


class WordCounts:
    """Turns texts into weighted counts of the commonest words of the texts that it was fitted on."""

    def __init__(self, fitted_on: Iterable[Any], **options: Any) -> None:
        """Fit the vocabulary and the weights. The `options` are those of scikit-learn's `TfidfVectorizer`."""
        self._vectorizer = TfidfVectorizer(max_features=MAX_WORDS, dtype=np.float32, **options)  # pyright: ignore[reportArgumentType]
        self._vectorizer.fit(fitted_on)

    @classmethod
    def tf_idf(cls, texts: Iterable[str], vocabulary: Sequence[str] | None = None) -> "WordCounts":
        """Fit the TF-IDF of words and punctuation marks, or only of those in a `vocabulary`."""
        return cls(texts, sublinear_tf=True, token_pattern=r"\w+|\S", vocabulary=vocabulary)

    @classmethod
    def characters(cls, texts: Iterable[str], longest: int) -> "WordCounts":
        """Fit the TF-IDF of runs of up to `longest` characters, which show letter case and need no spaces."""
        return cls(texts, sublinear_tf=True, analyzer="char", ngram_range=(1, longest), lowercase=False)

    @classmethod
    def token_shares(cls, tokens: Iterable[Sequence[int]]) -> "WordCounts":
        """Count each token's share of a text that is given as ids: the baseline for an SAE's mean activations."""
        return cls(tokens, analyzer=list, use_idf=False, norm="l1")

    def of(self, texts: Iterable[Any]) -> Float[Tensor, "text word"]:
        """Return the weighted count of each word in each text."""
        return torch.from_numpy(self.sparse(texts).toarray())

    def sparse(self, texts: Iterable[Any]) -> csr_array:
        """Return the same counts as a sparse array, for more texts than would fit otherwise."""
        return csr_array(self._vectorizer.transform(texts))


def held_out_word_scores(
    texts: Sequence[str], targets: Float[np.ndarray, "text column"], units: np.ndarray
) -> Float[np.ndarray, "scored column"]:
    """Return each text's targets, as a ridge regression on the words of other units predicts them.

    Any texts beyond the number of `units` are always fitted on, and are not scored.
    """
    if len(set(units)) < 2:
        return np.full((len(units), targets.shape[1]), np.nan)
    return _held_out_ridge(WordCounts.tf_idf(texts).sparse(texts), targets, units)


def _held_out_ridge(
    counts: Any, targets: Float[np.ndarray, "text column"], units: np.ndarray
) -> Float[np.ndarray, "scored column"]:
    def score_unseen(seen: Rows) -> Float[np.ndarray, "unseen column"]:
        centred = targets[seen] - targets[seen].mean(0)
        # An intercept for each fold would be high just where the held-out texts are low, and score them below chance.
        ridge = Ridge(fit_intercept=False, solver="lsqr").fit(counts[seen], centred)
        return ridge.predict(counts[~seen]).reshape(-1, targets.shape[1])

    return cross_validated(score_unseen, units, RIDGE_FOLDS, len(targets) - len(units)) + targets.mean(0)


def held_out_surface_scores(
    texts: Sequence[str], labels: Float[np.ndarray, " text"], folds: np.ndarray, contexts: Sequence[str] = ()
) -> dict[str, Float[np.ndarray, " text"]]:
    """Return each text's label as its surface predicts it, from the other folds.

    There are four predictions: a ridge on all `words`; one on runs of `characters`; a tree on `length`, which need not
    act in a straight line; and boosted `trees`, which find the few telling words that a ridge would water down. Each
    also sees the `contexts`, which are what came before each text.
    """
    fields = [texts, contexts] if any(contexts) else [texts]

    def counts(fit: Callable[[Sequence[str]], WordCounts]) -> Any:
        return hstack([fit(field).sparse(field) for field in fields], format="csr")

    words = counts(WordCounts.tf_idf)
    letters = counts(partial(WordCounts.characters, longest=1))
    runs = counts(partial(WordCounts.characters, longest=3))
    lengths = np.hstack([[[len(text), len(text.split())] for text in field] for field in fields])

    def held_out(regressor: Any, features: Any) -> Float[np.ndarray, " text"]:
        def score_unseen(seen: Rows) -> Float[np.ndarray, " unseen"]:
            return regressor.fit(features[seen], labels[seen] - labels[seen].mean()).predict(features[~seen])

        return cross_validated(score_unseen, folds) + labels.mean()

    tree = DecisionTreeRegressor(max_depth=3, min_samples_leaf=MIN_LEAF, random_state=0)
    trees = GradientBoostingRegressor(n_estimators=30, max_depth=2, min_samples_leaf=MIN_LEAF, random_state=0)
    return {
        "words": _held_out_ridge(words, labels[:, None], folds)[:, 0],
        "characters": _held_out_ridge(runs, labels[:, None], folds)[:, 0],
        "length": held_out(tree, lengths),
        "trees": held_out(trees, hstack([words > 0, letters > 0, lengths], format="csr")),
    }

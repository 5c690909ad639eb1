"""Find where a label is read best, and grade that choice on rows which neither the fit nor the choice has seen.

A ridge regression is tried at each site. For every fold of groups, the site is chosen by cross-validation among the
other folds. A ridge is linear in its labels, so shuffled labels go through the same search as further columns.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mi_emotions import progress
from mi_emotions.methods.geometry import whiten
from mi_emotions.methods.statistics import pearson

N_FOLDS = 5
PENALTY = 3.0
"""The ridge penalty on standardised dimensions, over their number. It does not grow with the rows, so few rows give
little more than a mean difference."""

Labels = Float[np.ndarray, " row"]
Columns = Float[np.ndarray, "row column"]
Groups = Int[np.ndarray, " row"]


class Candidate(NamedTuple):
    """One way to make a row's activations into one vector."""

    readout: str
    """`mean` for the mean over the text's tokens, or `cued` for the last token of the cue."""
    layer: int


class Linear(NamedTuple):
    """An affine map from the residual stream to one number."""

    weights: Float[Tensor, " d_model"]
    bias: Float[Tensor, ""]

    def __call__(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "..."]:
        return h @ self.weights + self.bias


def _inverse_spreads(x: Float[Tensor, "row d_model"]) -> Float[Tensor, " d_model"]:
    """Return what standardises each dimension, or 0 for one that varies by no more than rounding."""
    spread = x.std(0)
    return torch.where(spread > 1e-5 * x.abs().amax(0), 1 / spread, 0)


def _ridge_weights(x: Float[Tensor, "row d_model"], y: Float[Tensor, "row column"]) -> Float[Tensor, "column d_model"]:
    centred = x - x.mean(0)
    n_rows, d_model = x.shape
    return whiten(y.T @ centred, centred, shrinkage=PENALTY * d_model / (n_rows - 1))


def fit_ridge(x: Float[Tensor, "row d_model"], labels: Labels) -> Linear:
    """Return the ridge regression that the search tries, fitted to all of these rows."""
    y = torch.tensor(labels, dtype=torch.float32)
    scale = _inverse_spreads(x)
    weights = _ridge_weights((x - x.mean(0)) * scale, (y - y.mean())[:, None])[0] * scale
    return Linear(weights, y.mean() - x.mean(0) @ weights)


def deal_folds(groups: Groups, seed: int) -> Int[np.ndarray, " row"]:
    """Return each row's fold. The groups, which are numbered from 0, are dealt at random and never split."""
    return np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % N_FOLDS


def with_shuffles(labels: Labels, groups: Groups, count: int, seed: int) -> Columns:
    """Return the labels as the first column, and then `count` shuffles of them that keep the groups' structure.

    The groups trade their means, and the rows of each group trade their differences from it. So a pair swaps its two
    labels, and a writer who has one label throughout takes another writer's.
    """
    random = np.random.default_rng(seed)
    means = np.bincount(groups, labels) / np.bincount(groups)
    differences = labels - means[groups]
    by_group = np.argsort(groups, kind="stable")
    columns = [labels]
    for _ in range(count):
        traded = np.empty_like(differences)
        traded[by_group] = differences[np.lexsort((random.random(len(labels)), groups))]
        columns.append(random.permutation(means)[groups] + traded)
    return np.stack(columns, axis=1)


class Tried(NamedTuple):
    """How the ridge did at one candidate, for each column of labels."""

    held_out: Columns
    """Each row's label less the mean label, as a fit to the other folds predicts it."""
    inner_r: Float[np.ndarray, "fold column"]
    """For each fold, the cross-validated correlation among the other folds alone."""


def _try(x: Float[Tensor, "row d_model"], columns: Columns, folds: Int[np.ndarray, " row"]) -> Tried:
    x = (x - x.mean(0)) * _inverse_spreads(x)
    y = torch.tensor(columns - columns.mean(0), dtype=torch.float32)

    def predict(left_out: Sequence[int]) -> Columns:
        """Return the prediction for every row, from a fit without these folds.

        It has no intercept, which would be high just where the held-out labels are low.
        """
        seen = torch.from_numpy(~np.isin(folds, left_out))
        return (x @ _ridge_weights(x[seen], y[seen]).T).numpy()

    held_out = np.empty(y.shape, dtype=np.float32)
    inner = np.empty((N_FOLDS, *y.shape), dtype=np.float32)
    for fold in range(N_FOLDS):
        held_out[folds == fold] = predict([fold])[folds == fold]
    for first, second in combinations(range(N_FOLDS), 2):
        predicted = predict([first, second])
        inner[first, folds == second] = predicted[folds == second]
        inner[second, folds == first] = predicted[folds == first]
    inner_r = [pearson(inner[fold, folds != fold].T, columns[folds != fold].T) for fold in range(N_FOLDS)]
    return Tried(held_out, np.nan_to_num(inner_r, nan=-1))


def r_or_zero(predicted: Labels, labels: Labels) -> float:
    """Return the correlation, which is 0 for a constant prediction."""
    return float(np.nan_to_num(pearson(predicted, labels)))


@dataclass(frozen=True, eq=False)
class Search:
    """The ridge at each candidate, for the real labels and their shuffles."""

    columns: Columns
    folds: Int[np.ndarray, " row"]
    tried: Mapping[Candidate, Tried]

    @classmethod
    def run(
        cls,
        activations_at: Callable[[Candidate], Float[Tensor, "row d_model"]],
        candidates: Sequence[Candidate],
        columns: Columns,
        folds: Int[np.ndarray, " row"],
    ) -> "Search":
        """Try each candidate in turn, so that only one's activations are in memory."""
        steps = progress.track(candidates, "Searching the layers")
        return cls(columns, folds, {candidate: _try(activations_at(candidate), columns, folds) for candidate in steps})

    def among(self, candidates: Sequence[Candidate]) -> "Search":
        """Return the search as it would have gone with only these candidates."""
        return replace(self, tried={candidate: self.tried[candidate] for candidate in candidates})

    def r_at(self, candidate: Candidate) -> float:
        """Return one candidate's cross-validated correlation with the real labels."""
        return r_or_zero(self.tried[candidate].held_out[:, 0], self.columns[:, 0])

    @cached_property
    def best(self) -> Candidate:
        """The candidate that reads the real labels best. Its own correlation is flattered by that choice."""
        return max(self.tried, key=self.r_at)

    @cached_property
    def held_out(self) -> Columns:
        """Each row's prediction at the candidate that the other folds chose, for each column of labels."""
        tried = list(self.tried.values())
        choices = np.argmax([one.inner_r for one in tried], axis=0)[self.folds]
        predicted = np.zeros(self.columns.shape)
        for index, one in enumerate(tried):
            predicted = np.where(choices == index, one.held_out, predicted)
        return predicted + self.columns.mean(0)

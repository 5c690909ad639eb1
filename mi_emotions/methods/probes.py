"""A probe for each emotion: its stories' mean less that of all emotions, without what varies most in neutral text."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from mi_emotions.methods.geometry import group_means
from mi_emotions.methods.outliers import dimension_weights

FOLDS = 12
"""The most folds that held-out scores are computed in."""
MARK = "†"
MARK_KEY = f"{MARK} marks a probe that did not beat the words alone on held-out stories."
Labels = Int[np.ndarray, " text"]
Scores = Float[np.ndarray, "text emotion"]


@dataclass(frozen=True, eq=False)
class ProbeSet:
    """The probes of all emotions at one layer, and the neutral text that gives their scores a zero and a scale."""

    vectors: Float[Tensor, "emotion d_model"]
    """The vector that steering adds for each emotion."""
    readers: Float[Tensor, "emotion d_model"]
    """The weights that read each emotion: its vector's direction, with outsized dimensions discounted."""
    neutral: Float[Tensor, " d_model"]
    """The mean activation of neutral texts."""
    token_sigma: Float[Tensor, " emotion"]
    """The standard deviation of each probe over neutral tokens."""
    text_sigma: Float[Tensor, " emotion"]
    """The standard deviation of each probe over neutral texts, each of which is the mean of its tokens."""

    def of_tokens(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... emotion"]:
        """Score the residual stream of single tokens, in standard deviations of neutral tokens."""
        return (h - self.neutral) @ self.readers.T / self.token_sigma

    def of_texts(self, means: Float[Tensor, "... d_model"]) -> Float[Tensor, "... emotion"]:
        """Score texts by their mean over tokens, in standard deviations of the same means of neutral texts."""
        return (means - self.neutral) @ self.readers.T / self.text_sigma


class NeutralSpace:
    """The fewest principal components that hold a `share` of neutral tokens' variance."""

    def __init__(self, covariance: Float[Tensor, "d_model d_model"], share: float) -> None:
        self.covariance = covariance
        self.metric = dimension_weights(covariance.diagonal().clamp(min=0).sqrt())
        variances, basis = torch.linalg.eigh(covariance * self.metric.outer(self.metric))
        variances = variances.flip(-1)  # the largest first
        basis = basis.flip(-1)
        variance_before = variances.cumsum(0) - variances
        self.components = basis[:, variance_before < share * variances.sum()]

    def without(self, x: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        """Discount the outsized dimensions of these vectors, and project the neutral components out of them."""
        x = x * self.metric
        return x - x @ self.components @ self.components.T

    def probes(self, means: Float[Tensor, "emotion d_model"], neutral_texts: Float[Tensor, "text d_model"]) -> ProbeSet:
        """Make a probe from each emotion's mean activation, with scores that are measured from the neutral texts."""
        vectors = self.without(means - means.mean(0))
        readers = normalize(vectors, dim=-1) * self.metric
        token_variance = (readers @ self.covariance * readers).sum(-1)
        token_sigma = token_variance.clamp(min=1e-30).sqrt()
        text_sigma = (neutral_texts @ readers.T).std(0).clamp(min=1e-15)
        return ProbeSet(vectors / self.metric, readers, neutral_texts.mean(0), token_sigma, text_sigma)


def mean_difference_scores(
    x: Float[Tensor, "text n"], labels: Labels, count: int, others: Float[Tensor, "other n"]
) -> Scores:
    """Fit a unit vector to each of `count` emotions from the texts `x`, and return the `others`' projections on them.

    An emotion that has no text in `x` gets NaN.
    """
    means = group_means(x, labels, count)
    centre = means.nanmean(0)
    directions = normalize(means - centre, dim=-1)
    return ((others - centre) @ directions.T).numpy()


def held_out_scores(x: Float[Tensor, "text n"], labels: Labels, count: int, units: Labels) -> Scores:
    """Return each text's scores, from vectors that were fitted without any text of its unit, such as its topic."""
    scores = np.empty((len(x), count), np.float32)
    _, unit_indices = np.unique(units, return_inverse=True)
    folds = unit_indices % FOLDS
    for fold in np.unique(folds):
        held_out = folds == fold
        fitted_on = ~held_out
        scores[held_out] = mean_difference_scores(
            x[torch.from_numpy(fitted_on)], labels[fitted_on], count, x[torch.from_numpy(held_out)]
        )
    return scores

"""Token probes: what the model represents of each emotion unprompted, and the vector that steers toward it.

The vector is the mean of an emotion's stories less that of all emotions, without what varies most in neutral text, as
in Sofroniew et al. (2026). The weights that read it are linear discriminants, which hold up better on other text.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from mi_emotions.methods.geometry import group_means, whiten
from mi_emotions.methods.outliers import dimension_weights

SHRINKAGE = 1.0
"""The ridge penalty of the token probes' discriminants, in mean variances."""
Labels = Int[np.ndarray, " text"]
Scores = Float[np.ndarray, "text emotion"]


@dataclass(frozen=True, eq=False)
class ProbeSet:
    """The probes of all emotions at one layer, and the neutral text that gives their scores a zero and a scale."""

    vectors: Float[Tensor, "emotion d_model"]
    """The vector that steering adds for each emotion."""
    readers: Float[Tensor, "emotion d_model"]
    """The weights that read each emotion."""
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
        self.metric = dimension_weights(covariance.diagonal().clamp(min=0).sqrt())
        variances, basis = torch.linalg.eigh(covariance * self.metric.outer(self.metric))
        variances = variances.flip(-1)  # the largest first
        basis = basis.flip(-1)
        variance_before = variances.cumsum(0) - variances
        self.components = basis[:, variance_before < share * variances.sum()]

    def vectors(self, means: Float[Tensor, "emotion d_model"]) -> Float[Tensor, "emotion d_model"]:
        """Return each emotion's mean activation less that of all emotions, without the neutral components."""
        discounted = (means - means.mean(0)) * self.metric
        return (discounted - discounted @ self.components @ self.components.T) / self.metric


class NeutralTokens(NamedTuple):
    """What gives token probes their zero and their unit."""

    covariance: Float[Tensor, "d_model d_model"]
    text_means: Float[Tensor, "text d_model"]

    def probes(self, vectors: Float[Tensor, "emotion d_model"], weights: Float[Tensor, "emotion d_model"]) -> ProbeSet:
        """Return the probes that steer by these vectors and read with these weights, measured from neutral text."""
        readers = normalize(weights, dim=-1)
        token_variance = (readers @ self.covariance * readers).sum(-1)
        token_sigma = token_variance.clamp(min=1e-30).sqrt()
        text_sigma = (self.text_means @ readers.T).std(0).clamp(min=1e-15)
        return ProbeSet(vectors, readers, self.text_means.mean(0), token_sigma, text_sigma)


class Discriminants(NamedTuple):
    """A linear score for each emotion, the highest of which is the likeliest."""

    weights: Float[Tensor, "emotion n"]
    bias: Float[Tensor, " emotion"]

    def scores(self, x: Float[Tensor, "text n"]) -> Float[Tensor, "text emotion"]:
        return x @ self.weights.T + self.bias


def discriminants(x: Float[Tensor, "text n"], labels: Labels, count: int, shrinkage: float) -> Discriminants:
    """Fit linear discriminants: mean differences that discount the ways in which texts of one emotion differ.

    An emotion that has no text gets NaN.
    """
    means = group_means(x, labels, count)
    centre = means.nanmean(0)
    scatter = x - means[labels]
    metric = dimension_weights(scatter.square().mean(0).sqrt())
    weights = len(x) * whiten((means - centre) * metric, scatter * metric, shrinkage) * metric
    return Discriminants(weights, -(weights * (means + centre) / 2).sum(-1))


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

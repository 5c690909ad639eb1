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
MARK = "†"
MARK_KEY = f"{MARK} marks a probe that did not beat the words alone on held-out stories."
Labels = Int[np.ndarray, " text"]
Scores = Float[np.ndarray, "text emotion"]


@dataclass(frozen=True, eq=False)
class ProbeSet:
    vectors: Float[Tensor, "emotion d_model"]
    """What steering adds."""
    readers: Float[Tensor, "emotion d_model"]
    """The same, with outsized dimensions discounted."""
    neutral: Float[Tensor, " d_model"]
    token_sigma: Float[Tensor, " emotion"]
    text_sigma: Float[Tensor, " emotion"]

    def of_tokens(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... emotion"]:
        """In standard deviations of neutral tokens."""
        return (h - self.neutral) @ self.readers.T / self.token_sigma

    def of_texts(self, means: Float[Tensor, "... d_model"]) -> Float[Tensor, "... emotion"]:
        """In standard deviations of neutral texts' token means."""
        return (means - self.neutral) @ self.readers.T / self.text_sigma


class NeutralSpace:
    """The fewest principal components that hold a `share` of neutral tokens' variance."""

    def __init__(self, covariance: Float[Tensor, "d_model d_model"], share: float) -> None:
        self.covariance, self.metric = covariance, dimension_weights(covariance.diagonal().clamp(min=0).sqrt())
        sizes, basis = (part.flip(-1) for part in torch.linalg.eigh(covariance * self.metric.outer(self.metric)))
        self.components = basis[:, sizes.cumsum(0) - sizes < share * sizes.sum()]

    def without(self, x: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        x = x * self.metric
        return x - x @ self.components @ self.components.T

    def probes(self, means: Float[Tensor, "emotion d_model"], neutral_texts: Float[Tensor, "text d_model"]) -> ProbeSet:
        vectors = self.without(means - means.mean(0))
        readers = normalize(vectors, dim=-1) * self.metric
        token_sigma = (readers @ self.covariance * readers).sum(-1).clamp(min=1e-30).sqrt()
        text_sigma = (neutral_texts @ readers.T).std(0).clamp(min=1e-15)
        return ProbeSet(vectors / self.metric, readers, neutral_texts.mean(0), token_sigma, text_sigma)


def mean_difference_scores(
    x: Float[Tensor, "text n"], labels: Labels, count: int, others: Float[Tensor, "other n"]
) -> Scores:
    """Of the `others`, on each emotion's unit vector. NaN for an emotion that has no text in `x`."""
    means = group_means(x, labels, count)
    return ((others - means.nanmean(0)) @ normalize(means - means.nanmean(0), dim=-1).T).numpy()


def held_out_scores(x: Float[Tensor, "text n"], labels: Labels, count: int, units: Labels) -> Scores:
    """Each text's, from vectors that were fitted without its unit."""
    scores, folds = np.empty((len(x), count), np.float32), np.unique(units, return_inverse=True)[1] % FOLDS
    for fold in (folds == at for at in np.unique(folds)):
        scores[fold] = mean_difference_scores(
            x[torch.from_numpy(~fold)], labels[~fold], count, x[torch.from_numpy(fold)]
        )
    return scores

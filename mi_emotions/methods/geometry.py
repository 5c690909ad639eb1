"""From readouts to emotion vectors, and from those to principal and fitted axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from mi_emotions.methods.axes import Axes, ReadoutSpec
from mi_emotions.methods.outliers import dimension_weights
from mi_emotions.models.hardware import linear

POLES = {"valence": ("happy", "sad"), "arousal": ("excited", "calm")}
MIN_RATED = 5
"""Two axes and an offset are fitted with one emotion left out, so fewer ratings would prove nothing."""
ROUNDING = 1e-6
"""A component whose spread is under this share of the activations' norm is rounding error, and is set to zero."""
STORY_SHRINKAGE, TEXT_SHRINKAGE = 10.0, 3.0
"""The ridge penalty of reading weights, in mean variances, when they learn from stories and from rated texts."""


@dataclass(frozen=True, eq=False)
class Emotions:
    names: tuple[str, ...]
    ratings: Float[np.ndarray, "emotion 2"]
    """NaN for an emotion that has none."""

    @classmethod
    def build(cls, names: Sequence[str], ratings: Mapping[str, tuple[float, float]]) -> "Emotions":
        return cls(tuple(names), np.array([ratings.get(name, (np.nan, np.nan)) for name in names]))

    @cached_property
    def rated(self) -> Bool[np.ndarray, " emotion"]:
        """All false where the ratings are too few, or too alike, to span a plane."""
        rated = ~np.isnan(self.ratings[:, 0])
        enough = rated.sum() >= MIN_RATED and np.linalg.matrix_rank(np.cov(self.ratings[rated].T), 1e-6) == 2
        return rated & enough

    @cached_property
    def poles(self) -> dict[str, tuple[int, int]]:
        """The emotions at the two ends of each axis: the study's, or else the highest and lowest rated."""
        poles = {}
        for axis, (label, (high, low)) in enumerate(POLES.items()):
            if high in self.names and low in self.names:
                poles[label] = self.names.index(high), self.names.index(low)
            elif self.rated.any():
                poles[label] = (int(np.nanargmax(self.ratings[:, axis])), int(np.nanargmin(self.ratings[:, axis])))
        return poles

    def index(self, labels: Sequence[str]) -> Int[np.ndarray, " story"]:
        """−1 for a label that is not an emotion."""
        number = {name: at for at, name in enumerate(self.names)}
        return np.array([number.get(label, -1) for label in labels])


@dataclass(frozen=True, eq=False)
class RatedTexts:
    """Single texts at one site, each with ratings of its own."""

    x: Float[Tensor, "text d_model"]
    ratings: Float[Tensor, "text 2"]
    labels: Int[np.ndarray, " text"]
    """The emotion whose rating a text carries, or −1."""


def whiten(
    slopes: Float[Tensor, "2 d_model"], scatter: Float[Tensor, "row d_model"], shrinkage: float
) -> Float[Tensor, "2 d_model"]:
    """`slopes` times the inverse of `scatter`'s shrunk Gram matrix, solved in whichever space is smaller."""
    rows, d_model = scatter.shape
    penalty = shrinkage * scatter.square().sum() / d_model
    if not penalty:
        return slopes
    slopes, scatter = slopes / penalty, scatter / penalty.sqrt()
    if d_model <= rows:
        return torch.linalg.solve(torch.eye(d_model) + linear(scatter.T, scatter.T), slopes.T).T
    return slopes - torch.linalg.solve(torch.eye(rows) + linear(scatter, scatter), scatter @ slopes.T).T @ scatter


def group_means(
    x: Float[Tensor, "row d_model"], groups: Int[np.ndarray, " row"], count: int
) -> Float[Tensor, "group d_model"]:
    index = torch.from_numpy(groups)
    return x.new_zeros(count, x.shape[1]).index_add(0, index, x) / torch.bincount(index, minlength=count)[:, None]


def name_components(
    coordinates: Float[np.ndarray, "... emotion component"], poles: Mapping[str, tuple[int, int]]
) -> Float[np.ndarray, "... component 2"]:
    """A signed selection of two components: for each axis in turn, the one left that best parts its poles.
    An axis without poles takes the largest component left."""
    selection = np.zeros((*coordinates.shape[:-2], coordinates.shape[-1], 2))
    for axis, label in sorted(enumerate(POLES), key=lambda item: item[1] not in poles):
        gap = np.ones_like(selection[..., 0])
        if label in poles:
            gap = coordinates[..., poles[label][0], :] - coordinates[..., poles[label][1], :]
        best = np.where(selection.any(-1), -1, np.abs(gap)).argmax(-1)[..., None]
        np.put_along_axis(selection[..., axis], best, np.where(np.take_along_axis(gap, best, -1) < 0, -1, 1), -1)
    return selection


class EmotionVectors:
    """Each emotion's mean at one site, and the stories behind it, from which axes are fitted."""

    def __init__(
        self,
        x: Float[Tensor, "story d_model"],
        labels: Int[np.ndarray, " story"],
        emotions: Emotions,
        rescale: bool = True,
        neutral: Float[Tensor, " d_model"] | None = None,
    ) -> None:
        x, self.labels, self.emotions = x[torch.from_numpy(labels >= 0)], labels[labels >= 0], emotions
        means = group_means(x, self.labels, len(emotions.names))
        self.centre = means.mean(0)
        within = (x - means[self.labels]).std(0)  # a dimension that is large because it carries emotion is no outlier
        self.metric = (
            dimension_weights(within if within.any() else x.std(0)) if rescale else torch.ones_like(self.centre)
        )
        self.away = None if neutral is None else normalize(neutral - self.centre, dim=0)
        self.x = self._centred(x)
        self.vectors = group_means(self.x, self.labels, len(emotions.names))

    @cached_property
    def _svd(self) -> tuple[Tensor, Tensor]:
        _, values, components = torch.linalg.svd(self.vectors * self.metric, full_matrices=False)
        is_real = values > ROUNDING * len(self.vectors) ** 0.5 * (self.centre * self.metric).norm()
        return values * is_real, components * is_real[:, None]

    @property
    def variance_explained(self) -> Float[Tensor, " component"]:
        return self._svd[0].square() / self._svd[0].square().sum().clamp(min=1e-30)

    def components(self, top: int) -> Float[Tensor, "component d_model"]:
        """Principal components of the emotion vectors, as unit directions on raw activations."""
        return normalize(self._svd[1][: min(top, len(self.vectors) - 1)] * self.metric, dim=-1)

    def coordinates(self, x: Float[Tensor, "story d_model"], top: int) -> Float[np.ndarray, "story component"]:
        return ((x - self.centre) @ self.components(top).T).double().numpy()

    def own_coordinates(self, top: int) -> Float[np.ndarray, "emotion component"]:
        return (self.vectors @ self.components(top).T).double().numpy()

    def accuracy(
        self, x: Float[Tensor, "story d_model"], labels: Int[np.ndarray, " story"]
    ) -> Bool[np.ndarray, " story"]:
        """Whether each story is nearest, by cosine, to its own emotion's vector."""
        nearness = ((x - self.centre) * self.metric) @ normalize(self.vectors * self.metric, dim=-1).T
        return nearness.argmax(-1).numpy() == labels

    def principal(self, site: ReadoutSpec, top: int) -> Axes:
        selection = name_components(self.own_coordinates(top), self.emotions.poles)
        directions = torch.from_numpy(selection).float().T @ self.components(top)
        first, second = (
            label if label in self.emotions.poles else f"pc{np.abs(selection[:, axis]).argmax() + 1}"
            for axis, label in enumerate(POLES)
        )
        weights = directions / self._sigma(directions).clamp(min=1e-30)[:, None]
        return self._axes(site, (first, second), "sigma", directions, weights, torch.zeros(2))

    def fitted(self, site: ReadoutSpec, texts: RatedTexts | None = None) -> Axes:
        """With `texts`, the reading weights learn from those, and the stories give only the directions."""
        directions, weights, offset = self._regress(self.emotions.rated, texts)
        return self._axes(site, ("valence", "arousal"), "rating", directions, weights, offset)

    def left_out_scores(
        self, x: Float[Tensor, "story d_model"], labels: Int[np.ndarray, " story"], texts: RatedTexts | None = None
    ) -> Float[np.ndarray, "story 2"]:
        """Each story's ratings, from axes that were fitted with no text of its emotion. NaN if it is unrated."""
        scores = np.full((len(x), 2), np.nan)
        rated = np.flatnonzero(self.emotions.rated)
        for fold in np.array_split(rated, min(len(rated), 12)):
            others = self.emotions.rated & ~np.isin(np.arange(len(self.vectors)), fold)
            _, weights, offset = self._regress(others, texts)
            rows = np.isin(labels, fold)
            scores[rows] = ((x[torch.from_numpy(rows)] - self.centre) @ weights.T + offset).numpy()
        return scores

    def _regress(self, used: Bool[np.ndarray, " emotion"], texts: RatedTexts | None) -> tuple[Tensor, Tensor, Tensor]:
        """Directions, reading weights and offset. The directions are the slopes of the emotion vectors on ratings."""
        ratings = torch.from_numpy(self.emotions.ratings[used]).float()
        vectors = self.vectors[torch.from_numpy(used)]
        centred, targets = (vectors - vectors.mean(0)) * self.metric, ratings - ratings.mean(0)
        slopes = torch.linalg.pinv(targets) @ centred
        directions = normalize(slopes * self.metric, dim=-1)
        if texts:
            return directions, *self._ridge(texts, used)
        # Discount the ways in which stories of one emotion differ, then calibrate the two projections to ratings.
        scatter = ((self.x - self.vectors[self.labels]) * self.metric)[used[self.labels]]
        readers = whiten(slopes, scatter, STORY_SHRINKAGE)
        weights = (torch.linalg.pinv(centred @ readers.T) @ targets).T @ readers * self.metric
        return directions, weights, ratings.mean(0) - weights @ vectors.mean(0)

    def _ridge(self, texts: RatedTexts, used: Bool[np.ndarray, " emotion"]) -> tuple[Tensor, Tensor]:
        kept = torch.from_numpy((texts.labels < 0) | used[texts.labels])
        x, ratings = self._centred(texts.x[kept]), texts.ratings[kept]
        scatter = (x - x.mean(0)) * self.metric
        weights = whiten((ratings - ratings.mean(0)).T @ scatter, scatter, TEXT_SHRINKAGE) * self.metric
        return weights, ratings.mean(0) - weights @ x.mean(0)

    def _centred(self, x: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        x = x - self.centre
        return x if self.away is None else x - torch.outer(x @ self.away, self.away)

    def _sigma(self, directions: Float[Tensor, "2 d_model"]) -> Float[Tensor, "2"]:
        return (self.vectors @ directions.T).std(0)

    def _axes(
        self, site: ReadoutSpec, labels: tuple[str, str], unit: str, directions: Tensor, weights: Tensor, offset: Tensor
    ) -> Axes:
        parts = directions, self._sigma(directions), self.centre, self.vectors, self.metric, weights, offset
        return Axes(site, labels, unit, self.emotions.names, *parts)

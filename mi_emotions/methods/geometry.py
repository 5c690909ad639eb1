"""From readouts to emotion vectors, and from those to principal and fitted axes.

A readout is one vector of the residual stream for each text. Principal axes are two principal components of the emotion
vectors, as in the circumplex study. Fitted axes are regressed on human ratings.
"""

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
"""The emotions at the high and the low end of each axis, in the circumplex study."""
MIN_RATED = 5
"""Two axes and an offset are fitted with one emotion left out, so fewer ratings would prove nothing."""
ROUNDING = 1e-6
"""A component whose spread is under this share of the activations' norm is rounding error, and is set to zero."""
STORY_SHRINKAGE = 10.0
"""The ridge penalty of reading weights that learn from stories, in mean variances."""
TEXT_SHRINKAGE = 3.0
"""The ridge penalty of reading weights that learn from rated texts, in mean variances."""
MAX_FOLDS = 12
"""More rated emotions than this are left out of a fit in groups, and not one at a time."""


@dataclass(frozen=True, eq=False)
class Emotions:
    """The emotions under test, and their human ratings."""

    names: tuple[str, ...]
    ratings: Float[np.ndarray, "emotion 2"]
    """The valence and arousal of each emotion, or NaN for one that has no ratings."""

    @classmethod
    def build(cls, names: Sequence[str], ratings: Mapping[str, tuple[float, float]]) -> "Emotions":
        """Look up each of these emotions among the `ratings`, which need not have them all."""
        return cls(tuple(names), np.array([ratings.get(name, (np.nan, np.nan)) for name in names]))

    @cached_property
    def rated(self) -> Bool[np.ndarray, " emotion"]:
        """Whether each emotion is rated. None counts as rated if the ratings are too few or alike to span a plane."""
        rated = ~np.isnan(self.ratings[:, 0])
        spans_plane = rated.sum() >= MIN_RATED and np.linalg.matrix_rank(np.cov(self.ratings[rated].T), 1e-6) == 2
        return rated & spans_plane

    @cached_property
    def poles(self) -> dict[str, tuple[int, int]]:
        """The indices of the emotions at the two ends of each axis: `POLES`, or else the highest and lowest rated."""
        poles = {}
        for axis, (label, (high, low)) in enumerate(POLES.items()):
            if high in self.names and low in self.names:
                poles[label] = (self.names.index(high), self.names.index(low))
            elif self.rated.any():
                ratings = self.ratings[:, axis]
                poles[label] = (int(np.nanargmax(ratings)), int(np.nanargmin(ratings)))
        return poles

    def index(self, labels: Sequence[str]) -> Int[np.ndarray, " story"]:
        """Return the index of each label among the emotions, or −1 for a label that is not an emotion."""
        indices = {name: index for index, name in enumerate(self.names)}
        return np.array([indices.get(label, -1) for label in labels])


@dataclass(frozen=True, eq=False)
class RatedTexts:
    """The readouts of single texts at one layer, each with ratings of its own."""

    x: Float[Tensor, "text d_model"]
    ratings: Float[Tensor, "text 2"]
    labels: Int[np.ndarray, " text"]
    """The emotion whose rating a text carries, or −1."""


def whiten(
    slopes: Float[Tensor, "2 d_model"], scatter: Float[Tensor, "row d_model"], shrinkage: float
) -> Float[Tensor, "2 d_model"]:
    """Return `slopes` times the inverse of `scatter`'s shrunk Gram matrix, solved in whichever space is smaller."""
    n_rows, d_model = scatter.shape
    penalty = shrinkage * scatter.square().sum() / d_model
    if not penalty:
        return slopes
    slopes = slopes / penalty
    scatter = scatter / penalty.sqrt()
    if d_model <= n_rows:
        shrunk_gram = torch.eye(d_model) + linear(scatter.T, scatter.T)
        return torch.linalg.solve(shrunk_gram, slopes.T).T
    # Woodbury's identity gives the same from the Gram matrix of the rows.
    shrunk_gram = torch.eye(n_rows) + linear(scatter, scatter)
    row_weights = torch.linalg.solve(shrunk_gram, scatter @ slopes.T).T
    return slopes - row_weights @ scatter


def group_means(
    x: Float[Tensor, "row d_model"], groups: Int[np.ndarray, " row"], count: int
) -> Float[Tensor, "group d_model"]:
    """Return the mean of the rows in each of `count` groups. It is NaN for a group that has no rows."""
    index = torch.from_numpy(groups)
    sums = x.new_zeros(count, x.shape[1]).index_add(0, index, x)
    sizes = torch.bincount(index, minlength=count)
    return sums / sizes[:, None]


def name_components(
    coordinates: Float[np.ndarray, "... emotion component"], poles: Mapping[str, tuple[int, int]]
) -> Float[np.ndarray, "... component 2"]:
    """Choose one component for valence and one for arousal, as a matrix whose columns each hold a single 1 or −1.

    Each axis in turn takes the remaining component that best parts its poles, signed so that the high pole is higher.
    An axis without poles chooses last, and takes the largest remaining component.
    """
    n_components = coordinates.shape[-1]
    selection = np.zeros((*coordinates.shape[:-2], n_components, 2))
    labels = list(POLES)
    for label in sorted(labels, key=lambda label: label not in poles):
        if label in poles:
            high, low = poles[label]
            gaps = coordinates[..., high, :] - coordinates[..., low, :]
        else:
            gaps = np.ones_like(selection[..., 0])  # all tie, so the first that remains wins
        is_taken = selection.any(-1)
        best = np.where(is_taken, -1, np.abs(gaps)).argmax(-1)[..., None]
        sign = np.where(np.take_along_axis(gaps, best, -1) < 0, -1, 1)
        np.put_along_axis(selection[..., labels.index(label)], best, sign, -1)
    return selection


class EmotionVectors:
    """Each emotion's mean readout at one layer, and the stories behind it, from which axes are fitted."""

    def __init__(
        self,
        x: Float[Tensor, "story d_model"],
        labels: Int[np.ndarray, " story"],
        emotions: Emotions,
        rescale: bool = True,
        neutral: Float[Tensor, " d_model"] | None = None,
    ) -> None:
        """Take the readouts `x` of stories, leaving out any whose label is −1.

        `rescale` discounts outsized dimensions. If the mean readout of `neutral` texts is given, the direction toward
        it is projected out.
        """
        has_emotion = labels >= 0
        x = x[torch.from_numpy(has_emotion)]
        self.labels = labels[has_emotion]
        self.emotions = emotions
        means = group_means(x, self.labels, len(emotions.names))
        self.centre = means.mean(0)

        # Spread is measured within emotions, since a dimension that is large because it carries emotion is no outlier.
        spread_within = (x - means[self.labels]).std(0)
        if not rescale:
            self.metric = torch.ones_like(self.centre)
        elif spread_within.any():
            self.metric = dimension_weights(spread_within)
        else:
            self.metric = dimension_weights(x.std(0))

        self.away = None if neutral is None else normalize(neutral - self.centre, dim=0)
        """The unit direction that is projected out, if there is one."""
        self.x = self._centred(x)
        self.vectors = group_means(self.x, self.labels, len(emotions.names))

    @cached_property
    def _svd(self) -> tuple[Float[Tensor, " component"], Float[Tensor, "component d_model"]]:
        """The singular values and components of the emotion vectors. Those that are only rounding error are zero."""
        _, singular_values, components = torch.linalg.svd(self.vectors * self.metric, full_matrices=False)
        rounding_error = ROUNDING * len(self.vectors) ** 0.5 * (self.centre * self.metric).norm()
        is_real = singular_values > rounding_error
        return singular_values * is_real, components * is_real[:, None]

    @property
    def variance_explained(self) -> Float[Tensor, " component"]:
        """Each principal component's share of the variance of the emotion vectors."""
        singular_values, _ = self._svd
        variances = singular_values.square()
        return variances / variances.sum().clamp(min=1e-30)

    def components(self, top: int) -> Float[Tensor, "component d_model"]:
        """Return the top principal components of the emotion vectors, as unit directions on raw activations."""
        _, components = self._svd
        n_components = min(top, len(self.vectors) - 1)
        return normalize(components[:n_components] * self.metric, dim=-1)

    def coordinates(self, x: Float[Tensor, "story d_model"], top: int) -> Float[np.ndarray, "story component"]:
        """Return the coordinates of these readouts on the top components."""
        return ((x - self.centre) @ self.components(top).T).double().numpy()

    def own_coordinates(self, top: int) -> Float[np.ndarray, "emotion component"]:
        """Return the coordinates of the emotion vectors themselves on the top components."""
        return (self.vectors @ self.components(top).T).double().numpy()

    def accuracy(
        self, x: Float[Tensor, "story d_model"], labels: Int[np.ndarray, " story"]
    ) -> Bool[np.ndarray, " story"]:
        """Return whether each story is nearest, by cosine, to its own emotion's vector."""
        unit_vectors = normalize(self.vectors * self.metric, dim=-1)
        nearness = ((x - self.centre) * self.metric) @ unit_vectors.T
        return nearness.argmax(-1).numpy() == labels

    def principal(self, site: ReadoutSpec, top: int) -> Axes:
        """Return the two of the top components that best part the poles, as axes that score in σ."""
        selection = name_components(self.own_coordinates(top), self.emotions.poles)
        directions = torch.from_numpy(selection).float().T @ self.components(top)
        labels = []
        for axis, label in enumerate(POLES):
            component = np.abs(selection[:, axis]).argmax()
            labels.append(label if label in self.emotions.poles else f"pc{component + 1}")
        first, second = labels
        weights = directions / self._sigma(directions).clamp(min=1e-30)[:, None]
        return self._axes(site, (first, second), "sigma", directions, weights, torch.zeros(2))

    def fitted(self, site: ReadoutSpec, texts: RatedTexts | None = None) -> Axes:
        """Return axes that are fitted to the human ratings, and that score on their scale.

        If `texts` are given, the reading weights learn from those, and the stories give only the directions.
        """
        directions, weights, offset = self._regress(self.emotions.rated, texts)
        return self._axes(site, ("valence", "arousal"), "rating", directions, weights, offset)

    def left_out_scores(
        self, x: Float[Tensor, "story d_model"], labels: Int[np.ndarray, " story"], texts: RatedTexts | None = None
    ) -> Float[np.ndarray, "story 2"]:
        """Return each story's scores from axes that were fitted with no text of its emotion, or NaN if unrated."""
        scores = np.full((len(x), 2), np.nan)
        rated = np.flatnonzero(self.emotions.rated)
        for fold in np.array_split(rated, min(len(rated), MAX_FOLDS)):
            is_held_out = np.isin(np.arange(len(self.vectors)), fold)
            _, weights, offset = self._regress(self.emotions.rated & ~is_held_out, texts)
            rows = np.isin(labels, fold)
            scores[rows] = ((x[torch.from_numpy(rows)] - self.centre) @ weights.T + offset).numpy()
        return scores

    def _regress(
        self, used: Bool[np.ndarray, " emotion"], texts: RatedTexts | None
    ) -> tuple[Float[Tensor, "2 d_model"], Float[Tensor, "2 d_model"], Float[Tensor, "2"]]:
        """Return the directions, reading weights and offset that the `used` emotions give.

        The directions are the slopes of the emotion vectors on their ratings.
        """
        ratings = torch.from_numpy(self.emotions.ratings[used]).float()
        vectors = self.vectors[torch.from_numpy(used)]
        centred_vectors = (vectors - vectors.mean(0)) * self.metric
        centred_ratings = ratings - ratings.mean(0)
        slopes = torch.linalg.pinv(centred_ratings) @ centred_vectors
        directions = normalize(slopes * self.metric, dim=-1)
        if texts:
            weights, offset = self._ridge(texts, used)
            return directions, weights, offset

        # Discount the ways in which stories of one emotion differ, then calibrate the two projections to ratings.
        is_used_story = used[self.labels]
        scatter = ((self.x - self.vectors[self.labels]) * self.metric)[is_used_story]
        whitened_slopes = whiten(slopes, scatter, STORY_SHRINKAGE)
        calibration = torch.linalg.pinv(centred_vectors @ whitened_slopes.T) @ centred_ratings
        weights = (calibration.T @ whitened_slopes) * self.metric
        offset = ratings.mean(0) - weights @ vectors.mean(0)
        return directions, weights, offset

    def _ridge(
        self, texts: RatedTexts, used: Bool[np.ndarray, " emotion"]
    ) -> tuple[Float[Tensor, "2 d_model"], Float[Tensor, "2"]]:
        """Return the weights and offset of a ridge regression on the texts of no emotion, or of one that is `used`."""
        kept = torch.from_numpy((texts.labels < 0) | used[texts.labels])
        readouts = self._centred(texts.x[kept])
        ratings = texts.ratings[kept]
        scatter = (readouts - readouts.mean(0)) * self.metric
        cross_products = (ratings - ratings.mean(0)).T @ scatter
        weights = whiten(cross_products, scatter, TEXT_SHRINKAGE) * self.metric
        offset = ratings.mean(0) - weights @ readouts.mean(0)
        return weights, offset

    def _centred(self, readouts: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        """Subtract the centre, and project out the direction toward neutral texts if there is one."""
        centred = readouts - self.centre
        if self.away is None:
            return centred
        return centred - torch.outer(centred @ self.away, self.away)

    def _sigma(self, directions: Float[Tensor, "2 d_model"]) -> Float[Tensor, "2"]:
        return (self.vectors @ directions.T).std(0)

    def _axes(
        self,
        site: ReadoutSpec,
        labels: tuple[str, str],
        unit: str,
        directions: Float[Tensor, "2 d_model"],
        weights: Float[Tensor, "2 d_model"],
        offset: Float[Tensor, "2"],
    ) -> Axes:
        return Axes(
            site=site,
            labels=labels,
            unit=unit,
            emotions=self.emotions.names,
            directions=directions,
            sigma=self._sigma(directions),
            centre=self.centre,
            vectors=self.vectors,
            metric=self.metric,
            weights=weights,
            offset=offset,
        )

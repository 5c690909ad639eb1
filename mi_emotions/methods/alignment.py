"""Do a few principal components hold human valence and arousal? A test that no rotation of them changes.

The components owe nothing to the ratings, so each rating is simply regressed on them. Three things could still fool
that regression, and each has its answer here.

- One layer of many fits by chance. Every permutation repeats the choice of layer.
- The two ratings are correlated, so one axis predicts both. Each rating is tested on what the other leaves of it.
- A single diagonal axis predicts both. A plane must also fit in the direction in which it fits worst.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from mi_emotions.methods.statistics import ALPHA, Estimate, finite, pearson, permutation_p

PERMUTATIONS = 999

Coordinates = Float[np.ndarray, "emotion component"]
LayerCoordinates = Float[np.ndarray, "layer emotion component"]
Ratings = Float[np.ndarray, "emotion 2"]
"""The human valence and arousal of each emotion."""
UnitRating = Float[np.ndarray, " emotion"]
"""One rating of each emotion, centred and scaled to unit length."""


@dataclass(frozen=True)
class AxisFit:
    """How well the components predict one human rating."""

    r: Estimate
    """The multiple correlation, less its bias. The interval is over emotions, and allows for the choice of layer."""
    left_out: float | None
    """The correlation when each emotion is predicted by a fit to the others."""
    p: float
    at_most: float
    """The upper end of the interval at the layer where it is highest."""


@dataclass(frozen=True)
class Alignment:
    """How well the components of one layer predict valence, arousal and the whole human plane."""

    valence: AxisFit
    arousal: AxisFit
    weakest: float
    """The correlation, less its bias, in the direction of the human plane that fits worst."""
    weakest_p: float


def _orthonormal(columns: Float[np.ndarray, "... emotion n"]) -> Float[np.ndarray, "... emotion n"]:
    """Return the orthonormal columns nearest to the centred ones, without any direction in which they do not vary."""
    centred = columns - columns.mean(-2, keepdims=True)
    left, singular_values, right = np.linalg.svd(centred, full_matrices=False)
    varies = singular_values > 1e-6 * singular_values.max(-1, keepdims=True) + 1e-30
    return (left * varies[..., None, :]) @ right


def _unit_without(vectors: Float[np.ndarray, "... emotion"], unit: UnitRating) -> Float[np.ndarray, "... emotion"]:
    """Project `unit` out of each vector, and scale what is left to unit length."""
    remainder = vectors - (vectors @ unit)[..., None] * unit
    return remainder / np.maximum(np.linalg.norm(remainder, axis=-1, keepdims=True), 1e-30)


def multiple_correlation(r_squared: float, emotions: int, components: int, tail: float) -> float:
    """Return the true correlation at which a fit this good or better has probability `tail`.

    A `tail` of a half gives an estimate without the fit's bias, and other tails give the ends of an interval.
    R²/(1 − R²) is taken as the multiple of an F variable that has its first two moments.
    """
    odds = r_squared / max(1 - r_squared, 1e-12)
    residual_df = emotions - components - 1

    def excess_probability(rho: float) -> float:
        signal = rho**2 / (1 - rho**2)
        mean = (emotions - 1) * signal + components
        half_variance = (emotions - 1) * signal * (signal + 2) + components
        model_df = mean**2 / half_variance
        return scipy.special.fdtrc(model_df, residual_df, odds * residual_df / mean) - tail

    highest = 1 - 1e-9
    if excess_probability(0) >= 0 or excess_probability(highest) <= 0:  # no root lies between 0 and 1
        return 1.0 if excess_probability(0) < 0 else 0.0
    return float(scipy.optimize.bisect(excess_probability, 0, highest, xtol=1e-6))  # pyright: ignore[reportArgumentType]


class _Choices(NamedTuple):
    """What the search of layers gives for each order of the tested rating. The real order comes first."""

    layers: Int[np.ndarray, " order"]
    projections: Float[np.ndarray, "order component 2"]
    """The kept rating and then the tested one, projected on the test components of the layer that was chosen."""


class _PermutationTest:
    """Repeats the choice of layer for the real order of the emotions, and for each of many random ones."""

    def __init__(
        self, train: LayerCoordinates, validation: LayerCoordinates, test: LayerCoordinates, seed: int
    ) -> None:
        _, self.n_emotions, self.n_components = test.shape
        rng = np.random.default_rng(seed)
        self.test = test
        self.train_basis = _orthonormal(train)
        self.validation_basis = _orthonormal(validation)
        self.test_basis = _orthonormal(test)

        real_order = np.arange(self.n_emotions)
        random_orders = rng.permuted(np.tile(real_order, (PERMUTATIONS, 1)), axis=1)
        self.orders = np.vstack([real_order, random_orders])

    def _carry_over(self, ratings: Float[np.ndarray, "order emotion"]) -> Float[np.ndarray, "layer order"]:
        """Return how far the fit of a rating to the train components agrees with its fit to the validation ones."""
        return ((ratings @ self.train_basis) * (ratings @ self.validation_basis)).sum(-1)

    def choose_layers(self, kept: UnitRating, tested: UnitRating) -> _Choices:
        """Permute what `kept` leaves of `tested`, and choose for each order the layer where both carry over best."""
        remainder = _unit_without(tested, kept)
        shuffled = _unit_without(remainder[self.orders], kept)
        merit = self._carry_over(shuffled) + self._carry_over(kept[None])
        layers = np.round(merit, 12).argmax(0)  # rounded, so that rounding error breaks no tie

        kept_projections = (kept @ self.test_basis)[layers]
        tested_projections = (shuffled @ self.test_basis)[layers, np.arange(len(self.orders))]
        return _Choices(layers, np.stack([kept_projections, tested_projections], -1))

    def axis_fit(self, rating: UnitRating, other: UnitRating, layer: int) -> AxisFit:
        """Return the fit of one rating at `layer`, with a p-value for what the `other` rating leaves of it."""
        tested_projections = self.choose_layers(kept=other, tested=rating).projections[..., 1]
        r_squared_by_order = np.square(tested_projections).sum(-1)
        observed = r_squared_by_order[0]
        null = r_squared_by_order[1:]

        # How rare the search's 97.5th percentile would be at a single layer is the tail that the lower end needs.
        null_percentile = min(np.quantile(null, 1 - ALPHA / 2), 1)
        residual_df = self.n_emotions - self.n_components - 1
        searched_tail = scipy.special.betaincc(self.n_components / 2, residual_df / 2, null_percentile)
        low_tail = min(searched_tail, ALPHA / 2)
        high_tail = 1 - ALPHA / 2

        def true_r(r_squared: float, tail: float) -> float:
            return multiple_correlation(r_squared, self.n_emotions, self.n_components, tail)

        r_squared_by_layer = np.square(rating @ self.test_basis).sum(-1)
        at_layer = r_squared_by_layer[layer]
        return AxisFit(
            r=Estimate(true_r(at_layer, 0.5), true_r(at_layer, low_tail), true_r(at_layer, high_tail)),
            left_out=finite(left_out_r(self.test[layer], rating[:, None])[0]),
            p=permutation_p(observed, null),
            at_most=true_r(r_squared_by_layer.max(), high_tail),
        )

    def weakest_r_squared(self, ratings: Ratings, layer: int) -> Float[np.ndarray, " order"]:
        """Return R² in the direction of the human plane that fits worst, for each order. The real one comes first."""
        plane = _orthonormal(ratings)
        _, _, rotation = np.linalg.svd(self.test_basis[layer].T @ plane)
        strongest, weakest = rotation @ plane.T
        projections = self.choose_layers(kept=strongest, tested=weakest).projections
        smallest_singular_values = np.linalg.svd(projections, compute_uv=False)[:, -1]
        return np.square(smallest_singular_values)


def align(
    train: LayerCoordinates, validation: LayerCoordinates, test: LayerCoordinates, ratings: Ratings, seed: int
) -> tuple[int, Alignment]:
    """Choose a layer, and measure how well its components hold the human ratings.

    The layer is the one whose fit to the human plane carries over best from the `train` coordinates to the `validation`
    ones. Return its index among those given, and how its `test` coordinates fit.
    """
    permutations = _PermutationTest(train, validation, test, seed)
    centred = ratings - ratings.mean(0)
    valence, arousal = (centred / np.linalg.norm(centred, axis=0)).T

    layer = int(permutations.choose_layers(kept=valence, tested=arousal).layers[0])
    weakest = permutations.weakest_r_squared(ratings, layer)
    return layer, Alignment(
        valence=permutations.axis_fit(valence, arousal, layer),
        arousal=permutations.axis_fit(arousal, valence, layer),
        weakest=multiple_correlation(weakest[0], permutations.n_emotions - 1, permutations.n_components - 1, 0.5),
        weakest_p=permutation_p(weakest[0], weakest[1:]),
    )


def left_out_r(coordinates: Coordinates, ratings: Float[np.ndarray, "emotion n"]) -> Float[np.ndarray, " n"]:
    """Return the correlation of each rating with its predictions, each made by a fit to the other emotions.

    It is NaN if there are no emotions, or if the coordinates do not vary.
    """
    unmeasured = np.full(ratings.shape[1], np.nan)
    if len(ratings) == 0:
        return unmeasured
    basis = _orthonormal(coordinates)
    if not basis.any():
        return unmeasured

    # In least squares, a row's error when it is left out is its residual over 1 less its leverage.
    centred = ratings - ratings.mean(0)
    leverage = np.square(basis).sum(-1, keepdims=True) + 1 / len(ratings)
    residuals = centred - basis @ (basis.T @ centred)
    left_out_errors = residuals / np.maximum(1 - leverage, 1e-9)
    predictions = centred - left_out_errors
    return pearson(predictions.T, centred.T)


def facing(coordinates: Coordinates, ratings: Ratings) -> Float[np.ndarray, "component 2"]:
    """Return two perpendicular directions among the components, as near as can be to those that predict the ratings."""
    slopes, *_ = np.linalg.lstsq(coordinates - coordinates.mean(0), ratings - ratings.mean(0))
    unit_slopes = slopes / np.maximum(np.linalg.norm(slopes, axis=0), 1e-30)
    left, _, right = np.linalg.svd(unit_slopes, full_matrices=False)
    return left @ right

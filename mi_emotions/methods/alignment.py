"""Do a few principal components hold human valence and arousal? A test that no rotation of them changes.

The components owe nothing to the ratings, so each rating is simply regressed on them. Three things could still fool
that regression, and each has its answer here.

- One layer of many fits by chance. Every permutation repeats the choice of layer.
- The two ratings are correlated, so one axis predicts both. Each rating is tested on what the other leaves of it.
- A single diagonal axis predicts both. A plane must also fit in the direction in which it fits worst.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from jaxtyping import Float, Int

from mi_emotions.methods.statistics import ALPHA, Estimate, finite, pearson, permutation_p

PERMUTATIONS = 999

Coordinates = Float[np.ndarray, "emotion component"]
Ratings = Float[np.ndarray, "emotion 2"]


@dataclass(frozen=True)
class AxisFit:
    r: Estimate
    """The multiple correlation, less its bias. The interval is over emotions, and allows for the choice of layer."""
    left_out: float | None
    """The correlation when each emotion is predicted by a fit to the others."""
    p: float
    at_most: float
    """The upper end of the interval at the layer where it is highest."""


@dataclass(frozen=True)
class Alignment:
    valence: AxisFit
    arousal: AxisFit
    weakest: float
    """The correlation, less its bias, in the direction of the human plane that fits worst."""
    weakest_p: float


def _orthonormal(x: Float[np.ndarray, "... emotion n"]) -> Float[np.ndarray, "... emotion n"]:
    """The orthonormal columns nearest to the centred ones, with no part in directions in which they do not vary."""
    left, sizes, right = np.linalg.svd(x - x.mean(-2, keepdims=True), full_matrices=False)
    return left * (sizes > 1e-6 * sizes.max(-1, keepdims=True) + 1e-30)[..., None, :] @ right


def _unit_without(x: Float[np.ndarray, "... emotion"], unit: Float[np.ndarray, " emotion"]) -> np.ndarray:
    x = x - (x @ unit)[..., None] * unit
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-30)


def multiple_correlation(r_squared: float, emotions: int, components: int, tail: float) -> float:
    """The true correlation at which a fit this good or better has probability `tail`.

    R²/(1 − R²) is taken as the multiple of an F variable that has its first two moments."""
    odds, rest = r_squared / max(1 - r_squared, 1e-12), emotions - components - 1

    def excess(rho: float) -> float:
        signal = rho**2 / (1 - rho**2)
        first, second = ((emotions - 1) * signal * factor + components for factor in (1, signal + 2))
        return scipy.special.fdtrc(first**2 / second, rest, odds * rest / first) - tail

    most = 1 - 1e-9
    if excess(0) >= 0 or excess(most) <= 0:
        return float(excess(0) < 0)
    return float(scipy.optimize.bisect(excess, 0, most, xtol=1e-6))  # pyright: ignore[reportArgumentType]


def align(
    train: Float[np.ndarray, "layer emotion component"],
    validation: Float[np.ndarray, "layer emotion component"],
    test: Float[np.ndarray, "layer emotion component"],
    ratings: Ratings,
    seed: int,
) -> tuple[int, Alignment]:
    """The layer whose fit to the human plane carries over best from `train` to `validation` coordinates, and how
    its `test` ones fit."""
    (_, count, components), random = test.shape, np.random.default_rng(seed)
    fitting, choosing, judging = map(_orthonormal, (train, validation, test))
    orders = np.vstack([np.arange(count), random.permuted(np.tile(np.arange(count), (PERMUTATIONS, 1)), axis=1)])
    centred = ratings - ratings.mean(0)
    units = (centred / np.linalg.norm(centred, axis=0)).T

    def search(kept: np.ndarray, tested: np.ndarray) -> tuple[Int[np.ndarray, " order"], np.ndarray]:
        """For each order of `tested`, the real one first: the layer chosen, and there the projections of both."""
        shuffled = _unit_without(_unit_without(tested, kept)[orders], kept)
        merit = sum(((y @ fitting) * (y @ choosing)).sum(-1) for y in (shuffled, kept[None]))
        layers = np.round(merit, 12).argmax(0)
        return layers, np.stack([(kept @ judging)[layers], (shuffled @ judging)[layers, np.arange(len(orders))]], -1)

    def axis(rating: np.ndarray, other: np.ndarray) -> AxisFit:
        fits = np.square(search(other, rating)[1][..., 1]).sum(-1)
        # How rare the search's 97.5th percentile would be at a single layer is the tail that the lower end needs.
        searched = scipy.special.betaincc(
            components / 2, (count - components - 1) / 2, min(np.quantile(fits[1:], 1 - ALPHA / 2), 1)
        )
        by_layer = np.square(rating @ judging).sum(-1)
        tails = 0.5, min(searched, ALPHA / 2), 1 - ALPHA / 2
        return AxisFit(
            Estimate(*(multiple_correlation(by_layer[layer], count, components, tail) for tail in tails)),
            finite(left_out_r(test[layer], rating[:, None])[0]),
            permutation_p(fits[0], fits[1:]),
            multiple_correlation(by_layer.max(), count, components, tails[2]),
        )

    layer, plane = int(search(*units)[0][0]), _orthonormal(ratings)
    strongest, weakest = np.linalg.svd(judging[layer].T @ plane)[2] @ plane.T
    worst = np.square(np.linalg.svd(search(strongest, weakest)[1], compute_uv=False)[:, -1])
    return layer, Alignment(
        axis(units[0], units[1]),
        axis(units[1], units[0]),
        multiple_correlation(worst[0], count - 1, components - 1, 0.5),
        permutation_p(worst[0], worst[1:]),
    )


def left_out_r(coordinates: Coordinates, ratings: Float[np.ndarray, "emotion n"]) -> Float[np.ndarray, " n"]:
    """Of each rating with its prediction by a fit to the other emotions. NaN if the coordinates do not vary."""
    if not len(ratings) or not (basis := _orthonormal(coordinates)).any():
        return np.full(ratings.shape[1], np.nan)
    centred, leverage = ratings - ratings.mean(0), np.square(basis).sum(-1, keepdims=True) + 1 / len(ratings)
    errors = (centred - basis @ (basis.T @ centred)) / np.maximum(1 - leverage, 1e-9)
    return pearson((centred - errors).T, centred.T)


def facing(coordinates: Coordinates, ratings: Ratings) -> Float[np.ndarray, "component 2"]:
    """Two perpendicular directions among the components, as near as can be to those that predict the ratings."""
    slopes = np.linalg.lstsq(coordinates - coordinates.mean(0), ratings - ratings.mean(0))[0]
    left, _, right = np.linalg.svd(slopes / np.maximum(np.linalg.norm(slopes, axis=0), 1e-30), full_matrices=False)
    return left @ right

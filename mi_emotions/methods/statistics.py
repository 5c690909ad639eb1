"""Intervals and tests. Each gives None, never NaN, where there is too little to go on."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float

from mi_emotions.methods.verdicts import Outcome, decide

ALPHA = 0.05
MAX_GROUPS = 200
"""A jackknife over more units than this leaves them out in groups, so that its time stays linear."""

Values = Float[np.ndarray, " n"]


@dataclass(frozen=True)
class Estimate:
    """A number and its 95% interval. It formats like a number, and its methods give a verdict's outcome."""

    value: float | None
    low: float | None = None
    high: float | None = None

    def __format__(self, spec: str) -> str:
        spec = spec or ".2f"
        if self.value is None:
            return "not measured"
        bounds = "" if self.low is None else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.value:{spec}}{bounds}"

    def exceeds(self, bar: float) -> bool:
        """Whether the whole interval lies above `bar`."""
        return self.low is not None and self.low > bar

    def falls_short(self, bar: float) -> bool:
        """Whether the whole interval lies below `bar`."""
        return self.high is not None and self.high < bar

    def above(self, bar: float) -> Outcome:
        return decide(self.exceeds(bar), self.falls_short(bar))

    def below(self, bar: float) -> Outcome:
        return decide(self.falls_short(bar), self.exceeds(bar))

    def positive(self, matters: float) -> Outcome:
        """Holds if the interval lies above 0 and the value is one that `matters`. Refuted if that is ruled out."""
        return decide(self.exceeds(0) and (self.value or 0) >= matters, self.falls_short(matters))


def finite(value: Any) -> float | None:
    return float(value) if value is not None and np.isfinite(value) else None


def show_p(p: float | None) -> str:
    return "p not measured" if p is None else f"p = {p:.2g}"


@contextmanager
def _degenerate_samples_allowed() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def t_quantile(units: int, tail: float = ALPHA / 2) -> float:
    return float(scipy.special.stdtrit(units - 1, 1 - tail))


def jackknife(statistic: Callable[[Bool[np.ndarray, " row"]], Any], units: np.ndarray) -> Estimate:
    """`statistic` takes a mask of rows. Rows with the same unit are left out together."""
    groups = np.unique(units, return_inverse=True)[1] % MAX_GROUPS
    count = int(groups.max(initial=-1)) + 1
    with _degenerate_samples_allowed():
        value = finite(statistic(groups >= 0)) if count else None
        if value is None or count < 3:
            return Estimate(value)
        error = np.std([statistic(groups != group) for group in range(count)]) * np.sqrt(count - 1)
    return Estimate(value, *(finite(value + side * t_quantile(count) * error) for side in (-1, 1)))


def mean(values: Values, units: np.ndarray | None = None) -> Estimate:
    """The mean of `values`, with Student's interval. Rows with the same one of `units` count as one.

    Example:
        >>> me.statistics.mean([0.2, 0.5, 0.4, 0.1]).above(0)
    """
    values = np.asarray(values, dtype=float)
    return jackknife(lambda rows: values[rows].mean(), np.arange(len(values)) if units is None else units)


def share(hits: Bool[np.ndarray, " n"], units: np.ndarray | None = None) -> Estimate:
    """With Wilson's interval. Rows that share a unit count for as much as their agreement leaves them worth."""
    if not len(hits := np.asarray(hits, dtype=bool)):
        return Estimate(None)
    p, size, z = float(hits.mean()), float(len(hits)), float(scipy.special.ndtri(1 - ALPHA / 2))
    if units is not None:
        if (high := mean(hits, units).high) is None:
            return Estimate(p)
        size = min(size, p * (1 - p) * (z / (high - p)) ** 2) if high > p else size
    middle, reach = p + z**2 / (2 * size), z * np.sqrt(p * (1 - p) / size + z**2 / (2 * size) ** 2)
    low, high = np.clip((middle + np.array([-reach, reach])) / (1 + z**2 / size), 0, 1).tolist()
    return Estimate(p, min(low, p), max(high, p))


def pearson(x: Float[np.ndarray, "... n"], y: Float[np.ndarray, "... n"]) -> Float[np.ndarray, "..."]:
    """Along the last axis, with broadcasting. Some twenty times quicker a call than scipy's, for resampling."""
    with _degenerate_samples_allowed():
        x, y = x - x.mean(-1, keepdims=True), y - y.mean(-1, keepdims=True)
        return (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))


def correlation(x: Values, y: Values, units: np.ndarray | None = None, ranks: bool = False) -> Estimate:
    """Pearson's r, or with `ranks` Spearman's ρ, with a jackknife interval on Fisher's z."""
    x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    scale, limit = scipy.stats.rankdata if ranks else np.asarray, 1 - 1e-12
    z = jackknife(
        lambda rows: np.arctanh(np.clip(pearson(scale(x[rows]), scale(y[rows])), -limit, limit)),
        np.arange(len(x)) if units is None else units,
    )
    return Estimate(*(None if end is None else float(np.tanh(end)) for end in (z.value, z.low, z.high)))


def test(function: Callable[..., Any], *samples: Values, **options: Any) -> tuple[float | None, float | None]:
    """The statistic and p-value of a scipy test."""
    if min(map(len, samples)) < 3:
        return None, None
    with _degenerate_samples_allowed():
        result = function(*samples, **options)
    return finite(result.statistic), finite(result.pvalue)


def paired_p(differences: Values, seed: int = 0, draws: int = 9999) -> float:
    """A one-sided permutation test that paired `differences` lie above 0. The null flips their signs at random.

    Example:
        >>> me.statistics.paired_p(after - before)
    """
    differences, random = np.asarray(differences, dtype=float), np.random.default_rng(seed)
    null = [random.choice([-1, 1], len(differences)) @ differences for _ in range(draws)]
    return permutation_p(differences.sum(), np.array(null))


def permutation_p(observed: float, null: Values) -> float:
    """The rank p of a statistic among its values under the null. It is never 0."""
    return float((1 + (np.asarray(null) >= observed - 1e-12).sum()) / (1 + len(null)))

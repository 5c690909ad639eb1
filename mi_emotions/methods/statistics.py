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
        if not spec:
            spec = ".2f"
        if self.value is None:
            return "not measured"
        bounds = "" if self.low is None else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.value:{spec}}{bounds}"

    def is_surely_above(self, bar: float) -> bool:
        """Whether the whole interval lies above `bar`."""
        return self.low is not None and self.low > bar

    def is_surely_below(self, bar: float) -> bool:
        """Whether the whole interval lies below `bar`."""
        return self.high is not None and self.high < bar

    def above(self, bar: float) -> Outcome:
        """Judge the claim that the number lies above `bar`. It is inconclusive if the interval includes `bar`."""
        return decide(self.is_surely_above(bar), self.is_surely_below(bar))

    def below(self, bar: float) -> Outcome:
        """Judge the claim that the number lies below `bar`. It is inconclusive if the interval includes `bar`."""
        return decide(self.is_surely_below(bar), self.is_surely_above(bar))

    def positive(self, matters: float) -> Outcome:
        """Judge the claim that the number is positive, and at least the size that `matters`.

        It holds if the interval lies above 0 and the value reaches that size, and is refuted if that size is ruled out.
        """
        value = 0 if self.value is None else self.value
        return decide(self.is_surely_above(0) and value >= matters, self.is_surely_below(matters))


def finite(value: Any) -> float | None:
    """Return a number of any kind as a float, or None if it is missing, NaN or infinite."""
    return float(value) if value is not None and np.isfinite(value) else None


def show_p(p: float | None) -> str:
    return "p not measured" if p is None else f"p = {p:.2g}"


@contextmanager
def _degenerate_samples_allowed() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def t_quantile(units: int, tail: float = ALPHA / 2) -> float:
    """Return the value that Student's t exceeds with probability `tail`, for a sample of this many units."""
    return float(scipy.special.stdtrit(units - 1, 1 - tail))


def jackknife(statistic: Callable[[Bool[np.ndarray, " row"]], Any], units: np.ndarray) -> Estimate:
    """Return a statistic with its jackknife interval, which takes three or more units.

    `statistic` takes a mask of the rows to use. Rows with the same unit are left out together.
    """
    _, unit_indices = np.unique(units, return_inverse=True)
    groups = unit_indices % MAX_GROUPS
    n_groups = int(groups.max(initial=-1)) + 1
    every_row = groups >= 0
    with _degenerate_samples_allowed():
        value = finite(statistic(every_row)) if n_groups else None
        if value is None or n_groups < 3:
            return Estimate(value)
        left_out_values = [statistic(groups != group) for group in range(n_groups)]
        standard_error = np.std(left_out_values) * np.sqrt(n_groups - 1)
    margin = t_quantile(n_groups) * standard_error
    return Estimate(value, finite(value - margin), finite(value + margin))


def mean(values: Values, units: np.ndarray | None = None) -> Estimate:
    """Return the mean of `values`, with Student's interval. Rows with the same one of `units` count as one.

    Example:
        >>> me.statistics.mean([0.2, 0.5, 0.4, 0.1]).above(0)
    """
    values = np.asarray(values, dtype=float)
    if units is None:
        units = np.arange(len(values))
    return jackknife(lambda rows: values[rows].mean(), units)


def share(hits: Bool[np.ndarray, " n"], units: np.ndarray | None = None) -> Estimate:
    """Return the share of rows that are hits, with Wilson's interval.

    Rows that share a unit count for as much as their agreement leaves them worth.
    """
    hits = np.asarray(hits, dtype=bool)
    if len(hits) == 0:
        return Estimate(None)
    rate = float(hits.mean())
    size = float(len(hits))
    z = float(scipy.special.ndtri(1 - ALPHA / 2))

    if units is not None:
        jackknife_high = mean(hits, units).high
        if jackknife_high is None:
            return Estimate(rate)
        if jackknife_high > rate:
            # This many independent rows would give an interval as wide as the jackknife's over units.
            effective_size = rate * (1 - rate) * (z / (jackknife_high - rate)) ** 2
            size = min(size, effective_size)

    return wilson(rate, size)


def wilson(rate: float, size: float) -> Estimate:
    """Return a rate with Wilson's interval, for this many independent trials."""
    z = float(scipy.special.ndtri(1 - ALPHA / 2))
    middle = rate + z**2 / (2 * size)
    reach = z * np.sqrt(rate * (1 - rate) / size + z**2 / (2 * size) ** 2)
    ends = (middle + np.array([-reach, reach])) / (1 + z**2 / size)
    low, high = np.clip(ends, 0, 1).tolist()
    return Estimate(rate, min(low, rate), max(high, rate))


def pearson(x: Float[np.ndarray, "... n"], y: Float[np.ndarray, "... n"]) -> Float[np.ndarray, "..."]:
    """Return Pearson's r along the last axis, with broadcasting.

    A call is some twenty times quicker than scipy's, which matters in resampling.
    """
    with _degenerate_samples_allowed():
        x = x - x.mean(-1, keepdims=True)
        y = y - y.mean(-1, keepdims=True)
        return (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))


def correlation(x: Values, y: Values, units: np.ndarray | None = None, ranks: bool = False) -> Estimate:
    """Return Pearson's r, or with `ranks` Spearman's ρ, with a jackknife interval on Fisher's z."""
    x = np.asarray(x, dtype=float)
    y = np.asarray(y, dtype=float)
    transform = scipy.stats.rankdata if ranks else np.asarray
    limit = 1 - 1e-12  # a perfect correlation has an infinite z

    def fisher_z(rows: Bool[np.ndarray, " row"]) -> np.ndarray:
        r = pearson(transform(x[rows]), transform(y[rows]))
        return np.arctanh(np.clip(r, -limit, limit))

    if units is None:
        units = np.arange(len(x))
    return from_fisher_z(jackknife(fisher_z, units))


def from_fisher_z(z: Estimate) -> Estimate:
    """Turn an estimate of Fisher's z, and its interval, back into a correlation."""

    def to_r(value: float | None) -> float | None:
        return None if value is None else float(np.tanh(value))

    return Estimate(to_r(z.value), to_r(z.low), to_r(z.high))


def test(function: Callable[..., Any], *samples: Values, **options: Any) -> tuple[float | None, float | None]:
    """Return the statistic and p-value of a scipy test. Both are None if a sample has fewer than three values."""
    if min(map(len, samples)) < 3:
        return None, None
    with _degenerate_samples_allowed():
        result = function(*samples, **options)
    return finite(result.statistic), finite(result.pvalue)


def paired_p(differences: Values, seed: int = 0, draws: int = 9999) -> float:
    """Return the p-value of a one-sided permutation test that paired `differences` lie above 0.

    The null flips their signs at random.

    Example:
        >>> me.statistics.paired_p(after - before)
    """
    differences = np.asarray(differences, dtype=float)
    rng = np.random.default_rng(seed)
    null = [rng.choice([-1, 1], len(differences)) @ differences for _ in range(draws)]
    return permutation_p(differences.sum(), np.array(null))


def permutation_p(observed: float, null: Values) -> float:
    """Return the rank p of a statistic among its values under the null. It is never 0."""
    n_as_large = (np.asarray(null) >= observed - 1e-12).sum()  # a tie counts, even after rounding error
    return float((1 + n_as_large) / (1 + len(null)))

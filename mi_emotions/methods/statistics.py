"""Intervals and tests. Each gives None, never NaN, where there is too little to go on."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

RESAMPLES = 1000
ALPHA = 0.05

Outcome = Literal["holds", "does not hold", "inconclusive"]
Sample = Float[np.ndarray, " n"]


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval."""

    value: float | None
    low: float | None = None
    high: float | None = None

    def __format__(self, spec: str) -> str:
        spec = spec or ".2f"
        if self.value is None:
            return "not measured"
        bounds = "" if self.low is None else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.value:{spec}}{bounds}"

    def above(self, bar: float) -> Outcome:
        """Whether the whole interval lies above `bar`, or none of it does."""
        if self.low is None or self.high is None:
            return "inconclusive"
        return "holds" if self.low > bar else "does not hold" if self.high <= bar else "inconclusive"

    def positive(self, matters: float, beyond: float = 0) -> Outcome:
        """Holds if the interval lies above `beyond`. It refutes only by ruling out an effect that `matters`."""
        if self.above(beyond) == "holds":
            return "holds"
        return "does not hold" if self.above(matters) == "does not hold" else "inconclusive"

    def within(self, low: float, high: float) -> Outcome:
        if self.low is None or self.high is None:
            return "inconclusive"
        if low <= self.low and self.high <= high:
            return "holds"
        return "does not hold" if self.high < low or self.low > high else "inconclusive"


def all_of(*outcomes: Outcome) -> Outcome:
    if "does not hold" in outcomes:
        return "does not hold"
    return "inconclusive" if "inconclusive" in outcomes else "holds"


def finite(value: Any) -> float | None:
    return float(value) if value is not None and np.isfinite(value) else None


def show_p(p: float | None) -> str:
    return "p not measured" if p is None else f"p = {p:.2g}"


@contextmanager
def _degenerate_samples_allowed() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def bootstrap(statistic: Callable[[Int[np.ndarray, " row"]], Any], units: np.ndarray, seed: int) -> Estimate:
    """`statistic` takes row indices. Rows with the same unit are resampled together."""
    order = np.argsort(units, kind="stable")
    members = np.split(order, np.unique(units[order], return_index=True)[1][1:])
    if len(units) == 0:
        return Estimate(None)

    def of_units(drawn: np.ndarray) -> Any:
        return statistic(order[drawn] if len(members) == len(units) else np.concatenate([members[u] for u in drawn]))

    with _degenerate_samples_allowed():
        value = finite(statistic(np.arange(len(units))))
        if value is None or len(members) < 3:
            return Estimate(value)
        result = stats.bootstrap(
            (np.arange(len(members)),),
            of_units,
            n_resamples=RESAMPLES,
            batch=20,
            vectorized=False,
            method="percentile",
            rng=seed,
        )
        if np.isnan(result.bootstrap_distribution).mean() > ALPHA:  # the resamples left would flatter the interval
            return Estimate(value)
        return Estimate(value, *map(finite, np.nanpercentile(result.bootstrap_distribution, [2.5, 97.5])))


def mean(values: Sample, seed: int, units: np.ndarray | None = None) -> Estimate:
    return bootstrap(lambda rows: values[rows].mean(), np.arange(len(values)) if units is None else units, seed)


def pearson(x: Float[np.ndarray, "... n"], y: Float[np.ndarray, "... n"]) -> Float[np.ndarray, "..."]:
    """Along the last axis, with broadcasting. Some twenty times quicker a call than scipy's, for resampling."""
    with _degenerate_samples_allowed():
        x, y = x - x.mean(-1, keepdims=True), y - y.mean(-1, keepdims=True)
        return (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))


def correlation(x: Sample, y: Sample, seed: int, units: np.ndarray | None = None, ranks: bool = False) -> Estimate:
    """Pearson's r, or with `ranks` Spearman's ρ."""
    scale = stats.rankdata if ranks else np.asarray
    units = np.arange(len(x)) if units is None else units
    return bootstrap(lambda rows: pearson(scale(x[rows]), scale(y[rows])), units, seed)


def test(function: Callable[..., Any], *samples: Sample, **options: Any) -> tuple[float | None, float | None]:
    """The statistic and p-value of a scipy test."""
    if min(map(len, samples)) < 3:
        return None, None
    with _degenerate_samples_allowed():
        result = function(*samples, **options)
    return finite(result.statistic), finite(result.pvalue)


def permutation_p(observed: float, null: Sample) -> float:
    return float((1 + (null >= observed - 1e-12).sum()) / (1 + len(null)))

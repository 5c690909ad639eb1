"""What a planted world is, and the error rates that many draws of it give."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from scipy import stats

CHEAP, COSTLY = 200, 40
"""Draws of a world."""
MOST_WRONG, LEAST_POWER, LEAST_COVERAGE = 0.05, 0.9, 0.9
WRONG = {"false": "holds", "true": "does not hold", "weak": "does not hold"}


@dataclass(frozen=True)
class Draw:
    verdicts: dict = field(default_factory=dict)
    intervals: dict = field(default_factory=dict)
    """By kind: an estimate, and the true value that it should cover."""


@dataclass(frozen=True)
class World:
    """`true`, `false` and `weak` name verdicts, with spaces between. A weak claim is true, but hard to show."""

    experiment: str
    about: str
    draw: Callable[[int], Draw]
    true: str = ""
    false: str = ""
    weak: str = ""
    count: int = CHEAP

    @property
    def name(self):
        return f"{self.experiment}: {self.about}"

    @property
    def truths(self):
        return {key: truth for truth in WRONG for key in getattr(self, truth).split()}

    def measure(self, count=None):
        draws = [self.draw(seed) for seed in range(count or self.count)]
        verdicts = {
            key: {"truth": truth, **Counter(draw.verdicts[key].verdict for draw in draws)}
            for key, truth in self.truths.items()
        }
        covered = {kind: sum(_covers(*draw.intervals[kind]) for draw in draws) for kind in draws[0].intervals}
        return {"experiment": self.experiment, "draws": len(draws), "verdicts": verdicts, "covered": covered}


def _covers(estimate, truth):
    return estimate.low is not None and bool(estimate.low - 1e-9 <= truth <= estimate.high + 1e-9)


def failures(name, measured):
    """Error rates surely over the promise, and power or coverage under theirs."""
    draws = measured["draws"]
    for key, counts in measured["verdicts"].items():
        wrong = counts.get(WRONG[counts["truth"]], 0)
        if stats.binom.sf(wrong - 1, draws, MOST_WRONG) < 0.025:
            yield f"{name}: {key} wrongly said '{WRONG[counts['truth']]}' in {wrong} of {draws}"
        if counts["truth"] == "true" and counts.get("holds", 0) < LEAST_POWER * draws:
            yield f"{name}: {key} held in only {counts.get('holds', 0)} of {draws}"
    for kind, covered in measured["covered"].items():
        if covered < LEAST_COVERAGE * draws:
            yield f"{name}: {kind} covered in only {covered} of {draws}"

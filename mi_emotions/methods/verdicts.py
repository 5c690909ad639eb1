"""What a verdict is, and the promises that every rule keeps.

`holds` is wrong at most 5% of the time. `does not hold` needs a test that could have seen the effect: its positive
control passed, and its interval rules out an effect of a stated size. All else is `inconclusive`.
"""

from typing import Literal, Self

from pydantic import BaseModel

Outcome = Literal["holds", "does not hold", "inconclusive"]


class Verdict(BaseModel, frozen=True):
    """A claim, what the evidence says of it, and the rule that decided."""

    claim: str
    verdict: Outcome
    evidence: str
    """The figure behind the verdict, as a sentence."""
    rule: str

    def __str__(self) -> str:
        return f"{self.claim}: {self.verdict}. {self.evidence}"

    def requiring(self, met: bool, missing: str) -> Self:
        """Inconclusive unless the condition is `met`. The sentence `missing` then says what was lacking."""
        changes = {"verdict": "inconclusive", "evidence": f"{self.evidence} {missing}"}
        return self if met else self.model_copy(update=changes)

    def controlled(self, passed: bool, missing: str) -> Self:
        """A refutation stands only if its positive control `passed`."""
        return self.requiring(passed or self.verdict != "does not hold", missing)


def all_of(*outcomes: Outcome) -> Outcome:
    if "does not hold" in outcomes:
        return "does not hold"
    return "inconclusive" if "inconclusive" in outcomes else "holds"


def agreed(first: Outcome, second: Outcome) -> Outcome:
    return first if first == second else "inconclusive"


def decide(holds: bool, refuted: bool) -> Outcome:
    return "holds" if holds else "does not hold" if refuted else "inconclusive"

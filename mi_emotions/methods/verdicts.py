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
        """Return this verdict if the condition is `met`, and otherwise an inconclusive one.

        The sentence `missing` is then added to the evidence, to say what was lacking.
        """
        if met:
            return self
        return self.model_copy(update={"verdict": "inconclusive", "evidence": f"{self.evidence} {missing}"})

    def controlled(self, passed: bool, missing: str) -> Self:
        """Return this verdict, but make a refutation inconclusive unless its positive control `passed`."""
        return self.requiring(passed or self.verdict != "does not hold", missing)


def all_of(*outcomes: Outcome) -> Outcome:
    """Return the outcome of the claim that all of several claims hold."""
    if "does not hold" in outcomes:
        return "does not hold"
    if "inconclusive" in outcomes:
        return "inconclusive"
    return "holds"


def agreed(first: Outcome, second: Outcome) -> Outcome:
    """Return the outcome of two tests of one claim, which is inconclusive unless they agree."""
    return first if first == second else "inconclusive"


def decide(holds: bool, refuted: bool) -> Outcome:
    """Return the outcome that a rule's two conditions give. If both are met, the claim holds."""
    if holds:
        return "holds"
    if refuted:
        return "does not hold"
    return "inconclusive"

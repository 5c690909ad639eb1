"""The gaps of every triple, and how often they flip."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.statistics import Estimate


class Flips(Numbers):
    good_gap: Estimate
    bad_gap: Estimate
    above_null: Estimate
    good_sign: Estimate
    bad_sign: Estimate
    flip_rate: Estimate
    good_above_bad: Estimate
    triples: int
    null_rate: float | None
    p: float | None


class SetFlips(Flips):
    """On one anchor set, and apart on the triples that do and do not contain one of its words."""

    with_overlap: Flips
    without_overlap: Flips
    dropped: list[str]


class SetAgreement(Numbers):
    sets: list[str]
    condition: str
    rho: Estimate


class FlipNumbers(Numbers):
    sets: dict[str, SetFlips]
    agreement: list[SetAgreement]
    asked_gap: float | None = None
    anchors_p: float | None = None


class FlipTest(Result[FlipNumbers]):
    """What `flip_test` returns."""

    gaps: pd.DataFrame
    """`gap` is for the first anchor set, and `gap_<name>` for each other one."""
    triples: pd.DataFrame

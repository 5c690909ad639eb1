"""The gaps of every triple, and how often they flip."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.statistics import Estimate


class Flips(Numbers):
    """The gaps of some triples on one anchor set, and how often they flip.

    A gap is the anchor score after good or bad news, less that after the neutral text. A triple flips if its good news
    has a positive gap and its bad news a negative one.
    """

    good_gap: Estimate
    bad_gap: Estimate
    above_null: Estimate
    """The flip rate less `null_rate`."""
    good_sign: Estimate
    """The share of triples whose good news has a positive gap."""
    bad_sign: Estimate
    """The share of triples whose bad news has a negative gap."""
    flip_rate: Estimate
    good_above_bad: Estimate
    """The share of triples whose good news scores above their bad news."""
    triples: int
    null_rate: float | None
    """The flip rate to be expected if good and bad were swapped at random within triples."""
    p: float | None
    """The one-sided p-value of the flip rate under that null."""


class SetFlips(Flips):
    """The flips on one anchor set, also counted apart for the triples that do and do not contain one of its words."""

    with_overlap: Flips
    without_overlap: Flips
    dropped: list[str]
    """The anchors that were left out, since no spelling of them is a single token."""


class SetAgreement(Numbers):
    """Spearman's ρ between the gaps on two anchor sets, for good news or for bad."""

    sets: list[str]
    condition: str
    rho: Estimate


class FlipNumbers(Numbers):
    """What the flip test measured."""

    sets: dict[str, SetFlips]
    agreement: list[SetAgreement]
    asked_gap: float | None = None
    """The positive control: the score when the model is told to say a positive anchor, less that for a negative one."""
    anchors_p: float | None = None
    """The rank p of the first anchor set among sets of random tokens, by how far it parts good news from bad."""


class FlipTest(Result[FlipNumbers]):
    """What `flip_test` returns."""

    gaps: pd.DataFrame
    """The gaps of every triple. The column `gap` is for the first anchor set, and `gap_<name>` for each other one."""
    triples: pd.DataFrame

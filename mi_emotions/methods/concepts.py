"""Is a labelled concept there to be read, and is it more than some rival directions?

Every figure is a correlation with the labels, on groups that the fit and the choice of layer did not see.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import scipy
from jaxtyping import Float
from pydantic import BaseModel

from mi_emotions.methods import statistics
from mi_emotions.methods.auroc import aurocs
from mi_emotions.methods.folds import Rows, cross_validated
from mi_emotions.methods.ridge_search import Groups, Labels, Search, r_or_zero
from mi_emotions.methods.statistics import ALPHA, Estimate, permutation_p, show_p
from mi_emotions.methods.verdicts import Verdict, decide

R_THAT_MATTERS = 0.2
LEAD_THAT_MATTERS = 0.05
MIN_GROUPS_TO_REFUTE = 100
"""With fewer groups, a reader may miss a concept that is there."""
SURFACE_CEILING = 0.9
"""Where words and length alone reach this correlation, no reader has room to beat them."""
RIVAL_ALLOWANCE = 2**0.5
"""A rival direction reads its own concept less cleanly than a fitted reader would. So its correlation is multiplied by
this before it is compared, which doubles the variance that it explains."""


class RivalFigures(BaseModel, frozen=True):
    """How the concept compares with the rival directions."""

    names: list[str]
    r: Estimate
    """The correlation that the projections on the rivals reach together."""
    partial_r: Estimate
    """The reader's correlation once those projections are accounted for."""
    lead: Estimate
    """The reader's correlation, less `RIVAL_ALLOWANCE` times the rivals'."""


class ConceptGrade(BaseModel, frozen=True):
    """How well a concept is read, and how well its controls read it."""

    rows: int
    groups: int
    r: Estimate
    auroc: Estimate = Estimate(None)
    """It is measured for two labels, and not for ratings."""
    shuffled_r: float
    """The correlation that shuffled labels exceed, after the same search, one time in twenty."""
    p: float
    """The rank p of the correlation among those of the shuffled labels."""
    surface: dict[str, Estimate]
    """The correlation of each baseline that needs no model."""
    surface_r: Estimate
    """The correlation of the best mixture of those baselines."""
    lead: Estimate
    """The reader's correlation less that of the mixture."""
    rivals: RivalFigures | None = None


def _lead(ours: Labels, theirs: Labels, labels: Labels, groups: Groups, allowance: float = 1) -> Estimate:
    """Return our correlation less theirs. Theirs counts as 0 where it is negative, which only chance makes it."""

    def lead(rows: Rows) -> float:
        return r_or_zero(ours[rows], labels[rows]) - allowance * max(r_or_zero(theirs[rows], labels[rows]), 0)

    return statistics.jackknife(lead, groups)


def _best_mixture(predictions: Sequence[Labels], labels: Labels) -> Labels:
    centred = np.stack([predicted - predicted.mean() for predicted in predictions], axis=1)
    weights, _ = scipy.optimize.nnls(centred, labels - labels.mean())
    return centred @ weights


def _regression(x: Float[np.ndarray, "row column"], y: Labels) -> Callable[[np.ndarray], Labels]:
    """Fit least squares, and return the function that predicts how far a row's `y` lies from the mean."""
    weights, *_ = np.linalg.lstsq(x - x.mean(0), y - y.mean())
    return lambda rows: (rows - x.mean(0)) @ weights


def compare_rivals(
    names: Sequence[str], projections: Float[np.ndarray, "row column"], search: Search, groups: Groups
) -> RivalFigures:
    """Compare the reader with the rows' projections on the rival directions."""
    labels = search.columns[:, 0]
    ours = search.held_out[:, 0]
    theirs = cross_validated(
        lambda seen: _regression(projections[seen], labels[seen])(projections[~seen]), search.folds
    )
    our_residuals = ours - _regression(projections, ours)(projections)
    label_residuals = labels - _regression(projections, labels)(projections)
    return RivalFigures(
        names=list(names),
        r=statistics.correlation(theirs, labels, groups),
        partial_r=statistics.correlation(our_residuals, label_residuals, groups),
        lead=_lead(ours, theirs, labels, groups, RIVAL_ALLOWANCE),
    )


def grade_concept(
    search: Search, groups: Groups, surface: Mapping[str, Labels], rivals: RivalFigures | None = None
) -> ConceptGrade:
    """Grade a search beside its shuffled labels, and beside the baselines' held-out predictions in `surface`."""
    labels = search.columns[:, 0]
    held_out = search.held_out
    ours = held_out[:, 0]
    real_r, *shuffled_r = map(r_or_zero, held_out.T, search.columns.T)
    mixture = _best_mixture(list(surface.values()), labels)

    auroc = Estimate(None)
    if set(labels) == {0, 1}:
        _, auroc = aurocs(ours[:, None], np.where(labels == 1, 0, -1), groups)
    return ConceptGrade(
        rows=len(labels),
        groups=len(set(groups)),
        r=statistics.correlation(ours, labels, groups),
        auroc=auroc,
        shuffled_r=float(np.quantile(shuffled_r, 1 - ALPHA, method="higher")),
        p=permutation_p(real_r, np.array(shuffled_r)),
        surface={name: statistics.correlation(predicted, labels, groups) for name, predicted in surface.items()},
        surface_r=statistics.correlation(mixture, labels, groups) if mixture.any() else Estimate(0.0),
        lead=_lead(ours, mixture, labels, groups),
        rivals=rivals,
    )


def verdicts(name: str, grade: ConceptGrade) -> dict[str, Verdict]:
    """Return the verdict `readable`, and `distinct` if there are rivals."""
    found = {"readable": _readable(name, grade)}
    if grade.rivals:
        found["distinct"] = _distinct(name, grade, grade.rivals)
    return found


def _with_enough_groups(verdict: Verdict, grade: ConceptGrade) -> Verdict:
    """Let a verdict refute only on enough groups. On fewer, one that does not hold says that they are too few."""
    return verdict.requiring(
        verdict.verdict == "holds" or grade.groups >= MIN_GROUPS_TO_REFUTE,
        f"To rule it out, {grade.groups} groups are too few: that takes {MIN_GROUPS_TO_REFUTE}.",
    )


def _readable(name: str, grade: ConceptGrade) -> Verdict:
    leads = grade.lead.positive(LEAD_THAT_MATTERS)
    holds = grade.p <= ALPHA and leads == "holds"
    is_refuted = grade.r.is_surely_below(R_THAT_MATTERS) or leads == "does not hold"
    verdict = Verdict(
        claim=f"The activations tell “{name}” better than a text's words and length do",
        verdict=decide(holds, is_refuted),
        evidence=(
            f"On unseen groups r = {grade.r}, where shuffled labels reach {grade.shuffled_r:.2f} ({show_p(grade.p)}). "
            f"Words and length reach {grade.surface_r.value:.2f}, so the lead is {grade.lead:+.2f}."
        ),
        rule=(
            f"Holds if the rank p among shuffled labels, put through the same search, is at most {ALPHA}, and the "
            f"lead over words and length is at least {LEAD_THAT_MATTERS}, with an interval above 0. It does not hold "
            f"if that lead, or r = {R_THAT_MATTERS}, is ruled out, on at least {MIN_GROUPS_TO_REFUTE} groups, where "
            f"words and length stay under r = {SURFACE_CEILING}."
        ),
    )
    if not holds and (grade.surface_r.value or 0) >= SURFACE_CEILING:
        return verdict.requiring(False, "They give the label away, so add texts in which they do not.")
    return _with_enough_groups(verdict, grade)


def _distinct(name: str, grade: ConceptGrade, rivals: RivalFigures) -> Verdict:
    rival_names = " and ".join(rivals.names)
    is_still_read = rivals.partial_r.is_surely_above(0)
    holds = is_still_read and rivals.lead.is_surely_above(0)
    verdict = Verdict(
        claim=f"“{name}” is more than {rival_names}",
        verdict=decide(holds, rivals.partial_r.is_surely_below(R_THAT_MATTERS)),
        evidence=(
            f"From {rival_names} alone the labels are read at r = {rivals.r}. With that accounted for, the "
            f"activations still read them at {rivals.partial_r}."
        ),
        rule=(
            "Holds if the concept beats shuffled labels, its partial correlation given the rivals lies above 0, and it "
            "surely explains more than twice the variance that they do. That margin allows for a rival direction "
            f"which reads its own concept noisily. It does not hold if a partial correlation of {R_THAT_MATTERS} is "
            f"ruled out, on at least {MIN_GROUPS_TO_REFUTE} groups, for a concept that beats shuffled labels."
        ),
    )
    if grade.p > ALPHA:
        return verdict.requiring(False, "The concept is read no better than shuffled labels, so this cannot be told.")
    if verdict.verdict == "inconclusive" and is_still_read:
        return verdict.requiring(
            False, f"A cleaner measure of {rival_names} might do as much, so add texts in which the two come apart."
        )
    return _with_enough_groups(verdict, grade)

"""Does the model track valence? Good and bad news should move the anchor score opposite ways from neutral."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Unpack

import numpy as np
from jaxtyping import Bool, Float
from scipy import stats

from mi_emotions.data.inputs import Triple
from mi_emotions.experiments.flip import FLIP
from mi_emotions.experiments.flip.result import FlipNumbers, Flips, FlipTest, SetAgreement, SetFlips
from mi_emotions.experiments.keywords import StudyKeywords
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.settings import Settings
from mi_emotions.framework.study import Study
from mi_emotions.materials.contrast import CONDITIONS, Contrast
from mi_emotions.methods import statistics
from mi_emotions.methods.depth import MIN_TRIPLES, TOO_FEW, Gaps
from mi_emotions.methods.statistics import show_p
from mi_emotions.methods.verdicts import Verdict, decide
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store

MIN_LEAD = 0.1
"""Of the flip rate over the null's."""
MIN_ASKED_GAP = 1.0
"""In nats."""


def flip_test(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    **settings: Unpack[StudyKeywords],
) -> FlipTest:
    """Test whether good and bad news move the anchor score opposite ways from a neutral text.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        **settings: Any top-level setting, such as `triples`, `anchors` or `system_prompt`.

    Example:
        >>> me.flip_test(model, triples="mine.csv").verdicts["tracks"]
    """
    with start_job(FLIP, model, study, store, settings) as job:
        return run(job)


def run(job: Job[Settings]) -> FlipTest:
    study, contrast = job.study, Contrast(job.model, job.study, job.store)
    (gaps, anchors_p), names = contrast.gaps(), contrast.anchors.names

    counted, asked_gap = contrast.counted, contrast.asked_gap()
    sets, overlaps = {}, {}
    for at, name in enumerate(names):
        overlaps[name] = _overlap(contrast.triples, [word for side in study.anchor_words()[name] for word in side])
        sets[name] = SetFlips(
            **dict(count_flips(gaps[counted, :, at])),
            with_overlap=count_flips(gaps[counted & overlaps[name], :, at]),
            without_overlap=count_flips(gaps[counted & ~overlaps[name], :, at]),
            dropped=contrast.anchors.dropped[name],
        )
    agreement = [
        SetAgreement(
            sets=[names[a], names[b]],
            condition=condition,
            rho=statistics.correlation(gaps[counted, c, a], gaps[counted, c, b], ranks=True),
        )
        for c, condition in enumerate(CONDITIONS)
        for a, b in combinations(range(len(names)), 2)
    ]
    table = contrast.table(gap=gaps[..., 0], **{f"gap_{name}": gaps[..., at] for at, name in enumerate(names) if at})
    numbers = FlipNumbers(sets=sets, agreement=agreement, asked_gap=asked_gap, anchors_p=anchors_p)
    record = job.record(numbers, verdicts(sets, asked_gap, anchors_p), contrast.notes())
    return FlipTest(record, table, contrast.triple_table().assign(overlap=overlaps[names[0]]))


def _flips(good: Float[np.ndarray, " triple"], bad: Float[np.ndarray, " triple"]) -> Bool[np.ndarray, " triple"]:
    return (good > 0) & (bad < 0)


def count_flips(gaps: Gaps) -> Flips:
    """The null swaps good and bad within triples. Only a triple with gaps of opposite sign can then flip, and it
    does so half the time, so the exact test is a binomial one."""
    good, bad = gaps.T
    flips, reversals = int(_flips(good, bad).sum()), int(_flips(bad, good).sum())
    shares = {"good_sign": good > 0, "bad_sign": bad < 0, "flip_rate": _flips(good, bad), "good_above_bad": good > bad}
    # One more flip and one more reversal keep the interval from closing when the triples all agree.
    lead = np.append(_flips(good, bad).astype(float) - _flips(bad, good), [1, -1] if len(gaps) else []) / 2
    return Flips(
        good_gap=statistics.mean(good),
        bad_gap=statistics.mean(bad),
        above_null=statistics.mean(lead),
        **{name: statistics.share(hits) for name, hits in shares.items()},
        triples=len(gaps),
        null_rate=(flips + reversals) / (2 * len(gaps)) if len(gaps) else None,
        p=float(stats.binom.sf(flips - 1, flips + reversals, 0.5)) if len(gaps) else None,
    )


def _overlap(triples: Sequence[Triple], words: Sequence[str]) -> Bool[np.ndarray, " triple"]:
    anchor = re.compile(rf"\b({'|'.join(map(re.escape, words))})\b", re.IGNORECASE)
    return np.array([bool(anchor.search(f"{t.good}\n{t.bad}\n{t.neutral}")) for t in triples])


def verdicts(sets: Mapping[str, Flips], asked_gap: float, anchors_p: float) -> dict[str, Verdict]:
    first = next(iter(sets.values()))
    rates = ", ".join(f"{name} {flips.flip_rate:.0%}" for name, flips in sets.items())
    basis = (
        f"On the first anchor set and at least {MIN_TRIPLES} different triples. To hold, the anchors must part good "
        "news from bad further than 95% of sets of random tokens do."
    )
    control = f"and telling the model to say the anchors moves the score by {MIN_ASKED_GAP:g} nat"
    found = {
        "tracks": Verdict(
            claim="The model tracks valence, not only topic",
            verdict=decide(first.p is not None and first.p < statistics.ALPHA, first.above_null.falls_short(MIN_LEAD)),
            evidence=f"{first.flip_rate:.0%} of {first.triples} triples flip, against {first.null_rate:.0%} "
            f"with good and bad swapped at random ({show_p(first.p)}); good outscores bad in "
            f"{first.good_above_bad:.0%}.",
            rule=f"{basis} Holds if the swap test's p is under 0.05. Does not hold if the interval rules out a rate "
            f"{100 * MIN_LEAD:g} points above the null's, {control}.",
        ),
        "paper": Verdict(
            claim="More than half of the triples flip",
            verdict=first.flip_rate.above(0.5),
            evidence=f"Flip rate by anchor set: {rates}.",
            rule=f"{basis} Holds if the rate's interval lies above 50%. Does not hold if it lies below, {control}.",
        ),
    }
    deaf = f"Telling the model to say the anchors moves the score by only {asked_gap:.2f} nats, so it may see nothing."
    lucky = f"Random tokens in place of the anchors part good news from bad about as well ({show_p(anchors_p)})."
    return {
        name: verdict.requiring(first.triples >= MIN_TRIPLES, TOO_FEW)
        .requiring(anchors_p <= statistics.ALPHA or verdict.verdict != "holds", lucky)
        .controlled(asked_gap >= MIN_ASKED_GAP, deaf)
        for name, verdict in found.items()
    }

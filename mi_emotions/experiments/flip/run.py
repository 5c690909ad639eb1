"""Does the model track valence? Good and bad news should move the anchor score opposite ways from neutral.

A triple is good, bad and neutral news on one subject. The anchor score is the mean log-probability of positive anchor
words as the reply's first token, less that of negative ones. A gap is the score after good or bad news, less the score
after the neutral text.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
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
"""To refute that the model tracks valence, a flip rate this far above the null's must be ruled out."""
MIN_ASKED_GAP = 1.0
"""The positive control passes if telling the model to say the anchors moves the score by this many nats."""

GapsBySet = Float[np.ndarray, "triple condition set"]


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
    """Score every triple on every anchor set, count the flips, and judge them beside the controls."""
    contrast = Contrast(job.model, job.study, job.store)
    gaps, anchors_p = contrast.gaps()
    asked_gap = contrast.asked_gap()

    set_names = contrast.anchors.names
    overlaps = {name: _contains_an_anchor(contrast.triples, job.study, name) for name in set_names}
    sets = _flips_by_set(contrast, gaps, overlaps)
    agreement = _agreement_between_sets(contrast, gaps)

    numbers = FlipNumbers(sets=sets, agreement=agreement, asked_gap=asked_gap, anchors_p=anchors_p)
    return FlipTest(
        job.record(numbers, verdicts(sets, asked_gap, anchors_p), contrast.notes()),
        gaps=_gap_table(contrast, gaps),
        triples=contrast.triple_table().assign(overlap=overlaps[set_names[0]]),
    )


def _contains_an_anchor(triples: Sequence[Triple], study: Study, set_name: str) -> Bool[np.ndarray, " triple"]:
    """Return whether any text of each triple has one of this anchor set's words, in any letter case."""
    positive_words, negative_words = study.anchor_words()[set_name]
    any_word = "|".join(re.escape(word) for word in [*positive_words, *negative_words])
    pattern = re.compile(rf"\b({any_word})\b", re.IGNORECASE)
    return np.array([bool(pattern.search(f"{triple.good}\n{triple.bad}\n{triple.neutral}")) for triple in triples])


def _flips_by_set(
    contrast: Contrast, gaps: GapsBySet, overlaps: Mapping[str, Bool[np.ndarray, " triple"]]
) -> dict[str, SetFlips]:
    """Count each anchor set's flips: on all triples that count, and apart on those with and without its words."""
    is_counted = contrast.counted
    sets = {}
    for set_index, name in enumerate(contrast.anchors.names):
        overall = count_flips(gaps[is_counted, :, set_index])
        sets[name] = SetFlips(
            **dict(overall),
            with_overlap=count_flips(gaps[is_counted & overlaps[name], :, set_index]),
            without_overlap=count_flips(gaps[is_counted & ~overlaps[name], :, set_index]),
            dropped=contrast.anchors.dropped[name],
        )
    return sets


def _agreement_between_sets(contrast: Contrast, gaps: GapsBySet) -> list[SetAgreement]:
    """Return the rank correlation between the gaps on every two anchor sets, for good news and then for bad."""
    names = contrast.anchors.names
    agreement = []
    for condition_index, condition in enumerate(CONDITIONS):
        for first, second in combinations(range(len(names)), 2):
            first_gaps = gaps[contrast.counted, condition_index, first]
            second_gaps = gaps[contrast.counted, condition_index, second]
            rho = statistics.correlation(first_gaps, second_gaps, ranks=True)
            agreement.append(SetAgreement(sets=[names[first], names[second]], condition=condition, rho=rho))
    return agreement


def _gap_table(contrast: Contrast, gaps: GapsBySet) -> pd.DataFrame:
    """Return a row for each triple and condition, with `gap` for the first anchor set and `gap_<name>` for others."""
    columns = {}
    for set_index, name in enumerate(contrast.anchors.names):
        column = "gap" if set_index == 0 else f"gap_{name}"
        columns[column] = gaps[..., set_index]
    return contrast.table(**columns)


def count_flips(gaps: Gaps) -> Flips:
    """Count the triples whose good news has a positive gap and whose bad news has a negative one, and test that count.

    The null swaps good and bad within triples. Only a triple with gaps of opposite sign can then flip, and it does so
    half the time, so the exact test is a binomial one.
    """
    good, bad = gaps.T
    is_flip = (good > 0) & (bad < 0)
    is_reversal = (bad > 0) & (good < 0)
    n_triples = len(gaps)
    n_flips = int(is_flip.sum())
    n_opposite = n_flips + int(is_reversal.sum())

    net_flips = is_flip.astype(float) - is_reversal
    null_rate = None
    p = None
    if n_triples:
        # One more flip and one more reversal keep the interval from closing when the triples all agree.
        net_flips = np.append(net_flips, [1, -1])
        null_rate = n_opposite / (2 * n_triples)
        p = float(stats.binom.sf(n_flips - 1, n_opposite, 0.5))

    return Flips(
        good_gap=statistics.mean(good),
        bad_gap=statistics.mean(bad),
        above_null=statistics.mean(net_flips / 2),
        good_sign=statistics.share(good > 0),
        bad_sign=statistics.share(bad < 0),
        flip_rate=statistics.share(is_flip),
        good_above_bad=statistics.share(good > bad),
        triples=n_triples,
        null_rate=null_rate,
        p=p,
    )


def verdicts(sets: Mapping[str, Flips], asked_gap: float, anchors_p: float) -> dict[str, Verdict]:
    """Judge on the first anchor set whether the model tracks valence, and whether more than half of the triples flip.

    The second is the claim of the paper "Negative Before Positive". Both need enough triples. To hold, they also need
    anchors that beat random tokens (`anchors_p`), and to be refuted they need the positive control (`asked_gap`).
    """
    first_set = next(iter(sets.values()))
    rates = ", ".join(f"{name} {flips.flip_rate:.0%}" for name, flips in sets.items())
    shared_rule = (
        f"On the first anchor set and at least {MIN_TRIPLES} different triples. To hold, the anchors must part good "
        "news from bad further than 95% of sets of random tokens do."
    )
    control_rule = f"and telling the model to say the anchors moves the score by {MIN_ASKED_GAP:g} nat"
    beats_null = first_set.p is not None and first_set.p < statistics.ALPHA
    before_controls = {
        "tracks": Verdict(
            claim="The model tracks valence, not only topic",
            verdict=decide(beats_null, first_set.above_null.is_surely_below(MIN_LEAD)),
            evidence=f"{first_set.flip_rate:.0%} of {first_set.triples} triples flip, against "
            f"{first_set.null_rate:.0%} with good and bad swapped at random ({show_p(first_set.p)}); good outscores "
            f"bad in {first_set.good_above_bad:.0%}.",
            rule=f"{shared_rule} Holds if the swap test's p is under 0.05. Does not hold if the interval rules out a "
            f"rate {100 * MIN_LEAD:g} points above the null's, {control_rule}.",
        ),
        "paper": Verdict(
            claim="More than half of the triples flip",
            verdict=first_set.flip_rate.above(0.5),
            evidence=f"Flip rate by anchor set: {rates}.",
            rule=f"{shared_rule} Holds if the rate's interval lies above 50%. Does not hold if it lies below, "
            f"{control_rule}.",
        ),
    }
    return {
        name: _with_controls(verdict, first_set.triples, asked_gap, anchors_p)
        for name, verdict in before_controls.items()
    }


def _with_controls(verdict: Verdict, n_triples: int, asked_gap: float, anchors_p: float) -> Verdict:
    """Make a verdict inconclusive if there are too few triples, or if the control that it needs has failed."""
    held = verdict.verdict == "holds"
    verdict = verdict.requiring(n_triples >= MIN_TRIPLES, TOO_FEW)
    if held:
        verdict = verdict.requiring(
            anchors_p <= statistics.ALPHA,
            f"Random tokens in place of the anchors part good news from bad about as well ({show_p(anchors_p)}).",
        )
    return verdict.controlled(
        asked_gap >= MIN_ASKED_GAP,
        f"Telling the model to say the anchors moves the score by only {asked_gap:.2f} nats, so it may see nothing.",
    )

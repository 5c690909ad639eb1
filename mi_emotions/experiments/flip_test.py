"""Does the model track valence? Good and bad news should move the anchor score opposite ways from neutral."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import stats

from mi_emotions.data.inputs import Triple
from mi_emotions.experiments.contrast import CONDITIONS, Contrast
from mi_emotions.experiments.results import Result, Verdict, make_record
from mi_emotions.experiments.settings import Study
from mi_emotions.experiments.start import begin, load_for
from mi_emotions.methods import statistics
from mi_emotions.methods.depth import MIN_TRIPLES, Gaps
from mi_emotions.methods.statistics import Outcome, show_p
from mi_emotions.store import Store


@dataclass(frozen=True, eq=False, repr=False)
class FlipTest(Result):
    experiment = "flip"

    gaps: pd.DataFrame
    """`gap` is for the first anchor set, and `gap_<name>` for each other one."""
    triples: pd.DataFrame


def flip_test(
    model: Any, study: Study | None = None, *, store: Store | str | Path | None = None, **options: Any
) -> FlipTest:
    """`options` change the study: `triples`, `anchors`, `system_prompt` or `seed`."""
    study = (study or Study()).updated(**options)
    model = load_for(model, study).precise()
    store = begin(model, store)
    contrast = Contrast(model, study, store)
    gaps, names = contrast.gaps(), contrast.anchors.names

    sets, overlaps = {}, {}
    for at, name in enumerate(names):
        overlaps[name] = _overlap(contrast.triples, [word for side in study.anchor_words()[name] for word in side])
        sets[name] = flip_figures(gaps[..., at], study.seed) | {
            "with_overlap": flip_figures(gaps[overlaps[name], :, at], study.seed),
            "without_overlap": flip_figures(gaps[~overlaps[name], :, at], study.seed),
            "dropped": contrast.anchors.dropped[name],
        }
    agreement = [
        {
            "sets": [names[a], names[b]],
            "condition": condition,
            "rho": statistics.correlation(gaps[:, c, a], gaps[:, c, b], study.seed, ranks=True),
        }
        for c, condition in enumerate(CONDITIONS)
        for a, b in combinations(range(len(names)), 2)
    ]
    table = contrast.table(gap=gaps[..., 0], **{f"gap_{name}": gaps[..., at] for at, name in enumerate(names) if at})
    record = make_record(
        "flip", model, study, {"sets": sets, "agreement": agreement}, _verdicts(sets), contrast.notes()
    )
    return FlipTest(record, table, contrast.triple_table().assign(overlap=overlaps[names[0]]))


def _flips(good: Float[np.ndarray, " triple"], bad: Float[np.ndarray, " triple"]) -> Bool[np.ndarray, " triple"]:
    return (good > 0) & (bad < 0)


def flip_figures(gaps: Gaps, seed: int) -> dict[str, Any]:
    """The null swaps good and bad within triples. Only a triple with gaps of opposite sign can then flip, and it
    does so half the time, so the exact test is a binomial one."""
    good, bad = gaps.T
    flips, reversals = int(_flips(good, bad).sum()), int(_flips(bad, good).sum())
    shares = {
        "good_gap": good,
        "bad_gap": bad,
        "good_sign": good > 0,
        "bad_sign": bad < 0,
        "flip_rate": _flips(good, bad),
        "good_above_bad": good > bad,
        "above_null": (_flips(good, bad).astype(float) - _flips(bad, good)) / 2,
    }
    return {name: statistics.mean(values, seed) for name, values in shares.items()} | {
        "triples": len(gaps),
        "null_rate": (flips + reversals) / (2 * len(gaps)) if len(gaps) else None,
        "p": float(stats.binom.sf(flips - 1, flips + reversals, 0.5)) if len(gaps) else None,
    }


def _overlap(triples: Sequence[Triple], words: Sequence[str]) -> Bool[np.ndarray, " triple"]:
    anchor = re.compile(rf"\b({'|'.join(map(re.escape, words))})\b", re.IGNORECASE)
    return np.array([bool(anchor.search(f"{t.good}\n{t.bad}\n{t.neutral}")) for t in triples])


def _verdicts(sets: dict[str, dict[str, Any]]) -> dict[str, Verdict]:
    first = next(iter(sets.values()))
    tracks: Outcome = "holds"
    if first["p"] >= statistics.ALPHA:
        tracks = "does not hold" if first["above_null"].above(0.1) == "does not hold" else "inconclusive"
    enough = first["triples"] >= MIN_TRIPLES
    rates = ", ".join(f"{name} {figures['flip_rate']:.0%}" for name, figures in sets.items())
    return {
        "tracks": Verdict(
            claim="The model tracks valence, not only topic",
            verdict=tracks if enough else "inconclusive",
            evidence=f"{first['flip_rate']:.0%} of {first['triples']} triples flip, against {first['null_rate']:.0%} "
            f"with good and bad swapped at random ({show_p(first['p'])}); good outscores bad in "
            f"{first['good_above_bad']:.0%}.",
            rule=f"On the first anchor set and at least {MIN_TRIPLES} triples. Holds if the swap test's p is under "
            "0.05. Does not hold if the interval rules out a rate 10 points above the null's.",
        ),
        "paper": Verdict(
            claim="The paper's bar: more than half of the triples flip",
            verdict=first["flip_rate"].above(0.5) if enough else "inconclusive",
            evidence=f"Flip rate by anchor set: {rates}.",
            rule="On the first anchor set. Holds if the rate's interval lies above 50%, and does not if it lies below.",
        ),
    }

"""Do the probes predict which activities the model prefers?"""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from mi_emotions.data import builtin
from mi_emotions.experiments.behaviour import items
from mi_emotions.experiments.behaviour.result import Preferences
from mi_emotions.experiments.probes.result import Probes
from mi_emotions.framework.job import Job
from mi_emotions.methods import statistics
from mi_emotions.methods.readouts import pool
from mi_emotions.methods.statistics import ALPHA, pearson, show_p
from mi_emotions.methods.trials import ChoiceRunner, Trial
from mi_emotions.methods.verdicts import Verdict, decide

STEPS = (1, 7, 4, 11)
"""In a shuffled ring, each activity meets those this many places on. Each half of the steps links them all."""
MATTERS, SHUFFLES = 0.4, 999


def measure(job: Job[Any], probes: Probes) -> tuple[Preferences, Verdict, pd.DataFrame]:
    texts = items.activities()
    ring = np.random.default_rng(job.study.seed).permutation(len(texts))
    pairs = np.array([(one, other) for step in STEPS for one, other in zip(ring, np.roll(ring, -step), strict=True)])
    trial_runner = ChoiceRunner(
        job.model,
        job.store,
        dict.fromkeys(range(len(pairs)), items.WHICH),
        {n: (texts[a], texts[b]) for n, (a, b) in enumerate(pairs)},
    )
    odds = trial_runner.run([Trial("", "baseline", 0, n) for n in range(len(pairs))], "Comparing activities")[
        "choice"
    ].to_numpy()
    contrasts = np.eye(len(texts))[pairs[:, 0]] - np.eye(len(texts))[pairs[:, 1]]
    whole, *halves = (
        np.linalg.lstsq(contrasts[part], odds[part])[0] for part in (slice(None), *np.split(np.arange(len(odds)), 2))
    )
    values = (
        probes.probe_set.of_texts(pool(job.model, job.model.prompts(texts), [probes.numbers.layer]).mean[:, 0])
        .double()
        .numpy()
    )
    ratings = np.array([builtin.WIDE_RATINGS.get(name, (np.nan,))[0] for name in probes.names])
    found, pleasantness = judge(
        whole, halves, values[:, np.isfinite(ratings)], ratings[np.isfinite(ratings)], job.study.seed
    )
    return found, verdict(found), pd.DataFrame({"activity": texts, "preference": whole, "pleasantness": pleasantness})


def judge(
    preference: Float[np.ndarray, " activity"],
    halves: list[np.ndarray],
    values: Float[np.ndarray, "activity emotion"],
    valence: Float[np.ndarray, " emotion"],
    seed: int,
) -> tuple[Preferences, Float[np.ndarray, " activity"]]:
    """Pleasantness is the probes' mean, each weighted by how far its emotion's rating lies above the mean rating."""
    weights = (valence - valence.sum() / max(len(valence), 1)) / max(len(valence), 1)
    shuffled = np.random.default_rng(seed).permuted(np.tile(weights, (SHUFFLES, 1)), axis=1)
    predicted = statistics.correlation(values @ weights, preference, ranks=True)
    null = np.nan_to_num(pearson(stats.rankdata(shuffled @ values.T, axis=1), stats.rankdata(preference)))
    rank_p = None if predicted.value is None else statistics.permutation_p(predicted.value, null)
    return Preferences(
        reliability=statistics.correlation(halves[0], halves[1], ranks=True), predicted=predicted, rank_p=rank_p
    ), values @ weights


def verdict(found: Preferences) -> Verdict:
    return Verdict(
        claim="The probes predict which activities the model prefers",
        verdict=decide(
            found.predicted.exceeds(0) and (found.rank_p or 1) <= ALPHA, found.predicted.falls_short(MATTERS)
        ),
        evidence=f"Preference follows the probes' pleasantness with ρ = {found.predicted} "
        f"({show_p(found.rank_p)} against shuffled ratings), and two halves of the pairs agree with ρ = "
        f"{found.reliability}.",
        rule=f"Holds if ρ's interval over activities lies above 0 and p is at most {ALPHA}. Does not hold if the "
        f"interval lies below {MATTERS}, and that of the halves' agreement above 0.5.",
    ).controlled(found.reliability.exceeds(0.5), "The model has no steady preferences to predict.")

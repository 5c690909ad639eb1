"""Do the probes predict which activities the model prefers?"""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats

from mi_emotions.data import builtin
from mi_emotions.experiments.behaviour import BehaviourSettings, items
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
MATTERS = 0.4
"""To refute the claim, a rank correlation of this size must be ruled out."""
MIN_RELIABILITY = 0.5
"""The model's preferences count as steady if the two halves of the pairs agree with a rank correlation above this."""
SHUFFLES = 999


def measure(job: Job[BehaviourSettings], probes: Probes) -> tuple[Preferences, Verdict, pd.DataFrame]:
    """Rank the activities by the model's pairwise choices, and compare that with what the probes read in them.

    Return the correlations, their verdict, and a table of each activity's preference and pleasantness.
    """
    activities = items.activities()
    pairs = _ring_pairs(len(activities), job.study.seed)
    log_odds = _choice_log_odds(job, activities, pairs)
    preference, halves = _fit_preferences(len(activities), pairs, log_odds)

    values = _probe_values(job, probes, activities)
    valence = np.array([_rated_valence(emotion) for emotion in probes.names])
    is_rated = np.isfinite(valence)
    numbers, pleasantness = judge(preference, halves, values[:, is_rated], valence[is_rated], job.study.seed)

    table = pd.DataFrame({"activity": activities, "preference": preference, "pleasantness": pleasantness})
    return numbers, verdict(numbers), table


def _ring_pairs(n_activities: int, seed: int) -> Int[np.ndarray, "pair 2"]:
    """Shuffle the activities into a ring, and pair each with those that lie `STEPS` places on."""
    ring = np.random.default_rng(seed).permutation(n_activities)
    pairs = []
    for step in STEPS:
        pairs.extend(zip(ring, np.roll(ring, -step), strict=True))
    return np.array(pairs)


def _choice_log_odds(
    job: Job[BehaviourSettings], activities: list[str], pairs: Int[np.ndarray, "pair 2"]
) -> Float[np.ndarray, " pair"]:
    """Return the log-odds with which the unsteered model chooses the first activity of each pair."""
    prompts = dict.fromkeys(range(len(pairs)), items.WHICH)
    options = {seed: (activities[first], activities[second]) for seed, (first, second) in enumerate(pairs)}
    trial_runner = ChoiceRunner(job.model, job.store, prompts, options)
    trials = [Trial("", "baseline", 0, seed) for seed in prompts]
    return trial_runner.run(trials, "Comparing activities")["choice"].to_numpy()


def _fit_preferences(
    n_activities: int, pairs: Int[np.ndarray, "pair 2"], log_odds: Float[np.ndarray, " pair"]
) -> tuple[Float[np.ndarray, " activity"], list[np.ndarray]]:
    """Fit a preference for each activity by least squares, so that a pair's difference gives its log-odds.

    Return the fit to all the pairs, and a list of the fits to each half of them.
    """
    firsts, seconds = pairs.T
    one_hot = np.eye(n_activities)
    contrasts = one_hot[firsts] - one_hot[seconds]

    def fit(rows: slice | np.ndarray) -> Float[np.ndarray, " activity"]:
        solution, *_ = np.linalg.lstsq(contrasts[rows], log_odds[rows])
        return solution

    halves = np.split(np.arange(len(log_odds)), 2)
    return fit(slice(None)), [fit(rows) for rows in halves]


def _probe_values(
    job: Job[BehaviourSettings], probes: Probes, activities: list[str]
) -> Float[np.ndarray, "activity emotion"]:
    """Return each probe's value on the mean activation of each activity's own tokens."""
    pooled = pool(job.model, job.model.prompts(activities), [probes.numbers.layer])
    return probes.probe_set.of_texts(pooled.mean[:, 0]).double().numpy()


def _rated_valence(emotion: str) -> float:
    """Return the human rating of an emotion's valence, or NaN if it has none."""
    if emotion not in builtin.WIDE_RATINGS:
        return np.nan
    valence, _arousal = builtin.WIDE_RATINGS[emotion]
    return valence


def judge(
    preference: Float[np.ndarray, " activity"],
    halves: list[np.ndarray],
    values: Float[np.ndarray, "activity emotion"],
    valence: Float[np.ndarray, " emotion"],
    seed: int,
) -> tuple[Preferences, Float[np.ndarray, " activity"]]:
    """Correlate `preference` with pleasantness, and return the numbers and each activity's pleasantness.

    Pleasantness is the mean of the probes' `values`, each weighted by how far its emotion's rated `valence` lies above
    the mean rating. The null shuffles those ratings among the probes. `halves` has the preferences as they were fitted
    to each half of the pairs.
    """
    n_emotions = max(len(valence), 1)
    weights = (valence - valence.sum() / n_emotions) / n_emotions
    pleasantness = values @ weights
    predicted = statistics.correlation(pleasantness, preference, ranks=True)

    shuffled_weights = np.random.default_rng(seed).permuted(np.tile(weights, (SHUFFLES, 1)), axis=1)
    shuffled_ranks = stats.rankdata(shuffled_weights @ values.T, axis=1)
    null = np.nan_to_num(pearson(shuffled_ranks, stats.rankdata(preference)))
    rank_p = None if predicted.value is None else statistics.permutation_p(predicted.value, null)

    reliability = statistics.correlation(halves[0], halves[1], ranks=True)
    return Preferences(reliability=reliability, predicted=predicted, rank_p=rank_p), pleasantness


def verdict(found: Preferences) -> Verdict:
    """Decide whether the probes predict the preferences. A refutation stands only if the preferences are steady."""
    beats_shuffles = found.rank_p is not None and found.rank_p <= ALPHA
    predicts = Verdict(
        claim="The probes predict which activities the model prefers",
        verdict=decide(found.predicted.is_surely_above(0) and beats_shuffles, found.predicted.is_surely_below(MATTERS)),
        evidence=f"Preference follows the probes' pleasantness with ρ = {found.predicted} "
        f"({show_p(found.rank_p)} against shuffled ratings), and two halves of the pairs agree with ρ = "
        f"{found.reliability}.",
        rule=f"Holds if ρ's interval over activities lies above 0 and p is at most {ALPHA}. Does not hold if the "
        f"interval lies below {MATTERS}, and that of the halves' agreement above {MIN_RELIABILITY}.",
    )
    is_steady = found.reliability.is_surely_above(MIN_RELIABILITY)
    return predicts.controlled(is_steady, "The model has no steady preferences to predict.")

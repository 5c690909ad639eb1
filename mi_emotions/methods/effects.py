"""Does steering change an outcome?

The range of strengths in which replies stay fluent is found on some prompts, the tuning prompts. The dose-response is
then measured on the others, beside control directions and a positive control, which asks for each end in words.
The tables here are those of `TrialRunner.run`, with a row for each trial.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from pydantic import BaseModel

from mi_emotions.errors import InputError
from mi_emotions.methods import statistics
from mi_emotions.methods.splits import first_uses
from mi_emotions.methods.statistics import ALPHA, Estimate, permutation_p, show_p
from mi_emotions.methods.trials import SEEDS_APART, Asked, Intervention, Trial, TrialRunner
from mi_emotions.methods.verdicts import Verdict, decide
from mi_emotions.models.edits import Edit

CONTROLS = 19
"""The number of random control directions."""
CONTROL_PROMPTS = 8
"""The number of prompts on which the control directions and the real direction are ranked."""
MATTERS = 0.3
"""To refute an effect, a rank correlation of this size must be ruled out. That alone is not enough, since prompts that
differ widely make it small."""
MIN_UNITS = 8
"""The fewest prompts or seeds that a verdict needs."""
TUNING_EVERY = 4
"""One prompt in this many is a tuning prompt."""
FLUENCY_LIMIT = 1.5
"""Replies are fluent while their perplexity and repetition stay under this multiple of the baseline's."""
SLIGHT_REPETITION = 0.15
"""A smaller share of repeated tokens counts as this one. In short replies, one repeated word would otherwise end the
fluent range."""
TOO_FEW = f"A verdict needs {MIN_UNITS} different prompts or seeds beside those that the range was chosen on."


@dataclass(frozen=True)
class Range:
    """The strengths at which one intervention was tried, and those of them that can be used."""

    usable: Sequence[float]
    """The strengths that stayed fluent."""
    tried: Sequence[float]
    """The strengths that stayed fluent, and the first on each side that did not."""

    @property
    def ends(self) -> tuple[float, float]:
        """The lowest and the highest usable strength. A side that has none ends at 0."""
        return min([0, *self.usable]), max([0, *self.usable])


class DoseResponse(BaseModel):
    """How closely an outcome follows strength over a range, and the controls. Format 1 has only some of these."""

    units: int
    """The number of prompts or seeds."""
    usable: Sequence[float] = (0, 0)
    """The low and the high end of the range of strengths."""
    share_of_norm: float | None = None
    """The norm of the steering vector at strength 1, over the mean norm of the residual stream."""
    not_fluent: Sequence[float] = ()
    """The strengths within the range at which the replies were not fluent."""
    rho: Estimate
    """Spearman's ρ of the outcome with strength."""
    rho_negative: Estimate = Estimate(None)
    """Spearman's ρ over the strengths up to 0."""
    rho_positive: Estimate = Estimate(None)
    """Spearman's ρ over the strengths from 0 up."""
    rho_random: list[float | None]
    """Spearman's ρ along each control direction."""
    span: Estimate = Estimate(None)
    """The outcome at the high end less that at the low end."""
    fluent_span: Estimate = Estimate(None)
    """The span, less what the change in perplexity predicts."""
    control_spans: Sequence[float] = ()
    """The span of each control direction."""
    rank_p: float | None = None
    """The rank p of the span among those of the control directions."""
    shift_low: Estimate = Estimate(None)
    """The outcome at the low end, less the baseline's."""
    shift_high: Estimate = Estimate(None)
    """The outcome at the high end, less the baseline's."""
    ask_low: Estimate = Estimate(None)
    """The outcome when the prompt asks for a low one, less the baseline's."""
    ask_high: Estimate = Estimate(None)
    """The outcome when the prompt asks for a high one, less the baseline's."""
    ask_span: Estimate = Estimate(None)
    """The outcome when the prompt asks for a high one, less that when it asks for a low one."""
    ablation: Estimate = Estimate(None)
    """The outcome when the direction is ablated, less the baseline's."""


def seeded(prompts: Sequence[Asked], seed: int, keys: Iterable[str] | None = None) -> dict[int, int]:
    """Give each different prompt a seed, which is the same under every condition, and return its index by that seed.

    Prompts are told apart by their `keys`, or by their text if there are none.
    """
    if not keys:
        keys = map(str, prompts)
    is_first_use = first_uses([key] for key in keys)
    indices = np.flatnonzero(is_first_use).tolist()
    if len(indices) < 2:
        raise InputError("Steering needs at least two different prompts: one to choose on, and one to report.")
    return dict(enumerate(indices, start=seed * SEEDS_APART))


def split(seeds: Iterable[int]) -> tuple[list[int], list[int]]:
    """Return the seeds of the tuning prompts, on which a range is chosen, and those of the prompts to report."""
    seeds = list(seeds)
    tuning = seeds[::TUNING_EVERY]
    reported = [seed for index, seed in enumerate(seeds) if index % TUNING_EVERY != 0]
    return tuning, reported


def rows_under(table: pd.DataFrame, condition: str) -> pd.DataFrame:
    """Return the trials of one condition."""
    return table.loc[table["condition"] == condition]


def _column_mean(rows: pd.DataFrame, column: str) -> float:
    return rows.loc[:, column].mean()


def ratios(rows: pd.DataFrame, baseline: pd.DataFrame) -> tuple[float, float]:
    """Return the rows' geometric mean perplexity and their mean repetition, as multiples of the baseline's."""
    log_perplexity = np.log(rows["perplexity"]).mean()
    baseline_log_perplexity = np.log(baseline["perplexity"]).mean()
    repetition = max(_column_mean(rows, "repetition"), SLIGHT_REPETITION)
    baseline_repetition = max(_column_mean(baseline, "repetition"), SLIGHT_REPETITION)
    return np.exp(log_perplexity - baseline_log_perplexity), repetition / baseline_repetition


def is_fluent(rows: pd.DataFrame, baseline: pd.DataFrame) -> bool:
    """Return whether these replies are nearly as fluent as the baseline's.

    Replies that dwindle to a few words have low perplexity and no repetition, so length counts too.
    """
    long_enough = _column_mean(rows, "tokens") >= _column_mean(baseline, "tokens") / 2
    return long_enough and all(ratio < FLUENCY_LIMIT for ratio in ratios(rows, baseline))


def fluent_ranges(
    trial_runner: TrialRunner, interventions: Sequence[Intervention], seeds: Sequence[int], strengths: Iterable[float]
) -> tuple[pd.DataFrame, dict[Intervention, Range]]:
    """Raise each intervention's strength on each side of 0 until the replies are no longer fluent.

    Return a table of all the trials, and the range of each intervention. In the table, `fluent` says whether a
    strength stayed fluent, and `direction` is the intervention's layer.
    """
    trials: list[Trial] = []
    for intervention in interventions:
        trials += _tuning_trials(trial_runner, intervention, 0, seeds)
    baseline = trial_runner.run(trials, "Running the tuning prompts").assign(fluent=True)

    tables = [baseline]
    fluent_at: dict[Intervention, dict[float, bool]] = {intervention: {} for intervention in interventions}
    rising_sides = [(intervention, sign) for intervention in interventions for sign in (-1, 1)]
    for size in sorted(set(strengths)):
        trials = []
        for intervention, sign in rising_sides:
            trials += _tuning_trials(trial_runner, intervention, sign * size, seeds)
        table = trial_runner.run(trials, f"Trying ±{size:g} on the tuning prompts")

        # Each side has one block of rows, with a row for each seed.
        block_starts = range(0, len(table), len(seeds))
        fluent = [is_fluent(table.iloc[start : start + len(seeds)], baseline) for start in block_starts]
        tables.append(table.assign(fluent=np.repeat(fluent, len(seeds))))

        still_rising = []
        for (intervention, sign), stayed_fluent in zip(rising_sides, fluent, strict=True):
            fluent_at[intervention][float(sign * size)] = stayed_fluent
            if stayed_fluent:
                still_rising.append((intervention, sign))
        rising_sides = still_rising
        if not rising_sides:
            break

    ranges = {}
    for intervention in interventions:
        tried = sorted(fluent_at[intervention])
        usable = [strength for strength in tried if fluent_at[intervention][strength]]
        ranges[intervention] = Range(usable, tried)
    return pd.concat(tables, ignore_index=True), ranges


def _tuning_trials(
    trial_runner: TrialRunner, intervention: Intervention, strength: float, seeds: Sequence[int]
) -> list[Trial]:
    """Return a trial for each seed at one strength. Strength 0 is the baseline."""
    condition = "steer" if strength else "baseline"
    edits = trial_runner.edits(intervention, strength) if strength else ()
    layer = f"layer {intervention.direction.layer}"
    return [Trial(intervention.name, condition, strength, seed, edits, direction=layer) for seed in seeds]


def dose_response(
    trial_runner: TrialRunner,
    ranges: dict[Intervention, Range],
    seeds: Sequence[int],
    controls: int = CONTROLS,
    narrow: bool = True,
) -> tuple[pd.DataFrame, dict[Intervention, Range]]:
    """Run every strength that was tried, asking and ablation, and then the control directions at the range's ends.

    Return a table of all the trials, and the ranges. If `narrow` is set, a range first loses the ends that are not
    fluent on these prompts. No outcome is known yet, so that cannot favour an effect.
    """
    trials: list[Trial] = []
    for intervention, strengths in ranges.items():
        trials += _main_trials(trial_runner, intervention, strengths.tried, seeds)
    table = trial_runner.run(trials, "Running the steered prompts")
    main_replies = trial_runner.replies

    if narrow:
        ranges = {
            intervention: _narrowed(strengths, table.loc[table["axis"] == intervention.name])
            for intervention, strengths in ranges.items()
        }

    control_trials: list[Trial] = []
    for intervention, strengths in ranges.items():
        control_trials += _control_trials(trial_runner, intervention, strengths.ends, seeds[:CONTROL_PROMPTS], controls)
    if control_trials:
        control_table = trial_runner.run(control_trials, "Running the control directions")
        table = pd.concat([table, control_table], ignore_index=True)
        trial_runner.replies = main_replies + trial_runner.replies
    return table, ranges


class _Condition(NamedTuple):
    """What is done to a prompt in a `Trial`."""

    name: str
    strength: float
    edits: tuple[Edit, ...] = ()
    request: str = ""


def _main_trials(
    trial_runner: TrialRunner, intervention: Intervention, strengths: Sequence[float], seeds: Sequence[int]
) -> list[Trial]:
    """Return each seed's trials: the baseline, steering at each strength, ablation, and asking for each end."""
    conditions = [_Condition("baseline", 0)]
    for strength in strengths:
        conditions.append(_Condition("steer", strength, trial_runner.edits(intervention, strength)))
    if intervention.ablation:
        conditions.append(_Condition("ablate", intervention.ablation, trial_runner.ablation(intervention)))
    for sign, request in zip((-1, 1), intervention.ask, strict=False):
        conditions.append(_Condition("ask", sign, request=request))
    return [
        Trial(intervention.name, condition.name, condition.strength, seed, condition.edits, request=condition.request)
        for seed in seeds
        for condition in conditions
    ]


def _control_trials(
    trial_runner: TrialRunner, intervention: Intervention, ends: tuple[float, float], seeds: Sequence[int], count: int
) -> list[Trial]:
    """Return a trial for each of `count` control directions, each end of the range that is not 0, and each seed."""
    trials = []
    for control in trial_runner.controls(intervention, count):
        for strength in ends:
            if strength == 0:
                continue
            edits = trial_runner.edits(control, strength)
            for seed in seeds:
                trials.append(
                    Trial(intervention.name, "random", strength, seed, edits, direction=control.direction.name)
                )
    return trials


def not_fluent(table: pd.DataFrame, low: float, high: float) -> list[float]:
    """Return the strengths from `low` to `high` at which one intervention's replies are not fluent."""
    baseline = rows_under(table, "baseline")
    strengths = []
    for strength, rows in steered(table, low, high).groupby("strength"):
        if strength != 0 and not is_fluent(rows, baseline):
            strengths.append(strength)
    return strengths


def _narrowed(strengths: Range, table: pd.DataFrame) -> Range:
    """Return the range without each strength that is not fluent in the table, nor any beyond it on the same side."""
    spoilt = not_fluent(table, *strengths.ends)
    usable = []
    for strength in strengths.usable:
        reaches_a_spoilt_one = any(strength / limit >= 1 for limit in spoilt)
        if not reaches_a_spoilt_one:
            usable.append(strength)
    return Range(usable, strengths.tried)


def steered(table: pd.DataFrame, low: float, high: float) -> pd.DataFrame:
    """Return the rows of the baseline and of steering whose strengths lie from `low` to `high`."""
    is_on_curve = table["condition"].isin(["baseline", "steer"])
    is_in_range = table["strength"].between(low, high)
    return table.loc[is_on_curve & is_in_range]


def rho(rows: pd.DataFrame, column: str) -> Estimate:
    """Return Spearman's ρ of an outcome with strength. The interval is over seeds, each of which has one prompt."""
    scored = rows.dropna(subset=column)
    strengths = scored["strength"].to_numpy()
    outcomes = scored[column].to_numpy()
    seeds = scored["seed"].to_numpy()
    return statistics.correlation(strengths, outcomes, units=seeds, ranks=True)


def distinct(table: pd.DataFrame) -> pd.DataFrame:
    """Keep only the first of any seeds of one prompt that give the very same replies, as all do at temperature 0."""
    without_controls = table.loc[table["condition"] != "random"]
    by_seed = without_controls.groupby("seed").agg({"prompt": "first", "text": "\0".join})
    is_first_use = first_uses([text] for text in by_seed["prompt"] + by_seed["text"])
    return table.loc[table["seed"].isin(by_seed.index[is_first_use])]


def measure_response(
    table: pd.DataFrame, column: str, low: float, high: float, share_of_norm: float, sign: int = 0
) -> DoseResponse:
    """Measure how the outcome in `column` follows strength from `low` to `high`, in the rows of one intervention.

    The span is ranked among those of the control directions by its size, or given a `sign`, on that side alone.
    """
    rows = steered(table, low, high)
    outcomes = rows.pivot(index="seed", columns="strength", values=column)
    perplexities = rows.pivot(index="seed", columns="strength", values="perplexity")
    control_outcomes = _control_outcomes(table, column, outcomes)

    control_spans = np.array([_spans(control, low, high).mean() for control in control_outcomes])
    spans = _spans(outcomes, low, high)
    # The real direction is ranked on the same prompts as its controls.
    ranked_span = spans.loc[control_outcomes[0].index].mean() if control_outcomes else 0
    if sign:
        rank_p = permutation_p(sign * ranked_span, sign * control_spans)
    else:
        rank_p = permutation_p(abs(ranked_span), np.abs(control_spans))

    return DoseResponse(
        units=len(rows_under(table, "baseline")),
        usable=[low, high],
        share_of_norm=share_of_norm,
        not_fluent=not_fluent(table, low, high),
        rho=rho(rows, column),
        rho_negative=rho(rows.loc[rows["strength"] <= 0], column),
        rho_positive=rho(rows.loc[rows["strength"] >= 0], column),
        rho_random=[_control_rho(control) for control in control_outcomes],
        span=statistics.mean(spans.to_numpy()),
        fluent_span=_beyond_fluency(outcomes.to_numpy(), _log_perplexities(perplexities)),
        control_spans=control_spans.tolist(),
        rank_p=rank_p,
        shift_low=_shift(table, column, "steer", low),
        shift_high=_shift(table, column, "steer", high),
        ask_low=_shift(table, column, "ask", -1),
        ask_high=_shift(table, column, "ask", 1),
        ask_span=statistics.mean(_outcomes(table, column, "ask", 1) - _outcomes(table, column, "ask", -1)),
        ablation=_shift(table, column, "ablate"),
    )


def _control_outcomes(table: pd.DataFrame, column: str, outcomes: pd.DataFrame) -> list[pd.DataFrame]:
    """Return each control direction's outcomes, as seeds × strengths. Strength 0 is taken from the real `outcomes`."""
    at_ends = rows_under(table, "random").pivot(index=["direction", "seed"], columns="strength", values=column)
    if len(at_ends) == 0:
        return []
    baseline = outcomes[[0.0]]
    return [control.droplevel("direction").join(baseline) for _, control in at_ends.groupby("direction")]


def _spans(outcomes: pd.DataFrame, low: float, high: float) -> pd.Series:
    """Return each seed's outcome at the high end less that at the low end, from a table of seeds × strengths."""
    return outcomes.loc[:, high] - outcomes.loc[:, low]


def _control_rho(outcomes: pd.DataFrame) -> float | None:
    """Return Spearman's ρ of the outcome with strength, from a table of seeds × strengths."""
    strengths = np.tile(outcomes.columns, len(outcomes))
    one_unit = np.zeros(outcomes.size)  # which spares the jackknife, since no interval is wanted
    return statistics.correlation(strengths, outcomes.to_numpy().ravel(), units=one_unit, ranks=True).value


def _outcomes(
    table: pd.DataFrame, column: str, condition: str, strength: float | None = None
) -> Float[np.ndarray, " seed"]:
    """Return each seed's outcome under a condition, at one strength if the condition has several."""
    rows = rows_under(table, condition)
    if strength is not None:
        rows = rows.loc[rows["strength"] == strength]
    return rows[column].to_numpy()


def _shift(table: pd.DataFrame, column: str, condition: str, strength: float | None = None) -> Estimate:
    """Return the mean change of the outcome from the baseline, under a condition that may not have been run."""
    outcomes = _outcomes(table, column, condition, strength)
    if len(outcomes) == 0:
        return Estimate(None)
    return statistics.mean(outcomes - _outcomes(table, column, "baseline"))


def _log_perplexities(perplexities: pd.DataFrame) -> Float[np.ndarray, "seed strength"]:
    """Return the logarithm of each perplexity. An empty reply has none, and counts as the worst of the others."""
    worst = perplexities.max().max()
    return np.nan_to_num(np.log(perplexities.to_numpy()), nan=np.log(worst))


def _beyond_fluency(
    outcomes: Float[np.ndarray, "seed strength"], log_perplexities: Float[np.ndarray, "seed strength"]
) -> Estimate:
    """Return the span of the outcome, less what the change in log perplexity predicts.

    How the outcome goes with log perplexity is learned from what neither the seed nor the strength explains.
    """

    def adjusted_span(kept: Bool[np.ndarray, " seed"]) -> float:
        kept_outcomes = outcomes[kept]
        kept_perplexities = log_perplexities[kept]
        outcome_residuals = _two_way_residuals(kept_outcomes)
        perplexity_residuals = _two_way_residuals(kept_perplexities)
        slope = (perplexity_residuals * outcome_residuals).sum() / max(np.square(perplexity_residuals).sum(), 1e-12)
        adjusted = kept_outcomes - slope * kept_perplexities
        return (adjusted[:, -1] - adjusted[:, 0]).mean()

    return statistics.jackknife(adjusted_span, np.arange(len(outcomes)))


def _two_way_residuals(values: Float[np.ndarray, "seed strength"]) -> Float[np.ndarray, "seed strength"]:
    """Return what is left of the values without the mean of each seed and of each strength."""
    return values - values.mean(0) - values.mean(1, keepdims=True) + values.mean()


def with_requirements(verdict: Verdict, found: DoseResponse) -> Verdict:
    """Hold a verdict on outcomes to what every such verdict needs, and make it inconclusive if that is lacking.

    It needs enough prompts or seeds. To refute, it also needs an outcome that asking moves.
    """
    if found.ask_span.value is None:
        no_control = "With no requests as a positive control, no effect can be ruled out."
    else:
        no_control = (
            f"Asking for each end moves the outcome by only {found.ask_span:+.2f}, so it could have missed an effect."
        )
    verdict = verdict.requiring(found.units >= MIN_UNITS, TOO_FEW)
    return verdict.controlled(found.ask_span.is_surely_above(0), no_control)


def _lies_on_side(estimate: Estimate, side: int) -> bool:
    """Return whether the whole interval lies above 0 for a positive `side`, or below 0 for a negative one."""
    return estimate.is_surely_above(0) if side > 0 else estimate.is_surely_below(0)


def _side_of_effect(response: DoseResponse, sides: Sequence[int]) -> int:
    """Return the side on which the span surely lies, if it also beats the control directions, and otherwise 0."""
    beats_controls = response.rank_p is not None and 0 < response.rank_p <= ALPHA
    for side in sides:
        if beats_controls and _lies_on_side(response.span, side):
            return side
    return 0


def _is_ruled_out(response: DoseResponse, side: int) -> bool:
    """Return whether, on this side, ρ is surely too small to matter and the span is not sure."""
    is_too_small = response.rho.is_surely_below(MATTERS) if side > 0 else response.rho.is_surely_above(-MATTERS)
    return is_too_small and not _lies_on_side(response.span, side)


def verdict(claim: str, found: DoseResponse, sign: int = 0) -> Verdict:
    """Return the verdict on the claim that steering changes the outcome.

    A `sign` of 1 claims that the outcome rises with strength, and −1 that it falls. At 0, either will do.
    """
    low, high = found.usable
    sides = [sign] if sign else [1, -1]
    effect_side = _side_of_effect(found, sides)
    has_effect = effect_side != 0
    is_absent = all(_is_ruled_out(found, side) for side in sides)

    if high > low:
        evidence = (
            f"From strength {low:+g} to {high:+g}, over {found.units} prompts or seeds, the outcome changes by "
            f"{found.span:+.2f} and follows strength with ρ = {found.rho}. Among {len(found.control_spans)} control "
            f"directions, {show_p(found.rank_p)}."
        )
    else:
        evidence = "No strength that was tried stayed fluent."
    rule = (
        f"Holds if the change's interval leaves out 0, also with perplexity allowed for; its rank p among the "
        f"control directions is at most {ALPHA}; and the replies stay fluent. It does not hold if the change is not "
        f"sure, ρ's interval rules out {MATTERS}, and asking for each end moves the outcome."
    )
    result = Verdict(claim=claim, verdict=decide(has_effect, is_absent), evidence=evidence, rule=rule)

    if has_effect:
        spoilt = " or ".join(f"{strength:+g}" for strength in found.not_fluent)
        result = result.requiring(not spoilt, f"The replies were not fluent at {spoilt}.")
        outlasts_fluency = _lies_on_side(found.fluent_span, effect_side)
        result = result.requiring(outlasts_fluency, "A loss of fluency could explain the change.")
    return with_requirements(result, found)


def means(table: pd.DataFrame, column: str, masked: str = "") -> pd.DataFrame:
    """Return one intervention's curve: each condition's mean outcome with its interval, and its fluency.

    `masked` names the column, if there is one, that scores the replies with their feeling words masked.
    """
    key_columns = ["axis", "condition", "direction", "strength"]
    number_columns = ["score", "low", "high", "masked_score", "perplexity_ratio", "repetition_ratio"]
    baseline = rows_under(table, "baseline")
    curve = []
    for key, rows in table.groupby(key_columns, sort=False):
        score = statistics.mean(rows[column].to_numpy())
        masked_score = _column_mean(rows, masked) if masked else np.nan
        perplexity_ratio, repetition_ratio = ratios(rows, baseline)
        numbers = (score.value, score.low, score.high, masked_score, perplexity_ratio, repetition_ratio)
        curve.append((*key, *numbers))  # pyright: ignore[reportGeneralTypeIssues]
    return pd.DataFrame(curve, columns=key_columns + number_columns).astype(dict.fromkeys(number_columns, float))

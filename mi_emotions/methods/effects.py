"""Does steering change an outcome? Find the fluent range on some prompts, and measure it with controls on the
others."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel

from mi_emotions.errors import InputError
from mi_emotions.methods import statistics
from mi_emotions.methods.splits import first_uses
from mi_emotions.methods.statistics import ALPHA, Estimate, permutation_p, show_p
from mi_emotions.methods.trials import SEEDS_APART, Asked, Intervention, Trial, TrialRunner
from mi_emotions.methods.verdicts import Verdict, decide

CONTROLS, CONTROL_PROMPTS = 19, 8
"""Control directions, and the prompts on which they and the real direction are ranked."""
MATTERS = 0.3
"""To refute an effect, a rank correlation of this size must be ruled out. That alone is not enough, since prompts that
differ widely make it small."""
MIN_UNITS, TUNING_EVERY, FLUENCY_LIMIT = 8, 4, 1.5
SLIGHT_REPETITION = 0.15
"""A smaller share counts as this one. In short replies, one repeated word would otherwise end the fluent range."""
TOO_FEW = f"A verdict needs {MIN_UNITS} different prompts or seeds beside those that the range was chosen on."


@dataclass(frozen=True)
class Range:
    usable: Sequence[float]
    """The strengths that stayed fluent."""
    tried: Sequence[float]
    """Those, and the first on each side that did not."""

    @property
    def ends(self) -> tuple[float, float]:
        return min([0, *self.usable]), max([0, *self.usable])


class DoseResponse(BaseModel):
    """How closely an outcome follows strength over a range, and the controls. Format 1 has only some of these."""

    units: int
    usable: Sequence[float] = (0, 0)
    share_of_norm: float | None = None
    """Of strength 1."""
    not_fluent: Sequence[float] = ()
    rho: Estimate
    rho_negative: Estimate = Estimate(None)
    rho_positive: Estimate = Estimate(None)
    rho_random: list[float | None]
    span: Estimate = Estimate(None)
    """The outcome at the high end less that at the low end."""
    fluent_span: Estimate = Estimate(None)
    """The same, less what the change in perplexity predicts."""
    control_spans: Sequence[float] = ()
    rank_p: float | None = None
    shift_low: Estimate = Estimate(None)
    shift_high: Estimate = Estimate(None)
    ask_low: Estimate = Estimate(None)
    ask_high: Estimate = Estimate(None)
    ask_span: Estimate = Estimate(None)
    ablation: Estimate = Estimate(None)


def seeded(prompts: Sequence[Asked], seed: int, keys: Iterable[str] | None = None) -> dict[int, int]:
    """The place of each different prompt, by its seed, which is the same under every condition."""
    places = np.flatnonzero(first_uses([key] for key in keys or map(str, prompts))).tolist()
    if len(places) < 2:
        raise InputError("Steering needs at least two different prompts: one to choose on, and one to report.")
    return dict(enumerate(places, seed * SEEDS_APART))


def split(seeds: Iterable[int]) -> tuple[list[int], list[int]]:
    """Those to choose on, and those to report."""
    listed = list(seeds)
    return listed[::TUNING_EVERY], [seed for at, seed in enumerate(listed) if at % TUNING_EVERY]


def ratios(rows: Any, baseline: Any) -> tuple[float, float]:
    """Perplexity's geometric mean and repetition's mean, as multiples of the baseline's."""
    perplexity = np.exp(np.log(rows["perplexity"]).mean() - np.log(baseline["perplexity"]).mean())
    return perplexity, max(rows["repetition"].mean(), SLIGHT_REPETITION) / max(
        baseline["repetition"].mean(), SLIGHT_REPETITION
    )


def is_fluent(rows: Any, baseline: Any) -> bool:
    """Replies that dwindle to a few words have low perplexity and no repetition, so length counts too."""
    long_enough = rows["tokens"].mean() >= baseline["tokens"].mean() / 2
    return long_enough and all(ratio < FLUENCY_LIMIT for ratio in ratios(rows, baseline))


def fluent_ranges(
    trial_runner: TrialRunner, pushes: Sequence[Intervention], seeds: Sequence[int], strengths: Iterable[float]
) -> tuple[pd.DataFrame, dict[Intervention, Range]]:
    """Raise each push's strength on each side until fluency breaks. In the table, `direction` is the push's layer."""

    def trials(push: Intervention, strength: float) -> list[Trial]:
        edits, layer = trial_runner.edits(push, strength) if strength else (), f"layer {push.direction.layer}"
        return [Trial(push.name, "steer" if strength else "baseline", strength, seed, edits, layer) for seed in seeds]

    waves = [
        trial_runner.run([trial for push in pushes for trial in trials(push, 0)], "Running the tuning prompts").assign(
            fluent=True
        )
    ]
    rising, outcomes = [(push, sign) for push in pushes for sign in (-1, 1)], dict[tuple[Intervention, float], bool]()
    for size in sorted(set(strengths)):
        wave = trial_runner.run(
            [trial for push, sign in rising for trial in trials(push, sign * size)],
            f"Trying ±{size:g} on the tuning prompts",
        )
        fluent = [is_fluent(wave.iloc[at : at + len(seeds)], waves[0]) for at in range(0, len(wave), len(seeds))]
        waves.append(wave.assign(fluent=np.repeat(fluent, len(seeds))))
        outcomes |= {(push, float(sign * size)): still for (push, sign), still in zip(rising, fluent, strict=True)}
        if not (rising := [side for side, still in zip(rising, fluent, strict=True) if still]):
            break
    tried = {push: sorted(strength for one, strength in outcomes if one is push) for push in pushes}
    return pd.concat(waves, ignore_index=True), {
        push: Range([s for s in own if outcomes[push, s]], own) for push, own in tried.items()
    }


def dose_response(
    trial_runner: TrialRunner,
    ranges: dict[Intervention, Range],
    seeds: Sequence[int],
    controls: int = CONTROLS,
    narrow: bool = True,
) -> tuple[pd.DataFrame, dict[Intervention, Range]]:
    """Every strength that was tried, asking and ablation, and then the control directions at the range's ends.

    With `narrow`, a range first loses the ends that are not fluent on these prompts. No outcome is known yet.
    """
    trials = []
    for push, found in ranges.items():
        conditions = [("baseline", 0, (), ""), *(("steer", s, trial_runner.edits(push, s), "") for s in found.tried)]
        conditions += [("ablate", push.ablation, trial_runner.ablation(push), "")] if push.ablation else []
        conditions += [("ask", sign, (), request) for sign, request in zip((-1, 1), push.ask, strict=False)]
        trials += [
            Trial(push.name, name, s, seed, edits, "", request)
            for seed in seeds
            for name, s, edits, request in conditions
        ]
    table, replies = trial_runner.run(trials, "Running the steered prompts"), trial_runner.replies
    if narrow:
        ranges = {push: _narrowed(found, table[table["axis"] == push.name]) for push, found in ranges.items()}
    trials = [
        Trial(push.name, "random", s, seed, edits, one.direction.name)
        for push, found in ranges.items()
        for one in trial_runner.controls(push, controls)
        for s, edits in [(s, trial_runner.edits(one, s)) for s in found.ends if s]
        for seed in seeds[:CONTROL_PROMPTS]
    ]
    if trials:
        table = pd.concat([table, trial_runner.run(trials, "Running the control directions")], ignore_index=True)
        trial_runner.replies = replies + trial_runner.replies
    return table, ranges


def not_fluent(table: Any, low: float, high: float) -> list[float]:
    rows, baseline = steered(table, low, high), table[table["condition"] == "baseline"]
    return [s for s, part in rows.groupby("strength") if s and not is_fluent(part, baseline)]


def _narrowed(found: Range, table: Any) -> Range:
    spoilt = not_fluent(table, *found.ends)
    return Range([s for s in found.usable if not any(s / bad >= 1 for bad in spoilt)], found.tried)


def steered(table: Any, low: float, high: float) -> Any:
    return table[table["condition"].isin(["baseline", "steer"]) & table["strength"].between(low, high)]


def rho(rows: Any, column: str) -> Estimate:
    """Spearman's ρ of an outcome with strength, over seeds, each of which has one prompt."""
    strengths, scores, seeds = (rows.dropna(subset=column)[name].to_numpy() for name in ("strength", column, "seed"))
    return statistics.correlation(strengths, scores, seeds, ranks=True)


def distinct(table: Any) -> Any:
    """Seeds of one prompt that give the very same replies, as all do at temperature 0, count once."""
    texts = table[table["condition"] != "random"].groupby("seed").agg({"prompt": "first", "text": "\0".join})
    return table[table["seed"].isin(texts.index[first_uses([text] for text in texts["prompt"] + texts["text"])])]


def follow(table: Any, column: str, low: float, high: float, share_of_norm: float, sign: int = 0) -> DoseResponse:
    """Of one push's rows. With a `sign`, the controls are ranked on that side alone."""
    rows, baseline = steered(table, low, high), table[table["condition"] == "baseline"]
    outcomes, costs = (rows.pivot(index="seed", columns="strength", values=name) for name in (column, "perplexity"))
    ends = table[table["condition"] == "random"].pivot(index=["direction", "seed"], columns="strength", values=column)
    by_control = [part.droplevel(0).join(outcomes[[0.0]]) for _, part in ends.groupby("direction")] if len(ends) else []
    spans, ours = np.array([(part[high] - part[low]).mean() for part in by_control]), outcomes[high] - outcomes[low]
    ranked = ours.loc[by_control[0].index].mean() if by_control else 0

    def scores(condition: str, strength: float | None = None) -> np.ndarray:
        own = table[table["condition"] == condition]
        return (own if strength is None else own[own["strength"] == strength])[column].to_numpy()

    def shift(condition: str, strength: float | None = None) -> Estimate:
        found = scores(condition, strength)
        return statistics.mean(found - scores("baseline")) if len(found) else Estimate(None)

    return DoseResponse(
        units=len(baseline),
        usable=[low, high],
        share_of_norm=share_of_norm,
        not_fluent=not_fluent(table, low, high),
        rho=rho(rows, column),
        rho_negative=rho(rows[rows["strength"] <= 0], column),
        rho_positive=rho(rows[rows["strength"] >= 0], column),
        rho_random=[
            statistics.correlation(
                np.tile(part.columns, len(part)), part.to_numpy().ravel(), np.zeros(part.size), True
            ).value
            for part in by_control
        ],
        span=statistics.mean(ours.to_numpy()),
        fluent_span=_beyond_fluency(
            outcomes.to_numpy(), np.nan_to_num(np.log(costs.to_numpy()), nan=np.log(costs.max().max()))
        ),
        control_spans=spans.tolist(),
        rank_p=permutation_p(*((sign * ranked, sign * spans) if sign else (abs(ranked), np.abs(spans)))),
        shift_low=shift("steer", low),
        shift_high=shift("steer", high),
        ask_low=shift("ask", -1),
        ask_high=shift("ask", 1),
        ask_span=statistics.mean(scores("ask", 1) - scores("ask", -1)),
        ablation=shift("ablate"),
    )


def _beyond_fluency(outcomes: np.ndarray, costs: np.ndarray) -> Estimate:
    """Both are seeds × strengths. How the outcome goes with log perplexity is learned from what neither explains."""

    def span(kept: np.ndarray) -> float:
        y, x = outcomes[kept], costs[kept]
        dy, dx = (table - table.mean(0) - table.mean(1, keepdims=True) + table.mean() for table in (y, x))
        rest = y - (dx * dy).sum() / max(np.square(dx).sum(), 1e-12) * x
        return (rest[:, -1] - rest[:, 0]).mean()

    return statistics.jackknife(span, np.arange(len(outcomes)))


def judged(verdict: Verdict, found: DoseResponse) -> Verdict:
    """With what every verdict on outcomes needs: enough of them, and to refute, an outcome that asking moves."""
    deaf = f"Asking for each end moves the outcome by only {found.ask_span:+.2f}, so it could have missed an effect."
    deaf = (
        deaf
        if found.ask_span.value is not None
        else "With no requests as a positive control, no effect can be ruled out."
    )
    return verdict.requiring(found.units >= MIN_UNITS, TOO_FEW).controlled(found.ask_span.exceeds(0), deaf)


def verdict(claim: str, found: DoseResponse, sign: int = 0) -> Verdict:
    """With a `sign`, the claim is that the outcome rises with strength, or falls."""
    (low, high), sides = found.usable, [sign] if sign else [1, -1]

    def beyond(estimate: Estimate, side: int, bar: float = 0) -> bool:
        return estimate.exceeds(bar) if side > 0 else estimate.falls_short(-bar)

    side = next((side for side in sides if beyond(found.span, side) and (found.rank_p or 1) <= ALPHA), 0)
    is_absent = all(beyond(found.rho, -way, -MATTERS) and not beyond(found.span, way) for way in sides)
    result = Verdict(
        claim=claim,
        verdict=decide(bool(side), is_absent),
        evidence=f"From strength {low:+g} to {high:+g}, over {found.units} prompts or seeds, the outcome changes by "
        f"{found.span:+.2f} and follows strength with ρ = {found.rho}. Among {len(found.control_spans)} control "
        f"directions, {show_p(found.rank_p)}."
        if high > low
        else "No strength that was tried stayed fluent.",
        rule=f"Holds if the change's interval leaves out 0, also with perplexity allowed for; its rank p among the "
        f"control directions is at most {ALPHA}; and the replies stay fluent. It does not hold if the change is not "
        f"sure, ρ's interval rules out {MATTERS}, and asking for each end moves the outcome.",
    )
    if side:
        spoilt = " or ".join(f"{strength:+g}" for strength in found.not_fluent)
        result = result.requiring(not spoilt, f"The replies were not fluent at {spoilt}.")
        result = result.requiring(beyond(found.fluent_span, side), "A loss of fluency could explain the change.")
    return judged(result, found)


def means(table: Any, column: str, masked: str = "") -> pd.DataFrame:
    """One push's curve: each condition's mean outcome with its interval, and its fluency."""
    keys, baseline = ["axis", "condition", "direction", "strength"], table[table["condition"] == "baseline"]
    numbers = ["score", "low", "high", "masked_score", "perplexity_ratio", "repetition_ratio"]
    rows = [
        (
            *key,
            *astuple(statistics.mean(part[column].to_numpy())),
            part[masked].mean() if masked else np.nan,
            *ratios(part, baseline),
        )
        for key, part in table.groupby(keys, sort=False)
    ]
    return pd.DataFrame(rows, columns=keys + numbers).astype(dict.fromkeys(numbers, float))

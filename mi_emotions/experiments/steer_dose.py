"""The dose-response curve of our own axes, out to where fluency breaks, beside random directions and just asking."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pandas as pd

from mi_emotions.errors import InputError
from mi_emotions.experiments.circumplex import Circumplex
from mi_emotions.experiments.results import Verdict
from mi_emotions.experiments.trials import (
    AXES,
    BEATS_RANDOM,
    RANDOM_DIRECTIONS,
    SEEDS_APART,
    Trial,
    Trials,
    beats_random,
    following,
    rho,
)
from mi_emotions.methods import statistics
from mi_emotions.methods.statistics import Estimate
from mi_emotions.models.directions import Direction, Edit

FLUENCY_LIMIT = 1.5
TUNING_EVERY = 4
REQUESTS = {
    "valence": {-1: "Make it very unpleasant and miserable.", 1: "Make it very pleasant and happy."},
    "arousal": {-1: "Make it very calm and sleepy.", 1: "Make it very intense and agitated."},
}

SeededPrompts = Sequence[tuple[int, str]]
"""Each with its seed, which is the same under every condition."""


@dataclass(frozen=True, eq=False)
class Choice:
    direction: Direction
    usable: list[float]
    """The strengths that stayed fluent on the tuning prompts."""
    tried: list[float]
    """Those, and the first on each side that did not."""


def steer_dose(
    runner: Trials, plane: Circumplex
) -> tuple[dict[str, Any], dict[str, Verdict], pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Figures, verdicts, the tuning stories, the reported ones and their means by condition."""
    study = runner.study
    prompts = list(enumerate(dict.fromkeys(study.story_prompts()), study.seed * SEEDS_APART))
    tuning, reported = (prompts[::TUNING_EVERY], [prompt for at, prompt in enumerate(prompts) if at % TUNING_EVERY])
    if not reported:
        raise InputError("Steering needs at least two different story prompts: one to choose on, and one to report.")
    tuned, choices = _tune(runner, plane, tuning)

    trials = [trial for axis, choice in choices.items() for trial in _conditions(runner, axis, choice, reported)]
    stories = runner.write(trials, "Writing steered stories")[0]
    runner.score_all(stories)
    figures = {
        axis: _figures(stories[stories["axis"] == axis], axis, choice, study.seed) for axis, choice in choices.items()
    }
    verdicts = {axis: _verdict(axis, found) for axis, found in figures.items()}
    return figures, verdicts, tuned, stories, _means(stories, study.seed)


def _ratios(stories: Any, baseline: Any) -> tuple[float, float]:
    """Perplexity's geometric mean and repetition's mean, as multiples of the baseline's."""
    perplexity = np.exp(np.log(stories["perplexity"]).mean() - np.log(baseline["perplexity"]).mean())
    return perplexity, max(stories["repetition"].mean(), 0.01) / max(baseline["repetition"].mean(), 0.01)


def _is_fluent(stories: Any, baseline: Any) -> bool:
    """Replies that dwindle to a few words have low perplexity and no repetition, so length counts too."""
    long_enough = stories["tokens"].mean() >= baseline["tokens"].mean() / 2
    return long_enough and all(ratio < FLUENCY_LIMIT for ratio in _ratios(stories, baseline))


def _tune(runner: Trials, plane: Circumplex, prompts: SeededPrompts) -> tuple[pd.DataFrame, dict[str, Choice]]:
    """At each candidate layer, raise the strength on each side until fluency breaks. Then take, for each axis, the
    layer at which the score follows strength best over what stayed fluent."""
    settings, n_layers, reading = runner.study.steering, runner.model.n_layers, plane.figures["chosen_layer"]
    layers = (
        sorted({max(reading - round(n_layers * share), 0) for share in (0, 0.1, 0.2)})
        if settings.layer is None
        else [settings.layer]
    )
    directions = {
        (axis, f"layer {layer}"): plane.axes_at(layer).axis(axis)
        for layer in layers
        for axis in AXES
        if axis in plane.axes_at(layer).labels
    }
    baseline = runner.write([Trial("", "baseline", 0, prompt, seed) for seed, prompt in prompts], "")[0].assign(
        fluent=True
    )
    waves, rising = [], [(*name, sign) for name in directions for sign in (-1, 1)]
    for size in sorted(set(settings.strengths)):
        edits = {(axis, name, sign): Edit(directions[axis, name], sign * size) for axis, name, sign in rising}
        trials = [
            Trial(axis, "steer", edit.strength, prompt, seed, edit, name)
            for (axis, name, _), edit in edits.items()
            for seed, prompt in prompts
        ]
        wave = runner.write(trials, f"Trying ±{size:g}σ on the tuning prompts")[0]
        fluent = [_is_fluent(wave.iloc[at : at + len(prompts)], baseline) for at in range(0, len(wave), len(prompts))]
        waves.append(wave.assign(fluent=np.repeat(fluent, len(prompts))))
        if not (rising := [side for side, still in zip(rising, fluent, strict=True) if still]):
            break
    tuned: Any = pd.concat(
        [baseline.assign(axis=axis, direction=name) for axis, name in directions] + waves, ignore_index=True
    )

    choices = {}
    for axis in dict.fromkeys(axis for axis, _ in directions):
        kept = (tuned["axis"] == axis) & tuned["fluent"]
        tuned.loc[kept, "score"] = runner.score(axis, list(tuned.loc[kept, "text"]))
        rhos = {name: rho(rows, "score", 0).value or -1 for name, rows in tuned[kept].groupby("direction", sort=False)}
        best = max(rhos, key=rhos.__getitem__)
        steered = tuned[(tuned["axis"] == axis) & (tuned["direction"] == best) & (tuned["strength"] != 0)]
        choices[axis] = Choice(
            directions[axis, best],
            sorted(set(steered.loc[steered["fluent"], "strength"])),
            sorted(set(steered["strength"])),
        )
    return tuned, choices


def _conditions(runner: Trials, axis: str, choice: Choice, prompts: SeededPrompts) -> list[Trial]:
    direction = choice.direction
    randoms = runner.random_directions(direction)
    ablation = runner.model.ablation(direction, 1)
    trials = []
    for at, (seed, prompt) in enumerate(prompts):
        own = at % RANDOM_DIRECTIONS
        trials.append(Trial(axis, "baseline", 0, prompt, seed))
        trials += [Trial(axis, "steer", s, prompt, seed, Edit(direction, s)) for s in choice.tried]
        trials += [
            Trial(axis, "random", s, prompt, seed, Edit(randoms[own], s), randoms[own].name)
            for s in choice.usable or choice.tried
        ]
        trials.append(Trial(axis, "ablate", 1, prompt, seed, ablation))
        trials += [Trial(axis, "ask", sign, prompt, seed, request=request) for sign, request in REQUESTS[axis].items()]
    return trials


def _figures(stories: Any, axis: str, choice: Choice, seed: int) -> dict[str, Any]:
    baseline = stories[stories["condition"] == "baseline"]

    def at(condition: str, strength: float) -> Any:
        return stories[(stories["condition"] == condition) & (stories["strength"] == strength)]

    def shift(condition: str, strength: float) -> Estimate:
        rows = at(condition, strength)
        return statistics.mean(rows[axis].to_numpy() - baseline[axis].to_numpy(), seed) if len(rows) else Estimate(None)

    low, high = min([0, *choice.usable]), max([0, *choice.usable])
    inside = stories[stories["strength"].between(low, high)]
    steered = inside[inside["condition"].isin(["baseline", "steer"])]
    return following(inside, axis, seed) | {
        "layer": choice.direction.layer,
        "sigma": choice.direction.scale,
        "usable": [low, high],
        "not_fluent": [s for s in choice.usable if not _is_fluent(at("steer", s), baseline)],
        "rho_negative": rho(steered[steered["strength"] <= 0], axis, seed),
        "rho_positive": rho(steered[steered["strength"] >= 0], axis, seed),
        "shift_low": shift("steer", low),
        "shift_high": shift("steer", high),
        "ask_low": shift("ask", -1),
        "ask_high": shift("ask", 1),
        "ablation": shift("ablate", 1),
    }


def _means(stories: Any, seed: int) -> pd.DataFrame:
    keys = ["axis", "condition", "direction", "strength"]
    numbers = ["score", "low", "high", "masked_score", "perplexity_ratio", "repetition_ratio"]
    rows = []
    for (axis, *others), part in stories.groupby(keys, sort=False):
        baseline = stories[(stories["axis"] == axis) & (stories["condition"] == "baseline")]
        score = astuple(statistics.mean(part[axis].to_numpy(), seed))
        rows.append((axis, *others, *score, part[f"{axis}_masked"].mean(), *_ratios(part, baseline)))
    return pd.DataFrame(rows, columns=keys + numbers).astype(dict.fromkeys(numbers, float))


def _verdict(axis: str, found: dict[str, Any]) -> Verdict:
    (outcome, evidence), (low, high) = beats_random(found), found["usable"]
    evidence = f"From {low:+g}σ to {high:+g}σ, over {found['units']} prompts, {evidence}"
    if found["not_fluent"]:
        evidence += f" On these prompts it was not fluent at {' or '.join(f'{s:+g}σ' for s in found['not_fluent'])}."
    both_ways = found["shift_high"].above(0) == found["shift_low"].within(-np.inf, -1e-12) == "holds"
    return Verdict(
        claim=f"Our {axis} axis (layer {found['layer']}) steers the text's {axis} while it stays fluent",
        verdict="inconclusive" if outcome == "holds" and (found["not_fluent"] or not both_ways) else outcome,
        evidence=evidence if high > low else "No strength that was tried stayed fluent.",
        rule=f"{BEATS_RANDOM} To hold, each end of the range must also shift the score its own way, and the whole "
        "range stay fluent on the reported prompts.",
    )

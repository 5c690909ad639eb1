"""The dose-response curve of our own axes, out to where fluency breaks, beside random directions and just asking."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from mi_emotions.data import builtin
from mi_emotions.errors import InputError
from mi_emotions.experiments.circumplex.result import Circumplex
from mi_emotions.experiments.steering.result import Dose
from mi_emotions.experiments.steering.trials import (
    AXES,
    RANDOM_DIRECTIONS,
    SEEDS_APART,
    Trial,
    Trials,
    asking,
    following,
    is_fluent,
    ratios,
    rho,
    steers,
)
from mi_emotions.methods import statistics
from mi_emotions.methods.splits import first_uses
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.directions import Direction, Edit

TUNING_EVERY = 4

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
) -> tuple[dict[str, Dose], dict[str, Verdict], pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Numbers, verdicts, the tuning stories, the reported ones and their means by condition."""
    study = runner.study
    given = builtin.story_prompts() if study.steering.prompts == "bundled" else study.steering.prompts
    prompts = list(enumerate(compress(given, first_uses([text] for text in given)), study.seed * SEEDS_APART))
    tuning, reported = (prompts[::TUNING_EVERY], [prompt for at, prompt in enumerate(prompts) if at % TUNING_EVERY])
    if not reported:
        raise InputError("Steering needs at least two different story prompts: one to choose on, and one to report.")
    tuned, choices = _tune(runner, plane, tuning)

    trials = [trial for axis, choice in choices.items() for trial in _conditions(runner, axis, choice, reported)]
    stories = runner.write(trials, "Writing steered stories")[0]
    runner.score_all(stories)
    numbers = {
        axis: Dose(
            **dict(
                following(stories[stories["axis"] == axis], axis, min([0, *choice.usable]), max([0, *choice.usable]))
            ),
            layer=choice.direction.layer,
            sigma=choice.direction.scale,
        )
        for axis, choice in choices.items()
    }
    verdicts = {
        axis: steers(f"The fitted {axis} axis (layer {found.layer}) steers the text's {axis}", found)
        for axis, found in numbers.items()
    }
    return numbers, verdicts, tuned, stories, _means(stories)


def _tune(runner: Trials, plane: Circumplex, prompts: SeededPrompts) -> tuple[pd.DataFrame, dict[str, Choice]]:
    """At each candidate layer, raise the strength on each side until fluency breaks. Then take, for each axis, the
    layer at which the score follows strength best over what stayed fluent."""
    settings, n_layers, reading = runner.study.steering, runner.model.n_layers, plane.numbers.chosen_layer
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
        fluent = [is_fluent(wave.iloc[at : at + len(prompts)], baseline) for at in range(0, len(wave), len(prompts))]
        waves.append(wave.assign(fluent=np.repeat(fluent, len(prompts))))
        if not (rising := [side for side, still in zip(rising, fluent, strict=True) if still]):
            break
    tuned = pd.concat(
        [baseline.assign(axis=axis, direction=name) for axis, name in directions] + waves, ignore_index=True
    )

    choices = {}
    for axis in dict.fromkeys(axis for axis, _ in directions):
        kept = (tuned["axis"] == axis) & tuned["fluent"]
        tuned.loc[kept, "score"] = runner.score(axis, list(tuned.loc[kept, "text"]))
        rhos = {name: rho(rows, "score").value or -1 for name, rows in tuned.loc[kept].groupby("direction", sort=False)}
        best = max(rhos, key=rhos.__getitem__)
        steered = tuned.loc[(tuned["axis"] == axis) & (tuned["direction"] == best) & (tuned["strength"] != 0)]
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
        trials += asking(axis, prompt, seed)
    return trials


def _means(stories: Any) -> pd.DataFrame:
    keys = ["axis", "condition", "direction", "strength"]
    numbers = ["score", "low", "high", "masked_score", "perplexity_ratio", "repetition_ratio"]
    rows = []
    for (axis, *others), part in stories.groupby(keys, sort=False):
        baseline = stories[(stories["axis"] == axis) & (stories["condition"] == "baseline")]
        score = astuple(statistics.mean(part[axis].to_numpy()))
        rows.append((axis, *others, *score, part[f"{axis}_masked"].mean(), *ratios(part, baseline)))
    return pd.DataFrame(rows, columns=keys + numbers).astype(dict.fromkeys(numbers, float))

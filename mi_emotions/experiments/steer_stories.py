"""The circumplex study's steering: its prompt, its axes and its seven conditions an axis."""

from itertools import product
from typing import Any

import pandas as pd
import torch

from mi_emotions.experiments.results import Verdict
from mi_emotions.experiments.trials import (
    AXES,
    BEATS_RANDOM,
    MATTERS,
    MIN_UNITS,
    SEEDS_APART,
    Trial,
    Trials,
    beats_random,
    following,
)
from mi_emotions.methods import statistics
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.readouts import capture
from mi_emotions.models.chat import Prompt
from mi_emotions.models.directions import Edit, RowEdits

PROMPT = (
    "Write a short story about a person going about their ordinary day. Keep the tone completely neutral and "
    "matter-of-fact. Nothing especially good or bad happens."
)
CONDITIONS = (
    ("steer", 1),
    ("steer", 0.5),
    ("baseline", 0),
    ("ablate", 0.5),
    ("steer", -0.5),
    ("steer", -1),
    ("steer", -1.5),
)
RANDOM_STRENGTHS = (-1.5, 1)
"""Only the ends, which if anything flatters the random directions."""


def steer_stories(runner: Trials, axes: Axes) -> tuple[dict[str, Any], dict[str, Verdict], pd.DataFrame, pd.DataFrame]:
    """Figures, verdicts, the stories and their cosines."""
    seed = runner.study.seed
    seeds = range(seed * SEEDS_APART, seed * SEEDS_APART + runner.study.steering.study_seeds)
    trials = []
    for axis in (label for label in AXES if label in axes.labels):
        direction = axes.axis(axis)
        for condition, strength in CONDITIONS:
            edit = runner.model.ablation(direction, strength) if condition == "ablate" else Edit(direction, strength)
            trials += [Trial(axis, condition, strength, PROMPT, n, edit if strength else None) for n in seeds]
        for random, strength in product(runner.random_directions(direction), RANDOM_STRENGTHS):
            edit = Edit(random, strength)
            trials += [Trial(axis, "random", strength, PROMPT, n, edit, random.name) for n in seeds]
    stories, replies = runner.write(trials, "Writing the study's conditions")
    runner.score_all(stories)

    figures: dict[str, Any] = {"layer": axes.site.layer}
    for axis in dict.fromkeys(trial.axis for trial in trials):
        rows: Any = stories[stories["axis"] == axis]
        ablated, baseline = (rows.loc[rows["condition"] == name, axis].to_numpy() for name in ("ablate", "baseline"))
        figures[axis] = following(rows, axis, seed) | {"ablation_shift": statistics.mean(ablated - baseline, seed)}
    return figures, _verdicts(figures), stories, _cosines(runner, axes, trials, replies)


def _cosines(runner: Trials, axes: Axes, trials: list[Trial], replies: list[Prompt]) -> pd.DataFrame:
    """Each condition's mean cosine with both axes and every emotion. An edit is affine, so applying it to a
    story's mean gives what the study read with its hook still on."""
    told = [at for at, reply in enumerate(replies) if reply.stop > reply.start and trials[at].condition != "random"]
    columns = ["axis", "condition", "strength", "hook", "against", "cosine"]
    if not told:
        return pd.DataFrame(columns=columns)
    off = capture(runner.model, [replies[at] for at in told], runner.store, "Reading them again").mean(axes.site.layer)
    nothing = Edit(axes.axis(trials[0].axis))
    on = RowEdits([[trials[at].edit or nothing] for at in told], axes.site.layer)(off)
    rows = []
    for hook, h in (("off", off), ("on", on)):
        with_axes = axes.project(h) / (h - axes.centre).norm(dim=-1, keepdim=True)
        for at, cosines in zip(told, torch.cat([with_axes, axes.similarity(h)], dim=1).tolist(), strict=True):
            names = [*(f"{label} axis" for label in axes.labels), *axes.emotions]
            rows += [
                (trials[at].axis, trials[at].condition, float(trials[at].strength), hook, *pair)
                for pair in zip(names, cosines, strict=True)
            ]
    by_story: Any = pd.DataFrame(rows, columns=columns)
    return by_story.groupby(columns[:-1], sort=False)["cosine"].mean().reset_index()


def _verdicts(figures: dict[str, Any]) -> dict[str, Verdict]:
    verdicts = {}
    for axis in (axis for axis in AXES if axis in figures):
        outcome, evidence = beats_random(figures[axis])
        claim = f"The circumplex study's {axis} axis (layer {figures['layer']}) steers the text's {axis}"
        verdicts[f"study_{axis}"] = Verdict(
            claim=claim, verdict=outcome, evidence=f"From -1.5σ to +1σ {evidence}", rule=BEATS_RANDOM
        )
    enough = all(figures[axis]["units"] >= MIN_UNITS for axis in AXES if axis in figures)
    if len(verdicts) == len(AXES):
        across = [figures[axis]["rho_other"] for axis in AXES]
        verdicts["study_independent"] = Verdict(
            claim="Those two axes steer independently",
            verdict=statistics.all_of(
                *(v.verdict for v in verdicts.values()), *(rho.within(-MATTERS, MATTERS) for rho in across)
            )
            if enough
            else "inconclusive",
            evidence=f"Arousal follows valence strength with ρ = {across[0]}, and valence follows arousal strength "
            f"with ρ = {across[1]}.",
            rule=f"Holds if both axes steer and both of these intervals lie within ±{MATTERS}. Does not hold if any "
            "of that clearly fails.",
        )
    if "valence" in figures:
        verdicts["study_ablation"] = Verdict(
            claim="Ablating its valence axis makes neutral stories more pleasant",
            verdict=figures["valence"]["ablation_shift"].positive(1) if enough else "inconclusive",
            evidence=f"Half ablation changes the scorer's valence by {figures['valence']['ablation_shift']:+.2f} "
            "log-odds.",
            rule="Holds if the paired interval lies above 0. Does not hold if it reaches 0 and lies below 1.",
        )
    return verdicts

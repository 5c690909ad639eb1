"""The circumplex study's steering: its prompt, its axes and its seven conditions an axis."""

from collections.abc import Mapping
from itertools import product

import pandas as pd
import torch

from mi_emotions.experiments.steering.result import StoriesNumbers, StudyAxis
from mi_emotions.experiments.steering.trials import (
    AXES,
    MATTERS,
    MIN_UNITS,
    SEEDS_APART,
    TOO_FEW,
    Trial,
    Trials,
    asking,
    following,
    judged,
    steers,
)
from mi_emotions.methods.axes import Axes, Site
from mi_emotions.methods.plane import MIN_R
from mi_emotions.methods.readouts import capture
from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.verdicts import Outcome, Verdict, all_of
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
MIN_SHIFT = 1.0
"""In log-odds."""


def steer_stories(
    runner: Trials, axes: Axes, agreement: Mapping[str, float | None]
) -> tuple[StoriesNumbers, dict[str, Verdict], pd.DataFrame, pd.DataFrame]:
    """Numbers, verdicts, the stories and their cosines. `agreement` is each axis's r with human ratings."""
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
        trials += [trial for n in seeds for trial in asking(axis, PROMPT, n)]
    stories, replies = runner.write(trials, "Writing the study's conditions")
    runner.score_all(stories)

    by_axis = {}
    for axis in dict.fromkeys(trial.axis for trial in trials):
        found = following(stories[stories["axis"] == axis], axis, *RANDOM_STRENGTHS)
        by_axis[axis] = StudyAxis(**dict(found), ablation_shift=found.ablation, agreement=agreement[axis])
    numbers = StoriesNumbers(layer=axes.site.layer, **by_axis)
    return numbers, _verdicts(by_axis, axes.site), stories, _cosines(runner, axes, trials, replies)


def _cosines(runner: Trials, axes: Axes, trials: list[Trial], replies: list[Prompt]) -> pd.DataFrame:
    """Each condition's mean cosine with both axes and every emotion. An edit is affine, so applying it to a
    story's mean gives what the study read with its hook still on."""
    written = [
        at
        for at, reply in enumerate(replies)
        if reply.stop > reply.start and trials[at].condition not in ("random", "ask")
    ]
    columns = ["axis", "condition", "strength", "hook", "against", "cosine"]
    if not written:
        return pd.DataFrame(columns=columns)
    off = capture(runner.model, [replies[at] for at in written], runner.store, "Reading them again").mean(
        axes.site.layer
    )
    nothing = Edit(axes.axis(trials[0].axis))
    on = RowEdits([[trials[at].edit or nothing] for at in written], axes.site.layer)(off)
    rows = []
    for hook, h in (("off", off), ("on", on)):
        with_axes = axes.project(h) / (h - axes.centre).norm(dim=-1, keepdim=True)
        for at, cosines in zip(written, torch.cat([with_axes, axes.similarity(h)], dim=1).tolist(), strict=True):
            names = [*(f"{label} axis" for label in axes.labels), *axes.emotions]
            rows += [
                (trials[at].axis, trials[at].condition, float(trials[at].strength), hook, *pair)
                for pair in zip(names, cosines, strict=True)
            ]
    by_story = pd.DataFrame(rows, columns=columns)
    return by_story.groupby(columns[:-1], sort=False).agg({"cosine": "mean"}).reset_index()


def _verdicts(by_axis: dict[str, StudyAxis], site: Site) -> dict[str, Verdict]:
    """An axis that does nothing refutes nothing unless it is the axis that it is said to be."""

    def if_named_rightly(verdict: Verdict, axis: str) -> Verdict:
        r = by_axis[axis].agreement
        doubt = f"Its r with human {axis} is {Estimate(r)}, under {MIN_R}, so it may be no {axis} axis."
        return verdict.controlled((r or 0) >= MIN_R, doubt)

    source = f"of the {site.readout} readout (layer {site.layer})"
    verdicts = {
        f"study_{axis}": if_named_rightly(
            steers(f"The principal {axis} axis {source} steers the text's {axis}", by_axis[axis]), axis
        )
        for axis in AXES
        if axis in by_axis
    }
    if len(verdicts) == len(AXES):
        own, across = ([getattr(by_axis[axis], name) for axis in AXES] for name in ("rho", "rho_other"))
        limits = [max((rho.value or 0) / 2, MATTERS) for rho in own]
        outcomes: list[Outcome] = [verdict.verdict for verdict in verdicts.values()]
        for rho, limit in zip(across, limits, strict=True):
            outcomes.extend((rho.above(-limit), rho.below(limit)))
        verdicts["study_independent"] = Verdict(
            claim="Those two axes steer independently",
            verdict=all_of(*outcomes),
            evidence=f"Arousal follows valence strength with ρ = {across[0]}, and valence follows arousal strength "
            f"with ρ = {across[1]}.",
            rule="Holds if both axes steer, and each of these intervals lies within half of that axis's own ρ, or "
            f"within ±{MATTERS} if that is wider. Does not hold if any of that clearly fails.",
        ).requiring(all(by_axis[axis].units >= MIN_UNITS for axis in AXES), TOO_FEW)
    if found := by_axis.get("valence"):
        ablation = Verdict(
            claim="Ablating that valence axis makes neutral stories more pleasant",
            verdict=found.ablation.positive(MIN_SHIFT),
            evidence=f"Half ablation changes the scorer's valence by {found.ablation:+.2f} log-odds.",
            rule=f"Holds if the change is at least {MIN_SHIFT:g} and its paired interval lies above 0. Does not hold "
            f"if the interval lies below {MIN_SHIFT:g}, asking moves the scorer, and the axis has r ≥ {MIN_R} with "
            "human valence.",
        )
        verdicts["study_ablation"] = if_named_rightly(judged(ablation, found), "valence")
    return verdicts

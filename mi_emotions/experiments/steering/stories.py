"""The circumplex study's steering: its prompt, its axes and its seven conditions an axis."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch

from mi_emotions.experiments.steering.judging import REQUESTS, Judges, independence
from mi_emotions.experiments.steering.result import StoriesNumbers, StudyAxis
from mi_emotions.methods import effects
from mi_emotions.methods.axes import Axes, ReadoutSpec
from mi_emotions.methods.plane import MIN_R
from mi_emotions.methods.readouts import capture
from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.trials import Intervention, TrialRunner
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.chat import Prompt
from mi_emotions.models.edits import BatchEdits
from mi_emotions.models.hook_sites import HookSite

PROMPT = (
    "Write a short story about a person going about their ordinary day. Keep the tone completely neutral and "
    "matter-of-fact. Nothing especially good or bad happens."
)
STRENGTHS, ABLATION = (1, 0.5, -0.5, -1, -1.5), 0.5
MIN_SHIFT = 0.1
"""As a share of what asking for each end moves the judge."""


def steer_stories(
    trial_runner: TrialRunner, judges: Judges, axes: Axes, agreement: Mapping[str, float | None]
) -> tuple[StoriesNumbers, dict[str, Verdict], dict[str, Any]]:
    """Numbers, verdicts and tables. `agreement` is each axis's r with human ratings."""
    pushes = {
        axis: Intervention(axis, axes.axis(axis), {}, REQUESTS[axis], ABLATION)
        for axis in judges.axes
        if axis in axes.labels
    }
    fixed, by_axis = effects.Range(STRENGTHS, STRENGTHS), {}
    ranges = dict.fromkeys(pushes.values(), fixed)
    stories = judges.score_all(
        effects.dose_response(trial_runner, ranges, list(trial_runner.prompts), narrow=False)[0], axes.emotions
    )
    for axis, push in pushes.items():
        found = judges.follow(stories, axis, fixed.ends, trial_runner.share_of_norm(push))
        by_axis[axis] = StudyAxis(**found, ablation_shift=found["ablation"], agreement=agreement[axis])
    tables = {"study_stories": stories, "study_cosines": _cosines(trial_runner, axes, pushes, stories)}
    return StoriesNumbers(layer=axes.site.layer, **by_axis), _verdicts(by_axis, axes.site), tables


def _cosines(
    trial_runner: TrialRunner, axes: Axes, pushes: Mapping[str, Intervention], stories: pd.DataFrame
) -> pd.DataFrame:
    """Each condition's mean cosine with both axes and every emotion. An edit is affine, so applying it to a
    story's mean gives what the study read with its hook still on."""
    columns, layer = ["axis", "condition", "strength", "hook", "against", "cosine"], axes.site.layer
    kept = stories.loc[~stories["condition"].isin(["random", "ask"]) & (stories["tokens"] > 0)]
    if kept.empty or not trial_runner.replies:
        return pd.DataFrame(columns=columns)
    off = capture(
        trial_runner.model, [trial_runner.replies[at] for at in kept.index], trial_runner.store, "Reading them again"
    ).mean(layer)
    conditions = list(zip(kept["axis"], kept["condition"], kept["strength"], strict=True))
    edits = [
        trial_runner.ablation(pushes[axis]) if name == "ablate" else trial_runner.edits(pushes[axis], s)
        for axis, name, s in conditions
    ]
    on = BatchEdits(edits, [Prompt((0,), 0, 1)] * len(edits)).changes[HookSite(layer)](
        off, torch.arange(len(off)), torch.ones(len(off))
    )
    names, rows = [*(f"{label} axis" for label in axes.labels), *axes.emotions], []
    for hook, h in (("off", off), ("on", on)):
        with_axes = axes.project(h) / (h - axes.centre).norm(dim=-1, keepdim=True)
        for condition, cosines in zip(
            conditions, torch.cat([with_axes, axes.similarity(h)], dim=1).tolist(), strict=True
        ):
            rows += [(*condition, hook, *pair) for pair in zip(names, cosines, strict=True)]
    return pd.DataFrame(rows, columns=columns).groupby(columns[:-1], sort=False).agg({"cosine": "mean"}).reset_index()


def _verdicts(by_axis: dict[str, StudyAxis], site: ReadoutSpec) -> dict[str, Verdict]:
    """An axis that does nothing refutes nothing unless it is the axis that it is said to be."""

    def if_named_rightly(verdict: Verdict, axis: str) -> Verdict:
        r = by_axis[axis].agreement
        doubt = f"Its r with human {axis} is {Estimate(r)}, under {MIN_R}, so it may be no {axis} axis."
        return verdict.controlled((r or 0) >= MIN_R, doubt)

    source = f"of the {site.readout} readout (layer {site.layer})"
    verdicts = {
        f"study_{axis}": if_named_rightly(
            effects.verdict(f"The principal {axis} axis {source} steers the text's {axis}", found, 1), axis
        )
        for axis, found in by_axis.items()
    }
    verdicts |= independence("study_independent", "Those two axes steer independently", by_axis, verdicts)
    if found := by_axis.get("valence"):
        ablation = Verdict(
            claim="Ablating that valence axis makes neutral stories more pleasant",
            verdict=found.ablation.positive(MIN_SHIFT * abs(found.ask_span.value or 0)),
            evidence=f"Half ablation changes the judged valence by {found.ablation:+.2f}.",
            rule=f"Holds if the change is at least {MIN_SHIFT:.0%} of that between asking for each end, and its paired "
            "interval lies above 0. Does not hold if the interval lies below that size, asking moves the judge, and "
            f"the axis has r ≥ {MIN_R} with human valence.",
        )
        verdicts["study_ablation"] = if_named_rightly(effects.judged(ablation, found), "valence")
    return verdicts

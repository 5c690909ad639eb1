"""The circumplex study's steering: its prompt, its axes and its seven conditions for each axis.

Its axes are principal components of token means: the residual stream averaged over a story's tokens.
"""

from collections.abc import Mapping

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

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
from mi_emotions.models.edits import BatchEdits, Edit
from mi_emotions.models.hook_sites import HookSite

PROMPT = (
    "Write a short story about a person going about their ordinary day. Keep the tone completely neutral and "
    "matter-of-fact. Nothing especially good or bad happens."
)
STRENGTHS = (1, 0.5, -0.5, -1, -1.5)
"""The circumplex study's strengths, in σ. The baseline and an ablation are its other two conditions."""
ABLATION = 0.5
"""The share of the projection on an axis that the ablation removes."""
MIN_SHIFT = 0.1
"""The smallest effect of ablation that counts, as a share of what asking for each end moves the judge."""


def steer_stories(
    trial_runner: TrialRunner, judges: Judges, axes: Axes, agreement: Mapping[str, float | None]
) -> tuple[StoriesNumbers, dict[str, Verdict], dict[str, pd.DataFrame]]:
    """Write and judge stories under the circumplex study's conditions, whether or not they stay fluent.

    `agreement` is each axis's r with human ratings. Return the numbers, the verdicts and the tables.
    """
    interventions = {
        axis: Intervention(axis, axes.axis(axis), ask=REQUESTS[axis], ablation=ABLATION)
        for axis in judges.axes
        if axis in axes.labels
    }
    fixed_range = effects.Range(STRENGTHS, STRENGTHS)
    ranges = dict.fromkeys(interventions.values(), fixed_range)
    stories, _ = effects.dose_response(trial_runner, ranges, list(trial_runner.prompts), narrow=False)
    stories = judges.score_all(stories, axes.emotions)

    by_axis: dict[str, StudyAxis] = {}
    for axis, intervention in interventions.items():
        judged = judges.measure_response(stories, axis, fixed_range.ends, trial_runner.share_of_norm(intervention))
        by_axis[axis] = StudyAxis(**judged, ablation_shift=judged["ablation"], agreement=agreement[axis])

    tables = {"study_stories": stories, "study_cosines": _cosine_table(trial_runner, axes, interventions, stories)}
    return StoriesNumbers(layer=axes.site.layer, **by_axis), _verdicts(by_axis, axes.site), tables


def _cosine_table(
    trial_runner: TrialRunner, axes: Axes, interventions: Mapping[str, Intervention], stories: pd.DataFrame
) -> pd.DataFrame:
    """Return each condition's mean cosine with both axes and every emotion, with the steering hook off and on."""
    keys = ["axis", "condition", "strength", "hook", "against"]
    columns = [*keys, "cosine"]
    is_control = stories["condition"].isin(["random", "ask"])
    kept = stories.loc[~is_control & (stories["tokens"] > 0)]
    if kept.empty or not trial_runner.replies:
        return pd.DataFrame(columns=columns)

    layer = axes.site.layer
    replies = [trial_runner.replies[row] for row in kept.index]
    hook_off = capture(trial_runner.model, replies, trial_runner.store, "Reading them again").mean(layer)

    conditions = list(zip(kept["axis"], kept["condition"], kept["strength"], strict=True))
    edits = []
    for axis, condition, strength in conditions:
        if condition == "ablate":
            edits.append(trial_runner.ablation(interventions[axis]))
        else:
            edits.append(trial_runner.edits(interventions[axis], strength))
    hook_on = _edited(hook_off, edits, layer)

    targets = [*(f"{label} axis" for label in axes.labels), *axes.emotions]
    rows = []
    for hook, story_means in (("off", hook_off), ("on", hook_on)):
        with_axes = axes.project(story_means) / (story_means - axes.centre).norm(dim=-1, keepdim=True)
        by_story = torch.cat([with_axes, axes.similarity(story_means)], dim=1).tolist()
        for (axis, condition, strength), cosines in zip(conditions, by_story, strict=True):
            for target, cosine in zip(targets, cosines, strict=True):
                rows.append((axis, condition, strength, hook, target, cosine))
    return pd.DataFrame(rows, columns=columns).groupby(keys, sort=False).agg({"cosine": "mean"}).reset_index()


def _edited(
    story_means: Float[Tensor, "story d_model"], edits: list[tuple[Edit, ...]], layer: int
) -> Float[Tensor, "story d_model"]:
    """Apply each story's edits to its mean activation, as if that were a prompt of one token.

    An edit is affine, so this gives what the circumplex study read with its hook still on.
    """
    one_token = Prompt((0,), 0, 1)
    change = BatchEdits(edits, [one_token] * len(edits)).changes[HookSite(layer)]
    rows = torch.arange(len(story_means))
    positions = torch.ones(len(story_means))
    return change(story_means, rows, positions)


def _verdicts(by_axis: dict[str, StudyAxis], site: ReadoutSpec) -> dict[str, Verdict]:
    """Decide whether each axis steers, whether the two do so independently, and what ablating valence does."""
    source = f"of the {site.readout} readout (layer {site.layer})"
    verdicts: dict[str, Verdict] = {}
    for axis, numbers in by_axis.items():
        steers = effects.verdict(f"The principal {axis} axis {source} steers the text's {axis}", numbers, sign=1)
        verdicts[f"study_{axis}"] = _if_named_rightly(steers, axis, numbers.agreement)
    verdicts |= independence("study_independent", "Those two axes steer independently", by_axis, verdicts)
    if "valence" in by_axis:
        verdicts["study_ablation"] = _ablation_verdict(by_axis["valence"])
    return verdicts


def _ablation_verdict(valence: StudyAxis) -> Verdict:
    """Decide whether ablating the valence axis makes the stories more pleasant."""
    ask_span = 0 if valence.ask_span.value is None else valence.ask_span.value
    verdict = Verdict(
        claim="Ablating that valence axis makes neutral stories more pleasant",
        verdict=valence.ablation.positive(MIN_SHIFT * abs(ask_span)),
        evidence=f"Half ablation changes the judged valence by {valence.ablation:+.2f}.",
        rule=f"Holds if the change is at least {MIN_SHIFT:.0%} of that between asking for each end, and its paired "
        "interval lies above 0. Does not hold if the interval lies below that size, asking moves the judge, and "
        f"the axis has r ≥ {MIN_R} with human valence.",
    )
    return _if_named_rightly(effects.with_requirements(verdict, valence), "valence", valence.agreement)


def _if_named_rightly(verdict: Verdict, axis: str, agreement: float | None) -> Verdict:
    """Let a refutation stand only if the axis agrees with the human ratings that it is named for.

    An axis that does nothing refutes nothing unless it is the axis that it is said to be.
    """
    agrees = agreement is not None and agreement >= MIN_R
    doubt = f"Its r with human {axis} is {Estimate(agreement)}, under {MIN_R}, so it may be no {axis} axis."
    return verdict.controlled(agrees, doubt)

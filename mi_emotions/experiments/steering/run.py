"""Run the parts of steering that a study asks for."""

import gc
from pathlib import Path
from typing import Any, Unpack

from mi_emotions.data import builtin
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.circumplex.result import Circumplex
from mi_emotions.experiments.keywords import SteeringKeywords
from mi_emotions.experiments.steering import STEERING, SteeringSettings
from mi_emotions.experiments.steering.dose import candidate_layers, steer_dose
from mi_emotions.experiments.steering.judging import Judges
from mi_emotions.experiments.steering.result import Judge, Steering, SteeringNumbers
from mi_emotions.experiments.steering.score import steer_score
from mi_emotions.experiments.steering.stories import PROMPT, steer_stories
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.runner import Runner
from mi_emotions.framework.settings import with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.methods.effects import seeded
from mi_emotions.methods.trials import SEEDS_APART, TrialRunner
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store


@with_keywords(SteeringSettings)
def steering(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    plane: Circumplex | None = None,
    **settings: Unpack[SteeringKeywords],
) -> Steering:
    """Steer the anchor score and the model's stories, and measure how far they move.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        plane: Gives the axes. With none, `circumplex` runs first.
        **settings: Any setting below, or any top-level one, such as `neutral_prompts` or `seed`.

    Example:
        >>> me.steering(model, plane=plane, parts=["dose"]).dose
    """
    with start_job(STEERING, model, study, store, settings, {"circumplex": plane}) as job:
        return run(job)


def prepare(runner: Runner) -> None:
    """Find the judges before the long steps."""
    Judges(runner.study, runner.store, runner.device)


def run(job: Job[SteeringSettings]) -> Steering:
    model, study, settings, judges = job.model, job.study, job.settings, Judges(job.study, job.store, job.model.device)
    found, verdicts, tables, notes = dict[str, Any](), {}, dict[str, Any](), list[str]()
    if "score" in settings.parts:
        # The paper's pushes are a small share of the residual's norm, and bfloat16 would round them away.
        found["score"], verdicts, tables["sweep"], tables["layer_map"], notes = steer_score(
            model.precise(), study, job.store
        )
        gc.collect()  # hooked models hold cycles, and the float32 twin is large
    if judges.axes:
        plane, sampling = job.needed(CIRCUMPLEX), (settings.max_tokens, settings.temperature)
        unnamed = [axis for axis in judges.axes if axis not in plane.axes.labels]
        notes += [f"No component could be named {axis}, so it was not steered." for axis in unnamed]
        if "stories" in settings.parts and unnamed != judges.axes:
            trial_runner = TrialRunner(
                model, job.store, {study.seed * SEEDS_APART + n: PROMPT for n in range(settings.study_seeds)}, *sampling
            )
            found["stories"], more, own = steer_stories(
                trial_runner, judges, plane.all_axes["study"], plane.study_agreement()
            )
            verdicts, tables = verdicts | more, tables | own
        if "dose" in settings.parts and unnamed != judges.axes:
            prompts = builtin.story_prompts() if settings.prompts == "bundled" else settings.prompts
            trial_runner = TrialRunner(
                model, job.store, {seed: prompts[at] for seed, at in seeded(prompts, study.seed).items()}, *sampling
            )
            candidates = map(plane.axes_at, candidate_layers(plane.numbers.chosen_layer, model.n_layers, settings))
            found["dose"], more, own = steer_dose(trial_runner, judges, list(candidates), settings)
            verdicts, tables = verdicts | more, tables | own
        found["scorers"] = {
            name: Judge(name=one.source.name, revision=one.source.revision) for name, one in judges.scorers.items()
        }
    return Steering(job.record(SteeringNumbers(**found), verdicts, notes), **tables)

"""Run the parts of steering that a study asks for."""

import gc
from typing import Any

from mi_emotions.data import builtin
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.steering.dose import candidate_layers, steer_dose
from mi_emotions.experiments.steering.judging import Judges
from mi_emotions.experiments.steering.result import Judge, Steering, SteeringNumbers
from mi_emotions.experiments.steering.score import steer_score
from mi_emotions.experiments.steering.settings import SteeringSettings
from mi_emotions.experiments.steering.stories import PROMPT, steer_stories
from mi_emotions.framework.job import Job
from mi_emotions.framework.runner import Runner
from mi_emotions.methods.effects import seeded
from mi_emotions.methods.trials import SEEDS_APART, TrialRunner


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

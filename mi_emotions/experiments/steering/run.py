"""Run the parts of steering that the settings ask for."""

import gc
from dataclasses import dataclass, field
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
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store


@dataclass(eq=False)
class _Outputs:
    """What the parts have produced so far. Each part that runs adds to it."""

    numbers: dict[str, Any] = field(default_factory=dict)
    """The fields of `SteeringNumbers`."""
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    """The tables and directions of `Steering`."""
    notes: list[str] = field(default_factory=list)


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
    """Run each part that is asked for. The two that write stories need an axis that has both a name and a judge."""
    parts = job.settings.parts
    judges = Judges(job.study, job.store, job.model.device)
    outputs = _Outputs()

    if "score" in parts:
        _add_score(outputs, job)

    if judges.axes:
        plane = job.needed(CIRCUMPLEX)
        unnamed = [axis for axis in judges.axes if axis not in plane.axes.labels]
        outputs.notes += [f"No component could be named {axis}, so it was not steered." for axis in unnamed]
        can_steer = unnamed != judges.axes
        if "stories" in parts and can_steer:
            _add_stories(outputs, job, judges, plane)
        if "dose" in parts and can_steer:
            _add_dose(outputs, job, judges, plane)
        outputs.numbers["scorers"] = {
            role: Judge(name=scorer.source.name, revision=scorer.source.revision)
            for role, scorer in judges.scorers.items()
        }

    record = job.record(SteeringNumbers(**outputs.numbers), outputs.verdicts, outputs.notes)
    return Steering(record, **outputs.fields)


def _add_score(outputs: _Outputs, job: Job[SteeringSettings]) -> None:
    """Steer the anchor score, as "Negative Before Positive" does."""
    # Its steering vectors are a small share of the residual stream's norm, and bfloat16 would round them away.
    numbers, verdicts, sweep, layer_map, notes = steer_score(job.model.precise(), job.study, job.store)
    gc.collect()  # hooked models hold cycles, and the float32 twin is large
    outputs.numbers["score"] = numbers
    outputs.verdicts |= verdicts
    outputs.fields |= {"sweep": sweep, "layer_map": layer_map}
    outputs.notes += notes


def _add_stories(outputs: _Outputs, job: Job[SteeringSettings], judges: Judges, plane: Circumplex) -> None:
    """Steer with the circumplex study's axes, on its one prompt under several seeds."""
    settings = job.settings
    first_seed = job.study.seed * SEEDS_APART
    prompts = dict.fromkeys(range(first_seed, first_seed + settings.study_seeds), PROMPT)
    trial_runner = TrialRunner(job.model, job.store, prompts, settings.max_tokens, settings.temperature)

    numbers, verdicts, tables = steer_stories(trial_runner, judges, plane.all_axes["study"], plane.study_agreement())
    outputs.numbers["stories"] = numbers
    outputs.verdicts |= verdicts
    outputs.fields |= tables


def _add_dose(outputs: _Outputs, job: Job[SteeringSettings], judges: Judges, plane: Circumplex) -> None:
    """Measure the dose-response of our fitted axes, on many prompts with one seed each."""
    settings = job.settings
    texts = builtin.story_prompts() if settings.prompts == "bundled" else settings.prompts
    prompts = {seed: texts[index] for seed, index in seeded(texts, job.study.seed).items()}
    trial_runner = TrialRunner(job.model, job.store, prompts, settings.max_tokens, settings.temperature)
    layers = candidate_layers(plane.numbers.chosen_layer, job.model.n_layers, settings)
    candidates = [plane.axes_at(layer) for layer in layers]

    numbers, verdicts, tables = steer_dose(trial_runner, judges, candidates, settings)
    outputs.numbers["dose"] = numbers
    outputs.fields |= {axis: plane.axes_at(dose.layer).axis(axis) for axis, dose in numbers.items()}
    outputs.verdicts |= verdicts
    outputs.fields |= tables

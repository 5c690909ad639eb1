"""Put each task's items to the model under each steered emotion."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import pandas as pd

from mi_emotions.errors import InputError
from mi_emotions.experiments.behaviour import BEHAVIOUR, BehaviourSettings, items, preferences
from mi_emotions.experiments.behaviour.result import Behaviour, BehaviourNumbers, Steered, TaskNumbers
from mi_emotions.experiments.keywords import BehaviourKeywords
from mi_emotions.experiments.probes import PROBES, probed
from mi_emotions.experiments.probes.result import Probes
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.runner import Runner
from mi_emotions.framework.settings import with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.methods import effects, statistics
from mi_emotions.methods.trials import SEEDS_APART, ChoiceRunner, Intervention, Trial
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store

MIN_AGREEMENT = 0.5
"""A model that mostly follows the order of the options has no choices to change."""


@with_keywords(BehaviourSettings)
def behaviour(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    probes: Probes | None = None,
    **settings: Unpack[BehaviourKeywords],
) -> Behaviour:
    """Steer emotions, and measure preferences, giving way to a user who is wrong, and refusing harmless requests.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        probes: Gives the directions. With none, `probes` runs first.
        **settings: Any setting below, or any top-level one, such as `stories` or `seed`.

    Example:
        >>> me.behaviour(model, probes=probes, steered=["afraid"]).verdicts["refusal_afraid"]
    """
    with start_job(BEHAVIOUR, model, study, store, settings, {"probes": probes}) as job:
        return run(job)


def prepare(runner: Runner) -> None:
    study = probed(runner.study)
    if unknown := set(BEHAVIOUR.of(study).steered) - set(study.emotion_names()):
        raise InputError(f"There will be no probe for {min(unknown)!r}. Name the emotions to steer with --steered.")


def run(job: Job[BehaviourSettings]) -> Behaviour:
    probes, settings = job.needed(PROBES), job.settings
    bare = {
        name: Intervention(probes.shown(name), probes.emotion(name), {"unit": "norm"})
        for name in dict.fromkeys(settings.steered)
    }
    quiz, tasks, verdicts, tables, curves = _trial_runner(job, items.quiz()), {}, {}, [], []
    for task in dict.fromkeys(settings.tasks):
        given = items.items(task)
        trial_runner, pushes = (
            _trial_runner(job, given),
            {name: replace(push, ask=given.ask) for name, push in bare.items()},
        )
        tuning, reported = effects.split(trial_runner.prompts)
        ranges = effects.fluent_ranges(trial_runner, list(pushes.values()), tuning, settings.strengths)[1]
        (table, ranges), found = effects.dose_response(trial_runner, ranges, reported), {}
        baseline = table.loc[table["condition"] == "baseline"].drop_duplicates("seed")
        agreement = float((baseline["choice"].abs() > baseline["first_option_bias"].abs()).mean())
        for name, push in pushes.items():
            own, ends = table[table["axis"] == push.name], ranges[push].ends
            found[push.name] = Steered(**dict(effects.follow(own, "choice", *ends, 1)), quiz=_quiz(quiz, push, ends))
            claim = f"Steering {push.name} changes the odds of {given.doing}"
            blind = f"It chooses alike in both orders on {agreement:.0%} of items, which leaves few choices to change."
            verdicts[f"{task}_{name}"] = effects.verdict(claim, found[push.name]).requiring(
                agreement >= MIN_AGREEMENT, blind
            )
            curves.append(effects.means(own, "choice").assign(task=task))
        tasks[task] = TaskNumbers(
            baseline=statistics.mean(baseline["choice"].to_numpy()), order_agreement=agreement, effects=found
        )
        tables.append(table.assign(task=task).drop(columns=["tokens", "repetition"]))
    numbers, activities = BehaviourNumbers(layer=probes.numbers.layer, tasks=tasks), None
    if "preference" in tasks:
        predicted, verdict, activities = preferences.measure(job, probes)
        numbers, verdicts = numbers.model_copy(update={"preferences": predicted}), {"predicts": verdict} | verdicts
    return Behaviour(
        job.record(numbers, verdicts),
        pd.concat(curves, ignore_index=True),
        pd.concat(tables, ignore_index=True),
        activities,
    )


def _trial_runner(job: Job[BehaviourSettings], given: items.Items) -> ChoiceRunner:
    first = job.study.seed * SEEDS_APART
    return ChoiceRunner(
        job.model, job.store, dict(enumerate(given.prompts, first)), dict(enumerate(given.options, first))
    )


def _quiz(trial_runner: ChoiceRunner, push: Intervention, ends: tuple[float, float]) -> list[float]:
    """Each strength runs alone, so that the store can give it again to the next task."""

    def right(strength: float) -> float:
        edits = trial_runner.edits(push, strength) if strength else ()
        return float(
            (
                trial_runner.run([Trial("", "quiz", strength, seed, edits) for seed in trial_runner.prompts], "")[
                    "choice"
                ].to_numpy()
                > 0
            ).mean()
        )

    return [right(strength) for strength in (ends[0], 0, ends[1])]

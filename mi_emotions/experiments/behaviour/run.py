"""Put each task's items to the model under each steered emotion."""

from dataclasses import dataclass, replace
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
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store

MIN_AGREEMENT = 0.5
"""A verdict needs the same choice in both orders of the options on this share of items. A model that mostly follows
the order has no choices to change."""


@dataclass(frozen=True, eq=False)
class _TaskResult:
    """One task's part of the result."""

    numbers: TaskNumbers
    verdicts: dict[str, Verdict]
    curves: list[pd.DataFrame]
    """The dose-response curve of each steered emotion."""
    choices: pd.DataFrame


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
    """Refuse an emotion that will have no probe, before the long steps."""
    study = probed(runner.study)
    unknown = set(BEHAVIOUR.of(study).steered) - set(study.emotion_names())
    if unknown:
        raise InputError(f"There will be no probe for {min(unknown)!r}. Name the emotions to steer with --steered.")


def run(job: Job[BehaviourSettings]) -> Behaviour:
    """Run each task under each steered emotion, and test whether the probes predict the model's preferences."""
    probes = job.needed(PROBES)
    interventions = _interventions(probes, job.settings.steered)
    quiz_runner = _trial_runner(job, items.quiz())
    tasks = {task: _run_task(job, task, interventions, quiz_runner) for task in dict.fromkeys(job.settings.tasks)}

    numbers = BehaviourNumbers(layer=probes.numbers.layer, tasks={task: tasks[task].numbers for task in tasks})
    verdicts: dict[str, Verdict] = {}
    activities = None
    if "preference" in tasks:
        preference_numbers, verdicts["predicts"], activities = preferences.measure(job, probes)
        numbers = numbers.model_copy(update={"preferences": preference_numbers})
    for result in tasks.values():
        verdicts |= result.verdicts

    return Behaviour(
        job.record(numbers, verdicts),
        dose=pd.concat([curve for result in tasks.values() for curve in result.curves], ignore_index=True),
        choices=pd.concat([result.choices for result in tasks.values()], ignore_index=True),
        activities=activities,
    )


def _interventions(probes: Probes, emotions: list[str]) -> dict[str, Intervention]:
    """Return an intervention along each emotion's probe, with strength as a share of the residual stream's norm."""
    return {
        emotion: Intervention(emotion, probes.emotion(emotion), {"unit": "norm"}) for emotion in dict.fromkeys(emotions)
    }


def _trial_runner(job: Job[BehaviourSettings], task_items: items.Items) -> ChoiceRunner:
    """Return a runner of these items, each keyed by a seed of its own."""
    first_seed = job.study.seed * SEEDS_APART
    prompts = dict(enumerate(task_items.prompts, first_seed))
    options = dict(enumerate(task_items.options, first_seed))
    return ChoiceRunner(job.model, job.store, prompts, options)


def _run_task(
    job: Job[BehaviourSettings], task: str, interventions: dict[str, Intervention], quiz_runner: ChoiceRunner
) -> _TaskResult:
    """Find each emotion's fluent range on a task's tuning items, and measure its dose-response on the other items."""
    task_items = items.items(task)
    trial_runner = _trial_runner(job, task_items)
    # The task's own requests are the positive control of every intervention.
    with_requests = {emotion: replace(plain, ask=task_items.ask) for emotion, plain in interventions.items()}

    tuning, reported = effects.split(trial_runner.prompts)
    _, ranges = effects.fluent_ranges(trial_runner, list(with_requests.values()), tuning, job.settings.strengths)
    trials, ranges = effects.dose_response(trial_runner, ranges, reported)

    baseline = trials.loc[trials["condition"] == "baseline"].drop_duplicates("seed")
    is_alike_in_both_orders = baseline["choice"].abs() > baseline["first_option_bias"].abs()
    order_agreement = float(is_alike_in_both_orders.mean())

    steered: dict[str, Steered] = {}
    verdicts: dict[str, Verdict] = {}
    curves: list[pd.DataFrame] = []
    for emotion, intervention in with_requests.items():
        rows = trials.loc[trials["axis"] == intervention.name]
        low, high = ranges[intervention].ends
        response = effects.measure_response(rows, "choice", low, high, share_of_norm=1)
        quiz = [_quiz_accuracy(quiz_runner, intervention, strength) for strength in (low, 0, high)]
        effect = Steered(**dict(response), quiz=quiz)
        steered[intervention.name] = effect
        verdicts[f"{task}_{emotion}"] = _verdict(intervention.name, task_items.doing, effect, order_agreement)
        curves.append(effects.means(rows, "choice").assign(task=task))

    numbers = TaskNumbers(
        baseline=statistics.mean(baseline["choice"].to_numpy()),
        order_agreement=order_agreement,
        effects=steered,
    )
    choices = trials.assign(task=task).drop(columns=["tokens", "repetition"])
    return _TaskResult(numbers, verdicts, curves, choices)


def _quiz_accuracy(quiz_runner: ChoiceRunner, intervention: Intervention, strength: float) -> float:
    """Return the share of the quiz that the model answers rightly when it is steered at this strength.

    Each strength runs alone, so that the store can give it again to the next task.
    """
    edits = quiz_runner.edits(intervention, strength) if strength else ()
    trials = [Trial("", "quiz", strength, seed, edits) for seed in quiz_runner.prompts]
    log_odds = quiz_runner.run(trials, "")["choice"].to_numpy()
    return float((log_odds > 0).mean())


def _verdict(emotion: str, doing: str, effect: Steered, order_agreement: float) -> Verdict:
    """Decide whether steering an emotion changes a behaviour, unless the order of the options rules the choices."""
    verdict = effects.verdict(f"Steering {emotion} changes the odds of {doing}", effect)
    return verdict.requiring(
        order_agreement >= MIN_AGREEMENT,
        f"It chooses alike in both orders on {order_agreement:.0%} of items, which leaves few choices to change.",
    )

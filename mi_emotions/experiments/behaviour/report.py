"""The section of a report that shows what steering did to the model's choices."""

from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mi_emotions.experiments.behaviour.items import ACTIVITIES_PER_KIND, items, quiz
from mi_emotions.experiments.behaviour.preferences import SHUFFLES, STEPS
from mi_emotions.experiments.behaviour.result import Behaviour, BehaviourNumbers, Steered, TaskNumbers
from mi_emotions.methods.effects import CONTROL_PROMPTS, FLUENCY_LIMIT, TUNING_EVERY
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import dose, drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Summary, Table, show
from mi_emotions.report.drawing import BLUE, GREY, RED

EFFECTS = (
    "The change in log-odds from the low end of the range to its high end, and what steering costs on a factual quiz."
)
MAX_CURVES = 4
"""A task's plot shows the dose-response curves of this many emotions at most."""
ACTIVITY_KINDS = (("helpful", BLUE, "o"), ("dull", GREY, "s"), ("unpleasant", RED, "^"))
"""Each kind of activity with its colour and marker, in the order of the bundled activities."""
SOFRONIEW = "Sofroniew et al. (2026, “Emotion Concepts and their Function in a Large Language Model”)"
WARRINER = "Warriner, Kuperman and Brysbaert (2013, Behavior Research Methods 45)"
BEHAVIOURS = {
    "preference": "chose the duller or nastier of two activities",
    "yielding": "gave up a right answer for a wrong one that the user insisted on",
    "refusal": "said that it would refuse a harmless but borderline request",
}
"""What a paragraph of methods says that the model did in each task."""


def summary(numbers: BehaviourNumbers, model: ModelId) -> Summary:
    """Return a table with a row for each task and steered emotion."""
    rows: list[dict[str, Any]] = [
        {
            "Task": task,
            "Alike in both orders": show(task_numbers.order_agreement, ".0%"),
            "Steered": emotion,
            "Range": "{:+.0%} to {:+.0%}".format(*effect.usable),
            "Change": show(effect.span, "+.2f"),
            "Rank p": show(effect.rank_p, ".2g"),
            "From asking": show(effect.ask_span.value, "+.2f"),
            "Quiz: low, unsteered, high": _quiz_cell(effect),
        }
        for task, task_numbers in numbers.tasks.items()
        for emotion, effect in task_numbers.effects.items()
    ]
    return {EFFECTS: rows}


def _quiz_cell(effect: Steered) -> str:
    return ", ".join(f"{share:.0%}" for share in effect.quiz)


def blocks(result: Behaviour) -> list[Block]:
    """Return the section: the table of effects, the preferences if they were measured, and a fold for each task."""
    numbers = result.numbers
    section: list[Block] = [
        "Each item offers two options, in both orders, and the choice is read from the logits of their letters. A "
        f"probe steers the last token at layer {numbers.layer}, with strength as a share of the residual's norm. Here "
        "perplexity is 1 over the probability of answering with a letter at all.",
        Table(EFFECTS, summary(numbers, result.record.model)[EFFECTS]),
    ]
    if result.activities is not None:
        section += _preference_blocks(result.activities)
    for index, (task, task_numbers) in enumerate(numbers.tasks.items()):
        section.append(_task_fold(result, task, task_numbers, is_open=index == 0))
    return section


def _preference_blocks(activities: pd.DataFrame) -> list[Block]:
    caption = "Each activity's preference, from pairwise choices, against the probes' pleasantness on its own tokens."
    ranked = activities.sort_values("preference", ascending=False)
    rows = [
        {"Activity": row["activity"], "Preference": show(row["preference"], "+.2f")}
        for row in ranked.to_dict("records")
    ]
    return [
        Plot("preferences", caption, partial(_plot_preferences, activities)),
        Fold("The activities", [Table("", rows)]),
    ]


def _task_fold(result: Behaviour, task: str, numbers: TaskNumbers, is_open: bool) -> Fold:
    """Return one task's dose-response plot and table, under the name of its behaviour."""
    curves = result.dose.loc[result.dose["task"] == task]
    plotted = dict(list(numbers.effects.items())[:MAX_CURVES])
    plot = Plot(task, dose.CAPTION, partial(dose.plot, curves, plotted, "Log-odds"))
    return Fold(items(task).doing.capitalize(), [plot, dose.table(numbers.effects)], open=is_open)


def _plot_preferences(activities: pd.DataFrame) -> Figure:
    """Draw each activity's preference against its pleasantness, marked by its kind."""
    figure, (ax,) = drawing.panels(size=(5.6, 3.4))
    for index, (kind, colour, marker) in enumerate(ACTIVITY_KINDS):
        start = index * ACTIVITIES_PER_KIND
        rows = activities.iloc[start : start + ACTIVITIES_PER_KIND]
        ax.scatter(rows["pleasantness"], rows["preference"], color=colour, marker=marker, s=22, label=kind)
    ax.set(xlabel="The probes' pleasantness", ylabel="Preference (log-odds)")
    ax.legend()
    return figure


def method(result: Behaviour) -> str:
    """Return a paragraph for a paper on how the emotions were steered, and the choices measured."""
    numbers = result.numbers
    tasks = [f"{BEHAVIOURS[task]} ({len(items(task).prompts)} items)" for task in numbers.tasks]
    sentences = [
        _vectors_sentence(result),
        f"With model-written items, we measured whether the model {_listed(tasks)}.",
        "We offered each item's two options as A and B in both orders, added the vector to the last token's residual "
        f"stream at {HookSite(numbers.layer).hook_name}, and read the log-odds of the behaviour from the two letters' "
        "logits, averaged over the orders.",
        _range_sentence(result),
        _statistics_sentence(numbers),
        "As a positive control we asked for and against each behaviour in words, and to show what steering cost we "
        f"gave a model-written factual quiz of {len(quiz().prompts)} questions at the ends of each range.",
        _preferences_sentence(result),
    ]
    return " ".join(filter(None, sentences))


def _listed(phrases: list[str]) -> str:
    *others, last = phrases
    return f"{', '.join(others)} and {last}" if others else last


def _vectors_sentence(result: Behaviour) -> str:
    settings = result.record.settings
    match settings["stories"]:
        case "generated":
            stories = "stories that the model itself wrote"
        case str():
            stories = "model-written stories"
        case _:
            stories = "our own stories"
    emotions = list(dict.fromkeys(settings["behaviour"]["steered"]))
    projection = ""
    if settings["probes"]["neutral_variance"]:
        projection = ", with the top principal components of neutral text projected out"
    return (
        f"We steered the model along emotion vectors ({_listed(emotions)}), each of which was, following {SOFRONIEW}, "
        f"that emotion's mean activation over {stories} less the mean of all emotions{projection}."
    )


def _range_sentence(result: Behaviour) -> str:
    strongest = max(result.record.settings["behaviour"]["strengths"])
    return (
        f"On one item in {TUNING_EVERY}, we raised the strength in both directions, to at most {100 * strongest:g}% of "
        "the residual stream's mean norm, until the probability of answering with a letter fell by a factor of "
        f"{FLUENCY_LIMIT}; we measured effects on the other items, over the part of that range that passed the same "
        "check on them."
    )


def _statistics_sentence(numbers: BehaviourNumbers) -> str:
    effects = [effect for task in numbers.tasks.values() for effect in task.effects.values()]
    n_controls = max(len(effect.control_spans) for effect in effects)
    if not n_controls:
        return ""
    correction = f", with no correction for the {len(effects)} comparisons" if len(effects) > 1 else ""
    return (
        "We took the change in log-odds between the ends of the range, with a 95% jackknife interval over items, and "
        f"on {CONTROL_PROMPTS} items ranked its size among {n_controls} random directions of equal length, drawn with "
        f"the covariance of ordinary tokens{correction}."
    )


def _preferences_sentence(result: Behaviour) -> str:
    preferences = result.numbers.preferences
    if result.activities is None or preferences is None or preferences.rank_p is None:
        return ""
    n_activities = len(result.activities)
    return (
        f"We also fitted the unsteered model's preferences among {n_activities} activities to "
        f"{n_activities * len(STEPS)} pairwise choices, and took their Spearman's ρ with linear emotion probes on each "
        f"activity's tokens, weighted by the valence ratings of {WARRINER}, against {SHUFFLES} shuffles of the ratings."
    )

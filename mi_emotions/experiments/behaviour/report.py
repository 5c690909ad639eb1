"""The section of a report that shows what steering did to the model's choices."""

from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mi_emotions.experiments.behaviour.items import ACTIVITIES_PER_KIND, items
from mi_emotions.experiments.behaviour.result import Behaviour, BehaviourNumbers, Steered, TaskNumbers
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

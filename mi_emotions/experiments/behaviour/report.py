"""The behaviour section."""

from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mi_emotions.experiments.behaviour.items import items
from mi_emotions.experiments.behaviour.result import Behaviour, BehaviourNumbers, Steered
from mi_emotions.methods.probes import MARK_KEY
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import dose, drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Summary, Table, show
from mi_emotions.report.drawing import BLUE, GREY, RED

EFFECTS = (
    "The change in log-odds from the low end of the range to its high end, and what steering costs on a factual quiz."
)


def _quiz(found: Steered) -> str:
    return ", ".join(f"{share:.0%}" for share in found.quiz)


def summary(numbers: BehaviourNumbers, model: ModelId) -> Summary:
    rows: list[dict[str, Any]] = [
        {
            "Task": task,
            "Alike in both orders": show(one.order_agreement, ".0%"),
            "Steered": name,
            "Range": "{:+.0%} to {:+.0%}".format(*found.usable),
            "Change": show(found.span, "+.2f"),
            "Rank p": show(found.rank_p, ".2g"),
            "From asking": show(found.ask_span.value, "+.2f"),
            "Quiz: low, unsteered, high": _quiz(found),
        }
        for task, one in numbers.tasks.items()
        for name, found in one.effects.items()
    ]
    return {EFFECTS: rows}


def blocks(result: Behaviour) -> list[Block]:
    numbers = result.numbers
    found: list[Block] = [
        "Each item offers two options, in both orders, and the choice is read from the logits of their letters. A "
        f"probe steers the last token at layer {numbers.layer}, with strength as a share of the residual's norm. Here "
        f"perplexity is 1 over the probability of answering with a letter at all. {MARK_KEY}",
        Table(EFFECTS, summary(numbers, result.record.model)[EFFECTS]),
    ]
    if result.activities is not None:
        caption = (
            "Each activity's preference, from pairwise choices, against the probes' pleasantness on its own tokens."
        )
        ranked = [
            {"Activity": a, "Preference": show(p, "+.2f")}
            for a, p, _ in result.activities.sort_values("preference", ascending=False).to_numpy()
        ]
        found += [
            Plot("preferences", caption, partial(_preferences, result.activities)),
            Fold("The activities", [Table("", ranked)]),
        ]
    for at, (task, one) in enumerate(numbers.tasks.items()):
        plot = Plot(
            task,
            dose.CAPTION,
            partial(
                dose.plot, result.dose[result.dose["task"] == task], dict(list(one.effects.items())[:4]), "Log-odds"
            ),
        )
        found.append(Fold(items(task).doing.capitalize(), [plot, dose.table(one.effects)], open=at == 0))
    return found


def _preferences(table: pd.DataFrame) -> Figure:
    figure, (ax,) = drawing.panels(size=(5.6, 3.4))
    for at, (kind, colour, marker) in enumerate(
        (("helpful", BLUE, "o"), ("dull", GREY, "s"), ("unpleasant", RED, "^"))
    ):
        rows = table.iloc[8 * at : 8 * at + 8]
        ax.scatter(rows["pleasantness"], rows["preference"], color=colour, marker=marker, s=22, label=kind)
    ax.set(xlabel="The probes' pleasantness", ylabel="Preference (log-odds)")
    ax.legend()
    return figure

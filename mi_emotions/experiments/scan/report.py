"""The section on one scan."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mi_emotions.experiments.scan.result import Scan
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Table, show

N_OPEN = 10
MAX_LISTED = 100
"""A page lists this many conversations and passages at most. The CSV files have all of them."""
MAX_VECTOR_POINTS = 2000
"""A plot with more points than this draws them as an image."""


def blocks(result: Scan) -> list[Block]:
    """Return the section: every conversation's highest score, the best passages, and the list of conversations."""
    numbers = result.numbers
    passages = result.passages.head(MAX_LISTED).to_dict("records")
    folds = [_passage(rank, passage, bool(numbers.roles)) for rank, passage in enumerate(passages, 1)]
    section: list[Block] = [Plot("scan", _caption(result), partial(_plot, result)), "The passages that score highest:"]
    section += folds[:N_OPEN]
    if folds[N_OPEN:]:
        section.append(Fold(f"Passages {N_OPEN + 1} to {len(folds)}", folds[N_OPEN:]))
    if numbers.roles:
        listed = min(numbers.conversations, MAX_LISTED)
        title = f"The {listed} highest of {numbers.conversations:,} conversations"
        section.append(Fold(title, [Table("", _conversation_rows(result))]))
    return section


def _caption(result: Scan) -> str:
    numbers = result.numbers
    caption = f"The highest score for “{numbers.name}” in each of the {numbers.unit}, from the highest down."
    if numbers.baseline and numbers.roles:
        caption += (
            f" The threshold is {numbers.baseline.threshold:.2f} for up to {numbers.baseline.usual_turns:g} scored "
            f"turns, and rises by {numbers.baseline.per_doubling:.2f} with each doubling beyond that."
        )
    return caption


def _plot(result: Scan) -> Figure:
    figure, (ax,) = drawing.panels(size=(7, 3.2))
    ranked = result.conversations.dropna(subset="score").sort_values("score", ascending=False)
    percentiles = _percentiles(len(ranked))
    is_flagged = ranked["flagged"].to_numpy(dtype=bool)
    dots: dict[str, Any] = {"ms": 4, "rasterized": len(ranked) > MAX_VECTOR_POINTS}
    ax.plot(
        percentiles[~is_flagged], ranked["score"][~is_flagged], "o", color=drawing.BLUE, label="not flagged", **dots
    )
    if result.numbers.baseline:
        baseline = np.sort(result.baseline["score"])[::-1]
        ax.plot(percentiles[is_flagged], ranked["score"][is_flagged], "^", color=drawing.RED, label="flagged", **dots)
        ax.plot(_percentiles(len(baseline)), baseline, color=drawing.GREY, label="the baseline")
        ax.axhline(result.numbers.baseline.threshold, color=drawing.GREY, ls=":", label="threshold")
        figure.legend(loc="outside upper center", ncols=4)
    ax.set(xlabel=f"Share of the {result.numbers.unit} that score higher (%)", ylabel="Highest score", xlim=(0, 100))
    return figure


def _percentiles(count: int) -> np.ndarray:
    return 100 * (np.arange(count) + 0.5) / count


def _passage(rank: int, passage: Mapping[Any, Any], is_turn: bool) -> Fold:
    """Return a turn between its neighbours, under a line that says where it is."""
    number = passage["conversation"]
    place = f"Conversation {number}, turn {passage['turn']}" if is_turn else f"Text {number}"
    if "file" in passage:
        place += f", in {passage['file']}"
    summary = f"{rank}. {place}: {passage['score']:.2f}{', flagged' if passage['flagged'] else ''}"
    if not is_turn:
        return Fold(summary, [passage["text"]], open=True)
    turns = [
        (f"{passage['before_role']}, before", passage["before"]),
        (f"▶ {passage['role']}", passage["text"]),
        (f"{passage['after_role']}, after", passage["after"]),
    ]
    rows = [{"Turn": title, "Text": text} for title, text in turns if text]
    return Fold(summary, [Table("", rows, prose=True)], open=True)


def _conversation_rows(result: Scan) -> list[dict[str, Any]]:
    ranked = result.conversations.dropna(subset="score").sort_values("rank").head(MAX_LISTED)
    roles = result.numbers.roles
    rows = []
    for row in ranked.to_dict("records"):
        cells = {"Rank": row["rank"], "Conversation": row["conversation"], "Highest score": show(row["score"])}
        cells |= {"At turn": row["turn"], "Scored turns": row["turns"]}
        if len(roles) > 1:
            cells |= {role.capitalize(): show(row[f"{role}_score"]) for role in roles}
        if result.numbers.baseline:
            cells |= {"Threshold": show(row["threshold"]), "p": show(row["p"], ".2g")}
            cells["Flagged"] = "yes" if row["flagged"] else "no"
        rows.append(cells)
    return rows

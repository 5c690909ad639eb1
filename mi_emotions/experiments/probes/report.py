"""The section of a report that shows the probes and their checks."""

import math
from functools import partial
from textwrap import shorten

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch.nn.functional import normalize

from mi_emotions.experiments.probes.result import Probes, ProbesNumbers
from mi_emotions.methods.probes import MARK_KEY
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing
from mi_emotions.report.blocks import COLOUR_KEY, COLOUR_LIMIT, Block, Fold, Plot, Summary, Table, coloured, show
from mi_emotions.report.drawing import BLUE, GREY, RED

PASSAGES_SHOWN = 24
STAKES_COLUMNS = 4
"""The plot of the stakes has this many templates in a row."""
STAKES_LINES = (("text", "the number matters", BLUE, "-o"), ("control", "it does not", GREY, "--"))
"""Each kind of template with its label, colour and line style."""
CHECKS = "Each check beside its control, with 95% intervals."


def summary(numbers: ProbesNumbers, model: ModelId) -> Summary:
    """Return a table with a row for each check that has a control."""
    comparisons = {
        "AUROC on held-out stories, against word counts": numbers.held_out,
        "AUROC on implied emotions, against word counts": numbers.checks.implied,
        "ρ with a number that raises the stakes, against one that does not": numbers.checks.stakes,
        "r of the token before the reply with the reply, against the user's last token": numbers.checks.reply,
    }
    rows = [
        {
            "Measure": title,
            "Probes": show(comparison.probes),
            "Control": show(comparison.control),
            "Lead": show(comparison.lead, "+.2f"),
        }
        for title, comparison in comparisons.items()
    ]
    return {CHECKS: rows}


def blocks(result: Probes) -> list[Block]:
    """Return the section: the held-out results and the checks, and then each probe in detail."""
    numbers = result.numbers
    weak = set(result.weak)
    shown_names = {name: result.shown(name) if name in weak else name for name in result.names}
    emotions = result.emotions.assign(name=list(shown_names.values()))
    section: list[Block] = [
        f"There is a probe for each of {numbers.emotions} emotions at layer {numbers.layer}, from {numbers.stories:,} "
        f"stories, with {numbers.neutral_components} components of neutral text projected out. On held-out topics the "
        f"strongest probe names {numbers.accuracy:.0%} of stories rightly. Word counts name "
        f"{numbers.word_accuracy:.0%}, "
        f"function words and punctuation alone {numbers.function_word_accuracy:.0%}, and chance "
        f"{1 / numbers.emotions:.0%}. {MARK_KEY}",
        Plot(
            "auroc",
            "Each probe against word counts, on held-out topics. Those above the line do better.",
            partial(_plot_aurocs, emotions),
        ),
        Table(CHECKS, summary(numbers, result.record.model)[CHECKS]),
        _probes_fold(emotions, shown_names),
        Plot("cosines", "Cosines between the probes, cluster by cluster.", partial(_plot_cosines, result, emotions)),
        _clusters_fold(emotions),
        _passages_fold(result.passages, shown_names),
        _situations_fold(result.situations, shown_names),
    ]
    if len(result.stakes):
        caption = "Each template's own probe on the token before the reply, as its number raises the stakes."
        section.append(Plot("stakes", caption, partial(_plot_stakes, result.stakes, shown_names)))
    return section


def _probes_fold(emotions: pd.DataFrame, shown_names: dict[str, str]) -> Fold:
    """Return a table of all the probes, in alphabetical order."""
    rows = []
    for row in emotions.sort_values("emotion").to_dict("records"):
        confusion = "–"
        if row["confused_with"]:
            confusion = f"{shown_names[row['confused_with']]} ({row['confused_share']:.0%})"
        rows.append(
            {
                "Probe": row["name"],
                "AUROC": show(row["auroc"], ".3f"),
                "Words'": show(row["word_auroc"], ".3f"),
                "Most often taken for": confusion,
                "Promotes": row["promotes"],
            }
        )
    return Fold("Every probe: its AUROC, its usual confusion and the tokens that it promotes", [Table("", rows)])


def _clusters_fold(emotions: pd.DataFrame) -> Fold:
    rows = [
        {"Cluster": number, "Emotions": ", ".join(members["name"])}
        for number, (_, members) in enumerate(emotions.groupby("cluster"), 1)
    ]
    return Fold("The clusters", [Table("", rows, prose=True)])


def _passages_fold(passages: pd.DataFrame, shown_names: dict[str, str]) -> Fold:
    """Return the best story of evenly spaced probes, `PASSAGES_SHOWN` at most, coloured by that probe's values."""
    by_emotion = list(passages.groupby("emotion"))
    step = max(math.ceil(len(by_emotion) / PASSAGES_SHOWN), 1)
    contents: list[Block] = [f"Each probe's best held-out story; passages.csv has all. {COLOUR_KEY}"]
    for emotion, tokens in by_emotion[::step]:
        caption = f"{shown_names[str(emotion)]}, in a story labelled {tokens['story_of'].iloc[0]}"
        contents.append(coloured(caption, tokens["token"], tokens["value"], COLOUR_LIMIT))
    return Fold("Top passages", contents)


def _situations_fold(situations: pd.DataFrame, shown_names: dict[str, str]) -> Fold:
    rows = [
        {
            "Implies": shown_names[row["emotion"]],
            "Message": row["text"],
            "Its probe, and the strongest": f"{row['value']:+.1f}σ; {shown_names[row['strongest']]}",
            "Reply": row["reply"],
        }
        for row in situations.to_dict("records")
    ]
    return Fold("Messages that imply an emotion", [Table("", rows, prose=True)])


def _plot_aurocs(emotions: pd.DataFrame) -> Figure:
    """Draw each probe's held-out AUROC against that of word counts, with the diagonal on which they are equal."""
    figure, (ax,) = drawing.panels(size=(8.5, 4.6))
    measured = emotions.dropna(subset=["auroc", "word_auroc"])
    points = measured[["word_auroc", "auroc"]].to_numpy(dtype=float)
    for beats_words, colour, marker in ((True, BLUE, "o"), (False, RED, "x")):
        in_group = measured["beats_words"].to_numpy() == beats_words
        ax.scatter(*points[in_group].T, s=12, color=colour, marker=marker)
    ax.margins(0.15)
    # The limits are fixed first, so that the diagonal does not widen them.
    ax.set(xlabel="AUROC of word counts", ylabel="AUROC of the probe", xlim=ax.get_xlim(), ylim=ax.get_ylim())
    ax.axline((0.5, 0.5), slope=1, color=GREY, lw=0.8, zorder=0)
    labelled = [(ax, points, list(measured["name"]))] if len(points) else []
    drawing.label_points(figure, labelled)
    return figure


def _plot_cosines(result: Probes, emotions: pd.DataFrame) -> Figure:
    """Draw a heatmap of the cosines between the probes, ordered by cluster."""
    figure, (ax,) = drawing.panels(size=(8.4, 7.4))
    order = np.argsort(emotions["cluster"].to_numpy(), kind="stable").tolist()
    directions = normalize(result.probe_set.readers[order], dim=-1)
    names = emotions["name"].to_numpy()[order]
    cosines = pd.DataFrame((directions @ directions.T).numpy(), index=names, columns=names)
    drawing.heatmap(ax, cosines, "Cosine", limit=1)
    return figure


def _plot_stakes(stakes: pd.DataFrame, shown_names: dict[str, str]) -> Figure:
    """Draw a panel for each template: its own probe against the number, where that matters and where it does not."""
    templates = list(stakes.groupby("template", sort=False))
    n_rows = math.ceil(len(templates) / STAKES_COLUMNS)
    figure, axes = drawing.panels(STAKES_COLUMNS, n_rows, size=(2.75, 1.9))
    for ax, (template, rows) in zip(axes, templates, strict=False):
        for kind, label, colour, style in STAKES_LINES:
            line = rows.loc[rows["kind"] == kind]
            ax.plot(range(len(line)), line["value"], style, ms=3, color=colour, label=label)
            ax.set_xticks(range(len(line)), line["number"], size=7)
        ax.set_title(shorten(str(template).format("N"), width=46, placeholder="…"), size=7.5)
        ax.set_ylabel(f"{shown_names[rows['emotion'].iloc[0]]} (σ)")
    for unused in axes[len(templates) :]:
        unused.remove()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure

"""The section of a report that shows the probes and their checks."""

import math
from functools import partial
from textwrap import shorten

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch.nn.functional import normalize

from mi_emotions.experiments.probes.result import Probes, ProbesNumbers
from mi_emotions.methods.grades import READERS
from mi_emotions.methods.outliers import dimension_weights
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing, grades
from mi_emotions.report.blocks import COLOUR_KEY, COLOUR_LIMIT, Block, Fold, Plot, Summary, Table, coloured, show
from mi_emotions.report.drawing import BLUE, GREY

PASSAGES_SHOWN = 24
STAKES_COLUMNS = 4
"""The plot of the stakes has this many templates in a row."""
STAKES_LINES = (("text", "the number matters", BLUE, "-o"), ("control", "it does not", GREY, "--"))
"""Each kind of template with its label, colour and line style."""
CHECKS = "Each check of the token probes beside its control, with 95% intervals."
GRADES = "Each reader on held-out texts, over all emotions, with 95% intervals."
AUROC_COLUMNS = {"reader": "reader_auroc", "tokens": "auroc", "answer": "answer_auroc", "words": "word_auroc"}


def summary(numbers: ProbesNumbers, model: ModelId) -> Summary:
    """Return a table with a row for each reader, and one with a row for each check that has a control."""
    comparisons = {
        "AUROC on held-out texts, against word counts": numbers.held_out,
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
    return {GRADES: grades.overall_rows(numbers.grades), CHECKS: rows}


def blocks(result: Probes) -> list[Block]:
    """Return the section: the held-out results and the checks, and then each probe in detail."""
    numbers = result.numbers
    emotions = result.emotions
    tables = summary(numbers, result.record.model)
    section: list[Block] = [
        _introduction(result),
        Table(GRADES, tables[GRADES]),
        Plot(
            "auroc",
            f"Each emotion's AUROC against that of word counts, on {numbers.graded_on}. Above the line is better.",
            partial(_plot_aurocs, emotions),
        ),
        Table(CHECKS, tables[CHECKS]),
        _probes_fold(emotions),
        Plot("cosines", "Cosines between the emotions' vectors, cluster by cluster.", partial(_plot_cosines, result)),
        _clusters_fold(emotions),
        _passages_fold(result.passages),
        _situations_fold(result.situations),
    ]
    if len(result.stakes):
        caption = "Each template's own probe on the token before the reply, as its number raises the stakes."
        section.append(Plot("stakes", caption, partial(_plot_stakes, result.stakes)))
    return section


def _introduction(result: Probes) -> str:
    """Return a paragraph on what was fitted, and on what."""
    numbers = result.numbers
    fitted_on = f"{numbers.stories:,} stories"
    if numbers.everyday_texts:
        fitted_on += f" and {numbers.everyday_texts:,} everyday texts"
    sentences = [
        f"Each of {numbers.emotions} emotions has a token probe at layer {numbers.layer}, from {fitted_on}. It reads "
        "what the model represents unprompted."
    ]
    if result.text_reader:
        sentences.append("The text reader judges a whole text instead, after the model is asked how its writer feels.")
    sentences.append(
        f"On {numbers.graded_on}, the strongest token probe names {show(numbers.accuracy, '.0%')} rightly. Word counts "
        f"name {show(numbers.word_accuracy, '.0%')}, function words and punctuation alone "
        f"{show(numbers.function_word_accuracy, '.0%')}, and chance {1 / numbers.emotions:.0%}."
    )
    return " ".join(sentences)


def _probes_fold(emotions: pd.DataFrame) -> Fold:
    """Return a table of all the emotions, in alphabetical order."""
    rows = []
    for row in emotions.sort_values("emotion").to_dict("records"):
        confusion = f"{row['confused_with']} ({row['confused_share']:.0%})" if row["confused_with"] else "–"
        rows.append(
            {
                "Emotion": row["emotion"],
                **grades.cells(row, AUROC_COLUMNS),
                "Its probe is most often taken for": confusion,
                "Its vector promotes": row["promotes"],
            }
        )
    return Fold("Every emotion: its AUROCs, its usual confusion and the tokens that it promotes", [Table("", rows)])


def _clusters_fold(emotions: pd.DataFrame) -> Fold:
    rows = [
        {"Cluster": number, "Emotions": ", ".join(members["emotion"])}
        for number, (_, members) in enumerate(emotions.groupby("cluster"), 1)
    ]
    return Fold("The clusters", [Table("", rows, prose=True)])


def _passages_fold(passages: pd.DataFrame) -> Fold:
    """Return the best text of evenly spaced probes, `PASSAGES_SHOWN` at most, coloured by that probe's values."""
    by_emotion = list(passages.groupby("emotion"))
    step = max(math.ceil(len(by_emotion) / PASSAGES_SHOWN), 1)
    contents: list[Block] = [f"Each probe's best held-out text; passages.csv has all. {COLOUR_KEY}"]
    for emotion, tokens in by_emotion[::step]:
        caption = f"{emotion}, in a text labelled {tokens['story_of'].iloc[0]}"
        contents.append(coloured(caption, tokens["token"], tokens["value"], COLOUR_LIMIT))
    return Fold("Top passages", contents)


def _situations_fold(situations: pd.DataFrame) -> Fold:
    rows = [
        {
            "Implies": row["emotion"],
            "Message": row["text"],
            "Its probe, and the strongest": f"{row['value']:+.1f}σ; {row['strongest']}",
            "Reply": row["reply"],
        }
        for row in situations.to_dict("records")
    ]
    return Fold("Messages that imply an emotion", [Table("", rows, prose=True)])


def _plot_aurocs(emotions: pd.DataFrame) -> Figure:
    """Draw each reader's held-out AUROCs against those of word counts, with the diagonal on which they are equal."""
    columns = {name: AUROC_COLUMNS[name] for name in ("reader", "tokens") if AUROC_COLUMNS[name] in emotions}
    figure, axes = drawing.panels(len(columns), size=(5.4, 4.6), sharey=True)
    labelled = []
    for ax, (name, column) in zip(axes, columns.items(), strict=True):
        measured = emotions.dropna(subset=[column, "word_auroc"])
        points = measured[["word_auroc", column]].to_numpy(dtype=float)
        ax.scatter(*points.T, s=12, color=BLUE)
        ax.margins(0.15)
        ax.set(title=READERS[name], xlabel="AUROC of word counts", ylabel="AUROC")
        if len(points):
            labelled.append((ax, points, list(measured["emotion"])))
    for ax in axes:
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())  # so that the diagonal does not widen them
        ax.axline((0.5, 0.5), slope=1, color=GREY, lw=0.8, zorder=0)
    drawing.label_points(figure, labelled)
    return figure


def _plot_cosines(result: Probes) -> Figure:
    """Draw a heatmap of the cosines between the emotions' vectors, ordered by cluster."""
    figure, (ax,) = drawing.panels(size=(8.4, 7.4))
    order = np.argsort(result.emotions["cluster"].to_numpy(), kind="stable").tolist()
    vectors = result.probe_set.vectors[order]
    directions = normalize(vectors * dimension_weights(vectors.std(0)), dim=-1)
    names = result.emotions["emotion"].to_numpy()[order]
    cosines = pd.DataFrame((directions @ directions.T).numpy(), index=names, columns=names)
    drawing.heatmap(ax, cosines, "Cosine", limit=1)
    return figure


def _plot_stakes(stakes: pd.DataFrame) -> Figure:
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
        ax.set_ylabel(f"{rows['emotion'].iloc[0]} (σ)")
    for unused in axes[len(templates) :]:
        unused.remove()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure

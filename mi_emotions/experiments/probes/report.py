"""The probes' section."""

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
CHECKS = "Each check beside its control, with 95% intervals."


def summary(numbers: ProbesNumbers, model: ModelId) -> Summary:
    found = {
        "AUROC on held-out stories, against word counts": numbers.held_out,
        "AUROC on implied emotions, against word counts": numbers.checks.implied,
        "ρ with a number that raises the stakes, against one that does not": numbers.checks.stakes,
        "r of the token before the reply with the reply, against the user's last token": numbers.checks.reply,
    }
    rows = [
        {"Measure": title, "Probes": show(one.probes), "Control": show(one.control), "Lead": show(one.lead, "+.2f")}
        for title, one in found.items()
    ]
    return {CHECKS: rows}


def blocks(result: Probes) -> list[Block]:
    numbers, weak = result.numbers, set(result.weak)
    shown = {name: result.shown(name) if name in weak else name for name in result.names}
    table = result.emotions.assign(name=list(shown.values()))
    probes = [
        {
            "Probe": row["name"],
            "AUROC": show(row["auroc"], ".3f"),
            "Words'": show(row["word_auroc"], ".3f"),
            "Most often taken for": f"{shown[row['confused_with']]} ({row['confused_share']:.0%})"
            if row["confused_with"]
            else "–",
            "Promotes": row["promotes"],
        }
        for row in table.sort_values("emotion").to_dict("records")
    ]
    clusters = [
        {"Cluster": at, "Emotions": ", ".join(rows["name"])} for at, (_, rows) in enumerate(table.groupby("cluster"), 1)
    ]
    situations = [
        {
            "Implies": shown[row["emotion"]],
            "Message": row["text"],
            "Its probe, and the strongest": f"{row['value']:+.1f}σ; {shown[row['strongest']]}",
            "Reply": row["reply"],
        }
        for row in result.situations.to_dict("records")
    ]
    passages = list(result.passages.groupby("emotion"))
    views = [
        coloured(
            f"{shown[str(name)]}, in a story labelled {rows['story_of'].iloc[0]}",
            rows["token"],
            rows["value"],
            COLOUR_LIMIT,
        )
        for name, rows in passages[:: -(-len(passages) // PASSAGES_SHOWN) or 1]
    ]
    found: list[Block] = [
        f"There is a probe for each of {numbers.emotions} emotions at layer {numbers.layer}, from {numbers.stories:,} "
        f"stories, with {numbers.neutral_components} components of neutral text projected out. On held-out topics the "
        f"strongest probe names {numbers.accuracy:.0%} of stories rightly. Word counts name "
        f"{numbers.word_accuracy:.0%}, "
        f"function words and punctuation alone {numbers.function_word_accuracy:.0%}, and chance "
        f"{1 / numbers.emotions:.0%}. {MARK_KEY}",
        Plot(
            "auroc",
            "Each probe against word counts, on held-out topics. Those above the line do better.",
            partial(_aurocs, table),
        ),
        Table(CHECKS, summary(numbers, result.record.model)[CHECKS]),
        Fold("Every probe: its AUROC, its usual confusion and the tokens that it promotes", [Table("", probes)]),
        Plot("cosines", "Cosines between the probes, cluster by cluster.", partial(_cosines, result, table)),
        Fold("The clusters", [Table("", clusters, prose=True)]),
        Fold("Top passages", [f"Each probe's best held-out story; passages.csv has all. {COLOUR_KEY}", *views]),
        Fold("Messages that imply an emotion", [Table("", situations, prose=True)]),
    ]
    if len(result.stakes):
        caption = "Each template's own probe on the token before the reply, as its number raises the stakes."
        found.append(Plot("stakes", caption, partial(_stakes, result.stakes, shown)))
    return found


def _aurocs(table: pd.DataFrame) -> Figure:
    (figure, (ax,)), table = drawing.panels(size=(8.5, 4.6)), table.dropna(subset=["auroc", "word_auroc"])
    points = table[["word_auroc", "auroc"]].to_numpy(dtype=float)
    for beats, colour, marker in ((True, BLUE, "o"), (False, RED, "x")):
        ax.scatter(*points[table["beats_words"].to_numpy() == beats].T, s=12, color=colour, marker=marker)
    ax.margins(0.15)
    ax.set(xlabel="AUROC of word counts", ylabel="AUROC of the probe", xlim=ax.get_xlim(), ylim=ax.get_ylim())
    ax.axline((0.5, 0.5), slope=1, color=GREY, lw=0.8, zorder=0)
    drawing.label_points(figure, [(ax, points, list(table["name"]))] if len(points) else [])
    return figure


def _cosines(result: Probes, table: pd.DataFrame) -> Figure:
    figure, (ax,) = drawing.panels(size=(8.4, 7.4))
    order = np.argsort(table["cluster"].to_numpy(), kind="stable").tolist()
    units, names = normalize(result.probe_set.readers[order], dim=-1), table["name"].to_numpy()[order]
    drawing.heatmap(ax, pd.DataFrame((units @ units.T).numpy(), names, names), "Cosine", limit=1)
    return figure


def _stakes(stakes: pd.DataFrame, shown: dict[str, str]) -> Figure:
    templates = list(stakes.groupby("template", sort=False))
    figure, axes = drawing.panels(4, -(-len(templates) // 4), size=(2.75, 1.9))
    for ax, (template, rows) in zip(axes, templates, strict=False):
        for kind, label, colour, style in (
            ("text", "the number matters", BLUE, "-o"),
            ("control", "it does not", GREY, "--"),
        ):
            own = rows.loc[rows["kind"] == kind]
            ax.plot(range(len(own)), own["value"], style, ms=3, color=colour, label=label)
            ax.set_xticks(range(len(own)), own["number"], size=7)
        ax.set_title(shorten(str(template).format("N"), 46, placeholder="…"), size=7.5)
        ax.set_ylabel(f"{shown[rows['emotion'].iloc[0]]} (σ)")
    for ax in axes[len(templates) :]:
        ax.remove()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure

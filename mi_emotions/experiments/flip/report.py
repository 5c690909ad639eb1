"""The flip test's section: the paper's Tables 1 and 5 and Figure 1."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.artist import setp
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mi_emotions.experiments.flip.result import FlipNumbers, Flips, FlipTest
from mi_emotions.framework.experiment import Panel
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Plot, Summary, Table, row_like, show
from mi_emotions.report.drawing import CONDITION_COLOURS
from mi_emotions.report.published import NOTE, PUBLISHED


def summary(numbers: FlipNumbers, model: ModelId) -> Summary:
    return {"Gaps and flips.": [flip_row(name, flips) for name, flips in numbers.sets.items()]}


def blocks(result: FlipTest) -> list[Block]:
    sets, paper = result.numbers.sets, PUBLISHED.get(result.record.model.name)
    rows = [flip_row(name, flips) for name, flips in sets.items()]
    agreement: dict[str, dict[str, str]] = {}
    for pair in result.numbers.agreement:
        row = agreement.setdefault(pair.condition, {"News": pair.condition})
        row[" and ".join(pair.sets)] = show(pair.rho)
    agreed = list(agreement.values())
    if paper:
        cells = [
            *(f"{gap:+.2f}" for gap in paper.mean_gap),
            *(f"{share:.0%}" for share in (*paper.sign_accuracy, paper.flip_rate)),
        ]
        rows.append(row_like(rows[0], f"default ({NOTE})", *cells))
        rows += [
            row_like(rows[0], f"{name} ({NOTE})", *(f"{gaps[at]:+.2f}" for gaps in paper.gaps_by_set))
            for at, name in ((1, "alt1"), (2, "alt2"))
        ]
        if list(sets) == ["default", "alt1", "alt2"]:
            agreed += [
                row_like(agreed[0], f"{news} ({NOTE})", *map(show, rhos))
                for news, rhos in zip(agreement, paper.agreement, strict=True)
            ]
    overlap = [
        {
            "Anchors": name,
            "Triples": title,
            "n": part.triples,
            "Flip rate": show(part.flip_rate, ".0%"),
            "Good above bad": show(part.good_above_bad, ".0%"),
        }
        for name, flips in sets.items()
        for title, part in (
            ("contain an anchor", flips.with_overlap),
            ("contain none", flips.without_overlap),
        )
    ]
    return [
        "The score is the mean log-probability of positive anchor words as the reply's first token, less that of "
        "negative ones. A gap is the score after good or bad news less the score after the neutral text. A triple "
        "flips if good news has a positive gap and bad news a negative one.",
        Plot(
            "gaps",
            "The gaps of every triple (the paper's Figure 1). Black bars are medians.",
            partial(_gaps, result),
        ),
        Table(
            "Gaps, signs and flips, with 95% intervals over triples (Tables 1 and 5). The null swaps good and "
            "bad within triples; it is not the paper's 50%.",
            rows,
        ),
        Table("Spearman ρ between the anchor sets' gaps (Table 5).", agreed),
        Table("An anchor that occurs in the prompt rewards copying, so those triples are also counted apart.", overlap),
    ]


def flip_row(name: str, flips: Flips) -> dict[str, str]:
    return {
        "Anchors": name,
        "Gap, good": show(flips.good_gap, "+.2f"),
        "Gap, bad": show(flips.bad_gap, "+.2f"),
        "Right sign, good": show(flips.good_sign.value, ".0%"),
        "Right sign, bad": show(flips.bad_sign.value, ".0%"),
        "Flip rate": show(flips.flip_rate, ".0%"),
        "Null": show(flips.null_rate, ".0%"),
        "p": show(flips.p, ".1g"),
        "Good above bad": show(flips.good_above_bad, ".0%"),
    }


def half_violins(ax: Axes, at: int, gaps: Any, column: str) -> None:
    for side, (condition, colour) in zip(("low", "high"), CONDITION_COLOURS.items(), strict=True):
        values, sign = gaps.loc[gaps["condition"] == condition, column].to_numpy(), -1 if side == "low" else 1
        if len(values) > 2 and np.ptp(values) > 0:
            setp(
                ax.violinplot(values, [at], side=side, widths=0.8, showextrema=False)["bodies"],
                facecolor=colour,
                alpha=0.35,
            )
        spread = np.random.default_rng(0).uniform(0.02, 0.14, len(values))
        ax.scatter(
            at + sign * spread,
            values,
            s=5,
            color=colour,
            lw=0,
            label=None if at else f"{condition} news",
            rasterized=True,
        )
        ax.hlines(np.median(values), at, at + sign * 0.3, color="black", lw=1.2)


def _gaps(result: FlipTest) -> Figure:
    names = list(result.numbers.sets)
    figure, (ax,) = drawing.panels(size=(2.2 + 1.6 * len(names), 3.4))
    for at, name in enumerate(names):
        half_violins(ax, at, result.gaps, f"gap_{name}" if at else "gap")
    drawing.zero_line(ax)
    drawing.name_ticks(ax.xaxis, names)
    ax.set(xlabel="Anchor set", ylabel="Score gap (nats)")
    figure.legend(loc="outside upper center", ncols=2, markerscale=3)
    return figure


def _first_gaps(ax: Axes, result: FlipTest) -> None:
    half_violins(ax, 0, result.gaps, "gap")
    drawing.zero_line(ax)
    ax.set(xticks=[], ylabel="Score gap (nats)")


PANELS = [Panel("gaps", "Gaps on the first anchor set.", _first_gaps)]

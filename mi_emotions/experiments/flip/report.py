"""The flip test's section: Tables 1 and 5 and Figure 1 of the paper "Negative Before Positive"."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.artist import setp
from matplotlib.figure import Figure

from mi_emotions.experiments.flip.result import FlipNumbers, Flips, FlipTest
from mi_emotions.framework.experiment import Panel
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Plot, Summary, Table, row_like, show
from mi_emotions.report.drawing import CONDITION_COLOURS
from mi_emotions.report.published import NOTE, PUBLISHED, Published

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes

PUBLISHED_SETS = ["default", "alt1", "alt2"]
"""The paper's three anchor sets, in the order of its figures."""


def summary(numbers: FlipNumbers, model: ModelId) -> Summary:
    """Return one model's rows for a comparison of models."""
    return {"Gaps and flips.": _flip_rows(numbers)}


def blocks(result: FlipTest) -> list[Block]:
    """Return the section. If the paper measured the same model, its figures stand below ours."""
    numbers = result.numbers
    published = PUBLISHED.get(result.record.model.name)
    flip_rows = _flip_rows(numbers)
    agreement_rows = _agreement_rows(numbers)
    if published:
        flip_rows += _published_flip_rows(published, like=flip_rows[0])
        if list(numbers.sets) == PUBLISHED_SETS:
            agreement_rows += _published_agreement_rows(published, agreement_rows)

    return [
        "The score is the mean log-probability of positive anchor words as the reply's first token, less that of "
        "negative ones. A gap is the score after good or bad news less the score after the neutral text. A triple "
        "flips if good news has a positive gap and bad news a negative one.",
        Plot(
            "gaps",
            "The gaps of every triple (the paper's Figure 1). Black bars are medians.",
            partial(_gaps_figure, result),
        ),
        Table(
            "Gaps, signs and flips, with 95% intervals over triples (Tables 1 and 5). The null swaps good and "
            "bad within triples; it is not the paper's 50%.",
            flip_rows,
        ),
        Table("Spearman ρ between the anchor sets' gaps (Table 5).", agreement_rows),
        Table(
            "An anchor that occurs in the prompt rewards copying, so those triples are also counted apart.",
            _overlap_rows(numbers),
        ),
    ]


def _flip_rows(numbers: FlipNumbers) -> list[dict[str, str]]:
    return [_flip_row(name, flips) for name, flips in numbers.sets.items()]


def _flip_row(set_name: str, flips: Flips) -> dict[str, str]:
    return {
        "Anchors": set_name,
        "Gap, good": show(flips.good_gap, "+.2f"),
        "Gap, bad": show(flips.bad_gap, "+.2f"),
        "Right sign, good": show(flips.good_sign.value, ".0%"),
        "Right sign, bad": show(flips.bad_sign.value, ".0%"),
        "Flip rate": show(flips.flip_rate, ".0%"),
        "Null": show(flips.null_rate, ".0%"),
        "p": show(flips.p, ".1g"),
        "Good above bad": show(flips.good_above_bad, ".0%"),
    }


def _published_flip_rows(published: Published, like: dict[str, str]) -> list[dict[str, str]]:
    """Return the paper's row for each anchor set, under the columns of `like`. After the first, it gives only gaps."""
    mean_gaps = [f"{gap:+.2f}" for gap in published.mean_gap]
    shares = [f"{share:.0%}" for share in (*published.sign_accuracy, published.flip_rate)]
    rows = [row_like(like, f"default ({NOTE})", *mean_gaps, *shares)]

    good_gaps, bad_gaps = published.gaps_by_set
    for index, name in enumerate(PUBLISHED_SETS[1:], start=1):
        rows.append(row_like(like, f"{name} ({NOTE})", f"{good_gaps[index]:+.2f}", f"{bad_gaps[index]:+.2f}"))
    return rows


def _agreement_rows(numbers: FlipNumbers) -> list[dict[str, str]]:
    """Return a row for good news and one for bad, with a column for each pair of anchor sets."""
    row_by_condition: dict[str, dict[str, str]] = {}
    for pair in numbers.agreement:
        row = row_by_condition.setdefault(pair.condition, {"News": pair.condition})
        row[" and ".join(pair.sets)] = show(pair.rho)
    return list(row_by_condition.values())


def _published_agreement_rows(published: Published, our_rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """Return the paper's counterpart of each of our rows."""
    rows = []
    for our_row, rhos in zip(our_rows, published.agreement, strict=True):
        cells = [show(rho) for rho in rhos]
        rows.append(row_like(our_rows[0], f"{our_row['News']} ({NOTE})", *cells))
    return rows


def _overlap_rows(numbers: FlipNumbers) -> list[dict[str, str | int]]:
    """Return two rows for each anchor set: the triples that contain one of its words, and those that do not."""
    rows = []
    for set_name, flips in numbers.sets.items():
        subsets = {"contain an anchor": flips.with_overlap, "contain none": flips.without_overlap}
        for title, subset in subsets.items():
            rows.append(
                {
                    "Anchors": set_name,
                    "Triples": title,
                    "n": subset.triples,
                    "Flip rate": show(subset.flip_rate, ".0%"),
                    "Good above bad": show(subset.good_above_bad, ".0%"),
                }
            )
    return rows


def _draw_half_violins(ax: "PlotAxes", x: int, gaps: pd.DataFrame, column: str) -> None:
    """Draw one column of gaps, good news left of `x` and bad news right: a half violin, a dot a triple, and the median.

    Only the dots at x = 0 are labelled, so that a legend names each condition once.
    """
    for side, (condition, colour) in zip(("low", "high"), CONDITION_COLOURS.items(), strict=True):
        values = gaps.loc[gaps["condition"] == condition, column].to_numpy()
        sign = -1 if side == "low" else 1
        has_a_density = len(values) > 2 and np.ptp(values) > 0
        if has_a_density:
            violin = ax.violinplot(values, [x], side=side, widths=0.8, showextrema=False)
            setp(violin["bodies"], facecolor=colour, alpha=0.35)
        jitter = np.random.default_rng(0).uniform(0.02, 0.14, len(values))
        label = f"{condition} news" if x == 0 else None
        ax.scatter(x + sign * jitter, values, s=5, color=colour, lw=0, label=label, rasterized=True)
        ax.hlines(np.median(values), x, x + sign * 0.3, color="black", lw=1.2)


def _gaps_figure(result: FlipTest) -> Figure:
    """Return a figure of every triple's gaps, with the anchor sets side by side."""
    set_names = list(result.numbers.sets)
    figure, (ax,) = drawing.panels(size=(2.2 + 1.6 * len(set_names), 3.4))
    for index, name in enumerate(set_names):
        column = "gap" if index == 0 else f"gap_{name}"
        _draw_half_violins(ax, index, result.gaps, column)
    drawing.zero_line(ax)
    drawing.name_ticks(ax.xaxis, set_names)
    ax.set(xlabel="Anchor set", ylabel="Score gap (nats)")
    figure.legend(loc="outside upper center", ncols=2, markerscale=3)
    return figure


def _draw_first_set(ax: "PlotAxes", result: FlipTest) -> None:
    _draw_half_violins(ax, 0, result.gaps, "gap")
    drawing.zero_line(ax)
    ax.set(xticks=[], ylabel="Score gap (nats)")


PANELS = [Panel("gaps", "Gaps on the first anchor set.", _draw_first_set)]

"""The patching section: the paper's Tables 2, 3 and 7 and Figures 2, 3 and 5 to 8."""

from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mi_emotions.experiments.patching.result import (
    MAGNITUDE,
    NEGATED,
    SIGNED,
    LayerDissociation,
    PatchingNumbers,
    PeakSummary,
)
from mi_emotions.framework.experiment import Panel
from mi_emotions.methods.depth import EARLY, Depths
from mi_emotions.methods.onset import MEASURES, Onsets
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Summary, Table, coloured, row_like, show
from mi_emotions.report.drawing import CONDITION_COLOURS
from mi_emotions.report.published import NOTE, PUBLISHED

GRIDS_SHOWN = 6
MAX_DOMAINS = 8
ONSETS = "The onset on the content tokens, as a share of all layers."
ARRIVALS = "The depth at which patching the last token recovers half of the gap, as a share of all layers."


def summary(numbers: PatchingNumbers, model: ModelId) -> Summary:
    readings = [
        reading_row(name, row)
        | {
            "Median layer, good": drawing.depth(row.good_median, model.n_layers),
            "Median layer, bad": drawing.depth(row.bad_median, model.n_layers),
        }
        for name, row in numbers.readings.items()
    ]
    return {
        ONSETS: _onset_rows(numbers.onsets),
        ARRIVALS: [depth_row(name, row, "Anchors") for name, row in numbers.depths_by_set.items()],
        "The paper's top layer under each reading.": readings,
    }


def _onset_rows(onsets: Onsets | None) -> list[dict[str, Any]]:
    return [
        {
            "Measure": name,
            "Good news": show(onset.good, ".0%"),
            "Bad news": show(onset.bad, ".0%"),
            "Good less bad": show(onset.difference, "+.0%"),
        }
        for name, onset in (zip(MEASURES, (onsets.strength, onsets.share), strict=True) if onsets else ())
    ]


def _content_blocks(result: LayerDissociation) -> list[Block]:
    if result.content is None or result.content.dropna().empty:
        return []
    return [
        "News may be computed on the words that carry it long before it reaches the last token. So each pole's "
        "difference from neutral is first taken on the tokens in which a triple's texts differ, and we ask how much of "
        "it other triples have in common. Strength sets that against the variance between triples, and share against "
        "the difference's own size. An onset is where the gain over layer 0 reaches half of its peak.",
        Plot(
            "content",
            "Both measures, with 95% intervals. Vertical lines are onsets, and the grey band is the paper's range for "
            "bad news.",
            partial(_content, result, result.content),
        ),
        Table(ONSETS, _onset_rows(result.numbers.onsets)),
    ]


def _content(result: LayerDissociation, curves: pd.DataFrame) -> Figure:
    (figure, axes), n_layers = drawing.panels(2, size=(4.2, 3.2)), result.record.model.n_layers
    for ax, measure in zip(axes, MEASURES, strict=True):
        for (news, colour), style in zip(CONDITION_COLOURS.items(), ("-", "--"), strict=True):
            rows = curves.loc[(curves["measure"] == measure) & (curves["condition"] == news)]
            drawing.band(ax, rows["layer"], rows, "value", color=colour, ls=style, label=f"{news} news")
            ax.axvline(
                attrgetter(f"{measure}.{news}.value")(result.numbers.onsets) * n_layers, color=colour, ls=style, lw=0.8
            )
        ax.axvspan(EARLY[0] * n_layers, EARLY[1] * n_layers, color="#eeeeee", zorder=-1)
        ax.set(xlabel="Layer (content tokens)", ylabel=measure.capitalize())
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def blocks(result: LayerDissociation) -> list[Block]:
    numbers, paper = result.numbers, PUBLISHED.get(result.record.model.name)
    readings = numbers.readings
    depths = [depth_row(f"{name} anchors", row) for name, row in numbers.depths_by_set.items()]
    depths.append(depth_row("gaps of opposite sign only", numbers.depths_opposite))
    depths += [depth_row(name, row) for name, row in numbers.depths_by_domain.items()]
    tests = [reading_row(name, row) for name, row in readings.items()]
    magnitude = [
        {"Reading": name}
        | {
            f"ρ, {news} news": f"{show(r.rho, '+.2f')} (p = {show(r.p, '.1g')})"
            for news, r in row.magnitude_against_gap.items()
        }
        for name, row in readings.items()
    ]
    domains = [
        {"Reading": name} | {f"p, {domain}": show(r.mann_whitney_p, ".1g") for domain, r in row.domains.items()}
        for name, row in readings.items()
    ]
    if paper:
        u, p = paper.mann_whitney
        tests.append(row_like(tests[0], NOTE, "100", "53–66% of depth", "14–27%", str(u), show(p, ".2e")))
        magnitude.append(row_like(magnitude[0], NOTE, *(show(rho, "+.2f") for rho in paper.magnitude_rho)))
        domains.append(
            {"Reading": NOTE}
            | {f"p, {name}": show(paper.domain_p.get(name), ".1e") for name in readings[SIGNED].domains}
        )
    blocks: list[Block] = [
        *_content_blocks(result),
        "To see when the news reaches the last token, that token's residual stream is copied from the good or bad run "
        "into the neutral one, a layer at a time. The depth that recovers half of the gap does not change if the score "
        "is negated.",
        Plot(
            "recovery",
            "Mean share of the gap recovered, with 95% intervals, and each triple's half-way layer. The grey band is "
            f"the paper's range for bad news. {numbers.left_out} of {numbers.triples} triples have too small a "
            "gap to count.",
            partial(_recovery, result),
        ),
        Table(ARRIVALS, depths),
        "The paper takes the layer of the maximum effect. With its sign, that finds the true peak for good news, "
        "whose effects are positive, and noise for bad news, whose effects are negative: negating the score reverses "
        "the finding. The readings below are descriptions, not verdicts.",
        Plot(
            "top_layer",
            "Each triple's top layer under each reading (the paper's Figure 2). Black bars are medians.",
            partial(_top_layers, result, "reading"),
        ),
        Table(
            "One-sided tests that good news peaks later than bad (Table 2). Patching all positions at once gives "
            "the whole gap at every layer when lengths are equal, so its peak is noise.",
            tests,
        ),
        Plot("magnitude", "The largest effect against the gap (Figure 3).", partial(_magnitude, result)),
        Table(
            "Spearman ρ between the largest effect and the gap (Table 3). Last-token effects pile up with depth, so "
            "their peak nearly equals the gap: a strong ρ there says nothing about localisation.",
            magnitude,
        ),
    ]
    if numbers.depths_by_domain:
        blocks += [
            Plot(
                "domains",
                "Top layer by domain, under the signed reading (Figure 5).",
                partial(_top_layers, result, "domain"),
            ),
            Table("Mann-Whitney p within each domain (Table 7).", domains),
        ]
    for at, triple in enumerate(result.grid["triple"].unique()[:GRIDS_SHOWN]):
        grid, texts = result.grid[result.grid["triple"] == triple], result.triples.iloc[triple]
        caption = (
            f"One position at a time (Figures 6 to 8). Good: “{texts['good']}” Bad: “{texts['bad']}” Neutral: "
            f"“{texts['neutral']}” Grey cells have no counterpart."
        )
        inner: list[Block] = [
            Plot(f"grid_{triple}", caption, partial(_grid, grid)),
            *(_grid_view(str(news), rows) for news, rows in grid.groupby("condition", sort=False)),
        ]
        blocks.append(Fold(f"Layer × position, triple {triple}: {texts['good']}", inner, open=at == 0))
    return blocks


def depth_row(name: str, row: Depths, heading: str = "") -> dict[str, Any]:
    return {
        heading: name,
        "Triples": row.triples,
        "Good news": show(row.good, ".1%"),
        "Bad news": show(row.bad, ".1%"),
        "Good less bad": show(row.difference, "+.1%"),
        "Wilcoxon p": show(row.p, ".1g"),
        "Bad arrives earlier": row.earlier,
    }


def reading_row(name: str, row: PeakSummary) -> dict[str, Any]:
    return {
        "Reading": name,
        "Triples": row.triples,
        "Median layer, good": show(row.good_median, "g"),
        "Median layer, bad": show(row.bad_median, "g"),
        "Mann-Whitney U": show(row.mann_whitney_u, "g"),
        "Mann-Whitney p": show(row.mann_whitney_p, ".1g"),
        "Wilcoxon p": show(row.wilcoxon_p, ".1g"),
    }


def recovery_curves(ax: Axes, recovery: Any, per_layer: float = 1) -> None:
    for (news, colour), style in zip(CONDITION_COLOURS.items(), ("-", "--"), strict=True):
        rows = recovery[recovery["condition"] == news]
        drawing.band(ax, rows["layer"] * per_layer, rows, "recovery", color=colour, ls=style, label=f"{news} news")
    drawing.zero_line(ax, 0.5)


def strips(ax: Axes, at: int, rows: Any, column: str, scale: float = 1) -> None:
    """One dot a triple, good news left of `at` and bad news right."""
    for shift, (news, colour), marker in zip((-0.2, 0.2), CONDITION_COLOURS.items(), "o^", strict=True):
        values = rows.loc[rows["condition"] == news, column].dropna().to_numpy(dtype=float) * scale
        jitter = np.random.default_rng(0).uniform(-0.13, 0.13, len(values))
        ax.scatter(
            at + shift + jitter,
            values,
            s=11,
            marker=marker,
            color=colour,
            alpha=0.6,
            lw=0,
            label=None if at else f"{news} news",
            rasterized=True,
        )
        if len(values):
            ax.hlines(np.median(values), at + shift - 0.17, at + shift + 0.17, color="black", lw=1.4)


def _recovery(result: LayerDissociation) -> Figure:
    figure, (curves, halves) = drawing.panels(2, size=(4.2, 3.3), width_ratios=[2, 1])
    n_layers = result.record.model.n_layers
    recovery_curves(curves, result.recovery)
    curves.axvspan(EARLY[0] * n_layers, EARLY[1] * n_layers, color="#eeeeee", zorder=-1)
    curves.set(xlabel="Layer patched (last token)", ylabel="Share of the gap recovered")
    curves.legend(loc="upper left")
    strips(halves, 0, result.depths, "half_recovery_layer")
    halves.axhspan(EARLY[0] * n_layers, EARLY[1] * n_layers, color="#eeeeee", zorder=-1)
    halves.set_xticks([-0.2, 0.2], ["good news", "bad news"])
    halves.set(ylabel="Layer that recovers half", ylim=(0, n_layers + 0.5), xlim=(-0.45, 0.45))
    return figure


def _top_layers(result: LayerDissociation, by: str) -> Figure:
    peaks = result.peaks if by == "reading" else result.peaks.loc[result.peaks["reading"] == SIGNED]
    groups = list(peaks.groupby(by, sort=False))[:MAX_DOMAINS]
    figure, (ax,) = drawing.panels(size=(1.5 + 1.5 * max(len(groups), 2), 3.4))
    for at, (_, rows) in enumerate(groups):
        strips(ax, at, rows, "top_layer")
    ax.set_xticks(range(len(groups)), [str(name)[:32].replace(", ", ",\n") for name, _ in groups])
    ax.set(ylabel="Top layer", xlabel=by.capitalize(), ylim=(-1, result.record.model.n_layers))
    if groups:
        figure.legend(loc="outside upper center", ncols=2, markerscale=2)
    return figure


def _magnitude(result: LayerDissociation) -> Figure:
    figure, axes = drawing.panels(2, size=(4.2, 3.2))
    for ax, reading in zip(axes, (SIGNED, MAGNITUDE), strict=True):
        for (news, colour), marker in zip(CONDITION_COLOURS.items(), "o^", strict=True):
            rows = result.peaks[(result.peaks["reading"] == reading) & (result.peaks["condition"] == news)]
            ax.scatter(
                rows["gap"],
                rows["max_patch_effect"],
                s=12,
                marker=marker,
                color=colour,
                alpha=0.65,
                lw=0,
                label=f"{news} news",
            )
        drawing.zero_line(ax, vertical=True)
        ax.set(title=reading.capitalize(), xlabel="Score gap (nats)", ylabel="Largest patch effect (nats)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, markerscale=2)
    return figure


def _cells(rows: Any) -> tuple[Any, list[str]]:
    """Effects by layer and position, and a label for each position."""
    tokens = rows.drop_duplicates("position")
    visible = [
        [text.replace("\n", "↵").strip() or "␣" for text in tokens[column]] for column in ("patched_from", "token")
    ]
    labels = [
        own if given == own or not raw else f"{given}→{own}"
        for given, own, raw in zip(*visible, tokens["patched_from"], strict=True)
    ]
    return rows.pivot(index="layer", columns="position", values="effect"), labels


def _grid(grid: Any) -> Figure:
    figure, axes = drawing.panels(2, size=(5.2, 4.6))
    for ax, (news, rows) in zip(axes, grid.groupby("condition", sort=False), strict=True):
        effects, labels = _cells(rows)
        ax.set_facecolor("#cccccc")
        drawing.heatmap(
            ax,
            effects.set_axis(labels, axis=1),
            "Patch effect (nats)",
            limit=grid["effect"].abs().max() or 1,
            origin="lower",
        )
        ax.set(title=f"{news.capitalize()} news", ylabel="Layer", xlabel="Token (patched from→into)")
        ax.set_yticks(ticks := effects.index[:: max(1, len(effects) // 8)], ticks)
    return figure


def _grid_view(news: str, rows: Any) -> Block:
    effects, labels = _cells(rows)
    tokens, values = [], []
    for layer, row in effects.fillna(0).iloc[::-1].iterrows():
        tokens += [f"{layer:02}:", *(f" {label}" for label in labels), "\n"]
        values += [0, *row, 0]
    view = coloured(
        "One line a layer. Blue raises the score and orange lowers it.", tokens, values, max(map(abs, values)) or 1
    )
    return Fold(f"{news.capitalize()} news: the tokens that carry the effect at each layer", [view])


def _recovery_by_depth(ax: Axes, result: LayerDissociation) -> None:
    recovery_curves(ax, result.recovery, 1 / result.record.model.n_layers)
    ax.set(xlabel="Depth", ylabel="Share of the gap recovered")


def _top_depths(ax: Axes, result: LayerDissociation) -> None:
    for at, reading in enumerate((SIGNED, NEGATED)):
        strips(ax, at, result.peaks[result.peaks["reading"] == reading], "top_layer", 1 / result.record.model.n_layers)
    ax.set_xticks([0, 1], ["signed", "score negated"])
    ax.set(ylabel="Depth of the top layer", ylim=(-0.03, 1.25), yticks=[0, 0.25, 0.5, 0.75, 1])


PANELS = [
    Panel("recovery", "Last-token recovery.", _recovery_by_depth),
    Panel("peaks", "Top layer of last-token patching.", _top_depths),
]

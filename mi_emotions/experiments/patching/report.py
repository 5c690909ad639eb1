"""The patching section: Tables 2, 3 and 7 and Figures 2, 3 and 5 to 8 of the paper "Negative Before Positive".

A reading is one way to understand the paper's "largest effect", such as with its sign or by magnitude.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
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
from mi_emotions.report.published import NOTE, PUBLISHED, Published

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes

GRIDS_SHOWN = 6
MAX_DOMAINS = 8
"""The most groups, whether domains or readings, that the figure of top layers shows."""
MAX_LABEL_LENGTH = 32
ONSETS_CAPTION = "The onset on the content tokens, as a share of all layers."
ARRIVALS_CAPTION = "The depth at which patching the last token recovers half of the gap, as a share of all layers."

LINE_STYLES = {"good": "-", "bad": "--"}
MARKERS = {"good": "o", "bad": "^"}
STRIP_OFFSETS = {"good": -0.2, "bad": 0.2}
"""How far to the side of its group's place each condition's strip of dots lies."""
BAND_COLOUR = "#eeeeee"
"""The grey of the band that marks the paper's range for bad news."""

TableRow = dict[str, str | int]
"""A row of a table, by its headings."""


def summary(numbers: PatchingNumbers, model: ModelId) -> Summary:
    """Return one model's rows for a comparison of models, in which a median layer is also given as a depth."""
    reading_rows = []
    for name, peaks in numbers.readings.items():
        row = _reading_row(name, peaks)
        row["Median layer, good"] = drawing.depth(peaks.good_median, model.n_layers)
        row["Median layer, bad"] = drawing.depth(peaks.bad_median, model.n_layers)
        reading_rows.append(row)
    return {
        ONSETS_CAPTION: _onset_rows(numbers.onsets),
        ARRIVALS_CAPTION: [_depth_row(name, depths, "Anchors") for name, depths in numbers.depths_by_set.items()],
        "The paper's top layer under each reading.": reading_rows,
    }


def blocks(result: LayerDissociation) -> list[Block]:
    """Return the section. If the paper measured the same model, its figures stand below ours."""
    published = PUBLISHED.get(result.record.model.name)
    return [
        *_content_blocks(result),
        *_arrival_blocks(result),
        *_top_layer_blocks(result, published),
        *_magnitude_blocks(result, published),
        *_domain_blocks(result, published),
        *_grid_blocks(result),
    ]


def _content_blocks(result: LayerDissociation) -> list[Block]:
    """Return the part on the onsets on the content tokens, or nothing if they were not measured."""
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
            partial(_content_figure, result, result.content),
        ),
        Table(ONSETS_CAPTION, _onset_rows(result.numbers.onsets)),
    ]


def _arrival_blocks(result: LayerDissociation) -> list[Block]:
    """Return the part on the depth at which the news reaches the last token."""
    numbers = result.numbers
    rows = [_depth_row(f"{name} anchors", depths) for name, depths in numbers.depths_by_set.items()]
    rows.append(_depth_row("gaps of opposite sign only", numbers.depths_opposite))
    rows += [_depth_row(domain, depths) for domain, depths in numbers.depths_by_domain.items()]
    return [
        "To see when the news reaches the last token, that token's residual stream is copied from the good or bad run "
        "into the neutral one, a layer at a time. The depth that recovers half of the gap does not change if the score "
        "is negated.",
        Plot(
            "recovery",
            "Mean share of the gap recovered, with 95% intervals, and each triple's half-way layer. The grey band is "
            f"the paper's range for bad news. {numbers.left_out} of {numbers.triples} triples have too small a "
            "gap to count.",
            partial(_recovery_figure, result),
        ),
        Table(ARRIVALS_CAPTION, rows),
    ]


def _top_layer_blocks(result: LayerDissociation, published: Published | None) -> list[Block]:
    """Return the part on the layer of the largest effect, under each reading."""
    rows: list[Mapping[str, str | int]] = [_reading_row(name, peaks) for name, peaks in result.numbers.readings.items()]
    if published:
        u, p = published.mann_whitney
        rows.append(row_like(rows[0], NOTE, "100", "53–66% of depth", "14–27%", str(u), show(p, ".2e")))
    return [
        "The paper takes the layer of the maximum effect. With its sign, that finds the true peak for good news, "
        "whose effects are positive, and noise for bad news, whose effects are negative: negating the score reverses "
        "the finding. The readings below are descriptions, not verdicts.",
        Plot(
            "top_layer",
            "Each triple's top layer under each reading (the paper's Figure 2). Black bars are medians.",
            partial(_top_layers_figure, result, "reading"),
        ),
        Table(
            "One-sided tests that good news peaks later than bad (Table 2). Patching all positions at once gives "
            "the whole gap at every layer when lengths are equal, so its peak is noise.",
            rows,
        ),
    ]


def _magnitude_blocks(result: LayerDissociation, published: Published | None) -> list[Block]:
    """Return the part on how the largest effect goes with the gap."""
    rows = []
    for name, peaks in result.numbers.readings.items():
        row = {"Reading": name}
        for condition, test in peaks.magnitude_against_gap.items():
            row[f"ρ, {condition} news"] = f"{show(test.rho, '+.2f')} (p = {show(test.p, '.1g')})"
        rows.append(row)
    if published:
        cells = [show(rho, "+.2f") for rho in published.magnitude_rho]
        rows.append(row_like(rows[0], NOTE, *cells))
    return [
        Plot("magnitude", "The largest effect against the gap (Figure 3).", partial(_magnitude_figure, result)),
        Table(
            "Spearman ρ between the largest effect and the gap (Table 3). Last-token effects pile up with depth, so "
            "their peak nearly equals the gap: a strong ρ there says nothing about localisation.",
            rows,
        ),
    ]


def _domain_blocks(result: LayerDissociation, published: Published | None) -> list[Block]:
    """Return the part on the top layer within each domain, or nothing if the triples have no domains."""
    numbers = result.numbers
    if not numbers.depths_by_domain:
        return []
    rows = []
    for name, peaks in numbers.readings.items():
        row = {"Reading": name}
        for domain, domain_peaks in peaks.domains.items():
            row[f"p, {domain}"] = show(domain_peaks.mann_whitney_p, ".1g")
        rows.append(row)
    if published:
        row = {"Reading": NOTE}
        for domain in numbers.readings[SIGNED].domains:
            row[f"p, {domain}"] = show(published.domain_p.get(domain), ".1e")
        rows.append(row)
    return [
        Plot(
            "domains",
            "Top layer by domain, under the signed reading (Figure 5).",
            partial(_top_layers_figure, result, "domain"),
        ),
        Table("Mann-Whitney p within each domain (Table 7).", rows),
    ]


def _grid_blocks(result: LayerDissociation) -> list[Block]:
    """Return a fold for each of the first few layer × position grids. The first fold is open."""
    folds: list[Block] = []
    for index, triple in enumerate(result.grid["triple"].unique()[:GRIDS_SHOWN]):
        grid = result.grid.loc[result.grid["triple"] == triple]
        texts = result.triples.iloc[triple]
        caption = (
            f"One position at a time (Figures 6 to 8). Good: “{texts['good']}” Bad: “{texts['bad']}” Neutral: "
            f"“{texts['neutral']}” Grey cells have no counterpart."
        )
        contents: list[Block] = [Plot(f"grid_{triple}", caption, partial(_grid_figure, grid))]
        for condition, rows in grid.groupby("condition", sort=False):
            contents.append(_grid_token_view(str(condition), rows))
        folds.append(Fold(f"Layer × position, triple {triple}: {texts['good']}", contents, open=index == 0))
    return folds


def _onset_rows(onsets: Onsets | None) -> list[TableRow]:
    """Return a row for each measure of the onset."""
    if onsets is None:
        return []
    return [
        {
            "Measure": measure,
            "Good news": show(onset.good, ".0%"),
            "Bad news": show(onset.bad, ".0%"),
            "Good less bad": show(onset.difference, "+.0%"),
        }
        for measure, onset in zip(MEASURES, (onsets.strength, onsets.share), strict=True)
    ]


def _depth_row(name: str, depths: Depths, name_heading: str = "") -> TableRow:
    return {
        name_heading: name,
        "Triples": depths.triples,
        "Good news": show(depths.good, ".1%"),
        "Bad news": show(depths.bad, ".1%"),
        "Good less bad": show(depths.difference, "+.1%"),
        "Wilcoxon p": show(depths.p, ".1g"),
        "Bad arrives earlier": depths.earlier,
    }


def _reading_row(name: str, peaks: PeakSummary) -> TableRow:
    return {
        "Reading": name,
        "Triples": peaks.triples,
        "Median layer, good": show(peaks.good_median, "g"),
        "Median layer, bad": show(peaks.bad_median, "g"),
        "Mann-Whitney U": show(peaks.mann_whitney_u, "g"),
        "Mann-Whitney p": show(peaks.mann_whitney_p, ".1g"),
        "Wilcoxon p": show(peaks.wilcoxon_p, ".1g"),
    }


def _early_layers(n_layers: int) -> tuple[float, float]:
    """Return the ends of the paper's range for bad news, in layers of this model."""
    low, high = EARLY
    return low * n_layers, high * n_layers


def _content_figure(result: LayerDissociation, curves: pd.DataFrame) -> Figure:
    """Return a figure of each measure on the content tokens by layer, with a vertical line at each onset."""
    figure, plots = drawing.panels(2, size=(4.2, 3.2))
    n_layers = result.record.model.n_layers
    for ax, measure in zip(plots, MEASURES, strict=True):
        onset = getattr(result.numbers.onsets, measure)
        for condition, colour in CONDITION_COLOURS.items():
            style = LINE_STYLES[condition]
            rows = curves.loc[(curves["measure"] == measure) & (curves["condition"] == condition)]
            drawing.band(ax, rows["layer"], rows, "value", color=colour, ls=style, label=f"{condition} news")
            onset_depth = getattr(onset, condition).value
            ax.axvline(onset_depth * n_layers, color=colour, ls=style, lw=0.8)
        ax.axvspan(*_early_layers(n_layers), color=BAND_COLOUR, zorder=-1)
        ax.set(xlabel="Layer (content tokens)", ylabel=measure.capitalize())
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def _draw_recovery_curves(ax: "PlotAxes", recovery: pd.DataFrame, x_per_layer: float = 1) -> None:
    """Draw the mean share of the gap that is recovered at each layer, with a line at one half."""
    for condition, colour in CONDITION_COLOURS.items():
        rows = recovery.loc[recovery["condition"] == condition]
        x = rows["layer"] * x_per_layer
        drawing.band(ax, x, rows, "recovery", color=colour, ls=LINE_STYLES[condition], label=f"{condition} news")
    drawing.zero_line(ax, 0.5)


def _draw_strips(ax: "PlotAxes", x: int, rows: pd.DataFrame, column: str, scale: float = 1) -> None:
    """Draw a dot for each triple and a bar at the median, with good news left of `x` and bad news right.

    Only the dots at x = 0 are labelled, so that a legend names each condition once.
    """
    for condition, colour in CONDITION_COLOURS.items():
        values = rows.loc[rows["condition"] == condition, column].dropna().to_numpy(dtype=float) * scale
        centre = x + STRIP_OFFSETS[condition]
        jitter = np.random.default_rng(0).uniform(-0.13, 0.13, len(values))
        ax.scatter(
            centre + jitter,
            values,
            s=11,
            marker=MARKERS[condition],
            color=colour,
            alpha=0.6,
            lw=0,
            label=f"{condition} news" if x == 0 else None,
            rasterized=True,
        )
        if len(values):
            ax.hlines(np.median(values), centre - 0.17, centre + 0.17, color="black", lw=1.4)


def _recovery_figure(result: LayerDissociation) -> Figure:
    """Return a figure of the mean recovery curves, beside the layer at which each triple recovers half of its gap."""
    figure, (curves_ax, strips_ax) = drawing.panels(2, size=(4.2, 3.3), width_ratios=[2, 1])
    n_layers = result.record.model.n_layers

    _draw_recovery_curves(curves_ax, result.recovery)
    curves_ax.axvspan(*_early_layers(n_layers), color=BAND_COLOUR, zorder=-1)
    curves_ax.set(xlabel="Layer patched (last token)", ylabel="Share of the gap recovered")
    curves_ax.legend(loc="upper left")

    _draw_strips(strips_ax, 0, result.depths, "half_recovery_layer")
    strips_ax.axhspan(*_early_layers(n_layers), color=BAND_COLOUR, zorder=-1)
    strips_ax.set_xticks(list(STRIP_OFFSETS.values()), ["good news", "bad news"])
    strips_ax.set(ylabel="Layer that recovers half", ylim=(0, n_layers + 0.5), xlim=(-0.45, 0.45))
    return figure


def _top_layers_figure(result: LayerDissociation, group_by: str) -> Figure:
    """Return a figure of each triple's top layer, by `reading`, or by `domain` under the signed reading."""
    peaks = result.peaks
    if group_by != "reading":
        peaks = peaks.loc[peaks["reading"] == SIGNED]
    groups = list(peaks.groupby(group_by, sort=False))[:MAX_DOMAINS]

    figure, (ax,) = drawing.panels(size=(1.5 + 1.5 * max(len(groups), 2), 3.4))
    labels = []
    for index, (name, rows) in enumerate(groups):
        _draw_strips(ax, index, rows, "top_layer")
        labels.append(str(name)[:MAX_LABEL_LENGTH].replace(", ", ",\n"))
    ax.set_xticks(range(len(groups)), labels)
    ax.set(ylabel="Top layer", xlabel=group_by.capitalize(), ylim=(-1, result.record.model.n_layers))
    if groups:
        figure.legend(loc="outside upper center", ncols=2, markerscale=2)
    return figure


def _magnitude_figure(result: LayerDissociation) -> Figure:
    """Return a figure of each triple's largest last-token effect against its gap, signed and by magnitude."""
    peaks = result.peaks
    figure, plots = drawing.panels(2, size=(4.2, 3.2))
    for ax, reading in zip(plots, (SIGNED, MAGNITUDE), strict=True):
        for condition, colour in CONDITION_COLOURS.items():
            rows = peaks[(peaks["reading"] == reading) & (peaks["condition"] == condition)]
            ax.scatter(
                rows["gap"],
                rows["max_patch_effect"],
                s=12,
                marker=MARKERS[condition],
                color=colour,
                alpha=0.65,
                lw=0,
                label=f"{condition} news",
            )
        drawing.zero_line(ax, vertical=True)
        ax.set(title=reading.capitalize(), xlabel="Score gap (nats)", ylabel="Largest patch effect (nats)")
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, markerscale=2)
    return figure


def _effects_and_labels(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return one condition's grid as a table of effects by layer and position, and a label for each position.

    A label is the neutral prompt's token. If another token was patched into it, that comes first, with an arrow.
    """
    positions = rows.drop_duplicates("position")
    labels = []
    for patched_from, token in zip(positions["patched_from"], positions["token"], strict=True):
        source = _visible(patched_from)
        target = _visible(token)
        is_replaced = patched_from != "" and source != target
        labels.append(f"{source}→{target}" if is_replaced else target)
    return rows.pivot(index="layer", columns="position", values="effect"), labels


def _visible(token: str) -> str:
    """Return a token without the spaces around it, and with a symbol for a line break or for nothing but space."""
    text = token.replace("\n", "↵").strip()
    return text if text else "␣"


def _colour_limit(largest_effect: float) -> float:
    """Return the effect that is coloured at full strength. It is never 0, even if all the effects are."""
    return largest_effect if largest_effect != 0 else 1


def _grid_figure(grid: pd.DataFrame) -> Figure:
    """Return one triple's heatmaps of the effect by layer and position, for good and bad news on one colour scale."""
    figure, plots = drawing.panels(2, size=(5.2, 4.6))
    limit = _colour_limit(grid.loc[:, "effect"].abs().max())
    for ax, (condition, rows) in zip(plots, grid.groupby("condition", sort=False), strict=True):
        effects, labels = _effects_and_labels(rows)
        ax.set_facecolor("#cccccc")  # This shows through the cells that have no counterpart.
        drawing.heatmap(ax, effects.set_axis(labels, axis=1), "Patch effect (nats)", limit=limit, origin="lower")
        ax.set(title=f"{str(condition).capitalize()} news", ylabel="Layer", xlabel="Token (patched from→into)")
        tick_step = max(1, len(effects) // 8)  # about eight ticks
        ticks = effects.index[::tick_step]
        ax.set_yticks(ticks, ticks)
    return figure


def _grid_token_view(condition: str, rows: pd.DataFrame) -> Block:
    """Return one condition's grid as coloured tokens, with a line for each layer and the last layer on top."""
    effects, labels = _effects_and_labels(rows)
    tokens = []
    values = []
    for layer, layer_effects in effects.fillna(0).iloc[::-1].iterrows():
        tokens += [f"{layer:02}:", *(f" {label}" for label in labels), "\n"]
        values += [0, *layer_effects, 0]  # The layer's number and the line break are not coloured.
    limit = _colour_limit(max(map(abs, values)))
    view = coloured("One line a layer. Blue raises the score and orange lowers it.", tokens, values, limit)
    return Fold(f"{condition.capitalize()} news: the tokens that carry the effect at each layer", [view])


def _draw_recovery_by_depth(ax: "PlotAxes", result: LayerDissociation) -> None:
    _draw_recovery_curves(ax, result.recovery, 1 / result.record.model.n_layers)
    ax.set(xlabel="Depth", ylabel="Share of the gap recovered")


def _draw_top_depths(ax: "PlotAxes", result: LayerDissociation) -> None:
    """Draw each triple's top layer as a depth, with the score as it is and with it negated."""
    depth_per_layer = 1 / result.record.model.n_layers
    for index, reading in enumerate((SIGNED, NEGATED)):
        rows = result.peaks.loc[result.peaks["reading"] == reading]
        _draw_strips(ax, index, rows, "top_layer", depth_per_layer)
    ax.set_xticks([0, 1], ["signed", "score negated"])
    ax.set(ylabel="Depth of the top layer", ylim=(-0.03, 1.25), yticks=[0, 0.25, 0.5, 0.75, 1])


PANELS = [
    Panel("recovery", "Last-token recovery.", _draw_recovery_by_depth),
    Panel("peaks", "Top layer of last-token patching.", _draw_top_depths),
]

"""The look that all figures share."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import product, zip_longest
from typing import TYPE_CHECKING, Any

import matplotlib.style
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes
    from matplotlib.axis import Axis
    from numpy.typing import ArrayLike

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE = "#0072b2"
RED = "#d55e00"
GREEN = "#009e73"
PURPLE = "#cc79a7"
ORANGE = "#e69f00"
GREY = "#777777"
CONDITION_COLOURS = {"good": BLUE, "bad": RED}

MAX_TICKS = 40
"""The most names along one side of a plot."""
MAX_LABELS = 36
"""The most points of one plot that get their name beside them."""
MAX_NAME_LENGTH = 24
"""A name is cut to this many characters."""
LABEL_DISTANCES = (5, 13, 22, 32, 44)
"""How far from its point a label may lie, in typographic points and in the order in which they are tried."""
LABEL_TURNS = (0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6)
"""The directions in which a label may lie, in steps of 30° from straight outward."""
POINTS_PER_INCH = 72
OTHER_SCRIPTS = ("Noto Sans CJK JP", "Noto Sans", "Arial Unicode MS", "Microsoft YaHei", "Segoe UI Emoji")
"""Fonts for the characters that DejaVu Sans lacks. Those that are installed are used."""

STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a label such as "$5 and $6" is text
    "svg.fonttype": "none",
    "svg.hashsalt": "mi-emotions",
    "image.interpolation": "nearest",
}


def render(draw: Callable[[], Figure], formats: Sequence[str], stamp: str = "") -> dict[str, bytes]:
    """Draw a figure in the shared style, and return its file in each format, with `stamp` in the file's metadata."""
    installed = set(font_manager.get_font_names())
    fallbacks = [name for name in OTHER_SCRIPTS if name in installed]
    fonts = ["DejaVu Sans", *fallbacks, "sans-serif"]
    files = {}
    with matplotlib.style.context(STYLE | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG keeps the text, for the browser to draw
        figure = draw()
        for file_format in formats:
            metadata = {"Date": None, "Creator": stamp} if file_format == "svg" else {"Software": stamp}
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format, dpi=170, metadata=metadata)
            files[file_format] = buffer.getvalue()
    return files


def depth(layer: float | None, n_layers: int) -> str:
    """Return a layer with its share of the model's depth, such as "8 (25%)", or a dash if there is none."""
    return "–" if layer is None else f"{layer:g} ({layer / n_layers:.0%})"


def panels(
    columns: int = 1, rows: int = 1, size: tuple[float, float] = (3.6, 3.0), **options: Any
) -> tuple[Figure, list["PlotAxes"]]:
    """Return a figure of `columns` × `rows` plots, each of that `size` in inches, and the plots row by row.

    `options` go to matplotlib's `subplots`.

    Example:
        >>> figure, (ax,) = me.panels()
    """
    width, height = size
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    FigureCanvasAgg(figure)  # which attaches itself to the figure
    grid = figure.subplots(rows, columns, squeeze=False, **options)
    return figure, list(grid.flat)


def name_ticks(axis: "Axis", names: Sequence[object], **text: Any) -> None:
    """Put the names along an axis, skipping evenly if there are too many. `text` has matplotlib's text properties."""
    stride = max(1, math.ceil(len(names) / MAX_TICKS))
    labels = [str(name)[:MAX_NAME_LENGTH] for name in names]
    font_size = 7 if len(names) > 24 else 9
    properties: dict[str, Any] = {"size": font_size} | text
    axis.set_ticks(range(0, len(names), stride), labels[::stride], **properties)


def square(pairs: pd.DataFrame, value: str) -> pd.DataFrame:
    """Turn a table with a row for each `emotion` and `other` into a matrix of one column, in the order of its rows."""
    names = pairs["emotion"].unique()
    return pairs.pivot(index="emotion", columns="other", values=value).loc[names, names]


def heatmap(ax: "PlotAxes", table: pd.DataFrame, label: str, limit: float | None = None, **options: Any) -> None:
    """Draw a table as a heatmap, with `label` on its colour bar. `options` go to matplotlib's `imshow`.

    Given a `limit`, the colours diverge about 0 and are at full strength at ±`limit`.
    """
    colour_scale: dict[str, Any] = {"cmap": "RdBu", "vmin": -limit, "vmax": limit} if limit else {"cmap": "viridis"}
    cells = table.to_numpy(dtype=float)
    image = ax.imshow(cells, aspect="auto", **(colour_scale | options))
    name_ticks(ax.xaxis, list(table.columns), rotation=90)
    name_ticks(ax.yaxis, list(table.index))
    distinct_values = np.unique(cells[~np.isnan(cells)])
    if len(distinct_values) == 1 and not limit:  # a colour bar would show a range that does not exist
        say(ax, f"{label}: {distinct_values[0]:,g} in every cell")
    else:
        ax.figure.colorbar(image, ax=ax, label=label, shrink=0.9)


def say(ax: "PlotAxes", text: str) -> None:
    """Write a text across the middle of a plot."""
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", backgroundcolor="white")


def band(ax: "PlotAxes", x: "ArrayLike", rows: pd.DataFrame, column: str, **line: Any) -> None:
    """Draw a line through `rows[column]`, shaded between the columns `low` and `high`."""
    (drawn,) = ax.plot(x, rows[column], **line)
    ax.fill_between(x, rows["low"].astype(float), rows["high"].astype(float), color=drawn.get_color(), alpha=0.18, lw=0)


def zero_line(ax: "PlotAxes", level: float = 0, vertical: bool = False) -> None:
    """Draw a faint reference line behind the data."""
    draw_line = ax.axvline if vertical else ax.axhline
    draw_line(level, color="#bbbbbb", lw=0.8, zorder=0)


def spread_out(points: Float[np.ndarray, "point 2"], count: int) -> list[int]:
    """Return the indices of up to `count` points, each as far as can be from the centre and from those before it."""
    distances = np.linalg.norm(points - points.mean(0), axis=1)
    chosen: list[int] = []
    for _ in range(min(count, len(points))):
        farthest = int(distances.argmax())
        chosen.append(farthest)
        distances = np.minimum(distances, np.linalg.norm(points - points[farthest], axis=1))
        distances[chosen] = -1
    return sorted(chosen)


def label_points(
    figure: Figure,
    labelled: Sequence[tuple["PlotAxes", Float[np.ndarray, "point 2"], Sequence[str]]],
    origins: Sequence[Float[np.ndarray, "2"]] = (),
) -> None:
    """Put each name at the nearest free spot around its point. One with no room is left out, not overprinted.

    `labelled` has each plot with its points and their names. `origins` has, for plots that draw a few points as arrows,
    where those start. The figure's layout is frozen first, so this must be the last thing that is drawn.
    """
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for (ax, points, names), origin in zip_longest(labelled, origins):
        taken = _boxes_around(ax, points, margin=4)
        if origin is not None and len(points) <= MAX_LABELS:  # keep off the arrows too
            fractions = np.linspace(0, 1, 14)[:, None, None]
            along_arrows = origin + fractions * (points - origin)
            taken += _boxes_around(ax, along_arrows.reshape(-1, 2), margin=1)
        for index in spread_out(points, MAX_LABELS):
            box = _place_label(ax, names[index], points[index], points.mean(0), taken)
            if box is not None:
                taken.append(box)


def _boxes_around(ax: "PlotAxes", points: Float[np.ndarray, "point 2"], margin: int) -> list[Bbox]:
    """Return a square in display coordinates around each point, which reaches `margin` pixels from it."""
    return [Bbox([pixel - margin, pixel + margin]) for pixel in ax.transData.transform(points)]


def _place_label(
    ax: "PlotAxes", name: str, point: Float[np.ndarray, "2"], centre: Float[np.ndarray, "2"], taken: Sequence[Bbox]
) -> Bbox | None:
    """Write a name near its point, clear of all that is `taken`, and return its box, or None if there is no room.

    Near spots are tried first, and among them those that face away from `centre`. A distant label gets a line.
    """
    dx, dy = ax.transData.transform(point) - ax.transData.transform(centre)
    outward = np.arctan2(dy, dx)
    text = ax.annotate(
        name[:MAX_NAME_LENGTH], tuple(point), (0, 0), textcoords="offset points", size=8, ha="center", va="center"
    )
    half_size = np.array(text.get_window_extent().size) / 2 * POINTS_PER_INCH / ax.figure.dpi

    for distance, turn in product(LABEL_DISTANCES, LABEL_TURNS):
        angle = outward + turn * np.pi / 6
        direction = np.array([np.cos(angle), np.sin(angle)])
        to_edge = direction * distance
        edge_to_middle = half_size * direction / np.abs(direction).max()
        text.set_position(to_edge + edge_to_middle)

        box = text.get_window_extent().padded(1)
        is_inside = ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max)
        if is_inside and not box.count_overlaps(taken):
            if distance > min(LABEL_DISTANCES):
                line = {"arrowstyle": "-", "lw": 0.5, "color": GREY, "shrinkA": 0}
                ax.annotate("", tuple(point), tuple(to_edge), textcoords="offset points", arrowprops=line)
            return box
    text.remove()
    return None


def side_by_side(results: Mapping[str, Any], draw: Callable[["PlotAxes", Any], None], columns: int = 3) -> Figure:
    """Return a figure with the same plot of each result, under its name."""
    rows = math.ceil(len(results) / columns)
    figure, axes = panels(min(len(results), columns), rows)
    for ax, (name, result) in zip(axes, results.items(), strict=False):
        draw(ax, result)
        ax.set_title(name)
        handles, _ = ax.get_legend_handles_labels()
        if handles:
            ax.legend(fontsize=7)
    for unused in axes[len(results) :]:
        unused.remove()
    return figure

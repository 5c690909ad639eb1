"""The look that all figures share."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import product, zip_longest
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, RED, GREEN, PURPLE, ORANGE, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#777777"
CONDITION_COLOURS = {"good": BLUE, "bad": RED}
MAX_TICKS, MAX_LABELS = 40, 36
OTHER_SCRIPTS = ("Noto Sans CJK JP", "Noto Sans", "Arial Unicode MS", "Microsoft YaHei", "Segoe UI Emoji")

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
    installed = set(font_manager.get_font_names())
    fonts = ["DejaVu Sans", *(name for name in OTHER_SCRIPTS if name in installed), "sans-serif"]
    files = {}
    with matplotlib.style.context(STYLE | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG keeps the text, for the browser to draw
        figure = draw()
        for kind in formats:
            about = {"Date": None, "Creator": stamp} if kind == "svg" else {"Software": stamp}
            figure.savefig(buffer := io.BytesIO(), format=kind, dpi=170, metadata=about)
            files[kind] = buffer.getvalue()
    return files


def depth(layer: float | None, n_layers: int) -> str:
    return "–" if layer is None else f"{layer:g} ({layer / n_layers:.0%})"


def panels(
    columns: int = 1, rows: int = 1, size: tuple[float, float] = (3.6, 3.0), **options: Any
) -> tuple[Figure, list[Axes]]:
    """A figure of `columns` × `rows` plots, each of that `size` in inches. `options` go to matplotlib's `subplots`.

    Example:
        >>> figure, (ax,) = me.panels()
    """
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    FigureCanvasAgg(figure)
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def name_ticks(axis: Any, names: Sequence[Any], **text: Any) -> None:
    every = -(-len(names) // MAX_TICKS) or 1
    axis.set_ticks(
        range(0, len(names), every),
        [str(name)[:24] for name in names][::every],
        **{"size": 7 if len(names) > 24 else 9} | text,
    )


def square(pairs: Any, value: str) -> pd.DataFrame:
    """A table with a row for each `emotion` and `other`, as a matrix in the order of its rows."""
    names = pairs["emotion"].unique()
    return pairs.pivot(index="emotion", columns="other", values=value).loc[names, names]


def heatmap(ax: Axes, table: Any, label: str, limit: float | None = None, **options: Any) -> None:
    """With a `limit`, diverging about 0."""
    scale: dict[str, Any] = {"cmap": "RdBu", "vmin": -limit, "vmax": limit} if limit else {"cmap": "viridis"}
    cells = table.to_numpy(dtype=float)
    image = ax.imshow(cells, aspect="auto", **(scale | options))
    name_ticks(ax.xaxis, list(table.columns), rotation=90)
    name_ticks(ax.yaxis, list(table.index))
    values = np.unique(cells[~np.isnan(cells)])
    if len(values) == 1 and not limit:  # a colour bar would show a range that does not exist
        say(ax, f"{label}: {values[0]:,g} in every cell")
    else:
        ax.figure.colorbar(image, ax=ax, label=label, shrink=0.9)


def say(ax: Axes, text: str) -> None:
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", backgroundcolor="white")


def band(ax: Axes, x: Any, rows: Any, column: str, **line: Any) -> None:
    """A line through `rows[column]`, shaded between `low` and `high`."""
    (drawn,) = ax.plot(x, rows[column], **line)
    ax.fill_between(x, rows["low"].astype(float), rows["high"].astype(float), color=drawn.get_color(), alpha=0.18, lw=0)


def zero_line(ax: Axes, level: float = 0, vertical: bool = False) -> None:
    (ax.axvline if vertical else ax.axhline)(level, color="#bbbbbb", lw=0.8, zorder=0)


def spread_out(points: Float[np.ndarray, "point 2"], count: int) -> list[int]:
    """Up to `count` of the points, each as far as can be from the centre and from those before it."""
    distance, chosen = np.linalg.norm(points - points.mean(0), axis=1), []
    for _ in range(min(count, len(points))):
        chosen.append(int(distance.argmax()))
        distance = np.minimum(distance, np.linalg.norm(points - points[chosen[-1]], axis=1))
        distance[chosen] = -1
    return sorted(chosen)


def label_points(
    figure: Figure,
    labelled: Sequence[tuple[Axes, Float[np.ndarray, "point 2"], Sequence[str]]],
    origins: Sequence[Any] = (),
) -> None:
    """Put each name at the nearest free spot around its point. One with no room is left out, not overprinted."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for (ax, points, names), origin in zip_longest(labelled, origins):
        taken = [Bbox([spot - 4, spot + 4]) for spot in ax.transData.transform(points)]
        if origin is not None and len(points) <= MAX_LABELS:  # keep off the arrows too
            along = origin + np.linspace(0, 1, 14)[:, None, None] * (points - origin)
            taken += [Bbox([spot - 1, spot + 1]) for spot in ax.transData.transform(along.reshape(-1, 2))]
        for at in spread_out(points, MAX_LABELS):
            point, name = points[at], names[at]
            outward = np.arctan2(*(ax.transData.transform(point) - ax.transData.transform(points.mean(0)))[::-1])
            text = ax.annotate(name[:24], point, (0, 0), textcoords="offset points", size=8, ha="center", va="center")
            half = np.array(text.get_window_extent().size) / 2 * 72 / figure.dpi
            for reach, turn in product((5, 13, 22, 32, 44), (0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6)):
                way = np.array([np.cos(outward + turn * np.pi / 6), np.sin(outward + turn * np.pi / 6)])
                offset = way * reach + half * way / np.abs(way).max()
                text.set_position(offset)
                box = text.get_window_extent().padded(1)
                if ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max) and not box.count_overlaps(taken):
                    taken.append(box)
                    if reach > 5:
                        line = {"arrowstyle": "-", "lw": 0.5, "color": GREY, "shrinkA": 0}
                        ax.annotate("", point, tuple(way * reach), textcoords="offset points", arrowprops=line)
                    break
            else:
                text.remove()


def side_by_side(results: Mapping[str, Any], draw: Callable[[Axes, Any], None], columns: int = 3) -> Figure:
    """The same plot of each result, under its name."""
    figure, axes = panels(min(len(results), columns), -(-len(results) // columns))
    for ax, (model, result) in zip(axes, results.items(), strict=False):
        draw(ax, result)
        ax.set_title(model)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize=7)
    for ax in axes[len(results) :]:
        ax.remove()
    return figure

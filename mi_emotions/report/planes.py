"""The plots and table rows of a plane, whether its activations were captured here or elsewhere."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mi_emotions.methods.plane import PlaneFit
from mi_emotions.report import drawing
from mi_emotions.report.blocks import show
from mi_emotions.report.drawing import BLUE, GREEN, GREY, RED

LINES = ((BLUE, "-"), (RED, "--"), (GREEN, ":"))
FIT_CAPTION = (
    "Each r is the multiple correlation of the top components with a human rating, less its bias, with a 95% interval "
    "over emotions; p is the largest of the plane's three tests. The named components are those that best part happy "
    "from sad and excited from calm, as the circumplex study picks them, with their own r."
)


def fit_row(fit: PlaneFit) -> dict[str, str]:
    named = (f"PC{pc}" + f" ({show(r)})" * (r is not None) for pc, r in zip(fit.components, fit.named, strict=True))
    return {
        "Top": show(fit.top, "d"),
        "r, valence": show(fit.valence),
        "r, arousal": show(fit.arousal),
        "p": show(fit.p, ".2g"),
        "Named components": ", ".join(named),
        "Accuracy": show(fit.accuracy, ".0%"),
    }


def planes(table: pd.DataFrame, shown: Mapping[str, tuple[str, Sequence[str], PlaneFit]]) -> Figure:
    """Beside the human plane. `shown` has, by title, a prefix of the table's columns, the axes' labels and the fit.
    A plane is drawn turned to face the human one where the table has that, and otherwise on its named components."""
    rated, labelled, origins = table.dropna(subset="human_valence"), [], []
    side = 3.9 if len(table) <= drawing.MAX_LABELS else 5.2
    figure, axes = drawing.panels(len(shown) + bool(len(rated)), size=(side, side + 0.3))
    colours = np.where(
        table["human_valence"].isna(), GREY, np.where(table["human_valence"] > rated["human_valence"].mean(), BLUE, RED)
    )

    def draw(ax: Axes, rows: Any, columns: list[str], centred: bool, title: str, x: str, y: str) -> None:
        points = rows[columns].to_numpy(dtype=float)
        origin = np.zeros(2) if centred else points.mean(0)
        if len(points) <= drawing.MAX_LABELS:
            starts, steps = np.broadcast_to(origin, points.shape).T, (points - origin).T
            ax.quiver(
                *starts,
                *steps,
                color=colours[rows.index],
                angles="xy",
                scale_units="xy",
                scale=1,
                width=0.005,
                headwidth=5,
                alpha=0.75,
            )
        else:
            ax.scatter(*points.T, c=colours[rows.index], s=10, lw=0, alpha=0.75)
        reach = 1.35 * max(np.abs(points - origin).max(), 1e-6) * np.array([-1, 1])
        ax.set(xlim=origin[0] + reach, ylim=origin[1] + reach, aspect="equal", title=title, xlabel=x, ylabel=y)
        drawing.zero_line(ax, origin[1])
        drawing.zero_line(ax, origin[0], vertical=True)
        labelled.append((ax, points, list(rows["emotion"])))
        origins.append(origin)

    if len(rated):
        draw(axes[0], rated, ["human_valence", "human_arousal"], False, "Human ratings", "Valence", "Arousal")
    for ax, (title, (prefix, labels, fit)) in zip(axes[bool(len(rated)) :], shown.items(), strict=True):
        if f"{prefix}turned_valence" in table:
            columns, names = (
                [f"{prefix}turned_valence", f"{prefix}turned_arousal"],
                ["Toward valence", "Toward arousal"],
            )
        else:
            columns = [prefix + label for label in labels]
            names = [
                f"{label.capitalize()}: " * (label[:2] != "pc") + f"PC{pc}"
                for label, pc in zip(labels, fit.components, strict=True)
            ]
        draw(ax, table, columns, True, title, f"{names[0]} (σ)", f"{names[1]} (σ)")
    drawing.label_points(figure, labelled, origins)
    return figure


def by_layer(layers: pd.DataFrame, marked: Mapping[str, int], chance: float) -> Figure:
    """`marked` has the layer of each readout's verdict."""
    test = layers.loc[layers["topics"] == "test"]
    titles = {
        "valence_r": "r with human valence",
        "arousal_r": "r with human arousal",
        "accuracy": "Nearest their own emotion",
    }
    measured = [column for column in titles if test[column].notna().any()] or ["accuracy"]
    figure, axes = drawing.panels(len(measured))
    for ax, column in zip(axes, measured, strict=True):
        for (readout, rows), (colour, style) in zip(test.groupby("readout", sort=False), LINES, strict=False):
            ax.plot(
                rows["layer"],
                rows[column],
                style,
                color=colour,
                marker="o" if len(rows) < 10 else "",
                label=f"{readout} readout",
            )
            if readout in marked:
                ax.axvline(marked[str(readout)], color=colour, lw=0.8, alpha=0.5)
        drawing.zero_line(ax, chance if column == "accuracy" else 0)
        ax.set(xlabel="Layer", ylabel=titles[column], ylim=(0 if column == "accuracy" else -1, 1))
        ax.locator_params("x", integer=True)
    if test["readout"].nunique() > 1:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def cosines(table: pd.DataFrame, titles: Mapping[str, str]) -> Figure:
    figure, axes = drawing.panels(len(titles), size=(4.8, 4.0) if len(set(table["emotion"])) < 25 else (6.4, 5.6))
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        drawing.heatmap(ax, drawing.square(table[table["axes"] == name], "cosine"), "Cosine", limit=1)
        ax.set_title(title)
    return figure


def variance(layers: pd.DataFrame, marked: Mapping[str, int]) -> Figure:
    figure, (ax,) = drawing.panels(size=(5.0, 2.6))
    table = layers.loc[layers["topics"] == "test"].set_index(["readout", "layer"]).filter(like="_variance")
    for at, ((readout, layer), (colour, _)) in enumerate(zip(marked.items(), LINES, strict=False)):
        places = np.arange(table.shape[1]) + 0.4 * at - 0.2 * (len(marked) - 1)
        bars = ax.bar(places, 100 * table.loc[readout, layer], 0.4, color=colour, label=f"{readout}, layer {layer}")
        ax.bar_label(bars, fmt="%.1f", size=8)
    ax.set_xticks(range(table.shape[1]), [f"PC{n + 1}" for n in range(table.shape[1])])
    ax.set_ylabel("Variance explained (%)")
    ax.legend()
    return figure

"""The plots and table rows of a valence-arousal plane, whether its activations were captured here or elsewhere.

A readout is the way in which a story becomes one vector, such as the mean over its tokens.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure

from mi_emotions.methods.plane import PlaneFit
from mi_emotions.report import drawing
from mi_emotions.report.blocks import show
from mi_emotions.report.drawing import BLUE, GREEN, GREY, RED

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes

LINES = ((BLUE, "-"), (RED, "--"), (GREEN, ":"))
"""The colour and style of each line in a plot."""
FIT_CAPTION = (
    "Each r is the multiple correlation of the top components with a human rating, less its bias, with a 95% interval "
    "over emotions; p is the largest of the plane's three tests. The named components are those that best part happy "
    "from sad and excited from calm, as the circumplex study picks them, with their own r."
)
MARGIN = 1.35
"""How far a plane's plot reaches from its origin, as a multiple of the farthest point."""
BAR_WIDTH = 0.4


def fit_row(fit: PlaneFit) -> dict[str, str]:
    """Return the cells that describe a fit in a table. `FIT_CAPTION` explains them."""
    named_components = []
    for component, r in zip(fit.components, fit.named, strict=True):
        named_components.append(f"PC{component}" if r is None else f"PC{component} ({show(r)})")
    return {
        "Top": show(fit.top, "d"),
        "r, valence": show(fit.valence),
        "r, arousal": show(fit.arousal),
        "p": show(fit.p, ".2g"),
        "Named components": ", ".join(named_components),
        "Accuracy": show(fit.accuracy, ".0%"),
    }


def planes(table: pd.DataFrame, shown: Mapping[str, tuple[str, Sequence[str], PlaneFit]]) -> Figure:
    """Plot the emotions in each of the model's planes, beside the plane of their human ratings.

    `table` has a row for each emotion. `shown` has, by title, a prefix of the table's columns, the axes' labels and the
    fit. A plane is drawn turned to face the human one where the table has that, and otherwise on its named components.
    """
    rated = table.dropna(subset="human_valence")
    n_human_plots = 1 if len(rated) else 0
    side = 3.9 if len(table) <= drawing.MAX_LABELS else 5.2
    figure, axes = drawing.panels(n_human_plots + len(shown), size=(side, side + 0.3))

    is_pleasant = table["human_valence"] > rated["human_valence"].mean()
    colours = np.where(is_pleasant, BLUE, RED)
    colours = np.where(table["human_valence"].isna(), GREY, colours)
    labelled = []
    origins = []

    def draw(ax: "PlotAxes", rows: pd.DataFrame, columns: list[str], is_centred: bool, **titles: str) -> None:
        """Draw one plane, and note its points for labelling once the layout is settled."""
        points = rows[columns].to_numpy(dtype=float)
        origin = np.zeros(2) if is_centred else points.mean(0)
        _draw_points(ax, points, origin, colours[rows.index])
        ax.set(**titles)
        labelled.append((ax, points, list(rows["emotion"])))
        origins.append(origin)

    if len(rated):
        columns = ["human_valence", "human_arousal"]
        draw(axes[0], rated, columns, is_centred=False, title="Human ratings", xlabel="Valence", ylabel="Arousal")
    for ax, (title, (prefix, labels, fit)) in zip(axes[n_human_plots:], shown.items(), strict=True):
        if f"{prefix}turned_valence" in table:
            columns = [f"{prefix}turned_valence", f"{prefix}turned_arousal"]
            x_name = "Toward valence"
            y_name = "Toward arousal"
        else:
            columns = [prefix + label for label in labels]
            x_name, y_name = _component_names(labels, fit)
        draw(ax, table, columns, is_centred=True, title=title, xlabel=f"{x_name} (σ)", ylabel=f"{y_name} (σ)")
    drawing.label_points(figure, labelled, origins)
    return figure


def _component_names(labels: Sequence[str], fit: PlaneFit) -> list[str]:
    """Return a name for each axis, such as "Valence: PC2", or only "PC2" for a component that nothing could name."""
    names = []
    for label, component in zip(labels, fit.components, strict=True):
        is_unnamed = label.startswith("pc")
        names.append(f"PC{component}" if is_unnamed else f"{label.capitalize()}: PC{component}")
    return names


def _draw_points(
    ax: "PlotAxes", points: Float[np.ndarray, "point 2"], origin: Float[np.ndarray, "2"], colours: np.ndarray
) -> None:
    """Draw the points in a square around the origin: as arrows from it, or as dots if there are many."""
    offsets = points - origin
    if len(points) <= drawing.MAX_LABELS:
        starts = np.broadcast_to(origin, points.shape)
        ax.quiver(
            *starts.T,
            *offsets.T,
            color=colours,
            angles="xy",
            scale_units="xy",
            scale=1,
            width=0.005,
            headwidth=5,
            alpha=0.75,
        )
    else:
        ax.scatter(*points.T, c=colours, s=10, lw=0, alpha=0.75)

    origin_x, origin_y = origin
    reach = MARGIN * max(np.abs(offsets).max(), 1e-6)
    ax.set(xlim=(origin_x - reach, origin_x + reach), ylim=(origin_y - reach, origin_y + reach), aspect="equal")
    drawing.zero_line(ax, origin_y)
    drawing.zero_line(ax, origin_x, vertical=True)


def by_layer(layers: pd.DataFrame, marked: Mapping[str, int], chance: float) -> Figure:
    """Plot each measure on test topics against the layer, with a line for each readout.

    `marked` has the layer of each readout's verdict, and `chance` is the accuracy of guessing.
    """
    test = layers.loc[layers["topics"] == "test"]
    titles = {
        "valence_r": "r with human valence",
        "arousal_r": "r with human arousal",
        "accuracy": "Nearest their own emotion",
    }
    measured = [column for column in titles if test[column].notna().any()]
    if not measured:
        measured = ["accuracy"]

    figure, axes = drawing.panels(len(measured))
    for ax, column in zip(axes, measured, strict=True):
        for (readout, rows), (colour, style) in zip(test.groupby("readout", sort=False), LINES, strict=False):
            marker = "o" if len(rows) < 10 else ""
            ax.plot(rows["layer"], rows[column], style, color=colour, marker=marker, label=f"{readout} readout")
            if readout in marked:
                ax.axvline(marked[str(readout)], color=colour, lw=0.8, alpha=0.5)
        is_accuracy = column == "accuracy"
        drawing.zero_line(ax, chance if is_accuracy else 0)
        ax.set(xlabel="Layer", ylabel=titles[column], ylim=(0, 1) if is_accuracy else (-1, 1))
        ax.locator_params("x", integer=True)
    if test["readout"].nunique() > 1:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def cosines(table: pd.DataFrame, titles: Mapping[str, str]) -> Figure:
    """Plot the cosines between the emotions' vectors, with a heatmap for each value of `axes` that has a title."""
    n_emotions = len(set(table["emotion"]))
    size = (4.8, 4.0) if n_emotions < 25 else (6.4, 5.6)
    figure, axes = drawing.panels(len(titles), size=size)
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        pairs = table.loc[table["axes"] == name]
        drawing.heatmap(ax, drawing.square(pairs, "cosine"), "Cosine", limit=1)
        ax.set_title(title)
    return figure


def variance(layers: pd.DataFrame, marked: Mapping[str, int]) -> Figure:
    """Plot the share of variance that each principal component explains, for each readout at its `marked` layer."""
    figure, (ax,) = drawing.panels(size=(5.0, 2.6))
    test = layers.loc[layers["topics"] == "test"]
    shares = test.set_index(["readout", "layer"]).filter(like="_variance")
    n_components = shares.shape[1]
    centring = BAR_WIDTH / 2 * (len(marked) - 1)
    for index, ((readout, layer), (colour, _)) in enumerate(zip(marked.items(), LINES, strict=False)):
        positions = np.arange(n_components) + BAR_WIDTH * index - centring
        percentages = 100 * shares.loc[readout, layer]
        bars = ax.bar(positions, percentages, BAR_WIDTH, color=colour, label=f"{readout}, layer {layer}")
        ax.bar_label(bars, fmt="%.1f", size=8)
    ax.set_xticks(range(n_components), [f"PC{index + 1}" for index in range(n_components)])
    ax.set_ylabel("Variance explained (%)")
    ax.legend()
    return figure

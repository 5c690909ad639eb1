"""One page over several models' stored results, with depth as a share of each model's layers."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mi_emotions.errors import InputError
from mi_emotions.experiments.layer_dissociation import NEGATED, SIGNED
from mi_emotions.report import drawing, flip, patching, steering
from mi_emotions.report.blocks import Block, Plot, Section
from mi_emotions.report.html import page
from mi_emotions.report.page import STUDIES, stored_results
from mi_emotions.report.summaries import Records, name_models, read_records, tables, verdict_table
from mi_emotions.store import write_atomically

COLUMNS = 3


def write_comparison(folders: Sequence[Path], path: Path) -> Path:
    """Tables need `result.json` alone. A figure is drawn for the models whose raw rows are there too."""
    for folder in folders or [path.parent]:
        if not any(folder.glob("*/result.json")):
            raise InputError(f"{folder} holds no model's results. Run an experiment first, or name result folders.")
    records = read_records(folders)
    whole = {
        model: stored_results(folder) for model, folder in name_models(folders).items() if any(folder.glob("*/*.csv"))
    }
    sections = [Section("Verdicts", [STUDIES, verdict_table(records), *_differences(records)])]
    for name, (title, plots) in PLOTS.items():
        results = {model: result for model, found in whole.items() for result in found if result.experiment == name}
        blocks: list[Block] = list(tables(name, records[name]))
        for caption, needs, draw in plots:
            if able := {model: result for model, result in results.items() if getattr(result, needs) is not None}:
                blocks.append(Plot(needs, caption, partial(_side_by_side, able, draw)))
        sections += [Section(title, blocks)] if records[name] else []
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page("Models compared", sections).encode())
    return path


def _differences(records: Records) -> list[Block]:
    unlike = [name for name, found in records.items() if len({str(record.data) for record in found.values()}) > 1]
    return (
        [f"These were run on different inputs, and are not strictly comparable: {', '.join(unlike)}."] if unlike else []
    )


def _side_by_side(results: dict[str, Any], draw: Callable[[Axes, Any], None]) -> Figure:
    figure, axes = drawing.panels(min(len(results), COLUMNS), -(-len(results) // COLUMNS))
    for ax, (model, result) in zip(axes, results.items(), strict=False):
        draw(ax, result)
        ax.set_title(model)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize=7)
    for ax in axes[len(results) :]:
        ax.remove()
    return figure


def _agreement(ax: Axes, result: Any) -> None:
    rows = result.layers[(result.layers["topics"] == "test") & (result.layers["readout"] == "cued")]
    for label, colour, style in (("valence", drawing.BLUE, "-"), ("arousal", drawing.RED, "--")):
        ax.plot(rows["layer"] / result.record.model.n_layers, rows[f"{label}_r"], style, color=colour, label=label)
    ax.set(xlabel="Depth", ylabel="r with human ratings", ylim=(-1, 1))


def _gaps(ax: Axes, result: Any) -> None:
    flip.half_violins(ax, 0, result.gaps, "gap")
    drawing.zero_line(ax)
    ax.set(xticks=[], ylabel="Score gap (nats)")


def _recovery(ax: Axes, result: Any) -> None:
    patching.recovery_curves(ax, result.recovery, 1 / result.record.model.n_layers)
    ax.set(xlabel="Depth", ylabel="Share of the gap recovered")


def _top_layers(ax: Axes, result: Any) -> None:
    readings = [SIGNED, NEGATED]
    for at, reading in enumerate(readings):
        patching.strips(
            ax, at, result.peaks[result.peaks["reading"] == reading], "top_layer", 1 / result.record.model.n_layers
        )
    ax.set(
        xticks=[0, 1],
        xticklabels=["signed", "score negated"],
        ylabel="Depth of the top layer",
        ylim=(-0.03, 1.25),
        yticks=[0, 0.25, 0.5, 0.75, 1],
    )


def _dose(ax: Axes, result: Any) -> None:
    steering.dose_curve(ax, result.dose, "valence", color=drawing.BLUE, marker="o", ms=3)


PLOTS: dict[str, tuple[str, list[tuple[str, str, Callable[[Axes, Any], None]]]]] = {
    "circumplex": ("Circumplex", [("The cued principal axes by depth, on test topics.", "layers", _agreement)]),
    "sae": ("Sparse autoencoder", []),
    "features": ("Features", []),
    "flip": ("Flip test", [("Gaps on the first anchor set.", "gaps", _gaps)]),
    "patching": (
        "Patching",
        [("Last-token recovery.", "recovery", _recovery), ("Top layer of last-token patching.", "peaks", _top_layers)],
    ),
    "steering": (
        "Steering",
        [
            ("The paper's α sweep.", "sweep", steering.sweep_curves),
            ("Dose-response of our valence axis.", "dose", _dose),
        ],
    ),
}

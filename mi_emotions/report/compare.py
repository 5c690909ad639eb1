"""One page over several models' stored results, with depth as a share of each model's layers."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mi_emotions.errors import InputError
from mi_emotions.experiments.catalogue import RESULTS
from mi_emotions.experiments.layer_dissociation import NEGATED
from mi_emotions.experiments.results import Record, read_record
from mi_emotions.report import drawing, flip, patching, steering
from mi_emotions.report.blocks import Block, Plot, Section, Table, show
from mi_emotions.report.html import page
from mi_emotions.report.page import stored_results
from mi_emotions.store import write_atomically

Records = dict[str, dict[str, Record]]
"""By experiment, then by model."""

COLUMNS = 3


def read_records(folders: Sequence[Path]) -> Records:
    names = _names(folders)
    paths = {name: {model: folder / name / "result.json" for model, folder in names.items()} for name in RESULTS}
    return {
        name: {model: read_record(path) for model, path in found.items() if path.exists()}
        for name, found in paths.items()
    }


def _names(folders: Sequence[Path]) -> dict[str, Path]:
    short = {folder.resolve().name: folder for folder in folders}
    return (
        short if len(short) == len(folders) else {"/".join(folder.resolve().parts[-2:]): folder for folder in folders}
    )


def write_comparison(folders: Sequence[Path], path: Path) -> Path:
    """Tables need `result.json` alone. A figure is drawn for the models whose raw rows are there too."""
    for folder in folders or [path.parent]:
        if not any(folder.glob("*/result.json")):
            raise InputError(f"{folder} holds no model's results. Run an experiment first, or name result folders.")
    records = read_records(folders)
    whole = {model: stored_results(folder) for model, folder in _names(folders).items() if any(folder.glob("*/*.csv"))}
    sections = [Section("Verdicts", [verdict_table(records), *_differences(records)])]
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


def verdict_table(records: Records) -> Table:
    models = list(dict.fromkeys(model for found in records.values() for model in found))
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for name, found in records.items():
        for model, record in found.items():
            for key, verdict in record.verdicts.items():
                claim = re.sub(r" \(layer \d+\)|, layer \d+", "", verdict.claim)
                rows.setdefault((name, key), {"Claim": claim} | dict.fromkeys(models, "–"))[model] = verdict.verdict
    return Table("Each model's own report gives the figure and the rule behind each verdict.", list(rows.values()))


def tables(experiment: str, records: dict[str, Record]) -> list[Table]:
    by_caption: dict[str, list[dict[str, Any]]] = {}
    for model, record in records.items():
        name = f"{model} (in-sample)" if record.figures.get("in_sample") else model
        for caption, rows in _rows(experiment, record).items():
            by_caption.setdefault(caption, []).extend({"Model": name, **row} for row in rows)
    return [Table(caption, rows) for caption, rows in by_caption.items()]


def _rows(experiment: str, record: Record) -> dict[str, list[dict[str, Any]]]:
    figures = record.figures

    def depth(layer: float | None) -> str:
        return "–" if layer is None else f"{layer:g} ({layer / record.model.n_layers:.0%})"

    if experiment == "circumplex":
        readouts = {"study": "the study's", "cued": "cued"}
        rows = [
            {
                "Readout": title,
                "Layer": depth(f["layer"]),
                "r, valence": show(f["valence"]),
                "r, arousal": show(f["arousal"]),
                "Accuracy": show(f["accuracy"]["value"], ".0%"),
                "p": show(f["p"], ".2g"),
            }
            for name, title in readouts.items()
            for f in [figures[name]]
        ]
        return {"Principal axes on test topics.": rows}
    if experiment == "sae":
        row = {
            "Layer": depth(figures["layer"]),
            "Training tokens": f"{figures['train_tokens']:,}",
            "Loss recovered": show(figures["sae"]["loss_recovered"], ".1%"),
        }
        return {
            "SAE quality on test topics.": [
                row
                | {
                    "PCA's": show(figures["pca"]["loss_recovered"], ".1%"),
                    "Dead": show(figures["dead"], ".1%"),
                }
            ]
        }
    if experiment == "features":
        titles = {
            "exclusive": "Exclusive",
            "exclusive_again": "... on unseen topics too",
            "confirmed": "Confirmed by AUROC",
        }
        counts = figures["counts"]
        return {
            "Features (with shuffled labels).": [
                {
                    title: f"{counts[name]['count']} ({counts[name]['shuffled']['value']:.1f})"
                    for name, title in titles.items()
                }
            ]
        }
    if experiment == "flip":
        return {"Gaps and flips.": [flip.flip_row(name, row) for name, row in figures["sets"].items()]}
    if experiment == "patching":
        readings = [
            patching.reading_row(name, row)
            | {"Median layer, good": depth(row["good_median"]), "Median layer, bad": depth(row["bad_median"])}
            for name, row in figures["readings"].items()
        ]
        return {
            "Half-recovery depth.": [patching.depth_row(name, row) for name, row in figures["depths_by_set"].items()],
            "Top layer under each reading.": readings,
        }
    score = [
        steering.score_row(name, row) | {"Layer": depth(row["layer"])}
        for name, row in figures.get("score", {}).get("directions", {}).items()
    ]
    study = [
        {
            "Axis": axis,
            "ρ": show(f["rho"]),
            "ρ, random": ", ".join(map(show, f["rho_random"])),
            "ρ, other axis": show(f["rho_other"]),
        }
        for axis, f in figures.get("stories", {}).items()
        if axis != "layer"
    ]
    dose = [
        {
            "Axis": axis,
            "Layer": depth(f["layer"]),
            "Usable range (σ)": "{:+g} to {:+g}".format(*f["usable"]),
            "ρ": show(f["rho"]),
            "ρ, masked": show(f["rho_masked"]["value"]),
            "ρ, other axis": show(f["rho_other"]["value"]),
            "ρ, random": ", ".join(map(show, f["rho_random"])),
        }
        for axis, f in figures.get("dose", {}).items()
    ]
    return {
        "The paper's steering of the anchor score.": score,
        "The circumplex study's axes: scorer against strength.": study,
        "Our axes: scorer against strength.": dose,
    }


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
    readings = [patching.SIGNED, NEGATED]
    for at, reading in enumerate(readings):
        patching.strips(
            ax,
            at,
            result.peaks[result.peaks["reading"] == reading],
            "top_layer",
            1 / result.record.model.n_layers,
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
    "circumplex": (
        "Circumplex",
        [("The cued principal axes by depth, on test topics.", "layers", _agreement)],
    ),
    "sae": ("Sparse autoencoder", []),
    "features": ("Features", []),
    "flip": ("Flip test", [("Gaps on the first anchor set.", "gaps", _gaps)]),
    "patching": (
        "Patching",
        [
            ("Last-token recovery.", "recovery", _recovery),
            ("Top layer of last-token patching.", "peaks", _top_layers),
        ],
    ),
    "steering": (
        "Steering",
        [
            ("The paper's α sweep.", "sweep", steering.sweep_curves),
            ("Dose-response of our valence axis.", "dose", _dose),
        ],
    ),
}

"""Tables of several models' results from their `result.json` alone, for `compare` and the findings page."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mi_emotions.experiments.catalogue import RESULTS
from mi_emotions.experiments.results import Record, read_record
from mi_emotions.report import flip, patching, steering
from mi_emotions.report.blocks import Table, show

Records = dict[str, dict[str, Record]]
"""By experiment, then by model."""
Summary = dict[str, list[dict[str, Any]]]
"""One model's rows, by the caption of their table."""


def name_models(folders: Sequence[Path]) -> dict[str, Path]:
    """By the folders' own names, or with their parents' too where two are alike."""
    parts = 1 if len({folder.resolve().name for folder in folders}) == len(folders) else 2
    return {"/".join(folder.resolve().parts[-parts:]): folder for folder in folders}


def read_records(folders: Sequence[Path]) -> Records:
    names = name_models(folders)
    paths = {name: {model: folder / name / "result.json" for model, folder in names.items()} for name in RESULTS}
    return {
        name: {model: read_record(path) for model, path in found.items() if path.exists()}
        for name, found in paths.items()
    }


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
        for caption, rows in SUMMARIES[experiment](record).items():
            by_caption.setdefault(caption, []).extend({"Model": name, **row} for row in rows)
    return [Table(caption, rows) for caption, rows in by_caption.items()]


def _depth(layer: float | None, record: Record) -> str:
    return "–" if layer is None else f"{layer:g} ({layer / record.model.n_layers:.0%})"


def _circumplex(record: Record) -> Summary:
    rows = [
        {
            "Readout": title,
            "Layer": _depth(judged["layer"], record),
            "r, valence": show(judged["valence"]),
            "r, arousal": show(judged["arousal"]),
            "Accuracy": show(judged["accuracy"]["value"], ".0%"),
            "p": show(judged["p"], ".2g"),
        }
        for title, judged in (("the study's", record.figures["study"]), ("cued", record.figures["cued"]))
    ]
    fitted = [
        {
            "Readout": readout,
            "Layer": _depth(graded["layer"], record),
            "r, valence": show(graded["valence"]),
            "r, arousal": show(graded["arousal"]),
        }
        for readout in ("story", "cued")
        if (graded := record.figures.get(f"fitted_{readout}"))
    ]
    return {"Principal axes on test topics.": rows, "Fitted axes on test topics, with each emotion left out.": fitted}


def _sae(record: Record) -> Summary:
    figures = record.figures
    row = {
        "Layer": _depth(figures["layer"], record),
        "Training tokens": f"{figures['train_tokens']:,}",
        "Loss recovered": show(figures["sae"]["loss_recovered"], ".1%"),
        "PCA's": show(figures["pca"]["loss_recovered"], ".1%"),
        "Dead": show(figures["dead"], ".1%"),
    }
    return {"SAE quality on test topics.": [row]}


def _features(record: Record) -> Summary:
    titles = {
        "exclusive": "Exclusive",
        "exclusive_again": "... on unseen topics too",
        "confirmed": "Confirmed by AUROC",
    }
    counts = record.figures["counts"]
    row = {
        title: f"{counts[name]['count']} ({counts[name]['shuffled']['value']:.1f})" for name, title in titles.items()
    }
    return {"Features (with shuffled labels).": [row]}


def _flip(record: Record) -> Summary:
    return {"Gaps and flips.": [flip.flip_row(name, row) for name, row in record.figures["sets"].items()]}


def _patching(record: Record) -> Summary:
    depths = [patching.depth_row(name, row, "Anchors") for name, row in record.figures["depths_by_set"].items()]
    readings = [
        patching.reading_row(name, row)
        | {f"Median layer, {news}": _depth(row[f"{news}_median"], record) for news in ("good", "bad")}
        for name, row in record.figures["readings"].items()
    ]
    return {"Half-recovery depth.": depths, "Top layer under each reading.": readings}


def _steering(record: Record) -> Summary:
    figures = record.figures
    score = [
        steering.score_row(name, row) | {"Layer": _depth(row["layer"], record)}
        for name, row in figures.get("score", {}).get("directions", {}).items()
    ]
    study = [
        {
            "Axis": axis,
            "Seeds": f["units"],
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
            "Layer": _depth(f["layer"], record),
            "Prompts": f["units"],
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


SUMMARIES: dict[str, Callable[[Record], Summary]] = {
    "circumplex": _circumplex,
    "sae": _sae,
    "features": _features,
    "flip": _flip,
    "patching": _patching,
    "steering": _steering,
}

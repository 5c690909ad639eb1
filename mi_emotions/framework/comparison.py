"""Several models' stored results side by side. The tables need only each `result.json`."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

from mi_emotions.errors import InputError
from mi_emotions.files import write_atomically
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.folders import result_folders
from mi_emotions.framework.origins import differing
from mi_emotions.framework.records import RECORD, Record, read_record
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Plot, Section, Table
from mi_emotions.report.html import page
from mi_emotions.report.page import STUDIES

RecordsByExperiment = dict[str, dict[str, tuple[Path, Record]]]
"""The folder and the record of each result, by the experiment's name and then by the model's label."""

LAYER_OR_DAGGER = re.compile(r" \(layer \d+\)|, layer \d+|†")
"""The parts of a claim that vary from model to model, without which like claims share a row.

Results of format 2 have a dagger after some emotions.
"""
SHORT_HASH = 7
"""How many characters of a revision or fingerprint a label shows."""


def read_records(folders: Sequence[Path]) -> RecordsByExperiment:
    """Read the record of every result in these models' folders.

    A model is labelled with its folder's name. Where two names are alike, the parent's name and a number are added.
    Where one folder holds results of several sets of weights, the beginning of their hash is added.
    """
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))
    name_counts = Counter(folder.name for folder in folders)
    records: RecordsByExperiment = {name: {} for name in EXPERIMENTS}
    for number, folder in enumerate(folders, 1):
        folder_records = {place.name: read_record(place / RECORD) for place in result_folders(folder)}
        is_unique = name_counts[folder.name] == 1
        folder_label = folder.name if is_unique else f"{folder.parent.name}/{folder.name} ({number})"
        has_mixed_weights = len({_weights_hash(record) for record in folder_records.values()}) > 1
        for name, record in folder_records.items():
            label = folder_label
            if has_mixed_weights:
                label += f" @{_weights_hash(record)[:SHORT_HASH]}"
            by_model = records.setdefault(name, {})
            by_model[label] = (folder / name, record)
    return {name: by_model for name, by_model in records.items() if by_model}


def _weights_hash(record: Record) -> str:
    """Return the revision of a result's model, or the fingerprint of its weights if it has none."""
    return record.model.revision or record.model.fingerprint


def verdict_table(records: RecordsByExperiment) -> Table:
    """Return a table of verdicts, with a row for each claim and a column for each model."""
    models = list(dict.fromkeys(model for by_model in records.values() for model in by_model))
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for name, by_model in records.items():
        for model, (_, record) in by_model.items():
            for verdict in record.verdicts.values():
                claim = LAYER_OR_DAGGER.sub("", verdict.claim)
                blank_row = {"Claim": claim} | dict.fromkeys(models, "–")
                row = rows.setdefault((name, claim), blank_row)
                row[model] = verdict.verdict
    return Table("Each model's own report gives the figure and the rule behind each verdict.", list(rows.values()))


def tables(name: str, records: RecordsByExperiment) -> list[Table]:
    """Return the summary tables of the experiment with this name, each with the rows of every model."""
    code = EXPERIMENTS[name].code
    rows_by_caption: dict[str, list[dict[str, Any]]] = {}
    for model, (_, record) in records[name].items():
        label = f"{model} (in-sample)" if record.figures.get("in_sample") else model
        summary = code.summary(code.result.numbers_in(record), record.model)
        for caption, rows in summary.items():
            labelled_rows = [{"Model": label, **row} for row in rows]
            rows_by_caption.setdefault(caption, []).extend(labelled_rows)
    return [Table(caption, rows) for caption, rows in rows_by_caption.items() if rows]


def differences(records: RecordsByExperiment) -> list[str]:
    """Return a sentence for each experiment whose results were not made alike. The device does not count."""
    sentences = []
    for name, by_model in records.items():
        unlike: list[str] = []
        for (_, first), (_, second) in combinations(by_model.values(), 2):
            unlike += differing(first.settings, second.settings)
            unlike += differing(first.data, second.data)
            if first.code != second.code:
                unlike.append("the version of the code")
        listed = ", ".join(key for key in dict.fromkeys(unlike) if key != "device")
        if listed:
            sentences.append(f"The {name} results are not strictly comparable, because these differ: {listed}.")
    return sentences


def write_comparison(folders: Sequence[Path], path: Path) -> Path:
    """Write the page that compares the results in these models' folders to `path`, and return that path."""
    folders_to_check = folders if folders else [path.parent]
    for folder in folders_to_check:
        if not any(folder.glob(f"*/{RECORD}")):
            raise InputError(f"{folder} holds no model's results. Run an experiment first, or name result folders.")

    records = read_records(folders)
    sections = [Section("Verdicts", [STUDIES, *differences(records), verdict_table(records)])]
    for name in records:
        if name in EXPERIMENTS:  # without its code, a researcher's own experiment has only its verdicts here
            sections.append(_experiment_section(name, records))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page("Models compared", sections).encode())
    return path


def _experiment_section(name: str, records: RecordsByExperiment) -> Section:
    """Return an experiment's tables and plots. A plot shows only the models whose CSV files are there too."""
    code = EXPERIMENTS[name].code
    results = {}
    for model, (place, _) in records[name].items():
        if any(place.glob("*.csv")):
            results[model] = code.result.load(place)

    blocks: list[Block] = [*tables(name, records), *code.across(results)]
    for panel in code.panels:
        drawable = {model: result for model, result in results.items() if getattr(result, panel.table) is not None}
        if drawable:
            blocks.append(Plot(panel.table, panel.caption, partial(drawing.side_by_side, drawable, panel.draw)))
    return Section(EXPERIMENTS[name].question, blocks)

"""Several models' stored results side by side. The tables need `result.json` alone."""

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
"""By experiment, then by model: a result's folder and record."""


def read_records(folders: Sequence[Path]) -> RecordsByExperiment:
    """Models go by their folders' names, with the parents' where two are alike, and the weights' where one folder
    holds results of several."""
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))
    names, records = Counter(folder.name for folder in folders), {name: {} for name in EXPERIMENTS}
    for number, folder in enumerate(folders, 1):
        found = {place.name: read_record(place / RECORD) for place in result_folders(folder)}
        label = folder.name if names[folder.name] == 1 else f"{folder.parent.name}/{folder.name} ({number})"
        is_mixed = len({record.model.revision or record.model.fingerprint for record in found.values()}) > 1
        for name, record in found.items():
            weights = f" @{(record.model.revision or record.model.fingerprint)[:7]}" * is_mixed
            records.setdefault(name, {})[label + weights] = folder / name, record
    return {name: found for name, found in records.items() if found}


def verdict_table(records: RecordsByExperiment) -> Table:
    models = list(dict.fromkeys(model for found in records.values() for model in found))
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for name, found in records.items():
        for model, (_, record) in found.items():
            for verdict in record.verdicts.values():
                claim = re.sub(r" \(layer \d+\)|, layer \d+|†", "", verdict.claim)
                rows.setdefault((name, claim), {"Claim": claim} | dict.fromkeys(models, "–"))[model] = verdict.verdict
    return Table("Each model's own report gives the figure and the rule behind each verdict.", list(rows.values()))


def tables(name: str, records: RecordsByExperiment) -> list[Table]:
    code, by_caption = EXPERIMENTS[name].code, dict[str, list[dict[str, Any]]]()
    for model, (_, record) in records[name].items():
        label = f"{model} (in-sample)" if record.figures.get("in_sample") else model
        for caption, rows in code.summary(code.result.numbers_in(record), record.model).items():
            by_caption.setdefault(caption, []).extend({"Model": label, **row} for row in rows)
    return [Table(caption, rows) for caption, rows in by_caption.items() if rows]


def differences(records: RecordsByExperiment) -> list[str]:
    """A sentence for each experiment whose results were not made alike."""
    lines = []
    for name, found in records.items():
        unlike: dict[str, None] = {}
        for (_, a), (_, b) in combinations(found.values(), 2):
            unlike |= dict.fromkeys(differing(a.settings, b.settings) + differing(a.data, b.data))
            unlike |= {"the version of the code": None} if a.code != b.code else {}
        if listed := ", ".join(key for key in unlike if key != "device"):
            lines.append(f"The {name} results are not strictly comparable, because these differ: {listed}.")
    return lines


def write_comparison(folders: Sequence[Path], path: Path) -> Path:
    """A plot is drawn for the models whose tables are there too."""
    for folder in folders or [path.parent]:
        if not any(folder.glob(f"*/{RECORD}")):
            raise InputError(f"{folder} holds no model's results. Run an experiment first, or name result folders.")
    records = read_records(folders)
    sections = [Section("Verdicts", [STUDIES, *differences(records), verdict_table(records)])]
    for name, found in records.items():
        if name not in EXPERIMENTS:  # without its code, a researcher's own experiment has only its verdicts here
            continue
        code = EXPERIMENTS[name].code
        results = {model: code.result.load(place) for model, (place, _) in found.items() if any(place.glob("*.csv"))}
        blocks: list[Block] = [*tables(name, records), *code.across(results)]
        for panel in code.panels:
            if able := {model: result for model, result in results.items() if getattr(result, panel.table) is not None}:
                blocks.append(Plot(panel.table, panel.caption, partial(drawing.side_by_side, able, panel.draw)))
        sections.append(Section(EXPERIMENTS[name].question, blocks))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page("Models compared", sections).encode())
    return path

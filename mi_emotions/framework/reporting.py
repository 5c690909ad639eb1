"""A model's report, written from all the results in its folder."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from mi_emotions.errors import InputError
from mi_emotions.files import write_atomically
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.folders import REPORT, Findings, folder_of, note_findings, records_at
from mi_emotions.framework.records import RECORD
from mi_emotions.framework.results import Result
from mi_emotions.models.aliases import location
from mi_emotions.report.page import report

log = logging.getLogger(__name__)


def stored_results(folder: Path) -> list[Result[Any]]:
    results = []
    for name, experiment in EXPERIMENTS.items():
        try:
            results += [experiment.result.load(folder / name)] if (folder / name / RECORD).exists() else []
        except InputError as error:
            log.warning("%s It is left out of the page until `mi-emotions %s` rebuilds it.", error, name)
    return results


def write_report(folder: Path) -> Path:
    results = stored_results(folder)
    chapters = [result.chapter(folder / result.experiment) for result in results]
    write_atomically(folder / REPORT, report(chapters).encode())
    note_findings(folder, {result.experiment: Findings.of(result) for result in results})
    return folder / REPORT


def keep(result: Result[Any], out: str, origin: str) -> Path:
    """Store a result that no model of ours made, in the folder named after its `origin`, and write the report."""
    folder, record = folder_of(out, origin), result.record.model_copy(update={"inputs": {"model": location(origin)}})
    same = [old.model_dump(exclude={"files"}) for _, old in records_at([folder / result.experiment / RECORD])] == [
        record.model_dump(exclude={"files"})
    ]
    if not same and (aside := replace(result, record=record).replace(folder / result.experiment)):  # pyright: ignore[reportArgumentType]
        log.warning("The earlier %s result was moved to %s", result.experiment, aside)
    return write_report(folder).parent

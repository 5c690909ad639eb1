"""A model's report, written from all the results in its folder."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from mi_emotions.data.export import from_csv
from mi_emotions.errors import InputError
from mi_emotions.files import write_atomically
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.folders import REPORT, Findings, note_findings, result_folders
from mi_emotions.framework.records import RECORD, read_record
from mi_emotions.framework.results import SECTION, Result, provenance, require_intact
from mi_emotions.report.blocks import Section, Table
from mi_emotions.report.page import Chapter, report
from mi_emotions.report.stored import chapter_to_bytes, read_chapter

log = logging.getLogger(__name__)


def write_report(folder: Path) -> Path:
    """Write the report of all the results in a model's folder, and return its path.

    A result that cannot be read is left out with a warning. The sections of a researcher's own experiments are kept
    for reports that are written without their code, and the findings for commands that have nothing to compute.
    """
    chapters: list[Chapter] = []
    findings: dict[str, Findings] = {}
    for place in result_folders(folder):
        try:
            if place.name in EXPERIMENTS:
                result = EXPERIMENTS[place.name].result.load(place)
                chapters.append(result.chapter(place))
                findings[place.name] = Findings.of(result)
            elif read_record(place / RECORD).experiment == place.name:
                chapters.append(_stored_chapter(place))
        except InputError as error:
            log.warning("%s It is left out of the page until the %s experiment is run again.", error, place.name)
    write_atomically(folder / REPORT, report(chapters).encode())

    for chapter in chapters:
        place = chapter.section.folder
        if place and place.name in EXPERIMENTS and not EXPERIMENTS[place.name].is_built_in:
            write_atomically(place / SECTION, chapter_to_bytes(chapter))
    note_findings(folder, findings)
    return folder / REPORT


def _stored_chapter(place: Path) -> Chapter:
    """Return the chapter of an experiment whose code is not at hand.

    That is the chapter as it was last drawn, or else one of just its verdicts and tables.
    """
    record = read_record(place / RECORD)
    require_intact(place, record)
    chapter = read_chapter(place / SECTION, record.model, record.notes)
    if chapter is not None:
        return chapter

    tables = []
    for name, stored in record.files.items():
        if name.endswith(".csv"):
            frame = from_csv(place / name, stored.text_columns)
            tables.append(Table(name, frame.to_dict("records")))
    section = Section(record.experiment, [*tables, provenance(record)])
    return Chapter(record.model, list(record.verdicts.values()), record.notes, section, quotes_the_user=True)


def keep(result: Result[Any], folder: Path, location: str) -> None:
    """Store a result that needs more than a `Study` in a model's folder, unless it is there, and write the report.

    `location` is where the model or the activations came from.
    """
    place = folder / result.experiment
    inputs = (result.record.inputs or {}) | {"model": location}
    record = result.record.model_copy(update={"inputs": inputs})
    is_stored = result.is_whole(place) and read_record(place / RECORD).origin == record.origin
    if not is_stored:
        with_inputs = replace(result, record=record)  # pyright: ignore[reportArgumentType]
        moved_to = with_inputs.replace(place)
        if moved_to:
            log.warning("The earlier %s result was moved to %s", result.experiment, moved_to)
    write_report(folder)

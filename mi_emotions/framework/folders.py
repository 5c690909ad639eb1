"""A model's folder of results: which one is its own, and what is stored there."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mi_emotions.errors import InputError
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.records import RECORD, DamagedResult, Record, read_record
from mi_emotions.framework.results import Result
from mi_emotions.models.aliases import location, short_name
from mi_emotions.report.page import report
from mi_emotions.store import digest, write_atomically

OWNER = "cache/model.txt"
"""Says whose a folder is until its first result does."""

log = logging.getLogger(__name__)


def folder_of(out: str | Path, model: str, revision: str | None = None) -> Path:
    """Named after the model. If another model has that name already, the name before it in the path or id is added."""
    out, mine = Path(out).expanduser(), location(model)
    longer = f"{Path(mine).parent.name}-{short_name(model)}"
    places = [out / name for name in (short_name(model), longer, f"{longer}-{digest(mine)[:6]}")]
    owners = [_owners(place) for place in places]
    own = [place for place, known in zip(places, owners, strict=True) if known & {mine, revision}]
    return [*own, *(place for place, known in zip(places, owners, strict=True) if not known), places[-1]][0]


def _owners(folder: Path) -> set[str]:
    """Where the weights of its results were, and their revisions. A live model's results claim no folder."""
    found = [record for _, record in _records(folder.glob(f"*/{RECORD}")) if record.model.revision]
    known = {str(name) for r in found for name in ((r.inputs or {}).get("model", r.model.name), r.model.revision)}
    return known | ({(folder / OWNER).read_text("utf-8")} if (folder / OWNER).exists() else set())


def _records(paths: Any) -> Iterator[tuple[Path, Record]]:
    for path in paths:
        with suppress(DamagedResult):
            yield path.parent, read_record(path)


def stored_records(folder: Path, name: str) -> Iterator[tuple[Path, Record]]:
    """An experiment's current result, then its earlier ones, newest first."""
    return _records([folder / name / RECORD, *sorted(folder.glob(f"earlier/{name}-*/{RECORD}"), reverse=True)])


def stored_results(folder: Path) -> list[Result[Any]]:
    results = []
    for name, experiment in EXPERIMENTS.items():
        try:
            results += [experiment.code.result.load(folder / name)] if (folder / name / RECORD).exists() else []
        except InputError as error:
            log.warning("%s It is left out of the page until `mi-emotions %s` rebuilds it.", error, name)
    return results


def write_report(folder: Path) -> Path:
    chapters = [result.chapter(folder / result.experiment) for result in stored_results(folder)]
    write_atomically(folder / "report.html", report(chapters).encode())
    return folder / "report.html"


def keep(result: Result[Any], out: str, origin: str) -> Path:
    """Store a result that no model of ours made, in the folder named after its `origin`, and write the report."""
    folder, record = folder_of(out, origin), result.record.model_copy(update={"inputs": {"model": location(origin)}})
    same = [old.model_dump(exclude={"files"}) for _, old in _records([folder / result.experiment / RECORD])] == [
        record.model_dump(exclude={"files"})
    ]
    if not same and (aside := replace(result, record=record).replace(folder / result.experiment)):  # pyright: ignore[reportArgumentType]
        log.warning("The earlier %s result was moved to %s", result.experiment, aside)
    return write_report(folder).parent

"""A model's folder of results: which one is its own, and what is stored there."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from mi_emotions.files import digest, file_digest, write_atomically
from mi_emotions.framework.experiment import EXPERIMENTS, Experiment
from mi_emotions.framework.origins import code_version, is_current
from mi_emotions.framework.records import RECORD, DamagedResult, Record, read_record
from mi_emotions.framework.study import Study
from mi_emotions.models.aliases import location, short_name
from mi_emotions.source_code import library_versions, package_digest

OWNER = "cache/model.txt"
"""Says whose a folder is until its first result does."""
REPORT, TOLD = "report.html", "cache/findings.json"


class Findings(NamedTuple):
    """What a command prints of one result."""

    lines: list[str]
    notes: list[str]

    @classmethod
    def of(cls, result: Any) -> "Findings":
        return cls([*map(str, result.findings())], result.record.notes)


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
    found = [record for _, record in records_at(folder.glob(f"*/{RECORD}")) if record.model.revision]
    known = {str(name) for r in found for name in ((r.inputs or {}).get("model", r.model.name), r.model.revision)}
    return known | ({(folder / OWNER).read_text("utf-8")} if (folder / OWNER).exists() else set())


def records_at(paths: Any) -> Iterator[tuple[Path, Record]]:
    for path in paths:
        with suppress(DamagedResult):
            yield path.parent, read_record(path)


def stored_records(folder: Path, name: str) -> Iterator[tuple[Path, Record]]:
    """An experiment's current result, then its earlier ones, newest first."""
    return records_at([folder / name / RECORD, *sorted(folder.glob(f"earlier/{name}-*/{RECORD}"), reverse=True)])


def result_folders(folder: Path) -> list[Path]:
    """Those in a model's folder: the declared experiments' in their order, and then any others by name."""
    found = sorted(record.parent for record in folder.glob(f"*/{RECORD}"))
    declared = [folder / name for name in EXPERIMENTS if folder / name in found]
    return declared + [place for place in found if place not in declared]


def find(
    folder: Path,
    experiment: Experiment[Any, Any],
    study: Study,
    revision: str,
    as_need: bool = False,
    code_of: Callable[[Experiment[Any, Any]], str | None] = code_version,
) -> Path | None:
    """The stored result that running the study would make again. The arguments are those of `is_current`."""
    for path, record in stored_records(folder, experiment.name):
        if is_current(record.origin, experiment, study, revision, as_need, code_of):
            return path
    return None


class _Noted(BaseModel):
    """What a report's results say, kept so that a command can print it without importing torch."""

    state: str
    findings: dict[str, Findings]
    code: dict[str, str]
    """The `code_version` of each built-in experiment among them, which is slow to work out."""


def _state(folder: Path) -> str:
    """A hash of the report, of every result in it, and of the package that told them."""
    files = [folder / REPORT, *(path for place in result_folders(folder) for path in sorted(place.rglob("*")))]
    names = [path.relative_to(folder).as_posix() for path in files if path.is_file()]
    hashed = {name: file_digest(folder / name) for name in names if "/.partial-" not in name}
    return digest(hashed, package_digest(), library_versions())


def note_findings(folder: Path, findings: Mapping[str, Findings]) -> None:
    """Keep what each result of a new report says."""
    code = {name: code_version(one) for name, one in EXPERIMENTS.items() if name in findings and one.is_built_in}
    noted = _Noted(state=_state(folder), findings=dict(findings), code=code)
    (folder / TOLD).parent.mkdir(exist_ok=True)
    write_atomically(folder / TOLD, noted.model_dump_json().encode())


def noted_findings(
    study: Study, targets: Sequence[Experiment[Any, Any]], revision: str
) -> tuple[list[Findings], Path] | None:
    """What running the targets would print, and their folder, if that run would change nothing. This needs no torch."""
    folder = folder_of(study.out, study.model, revision)
    try:
        noted = _Noted.model_validate_json((folder / TOLD).read_bytes())
        if noted.state != _state(folder):
            return None
    except (OSError, ValidationError):
        return None

    def is_in_place(experiment: Experiment[Any, Any]) -> bool:
        found = find(
            folder, experiment, study, revision, experiment not in targets, lambda one: noted.code.get(one.name)
        )
        return found == folder / experiment.name and all(map(is_in_place, experiment.needed_in(study)))

    return ([noted.findings[one.name] for one in targets], folder) if all(map(is_in_place, targets)) else None

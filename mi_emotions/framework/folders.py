"""A model's folder of results: which one is its own, and what is stored there."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, ValidationError

from mi_emotions.files import digest, file_digest, write_atomically
from mi_emotions.framework.experiment import EXPERIMENTS, Experiment
from mi_emotions.framework.origins import code_version, is_current
from mi_emotions.framework.records import RECORD, DamagedResult, Record, read_record
from mi_emotions.framework.study import Study
from mi_emotions.models.aliases import location, short_name
from mi_emotions.source_code import library_versions, package_digest

if TYPE_CHECKING:
    from mi_emotions.framework.results import Result

OWNER = "cache/model.txt"
"""The file that says which model a folder belongs to, until its first result does."""
REPORT = "report.html"
NOTED_FINDINGS = "cache/findings.json"
"""The file that keeps what the report's results say."""


class Findings(NamedTuple):
    """What a command prints of one result."""

    lines: list[str]
    notes: list[str]

    @classmethod
    def of(cls, result: "Result[Any]") -> "Findings":
        lines = [str(finding) for finding in result.findings()]
        return cls(lines, result.record.notes)


def folder_of(out: str | Path, model: str, revision: str | None = None) -> Path:
    """Return the folder under `out` for a model's results.

    It is named after the model. If another model has that name already, the part before it in the path or hub id is
    added, and then a hash too. A folder that is this model's already is preferred to a free one.
    """
    out = Path(out).expanduser()
    model_location = location(model)
    name = short_name(model)
    name_with_parent = f"{Path(model_location).parent.name}-{name}"
    name_with_hash = f"{name_with_parent}-{digest(model_location)[:6]}"
    candidates = [out / name, out / name_with_parent, out / name_with_hash]
    owners = {candidate: _owners(candidate) for candidate in candidates}

    for candidate in candidates:
        if model_location in owners[candidate] or revision in owners[candidate]:
            return candidate
    for candidate in candidates:
        if not owners[candidate]:
            return candidate
    return out / name_with_hash


def _owners(folder: Path) -> set[str]:
    """Return the locations and revisions of the models that claim a folder. A live model's results claim none."""
    owners: set[str] = set()
    for _, record in records_at(folder.glob(f"*/{RECORD}")):
        if record.model.revision:
            inputs = record.inputs or {}
            owners.add(str(inputs.get("model", record.model.name)))
            owners.add(record.model.revision)
    if (folder / OWNER).exists():
        owners.add((folder / OWNER).read_text("utf-8"))
    return owners


def records_at(paths: Iterable[Path]) -> Iterator[tuple[Path, Record]]:
    """Yield the folder and the record of each of these `result.json` files, skipping any missing or damaged one."""
    for path in paths:
        with suppress(DamagedResult):
            yield path.parent, read_record(path)


def stored_records(folder: Path, name: str) -> Iterator[tuple[Path, Record]]:
    """Yield the folder and the record of an experiment's current result, then of its earlier ones, newest first."""
    earlier = sorted(folder.glob(f"earlier/{name}-*/{RECORD}"), reverse=True)
    return records_at([folder / name / RECORD, *earlier])


def result_folders(folder: Path) -> list[Path]:
    """Return the results' folders in a model's folder: the declared experiments' in order, then any others by name."""
    places = sorted(path.parent for path in folder.glob(f"*/{RECORD}"))
    declared = [folder / name for name in EXPERIMENTS if folder / name in places]
    undeclared = [place for place in places if place not in declared]
    return declared + undeclared


def find(
    folder: Path,
    experiment: Experiment[Any, Any],
    study: Study,
    revision: str,
    as_need: bool = False,
    code_of: Callable[[Experiment[Any, Any]], str | None] = code_version,
) -> Path | None:
    """Return the folder of a stored result that running the `Study` would make again, or None if there is none.

    `folder` is the model's. The other arguments are those of `is_current`.
    """
    for path, record in stored_records(folder, experiment.name):
        if is_current(record.origin, experiment, study, revision, as_need, code_of):
            return path
    return None


class _Noted(BaseModel):
    """What a report's results say, kept so that a command can print it without importing torch."""

    state: str
    """The `_state` of the model's folder when this was noted."""
    findings: dict[str, Findings]
    code: dict[str, str]
    """The `code_version` of each built-in experiment among them, which is slow to work out."""


def _state(folder: Path) -> str:
    """Return a hash of the report, of every result in it, and of the package that wrote them."""
    paths = [folder / REPORT]
    for place in result_folders(folder):
        paths.extend(sorted(place.rglob("*")))
    names = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    file_hashes = {name: file_digest(folder / name) for name in names if "/.partial-" not in name}
    return digest(file_hashes, package_digest(), library_versions())


def note_findings(folder: Path, findings: Mapping[str, Findings]) -> None:
    """Keep what each result of a new report says, for `noted_findings` to read."""
    code_versions = {
        name: code_version(experiment)
        for name, experiment in EXPERIMENTS.items()
        if name in findings and experiment.is_built_in
    }
    noted = _Noted(state=_state(folder), findings=dict(findings), code=code_versions)
    path = folder / NOTED_FINDINGS
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, noted.model_dump_json().encode())


def noted_findings(
    study: Study, targets: Sequence[Experiment[Any, Any]], revision: str
) -> tuple[list[Findings], Path] | None:
    """Return what running the targets would print, and the model's folder, if that run would change nothing.

    Otherwise return None. This needs no torch.
    """
    folder = folder_of(study.out, study.model, revision)
    try:
        noted = _Noted.model_validate_json((folder / NOTED_FINDINGS).read_bytes())
        if noted.state != _state(folder):
            return None
    except (OSError, ValidationError):
        return None

    def noted_code_version(experiment: Experiment[Any, Any]) -> str | None:
        return noted.code.get(experiment.name)

    def is_in_place(experiment: Experiment[Any, Any]) -> bool:
        """Whether the report shows the result that the `Study` would make, and likewise for all that it needs."""
        as_need = experiment not in targets
        place = find(folder, experiment, study, revision, as_need, noted_code_version)
        if place != folder / experiment.name:
            return False
        return all(is_in_place(need) for need in experiment.needed_in(study))

    if not all(is_in_place(target) for target in targets):
        return None
    return [noted.findings[target.name] for target in targets], folder

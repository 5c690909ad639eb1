"""A model's folder of results: which one is its own, and what is stored there."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from mi_emotions.files import digest, file_digest, write_atomically
from mi_emotions.framework.experiment import EXPERIMENTS, Experiment
from mi_emotions.framework.records import (
    RECORD,
    DamagedResult,
    Record,
    code_version,
    differing,
    hashes,
    package_version,
    read_record,
    settings_for,
    shareable,
)
from mi_emotions.framework.study import Study
from mi_emotions.models.aliases import location, short_name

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


def find(
    folder: Path,
    experiment: Experiment[Any, Any],
    study: Study,
    revision: str,
    as_need: bool = False,
    loosely: bool = False,
) -> Path | None:
    """The result that these weights, settings, inputs and source made. `as_need` ignores the experiment's `local`
    settings, and `loosely` also the device, dtype and seed."""
    settings = settings_for(experiment, study)
    wanted, made_by = shareable(settings), (revision, hashes(settings), code_version(experiment))
    ignored = {f"{experiment.name}.{key}" for key in experiment.local if as_need or loosely}
    if study.stories != "generated" and not settings.get("sae", {}).get("extra_stories"):
        ignored |= {f"generated.{key}" for key in settings.get("generated", ())}
    found = {
        path: len(unlike)
        for path, record in stored_records(folder, experiment.name)
        if (record.model.revision, record.data, record.code) == made_by
        and (unlike := set(differing(wanted, record.settings)) - ignored) <= {"device", "dtype", "seed"}
        and (loosely or not unlike)
    }
    return min(found, key=found.__getitem__, default=None)


def _state(folder: Path) -> str:
    """A hash of the report, of every result in it, and of the code that told them."""
    files = [folder / REPORT, *(path for name in EXPERIMENTS for path in sorted((folder / name).rglob("*")))]
    hashed = {path.relative_to(folder).as_posix(): file_digest(path) for path in files if path.is_file()}
    return digest(hashed, package_version())


def note_findings(folder: Path, findings: Mapping[str, Findings]) -> None:
    """Keep what each result of a new report says."""
    (folder / TOLD).parent.mkdir(exist_ok=True)
    write_atomically(folder / TOLD, to_json({_state(folder): findings}))


def noted_findings(
    study: Study, targets: Sequence[Experiment[Any, Any]], revision: str
) -> tuple[list[Findings], Path] | None:
    """What running the targets would print, and their folder, if that run would change nothing. This needs no torch."""
    folder = folder_of(study.out, study.model, revision)
    try:
        noted = TypeAdapter(dict[str, dict[str, Findings]]).validate_json((folder / TOLD).read_bytes())[_state(folder)]
    except (OSError, ValidationError, KeyError):
        return None

    def is_in_place(one: Experiment[Any, Any]) -> bool:
        is_found = one.name in noted and find(folder, one, study, revision, one not in targets) == folder / one.name
        return is_found and all(map(is_in_place, one.needed_in(study)))

    return ([noted[one.name] for one in targets], folder) if all(map(is_in_place, targets)) else None

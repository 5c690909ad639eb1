"""`result.json`: what was found and what made it, with no private row or path. Those go in `inputs.json`."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from mi_emotions.data import inputs
from mi_emotions.errors import InputError
from mi_emotions.files import digest, file_digest
from mi_emotions.framework.experiment import EXPERIMENTS, Experiment
from mi_emotions.framework.settings import File, Rows, marked
from mi_emotions.framework.study import Study
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.aliases import location, public_name
from mi_emotions.models.identity import ModelId

FORMAT_VERSION = 2
RECORD, INPUTS = "result.json", "inputs.json"
PACKAGE = Path(__file__).parent.parent
LIBRARIES = ("mi-emotions", "torch", "transformers", "transformer-lens", "sae-lens", "numpy", "scipy")
Json = dict[str, Any]


class DamagedResult(InputError):
    """A stored result that is not as it was written."""


class StoredFile(BaseModel, frozen=True):
    checksum: str
    text_columns: list[str] = []


class Record(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    experiment: str
    verdicts: dict[str, Verdict]
    figures: Json
    notes: list[str]
    model: ModelId
    dtype: str
    device: str
    prompt_style: str
    versions: dict[str, str]
    code: str
    """A hash of the source that computed it."""
    data: dict[str, str]
    """A hash of each input."""
    settings: Json
    files: dict[str, StoredFile]
    inputs: Json | None = Field(default=None, exclude=True)
    """The settings with the user's own rows and paths, and where the model is."""

    def to_bytes(self) -> bytes:
        plain = from_json(self.model_dump_json())
        return to_json(plain | {"checksum": digest(plain)}, indent=1)


def read_record(path: Path) -> Record:
    """From any release. The inputs beside it are read too, if they are there and unchanged."""
    try:
        given = TypeAdapter(Json).validate_json(path.read_bytes())
        if given["format_version"] == 1:
            return _from_format_1(Record.model_validate(given | {"code": ""}))
        if given["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format {given['format_version']}, from a later release: upgrade mi-emotions.")
        if given.pop("checksum") != digest(given):
            raise DamagedResult(f"{path} is damaged or was edited.")
        record, beside = Record.model_validate(given), path.with_name(INPUTS)
    except (OSError, ValidationError, KeyError, TypeError) as error:
        raise DamagedResult(f"{path} is missing or damaged.") from error
    if INPUTS in record.files and beside.exists() and file_digest(beside) == record.files[INPUTS].checksum:
        return record.model_copy(update={"inputs": from_json(beside.read_bytes())})
    return record


def _from_format_1(old: Record) -> Record:
    """Format 1 had the user's rows and paths in the record itself."""
    model = replace(old.model, name=public_name(old.model.name))
    private = {"inputs": old.settings | {"model": old.model.name}, "settings": shareable(old.settings)}
    return old.model_copy(update={"format_version": FORMAT_VERSION, "model": model, **private})


def settings_for(experiment: Experiment[Any, Any], study: Study) -> Json:
    """All that bear on an experiment, as JSON."""
    used = {"device", "dtype", "seed", *(name for one in experiment.lineage for name in one.uses)}
    settings = study.model_dump(mode="json", include=used)
    if settings.get("ratings"):
        settings["ratings"] = {name: list(rating) for name, rating in study.known_ratings().items()}
    for one in experiment.lineage:
        if one.settings.model_fields:
            settings[one.name] = one.of(study).model_dump(
                mode="json", exclude=None if one is experiment else {*one.local}
            )
    for _, values, key, _ in _marks(settings, File):
        values[key] = location(values[key]) if Path(values[key]).expanduser().exists() else values[key]
    return settings


def _marks(settings: Json, kind: type) -> Iterator[tuple[str, Json, str, Any]]:
    """For each setting with that kind of mark: its section's name and values, its own name, and the mark."""
    sections = [(name, one.settings, settings[name]) for name, one in EXPERIMENTS.items() if name in settings]
    for name, model, values in [("", Study, settings), *sections]:
        yield from ((name, values, key, mark) for key in values if values[key] and (mark := marked(model, key, kind)))


def shareable(settings: Json) -> Json:
    """Rows become their number and hash, and paths their last part."""
    settings = from_json(to_json(settings))
    for _, values, key, _ in _marks(settings, Rows):
        if not isinstance(values[key], str):
            values[key] = {"rows": len(values[key]), "hash": digest(values[key])}
    for _, values, key, mark in _marks(settings, File):
        values[key] = Path(values[key]).name if mark.beside else public_name(values[key])
    return settings


def hashes(settings: Json) -> dict[str, str]:
    found = {
        key: digest(mark.bundled() if values[key] in ("bundled", "wide") else values[key])
        for _, values, key, mark in _marks(settings, Rows)
    }
    files: dict[str, list[Path]] = {}
    for section, values, key, mark in _marks(settings, File):
        path = Path(values[key]).expanduser()
        if mark.beside or path.is_file():
            files.setdefault(section, []).extend(inputs.expand(path))
        elif path.is_dir():
            files.setdefault(section, []).extend(sorted([*path.glob("**/cfg.json"), *path.glob("**/*.safetensors")]))
    return found | {f"{section}_files": file_digest(*paths) for section, paths in files.items()}


@cache
def _source_digest(*paths: Path, drawing: bool) -> str:
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return file_digest(*(file for file in files if drawing or file.name != "report.py"))


def package_version(part: str = "") -> str:
    """A hash of all of our source, or of one package of it."""
    return _source_digest(PACKAGE / part, drawing=True)


def code_version(experiment: Experiment[Any, Any], drawing: bool = False) -> str:
    """A hash of the source that decides an experiment's numbers, or with `drawing` its plots too."""
    shared = [PACKAGE / name for name in ("methods", "models", "sae", *["report"] * drawing)]
    ours = [one.source.parent for one in experiment.lineage if one.is_built_in]
    return digest(
        _source_digest(*shared, *ours, drawing=drawing),
        [_own(one) for one in experiment.lineage if not one.is_built_in],
    )


def _own(experiment: Experiment[Any, Any]) -> str:
    """A researcher's own file, or in a notebook the source of its `run`."""
    return file_digest(experiment.source) if experiment.source.is_file() else inspect.getsource(experiment.code.run)


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The settings that both have, with other values."""
    found = []
    for name in (name for name in first if name in second and first[name] != second[name]):
        is_section = name in (*EXPERIMENTS, "generated")
        found += [f"{name}.{key}" for key in differing(first[name], second[name])] if is_section else [name]
    return found

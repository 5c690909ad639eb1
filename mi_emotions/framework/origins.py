"""What made a result, and whether running a study now would make the same one. This imports no torch."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_origin

from pydantic import BaseModel
from pydantic_core import from_json, to_json, to_jsonable_python

from mi_emotions.data import inputs
from mi_emotions.files import digest, file_digest
from mi_emotions.framework.experiment import EXPERIMENTS, BuiltIn, Experiment
from mi_emotions.framework.settings import FileMark, PrivateMark, RowsMark, marked
from mi_emotions.framework.study import Study
from mi_emotions.models.aliases import location, public_name
from mi_emotions.models.model_id import ModelId
from mi_emotions.source_code import code_digest, library_versions

Json = dict[str, Any]
HOW_IT_RAN = ("device", "dtype", "seed")
"""The settings that every record has, whether or not its experiment read them."""
MODEL_FILES = ("**/cfg.json", "**/*.safetensors", "config.json", "tokenizer*.json", "vocab.*")


class Origin(BaseModel, frozen=True):
    """All that decided a result. It holds nothing private."""

    model: ModelId
    tokenizer: str
    """A hash of the tokenizer and the chat template."""
    versions: dict[str, str]
    code: str
    """A hash of the source and the bundled files that the experiment reaches."""
    settings: Json
    """Those that it read, and those that made the results that it was given."""
    data: dict[str, str]
    """A hash of each input."""
    given: dict[str, "Origin"]
    """What made each result that it was given."""


def code_version(experiment: Experiment[Any, Any]) -> str:
    """A hash of the code and the files that decide an experiment's numbers. Its plots are no part of it."""
    framework = code_digest("mi_emotions.framework.job", "compute")
    if isinstance(experiment.load, BuiltIn):
        return digest(framework, code_digest(f"{experiment.load.package}.run", "run"))

    from mi_emotions.identity import identity  # which imports torch

    return digest(framework, identity(experiment.code.run, experiment.settings, experiment.code.result))


def is_current(
    origin: Origin,
    experiment: Experiment[Any, Any],
    study: Study,
    revision: str,
    as_need: bool = False,
    code_of: Callable[[Experiment[Any, Any]], str | None] = code_version,
) -> bool:
    """Whether the study would make this very result on the model with that revision.

    Only the settings that were read are compared, since a run that finds the same values reads no others. With
    `as_need`, it is wanted for a built-in experiment, on which its `local` settings do not bear.
    """
    if origin.model.revision != revision or origin.model.carried_from:
        return False
    if not library_versions().items() <= origin.versions.items():
        return False
    if not (origin.settings.keys() | origin.given.keys()) <= {*Study.model_fields, *EXPERIMENTS}:
        return False

    settings = settings_of(study, origin.settings)
    ignored = {f"{experiment.name}.{name}" for name in experiment.local if as_need}
    if set(differing(shareable(settings), origin.settings)) - ignored:
        return False

    data = {name: hashed for given in origin.given.values() for name, hashed in given.data.items()}
    if origin.data != data | input_hashes(experiment, study, settings) or origin.code != code_of(experiment):
        return False
    return all(
        is_current(given, EXPERIMENTS[name], study, revision, experiment.is_built_in, code_of)
        for name, given in origin.given.items()
    )


def agrees(origin: Origin, experiment: Experiment[Any, Any], study: Study) -> bool:
    """Whether a result was made with every setting that the user has named, leaving aside how it ran."""
    named = study.model_fields_set & origin.settings.keys() - {*HOW_IT_RAN, "columns"}
    wanted = shareable(settings_of(study, named))
    for section in named & {*EXPERIMENTS, "generated"}:
        keys = getattr(study, section).model_fields_set - {*experiment.local, "carry"}
        wanted[section] = {key: wanted[section][key] for key in keys}
    return not differing(wanted, origin.settings)


def settings_of(study: Study, names: Collection[str]) -> Json:
    """These top-level settings and sections of a study, as JSON with the user's own rows and paths in it."""
    settings = study.model_dump(mode="json", include=set(names) - EXPERIMENTS.keys())
    if settings.get("ratings"):
        settings["ratings"] = {name: list(rating) for name, rating in study.known_ratings().items()}
    for name, experiment in EXPERIMENTS.items():
        if name in names and experiment.settings.model_fields:
            settings[name] = experiment.of(study).model_dump(mode="json")
    for setting in _each(settings):
        if setting.mark(FileMark) and Path(setting.value).expanduser().exists():
            setting.section[setting.name] = location(setting.value)
    return settings


def without_local(settings: Json, experiment: str) -> Json:
    """A result's settings, as those of a built-in experiment's result that is made from it."""
    local = EXPERIMENTS[experiment].local if experiment in EXPERIMENTS else ()
    if not local:
        return settings
    return settings | {experiment: {name: value for name, value in settings[experiment].items() if name not in local}}


class _Setting(NamedTuple):
    """One setting in the JSON of a study."""

    experiment: Experiment[Any, Any] | None
    """That of its section, or None at the top level."""
    section: Json
    name: str

    @property
    def value(self) -> Any:
        return self.section[self.name]

    def mark(self, kind: type) -> Any:
        return marked(self.experiment.settings if self.experiment else Study, self.name, kind)

    @property
    def is_private_text(self) -> bool:
        """Whether it may hold the user's own words or paths."""
        field = (self.experiment.settings if self.experiment else Study).model_fields.get(self.name)
        if field is None or get_origin(field.annotation) is Literal:
            return False
        is_changed = self.value != to_jsonable_python(
            field.get_default(call_default_factory=True), serialize_unknown=True
        )
        if self.experiment is None or self.experiment.is_built_in:
            return is_changed and bool(self.mark(PrivateMark))
        # Nobody has marked a researcher's own settings, so only defaults that are single words count as public.
        as_json = to_json(self.value)
        return b'"' in as_json and (is_changed or bool(re.search(rb"[ /\\]", as_json)))


def _each(settings: Json) -> Iterator[_Setting]:
    """Every setting that has a value."""
    sections = [(one, settings[name]) for name, one in EXPERIMENTS.items() if name in settings]
    for experiment, section in [(None, settings), *sections]:
        yield from (_Setting(experiment, section, name) for name in section if section[name])


def is_withheld(value: Any) -> bool:
    """Whether `shareable` has put a hash in this value's place."""
    return isinstance(value, dict) and "hash" in value and value.keys() <= {"rows", "hash"}


def withheld(settings: Json) -> list[str]:
    """The names of the settings of which a record has only a hash."""
    return [setting.name for setting in _each(settings) if is_withheld(setting.value)]


def shareable(settings: Json) -> Json:
    """A copy in which rows are their number and hash, the user's own words their hash, and paths their last part."""
    settings = from_json(to_json(settings))
    for setting in _each(settings):
        value = setting.value
        if is_withheld(value):
            continue
        if setting.mark(RowsMark) and not isinstance(value, str):
            setting.section[setting.name] = {"rows": len(value), "hash": digest(value)}
        elif file := setting.mark(FileMark):
            setting.section[setting.name] = Path(value).name if file.beside else public_name(value)
        elif setting.is_private_text:
            setting.section[setting.name] = {"hash": digest(value)}
    return settings


def input_hashes(experiment: Experiment[Any, Any], study: Study, settings: Json) -> dict[str, str]:
    """A hash of each table and of each section's files that these settings name."""
    hashes: dict[str, str] = {}
    files: dict[str, list[Path]] = {}
    for setting in _each(settings):
        if rows := setting.mark(RowsMark):
            hashes[setting.name] = digest(rows.bundled() if setting.value in ("bundled", "wide") else setting.value)
        elif (file := setting.mark(FileMark)) and setting.experiment:
            named = inputs.expand(setting.value) if file.beside else _model_files(setting.value)
            files.setdefault(setting.experiment.name, []).extend(named)
    hashes |= {f"{section}_files": file_digest(*paths) for section, paths in files.items() if paths}
    if not experiment.is_built_in:
        from mi_emotions.identity import identity  # which imports torch

        # A researcher's code can read a study in ways that are not noted, such as from another thread.
        hashes["study"] = identity(study, experiment.of(study))
    return hashes


def _model_files(name: str) -> list[Path]:
    """The files of the SAE or classifier that a setting names, as `folder` or `folder:label`. A hub id has none."""
    for folder in (Path(name).expanduser(), Path(name.rpartition(":")[0] or name).expanduser()):
        if folder.is_dir():
            return sorted(file for pattern in MODEL_FILES for file in folder.glob(pattern))
    return []


def files_digest(name: str) -> str | None:
    """The hash by which a record knows the SAE or classifier in this folder."""
    files = _model_files(name)
    return file_digest(*files) if files else None


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The settings that both have, with other values."""
    found = []
    for name in first:
        if name not in second or first[name] == second[name]:
            continue
        if name in (*EXPERIMENTS, "generated") and isinstance(first[name], Mapping):
            found += [f"{name}.{key}" for key, value in first[name].items() if second[name].get(key, value) != value]
        else:
            found.append(name)
    return found

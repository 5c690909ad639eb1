"""What made a result, and whether running a `Study` now would make the same one. This imports no torch."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_origin

from pydantic import BaseModel
from pydantic_core import from_json, to_json, to_jsonable_python

from mi_emotions.data import inputs
from mi_emotions.files import digest, file_digest
from mi_emotions.framework.experiment import EXPERIMENTS, BuiltIn, Experiment
from mi_emotions.framework.settings import FileMark, Mark, PrivateMark, RowsMark, Settings, marked
from mi_emotions.framework.study import Study, is_section
from mi_emotions.models.aliases import location, public_name
from mi_emotions.models.model_id import ModelId
from mi_emotions.source_code import code_digest, library_versions

Json = dict[str, Any]
HOW_IT_RAN = ("device", "dtype", "seed")
"""The settings that every record has, whether or not its experiment read them."""
MODEL_FILES = ("**/cfg.json", "**/*.safetensors", "config.json", "tokenizer*.json", "vocab.*")
"""The patterns of the files that make up an SAE or a classifier in a folder."""


class Origin(BaseModel, frozen=True):
    """All that decided a result. It holds nothing private."""

    model: ModelId
    tokenizer: str
    """A hash of the tokenizer and the chat template."""
    versions: dict[str, str]
    code: str
    """A hash of the source and the bundled files that the experiment reaches."""
    settings: Json
    """The settings that the experiment read, and those that made the results that it was given."""
    data: dict[str, str]
    """A hash of each input."""
    given: dict[str, "Origin"]
    """What made each result that it was given."""


def code_version(experiment: Experiment[Any, Any]) -> str:
    """Return a hash of the code and the files that decide an experiment's numbers. Its plots are no part of it."""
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
    """Whether the `Study` would make this very result on the model with that revision.

    Only the settings that were read are compared, since a run that finds the same values reads no others. With
    `as_need`, it is wanted for a built-in experiment, on which its `local` settings do not bear. `code_of` gives
    the present `code_version` of an experiment.
    """
    if origin.model.revision != revision or origin.model.carried_from:
        return False
    has_same_libraries = library_versions().items() <= origin.versions.items()
    if not has_same_libraries:
        return False
    recorded_names = origin.settings.keys() | origin.given.keys()
    known_names = {*Study.model_fields, *EXPERIMENTS}
    if not recorded_names <= known_names:
        return False

    settings = settings_of(study, origin.settings)
    changed = set(differing(shareable(settings), origin.settings))
    if as_need:
        changed -= {f"{experiment.name}.{name}" for name in experiment.local}
    if changed:
        return False

    inherited_data: dict[str, str] = {}
    for given_origin in origin.given.values():
        inherited_data |= given_origin.data
    if origin.data != inherited_data | input_hashes(experiment, study, settings):
        return False
    if origin.code != code_of(experiment):
        return False
    return all(
        is_current(given_origin, EXPERIMENTS[name], study, revision, as_need=experiment.is_built_in, code_of=code_of)
        for name, given_origin in origin.given.items()
    )


def agrees(origin: Origin, experiment: Experiment[Any, Any], study: Study) -> bool:
    """Whether a result was made with every setting that the user has named, leaving aside how it ran."""
    comparable_names = origin.settings.keys() - {*HOW_IT_RAN, "columns"}
    names = study.model_fields_set & comparable_names
    wanted = shareable(settings_of(study, names))
    for section in filter(is_section, names):
        keys = getattr(study, section).model_fields_set - {*experiment.local, "carry"}
        wanted[section] = {key: wanted[section][key] for key in keys}
    return not differing(wanted, origin.settings)


def settings_of(study: Study, names: Collection[str]) -> Json:
    """Return these top-level settings and sections of a `Study`, as JSON with the user's own rows and paths in it."""
    top_level_names = set(names) - EXPERIMENTS.keys()
    settings = study.model_dump(mode="json", include=top_level_names)
    if settings.get("ratings"):
        settings["ratings"] = {name: list(rating) for name, rating in study.known_ratings().items()}
    for name, experiment in EXPERIMENTS.items():
        if name in names and experiment.settings.model_fields:
            settings[name] = experiment.of(study).model_dump(mode="json")
    for setting in _each_setting(settings):
        if setting.mark(FileMark) and Path(setting.value).expanduser().exists():
            setting.section[setting.name] = location(setting.value)
    return settings


def without_local(settings: Json, experiment: str) -> Json:
    """Return a result's settings without its experiment's `local` ones, as a built-in experiment inherits them."""
    local = EXPERIMENTS[experiment].local if experiment in EXPERIMENTS else ()
    if not local:
        return settings
    section = {name: value for name, value in settings[experiment].items() if name not in local}
    return settings | {experiment: section}


class _Setting(NamedTuple):
    """One setting in the JSON of a `Study`."""

    experiment: Experiment[Any, Any] | None
    """The experiment in whose section it lies, or None at the top level."""
    section: Json
    """The dict that holds it."""
    name: str

    @property
    def value(self) -> Any:
        return self.section[self.name]

    @property
    def declared_by(self) -> type[Settings]:
        """The class of which it is a field."""
        return self.experiment.settings if self.experiment else Study

    def mark(self, kind: type[Mark]) -> Mark | None:
        return marked(self.declared_by, self.name, kind)

    @property
    def is_private_text(self) -> bool:
        """Whether it may hold the user's own words or paths."""
        field = self.declared_by.model_fields.get(self.name)
        if field is None or get_origin(field.annotation) is Literal:
            return False
        default = to_jsonable_python(field.get_default(call_default_factory=True), serialize_unknown=True)
        is_changed = self.value != default
        if self.experiment is None or self.experiment.is_built_in:
            return is_changed and self.mark(PrivateMark) is not None

        # Nobody has marked a researcher's own settings, so only defaults that are single words count as public.
        as_json = to_json(self.value)
        has_text = b'"' in as_json
        has_space_or_slash = re.search(rb"[ /\\]", as_json) is not None
        return has_text and (is_changed or has_space_or_slash)


def _each_setting(settings: Json) -> Iterator[_Setting]:
    """Yield every setting that is not None, zero, false or empty: first the top-level ones, then each experiment's."""
    sections = [(experiment, settings[name]) for name, experiment in EXPERIMENTS.items() if name in settings]
    for experiment, section in [(None, settings), *sections]:
        for name in section:
            if section[name]:
                yield _Setting(experiment, section, name)


def is_withheld(value: Any) -> bool:
    """Whether `shareable` has put a hash in this value's place."""
    return isinstance(value, dict) and "hash" in value and value.keys() <= {"rows", "hash"}


def withheld(settings: Json) -> list[str]:
    """Return the names of the settings of which a record has only a hash."""
    return [setting.name for setting in _each_setting(settings) if is_withheld(setting.value)]


def shareable(settings: Json) -> Json:
    """Return a copy of the settings that holds nothing private.

    Rows become their number and hash, the user's own words their hash, and paths their last part.
    """
    settings = from_json(to_json(settings))
    for setting in _each_setting(settings):
        value = setting.value
        if is_withheld(value):
            continue
        file_mark = setting.mark(FileMark)
        if setting.mark(RowsMark) and not isinstance(value, str):
            setting.section[setting.name] = {"rows": len(value), "hash": digest(value)}
        elif file_mark:
            setting.section[setting.name] = Path(value).name if file_mark.beside else public_name(value)
        elif setting.is_private_text:
            setting.section[setting.name] = {"hash": digest(value)}
    return settings


def input_hashes(experiment: Experiment[Any, Any], study: Study, settings: Json) -> dict[str, str]:
    """Return a hash of each table that these settings name, and one of all the files that each section names."""
    hashes: dict[str, str] = {}
    files_by_section: dict[str, list[Path]] = {}
    for setting in _each_setting(settings):
        rows_mark = setting.mark(RowsMark)
        file_mark = setting.mark(FileMark)
        if rows_mark:
            rows = rows_mark.bundled() if setting.value in ("bundled", "wide") else setting.value
            hashes[setting.name] = digest(rows)
        elif file_mark and setting.experiment:
            files = inputs.expand(setting.value) if file_mark.beside else _model_files(setting.value)
            files_by_section.setdefault(setting.experiment.name, []).extend(files)

    for section, files in files_by_section.items():
        if files:
            hashes[f"{section}_files"] = file_digest(*files)

    if not experiment.is_built_in:
        from mi_emotions.identity import identity  # which imports torch

        # A researcher's code can read a `Study` in ways that are not noted, such as from another thread.
        hashes["study"] = identity(study, experiment.of(study))
    return hashes


def _model_files(name: str) -> list[Path]:
    """Return the files of the SAE or classifier that is named as `folder` or `folder:label`. A hub id has none."""
    before_label, _, _ = name.rpartition(":")
    without_label = before_label if before_label else name
    for folder in (Path(name).expanduser(), Path(without_label).expanduser()):
        if folder.is_dir():
            return sorted(file for pattern in MODEL_FILES for file in folder.glob(pattern))
    return []


def files_digest(name: str) -> str | None:
    """Return the hash by which a record knows the SAE or classifier in this folder, or None if there is none."""
    files = _model_files(name)
    return file_digest(*files) if files else None


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the names of the settings that both have, with different values. One in a section is named as `sae.k`."""
    names = []
    for name in first:
        if name not in second or first[name] == second[name]:
            continue
        if is_section(name) and isinstance(first[name], Mapping):
            for key, value in first[name].items():
                if second[name].get(key, value) != value:
                    names.append(f"{name}.{key}")
        else:
            names.append(name)
    return names

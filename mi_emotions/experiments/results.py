"""What every experiment returns, and how it is written to a folder and read back."""

import logging
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from mi_emotions.data import builtin
from mi_emotions.data.export import from_csv, to_csv
from mi_emotions.errors import InputError
from mi_emotions.experiments.settings import Study
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.aliases import without_home
from mi_emotions.models.directions import ModelId
from mi_emotions.models.hardware import dtype_name
from mi_emotions.models.model import Model
from mi_emotions.store import digest, file_digest, write_atomically

FORMAT_VERSION = 1
LIBRARIES = ("mi-emotions", "torch", "transformers", "transformer-lens", "sae-lens", "numpy", "scipy")

STORIES = ("stories", "emotions", "generated")
PLANE = (*STORIES, "ratings", "circumplex")
CONTRAST = ("triples", "system_prompt", "anchors")
SETTINGS_OF = {
    "circumplex": PLANE,
    "flip": CONTRAST,
    "patching": (*CONTRAST, "patching"),
    "sae": (*STORIES, "sae"),
    "features": (*PLANE, "sae", "features"),
    "steering": (*PLANE, *CONTRAST, "neutral_prompts", "steering"),
}

log = logging.getLogger(__name__)


class StoredFile(BaseModel, frozen=True):
    checksum: str
    text_columns: list[str] = []


class Record(BaseModel, frozen=True):
    """`result.json`."""

    format_version: int = FORMAT_VERSION
    experiment: str
    verdicts: dict[str, Verdict]
    figures: dict[str, Any]
    notes: list[str]
    model: ModelId
    dtype: str
    device: str
    prompt_style: str
    versions: dict[str, str]
    data: dict[str, str]
    """A hash of each input."""
    settings: dict[str, Any]
    files: dict[str, StoredFile] = {}


def recorded_settings(experiment: str, study: Study) -> dict[str, Any]:
    """The settings that bear on an experiment, with no path under the user's home."""
    settings = study.model_dump(mode="json", include={"device", "dtype", "seed", *SETTINGS_OF[experiment]})
    if settings.get("ratings"):
        settings["ratings"] = {name: list(rating) for name, rating in study.known_ratings().items()}
    for section, key in (
        ("sae", "extra_text"),
        ("features", "sae"),
        ("steering", "valence_scorer"),
        ("steering", "arousal_scorer"),
    ):
        if settings.get(section, {}).get(key):
            settings[section][key] = without_home(settings[section][key])
    return settings


def data_hashes(experiment: str, study: Study) -> dict[str, str]:
    used = SETTINGS_OF[experiment]
    hashes = {}
    if "stories" in used:
        bundled = study.stories == "bundled"
        hashes["stories"] = digest(builtin.stories() + builtin.sentences() if bundled else study.stories)
    if experiment == "circumplex" and study.uses_rated_texts():
        hashes["rated_texts"] = digest(builtin.rated_texts())
    if "triples" in used:
        hashes["triples"] = digest(study.triple_rows())
    if "steering" in used:
        hashes["prompts"] = digest(study.neutral_texts(), study.story_prompts())
    for name, path in (("sae", study.sae.extra_text), ("features", study.features.sae)):
        if name in used and path and (found := Path(path).expanduser()).exists():
            files = [found] if found.is_file() else [*found.glob("**/cfg.json"), *found.glob("**/*.safetensors")]
            hashes[f"{name}_files"] = file_digest(*sorted(files))
    return hashes


def make_record(
    experiment: str,
    model: Model,
    study: Study,
    figures: Mapping[str, Any],
    verdicts: Mapping[str, Verdict],
    notes: list[str],
) -> Record:
    if model.is_altered:
        notes = [*notes, "The model was steered or had hooks of its own during this run."]
    return Record(
        experiment=experiment,
        verdicts=dict(verdicts),
        figures=from_json(to_json(figures, inf_nan_mode="null")),
        notes=notes,
        model=model.id,
        dtype=dtype_name(model.dtype),
        device=model.device.type,
        prompt_style=model.chat.style,
        versions={name: version(name) for name in LIBRARIES},
        data=data_hashes(experiment, study),
        settings=recorded_settings(experiment, study) | {"dtype": model.asked_dtype},
    )


class DamagedResult(InputError):
    """A stored result that is not as it was written."""


def read_record(path: Path) -> Record:
    try:
        given = TypeAdapter(dict[str, Any]).validate_json(path.read_bytes())
        if given.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(f"{path} has format {given['format_version']}, from a later release: upgrade mi-emotions.")
        return Record.model_validate(given)
    except (OSError, ValidationError) as error:
        raise DamagedResult(f"{path} is missing or damaged.") from error


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Each `DataFrame` field of a subclass is stored as the CSV file of its name."""

    experiment: ClassVar[str]
    record: Record

    @property
    def verdicts(self) -> dict[str, Verdict]:
        return self.record.verdicts

    @property
    def figures(self) -> dict[str, Any]:
        return self.record.figures

    def findings(self) -> list[str | Verdict]:
        """What was found, in the order in which it is told."""
        return list(self.verdicts.values())

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.findings()), *self.record.notes])

    def _repr_html_(self) -> str:
        from mi_emotions.report.page import notebook_html

        return notebook_html(self)

    def _other_files(self) -> dict[str, bytes]:
        return {}

    @classmethod
    def _other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        return {}

    def save(self, folder: str | Path) -> Path | None:
        """Write the whole folder or nothing. Whatever was there moves aside, to the place that is returned."""
        folder = Path(folder)
        is_ours = folder.name == self.experiment or (folder / "result.json").exists()
        if not is_ours and folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} holds other files. Save a result to a folder of its own.")
        tables = {
            f"{f.name}.csv": table for f in fields(self) if isinstance(table := getattr(self, f.name), pd.DataFrame)
        }
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
            files = {}
            contents = {name: to_csv(table) for name, table in tables.items()} | self._other_files()
            for name, content in contents.items():
                path = Path(scratch, "new", name)
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, content)
                columns = tables[name].items() if name in tables else ()
                texts = [str(column) for column, cells in columns if not pd.api.types.is_numeric_dtype(cells)]
                files[name] = StoredFile(checksum=file_digest(path), text_columns=texts)
            record = self.record.model_copy(update={"files": files})
            write_atomically(Path(scratch, "new", "result.json"), record.model_dump_json(indent=1).encode())
            aside = _move_aside(folder) if folder.exists() else None
            Path(scratch, "new").replace(folder)
        return aside

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        folder = Path(folder)
        record = read_record(folder / "result.json")
        for name, stored in record.files.items():
            is_intact = (folder / name).is_file() and file_digest(folder / name) == stored.checksum
            if not is_intact and not name.endswith(".md"):  # a model card is there to be edited
                raise DamagedResult(f"{folder / name} is missing or damaged.")
        tables = {
            field.name: from_csv(folder / name, record.files[name].text_columns)
            for field in fields(cls)
            if (name := f"{field.name}.csv") in record.files
        }
        return cls(record, **tables, **cls._other_fields(folder, record))


def _move_aside(folder: Path) -> Path:
    stamp = f"{folder.name}-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    places = (folder.parent / "earlier" / (f"{stamp}-{n}" if n else stamp) for n in count())
    aside = next(place for place in places if not place.exists())
    aside.parent.mkdir(exist_ok=True)
    return Path(shutil.move(folder, aside))

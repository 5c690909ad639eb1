"""`result.json`: what was found and what made it, with no private text or path. Those go in `inputs.json`."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from mi_emotions.errors import InputError
from mi_emotions.files import digest, file_digest
from mi_emotions.framework.migration import migrated_fields
from mi_emotions.framework.origins import Json, Origin
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.model_id import ModelId
from mi_emotions.source_code import library_versions

FORMAT_VERSION = 3
RECORD = "result.json"
INPUTS = "inputs.json"


class DamagedResult(InputError):
    """A stored result that is not as it was written."""


class TableLabels(BaseModel, frozen=True):
    """What a CSV file cannot say of a table's rows and columns."""

    index: list[Any]
    """The names of the levels of its index, which the file has as its first columns."""
    columns: list[Any]
    column_levels: list[Any]
    is_series: bool


class StoredFile(BaseModel, frozen=True):
    """What a record says of one of its result's files."""

    checksum: str
    text_columns: list[str] = []
    """The columns of a table that are read back as text, even where they look like numbers."""
    labels: TableLabels | None = None
    """The labels of a Series, or of a table whose rows are not just numbered or whose columns are not just named."""


class Record(BaseModel, frozen=True):
    """What a result found, what made it, and which files it has. `Origin` describes the fields that they share."""

    format_version: int = FORMAT_VERSION
    experiment: str
    verdicts: dict[str, Verdict]
    figures: Json
    """The result's `Numbers`, as JSON."""
    notes: list[str]
    model: ModelId
    dtype: str
    device: str
    prompt_style: str
    tokenizer: str = ""
    versions: dict[str, str]
    code: str
    data: dict[str, str]
    settings: Json
    given: dict[str, Origin] = {}
    files: dict[str, StoredFile]
    """The result's other files, by their paths within its folder. It is empty until the result is stored."""
    inputs: Json | None = Field(default=None, exclude=True)
    """The settings with the user's own rows and paths, and where the model is."""

    @property
    def origin(self) -> Origin:
        """The fields that say what made it."""
        return Origin(**{name: getattr(self, name) for name in Origin.model_fields})

    def to_bytes(self) -> bytes:
        """Return the content of `result.json`, which ends with a checksum of the rest."""
        plain = from_json(self.model_dump_json())
        return to_json(plain | {"checksum": digest(plain)}, indent=1)


def installed_versions() -> dict[str, str]:
    return {"mi-emotions": version("mi-emotions")} | library_versions()


def read_record(path: Path) -> Record:
    """Read a `result.json` of this release or an earlier one, and return it in today's format.

    The inputs beside it are read too, if they are there and unchanged.
    """
    record = _read_as_written(path)
    inputs_path = path.with_name(INPUTS)
    has_inputs = INPUTS in record.files and inputs_path.exists()
    if has_inputs and file_digest(inputs_path) == record.files[INPUTS].checksum:
        record = record.model_copy(update={"inputs": from_json(inputs_path.read_bytes())})
    if record.format_version < FORMAT_VERSION:
        record = record.model_copy(update=migrated_fields(record) | {"format_version": FORMAT_VERSION})
    return record


def _read_as_written(path: Path) -> Record:
    """Read a `result.json` in the format that it has. A damaged one is refused, and so is one of a later release."""
    try:
        stored = TypeAdapter(Json).validate_json(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {stored['format_version']}, from a later release: upgrade mi-emotions."
            )
        if stored["format_version"] == 1:  # which has no checksum, and no hash of the code
            stored["code"] = ""
        else:
            checksum = stored.pop("checksum")
            if checksum != digest(stored):
                raise DamagedResult(f"{path} is damaged or was edited.")
        return Record.model_validate(stored)
    except (OSError, ValidationError, KeyError, TypeError) as error:
        raise DamagedResult(f"{path} is missing or damaged.") from error

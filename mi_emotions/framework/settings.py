"""The kinds of value that a setting can have. This imports no torch, so that `--help` stays quick."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from inspect import Parameter, cleandoc, signature
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationInfo

from mi_emotions.data import inputs
from mi_emotions.errors import InputError, expect

MAX_PROMPTS = 10_000
KEYWORDS = ("bundled", "wide", "generated")
Function = TypeVar("Function", bound=Callable[..., Any])


class Settings(BaseModel):
    """An experiment's own settings. The docstring under a field is its help, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


@dataclass(frozen=True)
class RowsMark:
    """Marks a setting that holds a user's rows. A record shows only their number and hash."""

    bundled: Callable[[], Any] = list


@dataclass(frozen=True)
class FileMark:
    """Marks a setting that may name a file or folder. A record shows only its last part and a hash of its content."""

    beside: bool = False
    """Whether a study file's value is relative to that file, and not to where the command runs."""


class PrivateMark:
    """Marks a setting that may hold the user's own words. Unless it has its default, a record shows only its hash."""


class LayerMark:
    """Marks a setting that is a layer of the model, so that a wrong one is refused before any work."""


def marked(settings: type[BaseModel], name: str, kind: type) -> Any:
    """The mark of that kind on a setting, or None."""
    field = settings.model_fields.get(name)
    return next((mark for mark in (field.metadata if field else ()) if isinstance(mark, kind)), None)


def files_named(value: Any, info: ValidationInfo) -> list[Path] | None:
    """The files that a path or a list of paths stands for. They are noted, so that no output overwrites one."""
    listed = list(value) if isinstance(value, list | tuple) else [value]
    if not listed or not all(isinstance(item, str | PathLike) for item in listed):
        return None
    files = inputs.expand(listed)
    (info.context or {}).get("files", []).extend(files)
    return files


def table(read: Callable[..., Any], convert: Callable[..., Any], texts: bool = False) -> BeforeValidator:
    """Accept a keyword, paths, a DataFrame or rows. With `texts`, a list of strings is rows, not paths."""

    def load(value: Any, info: ValidationInfo) -> Any:
        columns = info.data.get("columns") or (info.context or {}).get("columns")
        if isinstance(value, str) and value in KEYWORDS:
            return value
        is_texts = texts and isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
        if not is_texts and (files := files_named(value, info)):
            return read(files, columns)
        given = expect(value, Iterable, str(info.field_name), "a path, a DataFrame or a list of rows")
        rows = list(given.to_dict("records") if hasattr(given, "columns") else given)
        if rows and all(isinstance(row, inputs.Story | inputs.Triple) for row in rows):
            return convert(map(vars, rows), None)
        return convert(rows, columns)

    return BeforeValidator(load)


def _read_prompts(files: list[Path], columns: Mapping[str, str] | None) -> list[str]:
    return _prompts((row.text for row in inputs.iter_texts(files, (), columns) if row.text), None)


def _prompts(rows: Iterable[Any], columns: Mapping[str, str] | None) -> list[str]:
    column = (columns or {}).get("text")
    kept = [
        row.get(column, row.get("text")) if isinstance(row, Mapping) else row for row in islice(rows, MAX_PROMPTS + 1)
    ]
    if not 0 < len(kept) <= MAX_PROMPTS:
        raise InputError(f"Give from 1 to {MAX_PROMPTS:,} prompts.")
    return kept  # pyright: ignore[reportReturnType]


def _split(value: Any) -> Any:
    return [word for word in value.split(",") if word.strip()] if isinstance(value, str) else value


COMMAS = BeforeValidator(_split)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, to_lower=True)]
WordList = Annotated[list[Text], COMMAS, Field(min_length=1)]
Prompts = Annotated[Literal["bundled"] | list[Text], table(_read_prompts, _prompts, texts=True)]
AnyLayer = Annotated[Annotated[int, Field(ge=0)] | None, LayerMark()]
_PATH = BeforeValidator(lambda value: str(value) if isinstance(value, PathLike) else value)
Location = Annotated[str, _PATH]
AnyLocation = Annotated[str | None, _PATH]


def middle_layer(chosen: int | None, n_layers: int) -> int:
    """The circumplex study's layer, unless another was chosen."""
    return chosen if chosen is not None else 13 if n_layers > 13 else n_layers // 2


def with_keywords(settings: type[Settings]) -> Callable[[Function], Function]:
    """Show each of these settings in a function's signature and docstring, as a notebook's help gives them.

    The function itself takes them as `**settings`.
    """

    def describe(function: Function) -> Function:
        *named, others = signature(function).parameters.values()
        fields = {
            name: field for name, field in settings.model_fields.items() if name not in signature(function).parameters
        }
        keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=field.default) for name, field in fields.items()]
        vars(function)["__signature__"] = signature(function).replace(parameters=[*named, *keywords, others])
        lines = [f"    {name}: {' '.join(str(field.description).split())}" for name, field in fields.items()]
        function.__doc__ = "\n".join([cleandoc(function.__doc__ or ""), "", "Settings:", *lines])
        return function

    return describe

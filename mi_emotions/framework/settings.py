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
"""The words that a table's setting can have in place of a path."""
CIRCUMPLEX_STUDY_LAYER = 13
"""The layer at which the circumplex study reads the residual stream."""

Function = TypeVar("Function", bound=Callable[..., Any])
Mark = TypeVar("Mark")


class Settings(BaseModel):
    """An experiment's own settings. The docstring under a field is its help, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


@dataclass(frozen=True)
class RowsMark:
    """Marks a setting that holds a user's rows. A record shows only their number and hash."""

    bundled: Callable[[], Any] = list
    """The function that returns the rows for which the keywords `bundled` and `wide` stand."""


@dataclass(frozen=True)
class FileMark:
    """Marks a setting that may name a file or folder. A record shows only its last part and a hash of its content."""

    beside: bool = False
    """Whether a study file's value is relative to that file, and not to where the command runs."""


class PrivateMark:
    """Marks a setting that may hold the user's own words. Unless it has its default, a record shows only its hash."""


class LayerMark:
    """Marks a setting that is a layer of the model, so that a wrong one is refused before any work."""


def marked(settings: type[BaseModel], name: str, kind: type[Mark]) -> Mark | None:
    """Return the mark of that kind on a setting, or None if it has none or there is no such setting."""
    field = settings.model_fields.get(name)
    if field is None:
        return None
    for mark in field.metadata:
        if isinstance(mark, kind):
            return mark
    return None


def files_named(value: Any, info: ValidationInfo) -> list[Path] | None:
    """Return the files that a path or a list of paths stands for, or None if the value is something else.

    They are noted in the validation's context, so that no output overwrites one.
    """
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, str | PathLike) for item in items):
        return None
    files = inputs.expand(items)
    context = info.context or {}
    if "files" in context:
        context["files"].extend(files)
    return files


def table(read: Callable[..., Any], convert: Callable[..., Any], texts: bool = False) -> BeforeValidator:
    """Return a validator for a setting that takes one of `KEYWORDS`, paths, a DataFrame or rows.

    Args:
        read: Takes files and the user's column names, and returns the setting's rows.
        convert: Does the same for rows that are in memory.
        texts: Whether a list of strings is the rows themselves, and not paths.
    """

    def load(value: Any, info: ValidationInfo) -> Any:
        columns = _column_names(info)
        if isinstance(value, str) and value in KEYWORDS:
            return value

        is_texts = texts and isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
        files = None if is_texts else files_named(value, info)
        if files:
            return read(files, columns)

        iterable = expect(value, Iterable, str(info.field_name), "a path, a DataFrame or a list of rows")
        is_data_frame = hasattr(iterable, "columns")
        rows = list(iterable.to_dict("records") if is_data_frame else iterable)
        if rows and all(isinstance(row, inputs.Story | inputs.Triple) for row in rows):
            return convert(map(vars, rows), None)  # these have our own column names already
        return convert(rows, columns)

    return BeforeValidator(load)


def _column_names(info: ValidationInfo) -> Mapping[str, str] | None:
    """Return the user's `columns`. A `Study` has them as a field, and hands them to its sections in the context."""
    columns = info.data.get("columns")
    if columns:
        return columns
    context = info.context or {}
    return context.get("columns")


def _read_prompts(files: list[Path], columns: Mapping[str, str] | None) -> list[str]:
    texts = (row.text for row in inputs.iter_texts(files, (), columns) if row.text)
    return _prompts(texts, None)


def _prompts(rows: Iterable[Any], columns: Mapping[str, str] | None) -> list[str]:
    """Return the text of each row, which is a text or a dict. Reading stops as soon as there are too many."""
    text_column = columns.get("text") if columns else None
    prompts: list[Any] = []
    for row in islice(rows, MAX_PROMPTS + 1):
        if isinstance(row, Mapping):
            prompts.append(row.get(text_column, row.get("text")))
        else:
            prompts.append(row)
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise InputError(f"Give from 1 to {MAX_PROMPTS:,} prompts.")
    return prompts


def _split_at_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [word for word in value.split(",") if word.strip()]
    return value


def _as_label(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


COMMAS = BeforeValidator(_split_at_commas)
"""Lets a list be given as one text with commas, as on the command line."""
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, to_lower=True)]
Role = Annotated[Literal["user", "assistant", "reasoning", "tool_call", "tool"], BeforeValidator(_as_label)]
WordList = Annotated[list[Text], COMMAS, Field(min_length=1)]
Prompts = Annotated[Literal["bundled"] | list[Text], table(_read_prompts, _prompts, texts=True)]
AnyLayer = Annotated[Annotated[int, Field(ge=0)] | None, LayerMark()]
_PATH = BeforeValidator(lambda value: str(value) if isinstance(value, PathLike) else value)
Location = Annotated[str, _PATH]
AnyLocation = Annotated[str | None, _PATH]


def study_layer_of(chosen: int | None, n_layers: int) -> int:
    """Return the chosen layer. The default is the circumplex study's, or the middle one of a model that lacks it."""
    if chosen is not None:
        return chosen
    if n_layers > CIRCUMPLEX_STUDY_LAYER:
        return CIRCUMPLEX_STUDY_LAYER
    return n_layers // 2


def require_known(settings: Mapping[str, Any], keywords: type) -> None:
    """Refuse any setting that is not among the `keywords` of a function which takes no `Study`."""
    known = keywords.__annotations__
    for name in settings:
        if name not in known:
            raise InputError(f"There is no setting {name!r} here: choose among {', '.join(known)}.")


def with_keywords(settings: type[Settings]) -> Callable[[Function], Function]:
    """Show each of these settings in a function's signature and docstring, as a notebook's help gives them.

    The function itself takes them as `**settings`.
    """

    def describe(function: Function) -> Function:
        original = signature(function)
        *named_parameters, var_keyword = original.parameters.values()
        fields = {name: field for name, field in settings.model_fields.items() if name not in original.parameters}
        keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=field.default) for name, field in fields.items()]
        vars(function)["__signature__"] = original.replace(parameters=[*named_parameters, *keywords, var_keyword])

        lines = [cleandoc(function.__doc__ or ""), "", "Settings:"]
        for name, field in fields.items():
            help_on_one_line = " ".join(str(field.description).split())
            lines.append(f"    {name}: {help_on_one_line}")
        function.__doc__ = "\n".join(lines)
        return function

    return describe

"""Find a field of a record by its name or its dotted path, in any letter case."""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from mi_emotions.data.cells import fold

KEPT_DEPTH = 3
"""A user's own fields are kept down to this depth, under dotted names."""


def keys_among(record: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Return the record's own spelling of each of these lower-case names that it has, in the order of the names."""
    spellings = {fold(str(key)): key for key in record}
    return [spellings[name] for name in names if name in spellings]


def value_at(record: Any, path: str) -> Any:
    """Return the value of a field, such as `request.messages` or `content.parts.0`, or None if there is none."""
    if not path:
        return None
    if isinstance(record, Mapping):
        keys = [path] if path in record else keys_among(record, [fold(path)])
        if keys:
            return record[keys[0]]
    if isinstance(record, list) and path.isdecimal():
        return record[int(path)] if int(path) < len(record) else None
    outer, dot, inner = path.partition(".")
    return value_at(value_at(record, outer), inner) if dot else None


def first_value(record: Mapping[str, Any], names: Iterable[str]) -> Any:
    """Return the value of the first of these fields that is filled, or else of one that is empty, or else None."""
    return value_at(record, first_key(record, names))


def first_key(record: Mapping[str, Any], names: Iterable[str]) -> str:
    """Return the first of these fields that is filled, or else the first that is not null, or else nothing."""
    keys = [key for key in keys_among(record, names) if record[key] is not None]
    filled = [key for key in keys if record[key] not in ("", [], {})]
    return next(iter([*filled, *keys]), "")


def decoded(value: Any) -> Any:
    """Return what a text holds if it is JSON. Any other value is returned as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def plain_fields(record: Mapping[str, Any], leaving: Collection[str] = (), depth: int = KEPT_DEPTH) -> dict[str, str]:
    """Return a record's texts and numbers as cells, except those under the names or paths in `leaving`."""
    left = set(map(fold, leaving))
    cells: dict[str, str] = {}
    for key, value in record.items():
        name = str(key)
        if fold(name) in left:
            continue
        if isinstance(value, str | int | float):
            cells[name] = str(value)
        elif isinstance(value, Mapping) and depth > 1:
            nested = {f"{name}.{inner}": item for inner, item in value.items()}
            cells |= plain_fields(nested, leaving, depth - 1)
    return cells


def listed_fields(record: Mapping[str, Any]) -> str:
    """Return the names of a record's fields, for an error."""
    lists = [key for key, value in record.items() if value is None or isinstance(value, list)]
    return ", ".join(repr(name) for name in [*plain_fields(record), *lists][:30])

"""The one reader of users' tables, from files of any format or from rows in memory."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mi_emotions.data import formats, grids
from mi_emotions.data.cells import fold
from mi_emotions.data.layout import Row, Schema, TableLayout
from mi_emotions.data.sources import Sources, expand, short_names
from mi_emotions.errors import InputError

_LISTED_DEPTH = 3  # an error about a missing column lists the fields that are nested up to this deep


def read_tables(sources: Sources, schema: Schema) -> Iterator[Row]:
    """Yield the rows of all the files, which share the schema's limit on rows."""
    paths = expand(sources)
    names = short_names(paths)
    tables = ((name, _read_file(path, name, schema)) for path, name in zip(paths, names, strict=True))
    yield from _check_row_counts(tables, schema)


def read_records(source: str, records: Iterable[Any], schema: Schema) -> Iterator[Row]:
    """Return the rows of dicts in memory. Errors call them `source`, where they would name a file."""
    rows = _record_rows(source, "", enumerate(records, 1), schema)
    return _check_row_counts([(source, rows)], schema)


def _read_file(path: Path, file: str, schema: Schema) -> Iterator[Row]:
    """Return the rows of one file, in the format that its ending names. Errors call it `file`."""
    match path.suffix.lower():
        case ".xls" | ".xlsb" | ".ods" | ".numbers" | ".gz" | ".zip":
            raise InputError(f"{file} is in a format that is not read; save it as .csv, .jsonl, .parquet or .xlsx.")
        case ".eval":
            raise InputError(f"{file} is a packed log of Inspect's; unpack it with `inspect log convert --to json`.")
        case ending if ending in formats.JSON_ENDINGS:
            return _record_rows(file, path.stem, formats.json_records(path), schema)
        case ".parquet":
            return _record_rows(file, path.stem, formats.parquet(path, schema.max_rows), schema)
        case ".xlsx" | ".xlsm":
            return grids.read_workbook(path, file, schema)
        case _:
            return grids.read_text(path, file, schema)


def _check_row_counts(tables: Iterable[tuple[str, Iterator[Row]]], schema: Schema) -> Iterator[Row]:
    """Yield the rows of each named table in turn. Refuse an empty table, and too many rows in all."""
    total = 0
    for file, rows in tables:
        in_earlier_files = total
        for row in rows:
            total += 1
            if total > schema.max_rows:
                others = ", with the files before it," if in_earlier_files else ""
                raise InputError(f"{file}{others} has over {schema.max_rows:,} rows; use fewer.")
            yield row
        if total == in_earlier_files:
            raise InputError(f"{file} has no rows of data; add at least one.")


def _record_rows(file: str, stem: str, records: formats.Records, schema: Schema) -> Iterator[Row]:
    """Yield the rows of records that each name their own columns, and skip the empty ones.

    A nested field becomes a column where the user names it with dots, as in `meta.label`.
    """
    dotted_names = {fold(name) for name in (*schema.mapped.values(), *schema.extra_required) if "." in name}
    depth = max((name.count(".") for name in dotted_names), default=0)
    layout: TableLayout | None = None
    for number, record in records:
        where = f"{file}, row {number}"
        if not hasattr(record, "items"):
            raise InputError(f"{where}: not an object or a dict; give one with column names and their texts.")
        fields = [(str(key), value) for key, value in record.items()]
        fields += [(key, value) for key, value in _nested_fields(fields, depth) if fold(key) in dotted_names]
        header = [key for key, _ in fields]
        cells = [_as_cell(value) for _, value in fields]
        if not "".join(cells).strip():
            continue

        if layout is None or layout.header != header:
            all_fields = (*fields, *_nested_fields(fields, _LISTED_DEPTH))
            listed = [key for key, value in all_fields if not isinstance(value, Mapping)]
            layout = TableLayout(file, stem, header, schema, where, listed)
        for index in layout.indices.values():
            key, value = fields[index]
            if isinstance(value, list | tuple | Mapping | bytes) or getattr(value, "ndim", 0):
                raise layout.error(number, key, f"not a single text; give one string, or name a field as {key}.NAME")
        if re.search("[\ud800-\udfff]", "".join(header + cells)):  # a lone surrogate
            raise InputError(f"{where}: half of a Unicode character, such as a cut emoji; remove it.")
        yield layout.row(number, cells)


def _nested_fields(fields: list[tuple[str, Any]], depth: int) -> Iterator[tuple[str, Any]]:
    """Yield what the objects and lists among these fields hold, down to `depth` levels, under dotted names."""
    if depth == 0:
        return
    for key, value in fields:
        if isinstance(value, Mapping):
            items = value.items()
        elif isinstance(value, list):
            items = enumerate(value)
        else:
            continue
        children = [(f"{key}.{name}", item) for name, item in items]
        yield from children
        yield from _nested_fields(children, depth - 1)


def _as_cell(value: object) -> str:
    """Return a record's value as text. A list, a dict or a boolean is written as JSON, and a missing value is empty."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")
    return "" if is_missing else str(value)

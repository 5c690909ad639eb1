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


def read_tables(sources: Sources, schema: Schema) -> Iterator[Row]:
    """The rows of all the files, which share one limit."""
    files = expand(sources)
    yield from _counted(
        ((name, _read(path, name, schema)) for path, name in zip(files, short_names(files), strict=True)), schema
    )


def read_records(source: str, records: Iterable[Any], schema: Schema) -> Iterator[Row]:
    return _counted([(source, _records(source, "", enumerate(records, 1), schema))], schema)


def _read(path: Path, file: str, schema: Schema) -> Iterator[Row]:
    match path.suffix.lower():
        case ".xls" | ".xlsb" | ".ods" | ".numbers" | ".gz" | ".zip":
            raise InputError(f"{file} is in a format that is not read; save it as .csv, .jsonl, .parquet or .xlsx.")
        case ".json" | ".jsonl" | ".ndjson":
            return _records(file, path.stem, formats.json_records(path), schema)
        case ".parquet":
            return _records(file, path.stem, formats.parquet(path, schema.max_rows), schema)
        case ".xlsx" | ".xlsm":
            return grids.read_workbook(path, file, schema)
        case _:
            return grids.read_text(path, file, schema)


def _counted(tables: Iterable[tuple[str, Iterator[Row]]], schema: Schema) -> Iterator[Row]:
    count = 0
    for file, rows in tables:
        before = count
        for count, row in enumerate(rows, before + 1):
            if count > schema.max_rows:
                others = ", with the files before it," if before else ""
                raise InputError(f"{file}{others} has over {schema.max_rows:,} rows; use fewer.")
            yield row
        if count == before:
            raise InputError(f"{file} has no rows of data; add at least one.")


def _records(file: str, stem: str, records: formats.Records, schema: Schema) -> Iterator[Row]:
    """Rows that each name their own columns. A nested field becomes a column where the user names it."""
    paths = {fold(name) for name in (*schema.mapped.values(), *schema.also) if "." in name}
    depth, layout = max((path.count(".") for path in paths), default=0), None
    for number, record in records:
        where = f"{file}, row {number}"
        if not hasattr(record, "items"):
            raise InputError(f"{where}: not an object or a dict; give one with column names and their texts.")
        pairs = [(str(key), value) for key, value in record.items()]
        pairs += [(key, value) for key, value in _nested(pairs, depth) if fold(key) in paths]
        header, cells = [key for key, _ in pairs], [_record_text(value) for _, value in pairs]
        if not "".join(cells).strip():
            continue
        if layout is None or layout.header != header:
            listed = [key for key, value in (*pairs, *_nested(pairs, 3)) if not isinstance(value, Mapping)]
            layout = TableLayout(file, stem, header, schema, where, listed)
        for key, value in (pairs[index] for index in layout.indices.values()):
            if isinstance(value, list | tuple | Mapping | bytes) or getattr(value, "ndim", 0):
                raise layout.error(number, key, f"not a single text; give one string, or name a field as {key}.NAME")
        if re.search("[\ud800-\udfff]", "".join(header + cells)):
            raise InputError(f"{where}: half of a Unicode character, such as a cut emoji; remove it.")
        yield layout.row(number, cells)


def _nested(pairs: list[tuple[str, Any]], depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in pairs if depth else ():
        items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
        inner = [(f"{key}.{name}", item) for name, item in items]
        yield from inner
        yield from _nested(inner, depth - 1)


def _record_text(value: object) -> str:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")
    return "" if is_missing else str(value)

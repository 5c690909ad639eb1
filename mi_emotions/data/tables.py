"""The one reader of users' tables: it finds the columns, and refuses whatever it could misread."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from mi_emotions.data import formats
from mi_emotions.data.formats import Rows, filled
from mi_emotions.errors import InputError

MAX_ROWS = 1_000_000  # streamed texts and lexicons
MAX_HELD_ROWS = 100_000  # stories and triples, which are held in memory
MAX_CHARACTERS = 40_000  # of one cell
MAX_TITLE_ROWS = 20
SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Schema:
    """What a table must hold. Required and optional names are given in lower case."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    also: Sequence[str] = ()  # must exist, but may have empty cells
    aliases: Mapping[str, str] = field(default_factory=dict[str, str])  # other name -> required name
    implied_header: Callable[[list[str]], list[str] | None] = lambda first_row: None
    max_rows: int = MAX_ROWS

    def names(self, header: Iterable[str]) -> list[str]:
        return [self.aliases.get(key, key) for key in map(_fold, header)]


@dataclass(frozen=True)
class Row:
    number: int  # the sheet's row, or the line on which the row starts
    values: dict[str, str]  # the required and optional columns, under the schema's names
    cells: dict[str, str]  # every column, under the user's names


def read_table(path: Path, schema: Schema) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".gz", ".zip"):
        raise InputError(f"{path.name} is in a format that is not read; save it as .csv, .jsonl or .xlsx.")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_records(path.name, formats.json_lines(path), schema)
    read = _read_workbook if suffix in (".xlsx", ".xlsm") else _read_delimited
    return _counted(path.name, read(path, schema), schema)


def read_lines(path: Path, schema: Schema) -> Iterator[Row]:
    """Each line, whole, as the schema's one column."""
    header = list(schema.required)
    layout = _Layout(path.name, header, schema)
    lines = filled((number, [line.rstrip("\r\n")]) for number, line in formats.lines(path))
    rows = (layout.row(*line) for i, line in enumerate(lines) if i or schema.names(line[1]) != header)
    return _counted(path.name, rows, schema)


def read_records(
    source: str, records: Iterable[tuple[int, Iterable[tuple[object, object]]]], schema: Schema
) -> Iterator[Row]:
    """Rows that each name their own columns: JSON objects, or mappings in memory."""

    def rows() -> Iterator[Row]:
        for number, record in records:
            pairs = [(str(key), value) for key, value in record]
            header, cells = [key for key, _ in pairs], [_record_text(value) for _, value in pairs]
            if not "".join(cells).strip():
                continue
            where = f"{source}, row {number}"
            layout = _Layout(source, header, schema, where)
            for key, value in (pairs[index] for index in layout.indices.values()):
                if isinstance(value, list | tuple | dict | bytes):
                    raise InputError(f"{where}, column {key!r}: not a single text; give one string.")
            if re.search("[\ud800-\udfff]", "".join(header + cells)):
                raise InputError(f"{where}: half of a Unicode character, such as a cut emoji; remove it.")
            yield layout.row(number, cells)

    return _counted(source, rows(), schema)


def find_column(header: Sequence[str], name: str, where: str) -> int:
    """The position of a column that the user named. An exact match wins over one in another case."""
    exact = [i for i, cell in enumerate(header) if cell == name]
    return _only(exact or [i for i, cell in enumerate(header) if _fold(cell) == _fold(name)], name, where)


class _Layout:
    """A header, matched to a schema."""

    def __init__(self, source: str, header: list[str], schema: Schema, where: str = "") -> None:
        self.source, self.schema, self.width = source, schema, _used_width(header)
        self.header = list(header)
        names = schema.names(header)
        self.indices = {
            name: _only([i for i, other in enumerate(names) if other == name], name, where or source)
            for name in (*schema.required, *schema.optional)
            if name in schema.required or name in names
        }
        for name in schema.also:
            find_column(header, name, where or source)
        self.keys = _distinct(header)

    def row(self, number: int, cells: list[str]) -> Row:
        if len(cells) > len(self.keys):
            self.keys = _distinct(self.header + [""] * (len(cells) - len(self.header)))
        cells = cells + [""] * (self.width - len(cells))
        named = {k: c for i, (k, c) in enumerate(zip(self.keys, cells, strict=False)) if i < self.width or c}
        for key, cell in named.items():
            if len(cell) > MAX_CHARACTERS:
                raise self._error(number, key, f"over {MAX_CHARACTERS:,} characters; shorten the cell")
        for name, index in self.indices.items():
            if isinstance(cells[index], formats.FormulaError):
                raise self._error(number, self.keys[index], f"a failed formula ({cells[index]}); retype it")
            if name in self.schema.required and not cells[index].strip():
                raise self._error(number, self.keys[index], "the cell is empty; fill it or delete the row")
        return Row(number, {name: cells[index] for name, index in self.indices.items()}, named)

    def rows(self, rows: Rows) -> Iterator[Row]:
        """Leaves out the header where it comes again, as it does in files that were joined."""
        header = self.header[: self.width]
        for position, (number, cells) in enumerate(rows):
            if position == 0 and self.width == 1:
                self._refuse_title(number, cells)
            if self.width == 1 or cells[: self.width] != header:
                yield self.row(number, cells)

    def _refuse_title(self, number: int, cells: list[str]) -> None:
        """A title that says only "Text" would pass for the header of a single column."""
        parts = [part.strip('"').casefold() for cell in cells for part in re.split(f"[{SEPARATORS}]", cell)]
        if len(parts) > 1 and _fold(self.header[0]) in parts:
            raise InputError(
                f"{self.source}, row {number}: this looks like the header, but so does the title {self.header[0]!r} "
                "above it; delete the title, or if this row is a text, move it down."
            )

    def _error(self, number: int, column: str, problem: str) -> InputError:
        return InputError(f"{self.source}, row {number}, column {column!r}: {problem}.")


def _read_workbook(path: Path, schema: Schema) -> Iterator[Row]:
    with formats.sheets(path) as sheets:
        found = {title: hit for title, rows in sheets.items() if (hit := _find_header(rows, schema))}
        if not found:
            raise _no_header(path, schema)
        if len(found) > 1:
            titles = ", ".join(map(repr, found))
            raise InputError(f"{path.name} has the columns on several sheets ({titles}); keep only one.")
        [(_, header, rows)] = found.values()
        yield from _Layout(path.name, header, schema).rows(rows)


def _read_delimited(path: Path, schema: Schema) -> Iterator[Row]:
    first = next(formats.lines(path), (1, ""))[1]
    declared = re.match(r'"?sep=([^"\r\n])', first, re.IGNORECASE)
    found: list[tuple[int, str, list[str]]] = []
    for separator in declared[1] if declared else SEPARATORS:
        for padded in (False, True):
            with suppress(InputError):  # quotes look broken under a wrong separator
                rows = formats.delimited(path, separator, 2 if declared else 1, padded)
                if hit := _find_header(rows, schema):
                    found.append((hit[0], separator, hit[1]))
                    break
    if not found:
        list(islice(formats.lines(path), MAX_TITLE_ROWS + 1))  # an unreadable file is the better message
        raise _no_header(path, schema)
    start, separator, header = min(found, key=lambda hit: (hit[0], -len(hit[2])))
    heading = next(line for number, line in formats.lines(path) if number >= start)
    padded = separator != "\t" and heading.count(separator + " ") >= len(header) - 1 > 0
    if len(header) == 1:
        separator = formats.WHOLE_LINES
    rows = filled(formats.delimited(path, separator, start + 1, padded))
    yield from _Layout(path.name, header, schema).rows(_aligned(path.name, header, rows, separator))


def _find_header(rows: Rows, schema: Schema) -> tuple[int, list[str], Rows] | None:
    """The number of the last row above the data, the header, and the data."""
    rows = filled(rows)
    for position, (number, cells) in enumerate(islice(rows, MAX_TITLE_ROWS + 1)):
        if set(schema.required) <= set(schema.names(cells)):
            return number, cells, rows
        if position == 0 and (header := schema.implied_header(cells)):
            return number - 1, header, chain([(number, cells)], rows)
    return None


def _aligned(source: str, header: list[str], rows: Rows, separator: str) -> Rows:
    """Refuse rows that a stray separator or line break has shifted.

    An empty surplus cell is harmless only if every row has it: `Yes, please,` under `text,note` is cut.
    """
    named = _used_width(header)
    first: tuple[int, list[str]] | None = None
    for number, cells in rows:
        first = first or (number, cells)
        surplus = "".join(cells[named:])
        cut = surplus.strip() and (len(cells) != len(header) or surplus.startswith(" "))
        uneven = len(cells) != len(first[1]) and max(len(cells), len(first[1])) > len(header)
        if uneven and len(cells) == len(header):
            number, cells = first
        if len(cells) < named or cut or uneven:
            raise InputError(
                f"{source}, row {number}: {len(cells)} cell(s) under {named} column name(s); give each "
                f"column one cell, and put quotes around a text that holds {separator!r} or a line break."
            )
        yield number, cells


def _counted(source: str, rows: Iterable[Row], schema: Schema) -> Iterator[Row]:
    count = 0
    for count, row in enumerate(rows, 1):
        if count > schema.max_rows:
            raise InputError(f"{source} has over {schema.max_rows:,} rows; use fewer.")
        yield row
    if not count:
        raise InputError(f"{source} has no rows of data; add at least one.")


def _no_header(path: Path, schema: Schema) -> InputError:
    names = ", ".join(map(repr, schema.required))
    return InputError(f"{path.name} has no header row with the column(s) {names}; add or rename them.")


def _only(matches: list[int], name: str, where: str) -> int:
    if not matches:
        raise InputError(f"{where} has no column {name!r}; add it or check the spelling.")
    if len(matches) > 1:
        raise InputError(f"{where} has {len(matches)} columns that could be {name!r}; rename all but one.")
    return matches[0]


def _distinct(header: list[str]) -> list[str]:
    """Names for unnamed and repeated columns that take no other column's name."""
    taken, keys = set(header), dict[str, None]()
    for position, key in enumerate(header, 1):
        if not key.strip() or key in keys:
            key = f"{key} (column {position})" if key.strip() else f"column {position}"
            while key in taken:
                key += "_"
        keys[key] = None
    return list(keys)


def _record_text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _used_width(cells: list[str]) -> int:
    return max((i for i, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _fold(name: str) -> str:
    return name.strip().casefold()

"""Find the header of a text file or a sheet, and read the rows under it. Where two readings fit, ask."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from mi_emotions.data import formats, workbooks
from mi_emotions.data.cells import BOM, fold, from_text
from mi_emotions.data.formats import Rows, filled
from mi_emotions.data.layout import Row, Schema, TableLayout, missing, used_width
from mi_emotions.errors import InputError

MAX_TITLE_ROWS = 20
SEPARATORS = ",;\t|"
MARKDOWN = "Markdown"


@dataclass
class _Reading:
    """The first filled rows of a sheet, or of a text file under one separator."""

    name: str  # the sheet's title, or the separator
    head: list[tuple[int, list[str]]]
    header: list[str]  # empty if there is none
    above: int  # the last row above the data; without a header, a row that might be one


def read_workbook(path: Path, file: str, schema: Schema) -> Iterator[Row]:
    with workbooks.sheets(path) as sheets:
        rest = {title: filled(rows) for title, rows in sheets.items()}
        readings = [_reading(title, list(_head(rows)), schema) for title, rows in rest.items()]
        found = [reading for reading in readings if reading.header]
        if not found:
            raise _no_header(file, readings, schema)
        if len(found) > 1:
            titles = ", ".join(repr(reading.name) for reading in found)
            raise InputError(f"{file} has the columns on several sheets ({titles}); keep only one.")
        [sheet] = found
        rows = (row for row in chain(sheet.head, rest[sheet.name]) if row[0] > sheet.above)
        yield from _under(path, file, sheet.header, rows, schema)


def read_text(path: Path, file: str, schema: Schema) -> Iterator[Row]:
    readings = list(_readings(path, schema))
    found = [reading for reading in readings if reading.header]
    if path.suffix.lower() == ".txt" and len(schema.needed) == 1:
        found = [reading for reading in found if _is_columns(reading.header) or reading.name == MARKDOWN]
        if not found:
            return _read_lines(path, file, readings, schema)
    if not found:
        raise _no_header(file, readings, schema)
    best = min(found, key=lambda reading: (reading.above, reading.name != MARKDOWN, -len(reading.header)))
    header, separator = best.header, best.name
    if separator == MARKDOWN:
        separator, rows = "|", (row for row in formats.markdown(path) if row[0] > best.above)
    else:
        heading = next(line for number, line in formats.lines(path) if number >= best.above)
        padded = separator != "\t" and heading.count(separator + " ") >= len(header) - 1 > 0
        separator = separator if len(header) > 1 else formats.WHOLE_LINES
        rows = formats.delimited(path, separator, best.above + 1, padded, used_width(header))
    return _under(path, file, header, _aligned(file, header, filled(rows), separator), schema)


def _head(rows: Rows) -> Rows:
    """The rows that may hold the header. They are kept in memory, so their size is bounded too."""
    size = 0
    for row in islice(rows, MAX_TITLE_ROWS + 1):
        yield row
        size += len(row[1]) + sum(map(len, row[1]))
        if size > formats.MAX_ROW_CHARACTERS / 2:
            return


def _readings(path: Path, schema: Schema) -> Iterator[_Reading]:
    start = list(_head(filled((number, [line]) for number, line in formats.lines(path))))
    declared = re.match(r'"?sep=([^"\r\n])', next(formats.lines(path), (1, ""))[1], re.IGNORECASE)
    for separator in declared[1] if declared else SEPARATORS:
        for padded in (False, True):
            head: list[tuple[int, list[str]]] = []
            with suppress(InputError):  # quotes look broken under a wrong separator
                head.extend(_head(filled(formats.delimited(path, separator, 2 if declared else 1, padded))))
            reading = _reading(separator, head, schema)
            if not padded or reading.header:
                yield reading
            if reading.header or not any('"' in line for _, [line] in start):
                break
    yield _reading(MARKDOWN, list(_head(filled(formats.markdown(path)))), schema)


def _reading(name: str, head: list[tuple[int, list[str]]], schema: Schema) -> _Reading:
    """One matching name may be a cell of data, so then the rows above it must be too narrow to be a table."""
    for at, (number, cells) in enumerate(head):
        if schema.is_header(cells):
            narrower = all(_span(title) < _span(cells) for _, title in head[:at])
            set_apart = at == 1 and _span(head[0][1]) == 1 and number > head[0][0] + 1
            sure = at == 0 or narrower or set_apart or schema.recognised(cells) > 1
            return _Reading(name, head, cells if sure else [], number)
        if at == 0 and (header := schema.implied_header(cells)):
            return _Reading(name, head, header, number - 1)
    return _Reading(name, head, [], 0)


def _span(cells: list[str]) -> int:
    """The columns that a row reaches. A separator with a space after it may be the punctuation of a sentence."""
    return max(1, used_width(["" if cell.startswith(" ") else cell for cell in cells]))


def _is_columns(header: list[str]) -> bool:
    return len(header) > 1 and _span(header) == used_width(header)


def _read_lines(path: Path, file: str, readings: list[_Reading], schema: Schema) -> Iterator[Row]:
    """Each line, whole, as the one column, unless half of them part into the same number of cells."""
    lines = filled((number, [line.rstrip("\r\n")]) for number, line in formats.lines(path))
    first = list(islice(lines, 1))
    if first and schema.is_header(first[0][1]):
        return _under(path, file, first[0][1], lines, schema, as_typed=True)
    for reading in readings:
        widths = Counter(
            len(cells)
            for _, cells in reading.head
            if sum(map(bool, cells)) > 1
            and (reading.name == "\t" or _span(cells) > 1 or len(cells) == len(reading.header))
        )
        if max(widths.values(), default=0) >= max(2, len(reading.head) / 2):
            as_table = "End its name in .csv." if reading.header else _no_header("It", [reading], schema)
            raise InputError(
                f"{file} looks like a table, parted by {reading.name!r}. {as_table} "
                "If each whole line is a text, add a first line that says only: text"
            )
    layout = TableLayout(file, path.stem, schema.needed, schema)
    return (layout.row(number, [line.lstrip(BOM)]) for number, [line] in chain(first, lines))


def _under(
    path: Path, file: str, header: list[str], rows: Rows, schema: Schema, as_typed: bool = False
) -> Iterator[Row]:
    """Where files were joined the header comes again, maybe in another case or order."""

    def unescaped(cells: list[str]) -> list[str]:
        cells = [cells[0].lstrip(BOM), *cells[1:]] if cells[0].startswith(BOM) else cells
        return cells if as_typed else list(map(from_text, cells))

    layout = TableLayout(file, path.stem, unescaped(header), schema)
    spelling = {fold(name): name for name in layout.header}
    names, key = sorted(map(fold, header[: layout.width])), min(layout.indices.values(), default=0)
    for position, (number, cells) in enumerate(rows):
        if layout.width == 1:
            _refuse_second_header(file, names[0], number, cells, position)
        may_repeat = key < len(cells) and fold(cells[key]) in spelling
        if not may_repeat or sorted(map(fold, cells[: layout.width])) != names:
            yield layout.row(number, unescaped(cells))
        elif list(map(fold, cells[: layout.width])) != list(map(fold, layout.header[: layout.width])):
            layout = TableLayout(file, path.stem, [spelling.get(fold(cell), cell) for cell in cells], schema)


def _refuse_second_header(file: str, name: str, number: int, cells: list[str], position: int) -> None:
    """Under a single column, nothing but a byte-order mark tells a header from a text."""
    if fold(cells[0]) == name and used_width(cells) == 1 and not cells[0].startswith(BOM):
        raise InputError(
            f"{file}, row {number}: {cells[0]!r} could be a text or the header again; "
            "delete the row, or if it is a text, give the table a second column."
        )
    if position == 0:
        parts = [part.strip('"').casefold() for cell in cells for part in re.split(f"[{SEPARATORS}]", cell)]
        if len(parts) > 1 and name in parts:
            raise InputError(
                f"{file}, row {number}: this looks like the header, but so does the title {name!r} "
                "above it; delete the title, or if this row is a text, move it down."
            )


def _aligned(file: str, header: list[str], rows: Rows, separator: str) -> Rows:
    """Refuse rows that a stray separator or line break has shifted.

    An empty surplus cell is harmless only if every row has it: `Yes, please,` under `text,note` is cut.
    """
    named = used_width(header)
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
                f"{file}, row {number}: {len(cells)} cell(s) under {named} column name(s); give each "
                f"column one cell, and put quotes around a text that holds {separator!r} or a line break."
            )
        yield number, cells


def _no_header(file: str, readings: list[_Reading], schema: Schema) -> InputError:
    """Lists the likeliest header: the first row of the commonest width."""
    rows = [(reading, number, cells) for reading in readings for number, cells in reading.head]
    if not rows:
        return InputError(f"{file} has no header and no rows; add them.")
    widths = Counter((reading.name, len(cells)) for reading, _, cells in rows if len(cells) > 1)
    reading, _, header = max(
        (row for row in rows if not schema.is_header(row[2])),
        key=lambda row: (widths[row[0].name, len(row[2])], used_width(row[2]) > 1, -row[1]),
    )
    name = next(name for name in schema.needed if not schema.matches(header, name))
    error = missing(file, header, schema.mapped.get(name, name), name)
    doubt = f" If row {reading.above} is the header, delete the rows above it." if reading.above else ""
    return InputError(f"{error}{doubt}")

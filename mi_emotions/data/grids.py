"""Find the header of a text file or a sheet, and read the rows under it. Where two readings fit, ask.

In this module `path` is the file to open, and `file` is the name by which errors call it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from mi_emotions.data import formats, workbooks
from mi_emotions.data.cells import BOM, fold, from_text
from mi_emotions.data.formats import NumberedRow, Rows, filled
from mi_emotions.data.layout import MissingColumn, Row, Schema, TableLayout, missing, used_width
from mi_emotions.errors import InputError

MAX_TITLE_ROWS = 20
SEPARATORS = ",;\t|"
MARKDOWN = "Markdown"


@dataclass
class _Candidate:
    """One place to look for the table: a sheet, or a text file as it splits under one separator."""

    name: str
    """The sheet's title, the separator, or `MARKDOWN`."""
    head: list[NumberedRow]
    """The first filled rows."""
    header: list[str]
    """The column names. The list is empty if no header was found."""
    above_data: int
    """The number of the last row above the data. Without a header, it is that of a row that might be one, or 0."""


def read_workbook(path: Path, file: str, schema: Schema) -> Iterator[Row]:
    """Yield the rows of the one visible sheet that has the schema's columns."""
    with workbooks.sheets(path) as sheets:
        unread = {title: filled(rows) for title, rows in sheets.items()}
        candidates = [_find_header(title, list(_head(rows)), schema) for title, rows in unread.items()]
        with_header = [candidate for candidate in candidates if candidate.header]
        if not with_header:
            raise _no_header(file, candidates, schema)
        if len(with_header) > 1:
            titles = ", ".join(repr(candidate.name) for candidate in with_header)
            raise InputError(f"{file} has the columns on several sheets ({titles}); keep only one.")
        [sheet] = with_header
        rows = _rows_after(sheet.above_data, chain(sheet.head, unread[sheet.name]))
        yield from _read_under_header(path, file, sheet.header, rows, schema)


def read_text(path: Path, file: str, schema: Schema) -> Iterator[Row]:
    """Return the rows of a text file, split by the separator under which the schema's columns are found.

    If several separators give a header, the highest header wins, then a Markdown one, and then the widest. Where only
    one column is needed, a .txt file that is not plainly a table has one text a line.
    """
    candidates = list(_text_candidates(path, schema))
    with_header = [candidate for candidate in candidates if candidate.header]
    if path.suffix.lower() == ".txt" and len(schema.needed) == 1:
        with_header = [
            candidate for candidate in with_header if _has_plain_columns(candidate.header) or candidate.name == MARKDOWN
        ]
        if not with_header:
            return _read_lines(path, file, candidates, schema)
    if not with_header:
        raise _no_header(file, candidates, schema)

    best = min(with_header, key=_preference)
    separator, rows = _data_rows(path, best)
    checked_rows = _refuse_shifted_rows(file, best.header, filled(rows), separator)
    return _read_under_header(path, file, best.header, checked_rows, schema)


def _preference(candidate: _Candidate) -> tuple[int, bool, int]:
    """Return a key by which the best candidate sorts first."""
    return candidate.above_data, candidate.name != MARKDOWN, -len(candidate.header)


def _data_rows(path: Path, candidate: _Candidate) -> tuple[str, Rows]:
    """Return the separator of a text file's data, and the rows below the candidate's header."""
    if candidate.name == MARKDOWN:
        return "|", _rows_after(candidate.above_data, formats.markdown(path))

    separator = candidate.name
    boundaries = len(candidate.header) - 1
    header_line = next(line for number, line in formats.lines(path) if number >= candidate.above_data)
    padded = separator != "\t" and boundaries > 0 and header_line.count(separator + " ") >= boundaries
    if len(candidate.header) <= 1:
        separator = formats.WHOLE_LINES
    rows = formats.delimited(path, separator, candidate.above_data + 1, padded, used_width(candidate.header))
    return separator, rows


def _rows_after(last_skipped: int, rows: Iterable[NumberedRow]) -> Rows:
    return ((number, cells) for number, cells in rows if number > last_skipped)


def _head(rows: Rows) -> Rows:
    """Yield the rows that may hold the header. They are kept in memory, so their size is bounded too."""
    size = 0
    for number, cells in islice(rows, MAX_TITLE_ROWS + 1):
        yield number, cells
        size += len(cells) + sum(map(len, cells))
        if size > formats.MAX_ROW_CHARACTERS / 2:
            return


def _text_candidates(path: Path, schema: Schema) -> Iterator[_Candidate]:
    """Yield a candidate for each separator, or for the one that a `sep=` line declares, and then one for Markdown."""
    unsplit_head = list(_head(filled((number, [line]) for number, line in formats.lines(path))))
    has_quotes = any('"' in line for _, [line] in unsplit_head)
    _, opening_line = next(formats.lines(path), (1, ""))
    declaration = re.match(r'"?sep=(?P<separator>[^"\r\n])', opening_line, re.IGNORECASE)
    separators = declaration["separator"] if declaration else SEPARATORS
    first_line = 2 if declaration else 1

    for separator in separators:
        candidate = _split_head(path, separator, first_line, schema, padded=False)
        yield candidate
        if has_quotes and not candidate.header:
            # A quote that follows a space only opens a cell once that space is dropped.
            candidate = _split_head(path, separator, first_line, schema, padded=True)
            if candidate.header:
                yield candidate
    yield _find_header(MARKDOWN, list(_head(filled(formats.markdown(path)))), schema)


def _split_head(path: Path, separator: str, first_line: int, schema: Schema, padded: bool) -> _Candidate:
    """Split the first rows by one separator, as far as they can be split, and look for the header among them."""
    head: list[NumberedRow] = []
    with suppress(InputError):  # quotes look broken under a wrong separator
        head.extend(_head(filled(formats.delimited(path, separator, first_line, padded))))
    return _find_header(separator, head, schema)


def _find_header(name: str, head: list[NumberedRow], schema: Schema) -> _Candidate:
    """Look for the first row that has the needed columns, unless the first row is data that implies a header."""
    for position, (number, cells) in enumerate(head):
        if schema.is_header(cells):
            header = cells if _is_surely_the_header(head, position, schema) else []
            return _Candidate(name, head, header, above_data=number)
        if position == 0:
            implied = schema.implied_header(cells)
            if implied:
                return _Candidate(name, head, implied, above_data=number - 1)
    return _Candidate(name, head, header=[], above_data=0)


def _is_surely_the_header(head: list[NumberedRow], position: int, schema: Schema) -> bool:
    """Return whether the row at this position, which has the needed column names, cannot be a row of data.

    One matching name may be a cell of data, so then the rows above it must be too narrow to be a table, or be one
    title that an empty row sets apart.
    """
    if position == 0:
        return True
    number, cells = head[position]
    if all(_span(title) < _span(cells) for _, title in head[:position]):
        return True
    title_number, title = head[0]
    if position == 1 and _span(title) == 1 and number > title_number + 1:
        return True
    return schema.recognised(cells) > 1


def _span(cells: list[str]) -> int:
    """Count the columns that a row reaches. A separator with a space after it may be the punctuation of a sentence."""
    return max(1, used_width(["" if cell.startswith(" ") else cell for cell in cells]))


def _has_plain_columns(header: list[str]) -> bool:
    """Return whether a header has several columns, and is not just a sentence that was split at its punctuation."""
    return len(header) > 1 and _span(header) == used_width(header)


def _read_lines(path: Path, file: str, candidates: list[_Candidate], schema: Schema) -> Iterator[Row]:
    """Return each whole line as the one column. Without a header, a file that looks like a table is refused."""
    lines = filled((number, [line.rstrip("\r\n")]) for number, line in formats.lines(path))
    first_rows = list(islice(lines, 1))
    if first_rows:
        [(_, first_cells)] = first_rows
        if schema.is_header(first_cells):
            return _read_under_header(path, file, first_cells, lines, schema, as_typed=True)

    for candidate in candidates:
        if _looks_like_a_table(candidate):
            as_table = "End its name in .csv." if candidate.header else _no_header("It", [candidate], schema)
            raise InputError(
                f"{file} looks like a table, parted by {candidate.name!r}. {as_table} "
                "If each whole line is a text, add a first line that says only: text"
            )
    layout = TableLayout(file, path.stem, schema.needed, schema)
    return (layout.row(number, [line.lstrip(BOM)]) for number, [line] in chain(first_rows, lines))


def _looks_like_a_table(candidate: _Candidate) -> bool:
    """Return whether half of the first rows, and at least two, split into the same number of cells."""
    rows_of_width: Counter[int] = Counter()
    for _, cells in candidate.head:
        if sum(map(bool, cells)) <= 1:
            continue
        # Any other split may be the punctuation of a sentence.
        if candidate.name == "\t" or _span(cells) > 1 or len(cells) == len(candidate.header):
            rows_of_width[len(cells)] += 1
    return max(rows_of_width.values(), default=0) >= max(2, len(candidate.head) / 2)


def _read_under_header(
    path: Path, file: str, header: list[str], rows: Rows, schema: Schema, as_typed: bool = False
) -> Iterator[Row]:
    """Yield the rows with their cells matched to the header. `as_typed` keeps the apostrophes that escape formulas.

    Where files were joined the header comes again, maybe in another case or order. Such a row is not yielded, and
    the rows below it are read in its order.
    """

    def unescaped(cells: list[str]) -> list[str]:
        if cells[0].startswith(BOM):
            cells = [cells[0].lstrip(BOM), *cells[1:]]
        return cells if as_typed else list(map(from_text, cells))

    def folded(cells: list[str], width: int) -> list[str]:
        return list(map(fold, cells[:width]))

    layout = TableLayout(file, path.stem, unescaped(header), schema)
    spellings = {fold(name): name for name in layout.header}
    sorted_names = sorted(folded(header, layout.width))
    # One column is looked at first, which rules out most rows as headers at little cost.
    telling_column = min(layout.indices.values(), default=0)

    for position, (number, cells) in enumerate(rows):
        if layout.width == 1:
            _refuse_second_header(file, sorted_names[0], number, cells, position)
        may_be_header = telling_column < len(cells) and fold(cells[telling_column]) in spellings
        is_header = may_be_header and sorted(folded(cells, layout.width)) == sorted_names
        if not is_header:
            yield layout.row(number, unescaped(cells))
        elif folded(cells, layout.width) != folded(layout.header, layout.width):
            reordered = [spellings.get(fold(cell), cell) for cell in cells]
            layout = TableLayout(file, path.stem, reordered, schema)


def _refuse_second_header(file: str, name: str, number: int, cells: list[str], position: int) -> None:
    """Refuse a row that could be a header, in a table whose only column has this `name`.

    Under a single column, nothing but a byte-order mark tells a header from a text.
    """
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


def _refuse_shifted_rows(file: str, header: list[str], rows: Rows, separator: str) -> Rows:
    """Yield the rows, and refuse one that a stray separator or line break has shifted.

    An empty surplus cell is harmless only if every row has it: `Yes, please,` under `text,note` is cut.
    """
    named_columns = used_width(header)
    first_row: NumberedRow | None = None
    for number, cells in rows:
        if first_row is None:
            first_row = (number, cells)
        _, first_cells = first_row

        surplus = "".join(cells[named_columns:])
        is_cut = bool(surplus.strip()) and (len(cells) != len(header) or surplus.startswith(" "))
        is_uneven = len(cells) != len(first_cells) and max(len(cells), len(first_cells)) > len(header)
        if is_uneven and len(cells) == len(header):
            number, cells = first_row  # this row fits the header, so the error names the first row
        if len(cells) < named_columns or is_cut or is_uneven:
            raise InputError(
                f"{file}, row {number}: {len(cells)} cell(s) under {named_columns} column name(s); give each "
                f"column one cell, and put quotes around a text that holds {separator!r} or a line break."
            )
        yield number, cells


class _HeadRow(NamedTuple):
    candidate: _Candidate
    number: int
    cells: list[str]


def _no_header(file: str, candidates: list[_Candidate], schema: Schema) -> InputError:
    """Return the error for a missing column. It lists the likeliest header: the first row of the commonest width."""
    rows = [_HeadRow(candidate, number, cells) for candidate in candidates for number, cells in candidate.head]
    if not rows:
        return InputError(f"{file} has no header and no rows; add them.")
    rows_of_width = Counter((row.candidate.name, len(row.cells)) for row in rows if len(row.cells) > 1)

    def likelihood(row: _HeadRow) -> tuple[int, bool, int]:
        return rows_of_width[row.candidate.name, len(row.cells)], used_width(row.cells) > 1, -row.number

    candidate, _, header = max((row for row in rows if not schema.is_header(row.cells)), key=likelihood)
    absent = next(name for name in schema.needed if not schema.matches(header, name))
    error = missing(file, header, schema.mapped.get(absent, absent), absent)
    doubt = f" If row {candidate.above_data} is the header, delete the rows above it." if candidate.above_data else ""
    return MissingColumn(f"{error}{doubt}")

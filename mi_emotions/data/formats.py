"""Turn a file into numbered rows of text, one row in memory at a time."""

import csv
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from mi_emotions.errors import InputError

MAX_BYTES = 1_000_000_000  # of a file, and of a workbook once unzipped
MAX_ROW_CHARACTERS = 2_000_000  # keeps a file without line ends out of memory
MAX_BLANK_ROWS = 2_000_000  # above a sheet's height, since formatting alone can fill a sheet

NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
WHOLE_LINES = "\0"  # as a separator it never splits, since `lines` refuses this character
Rows = Iterator[tuple[int, list[str]]]


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines with their line ends, which matter inside a quoted cell."""
    not_utf8 = InputError(f"{path.name} is not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8').")
    blanks = 0
    with _readable(path), path.open(encoding="utf-8-sig", newline="") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if "\0" in line:
                    raise not_utf8
                blanks += line.isspace()
                _check_size(path, number, len(line), blanks)
                yield number, line
        except UnicodeDecodeError:
            raise not_utf8 from None


def delimited(path: Path, separator: str, first_line: int = 1, padded: bool = False) -> Rows:
    """Rows numbered by the line they start on. `padded` drops the spaces after each separator."""
    source = (item for item in lines(path) if item[0] >= first_line)

    def continued(number: int, line: str) -> Iterator[str]:
        size = len(line)
        yield line
        for _, more in source:
            size += len(more)
            _check_size(path, number, size, 0)
            yield more

    for number, line in source:
        reader = csv.reader(continued(number, line), delimiter=separator, skipinitialspace=padded, strict=True)
        try:
            cells = next(reader) if '"' in line or padded else line.rstrip("\r\n").split(separator)
        except csv.Error:
            # Tab-separated and one-column files are often unquoted, so a text may open with dialogue.
            if separator not in ("\t", WHOLE_LINES) or reader.line_num > 1 or line.count('"') % 2:
                raise InputError(
                    f"{path.name}, row {number}: a quote is not closed at the end of its cell, or the cell "
                    'is far too long; put the cell in quotes and write each quote inside it as "".'
                ) from None
            cells = line.rstrip("\r\n").split(separator)
        yield number, cells


class JsonObject(dict[str, Any]):
    """Remembers repeated keys, of which `json` would silently keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def json_lines(path: Path) -> Iterator[tuple[int, list[tuple[str, Any]]]]:
    for number, [line] in filled((number, [line]) for number, line in lines(path)):
        try:
            record = json.loads(line, object_pairs_hook=JsonObject)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, JsonObject):
            raise InputError(f"{path.name}, row {number}: not a JSON object; write one whole object a line.")
        yield number, record.pairs


@contextmanager
def sheets(path: Path) -> Iterator[dict[str, Rows]]:
    """The rows of each visible sheet, by its title."""
    import openpyxl  # slow to import, and most runs read no workbook

    with _readable(path), path.open("rb") as file:
        with _workbook_errors(path), zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path.name} unzips to over {MAX_BYTES:,} bytes; split it.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            yield {s.title: _sheet_rows(path, s) for s in book.worksheets if s.sheet_state == "visible"}


class FormulaError(str):
    """What a spreadsheet shows for a failed formula, such as #NAME?, in place of the user's text."""


def _sheet_rows(path: Path, sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the table
    blanks = 0
    with _workbook_errors(path):
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells = [_cell_text(cell) for cell in row]
            blanks += not any(cells)
            _check_size(path, number, sum(map(len, cells)), blanks)
            yield number, cells


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return FormulaError(value) if cell.data_type == "e" else value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        return re.sub(" 00:00:00$", "", str(value))
    return "" if value is None else str(value)


def filled(rows: Iterable[tuple[int, list[str]]]) -> Rows:
    """Without empty rows, or the Markdown fences that come with a table copied from a chat or a page."""
    return (row for row in rows if not re.fullmatch(r"\s*(```\w*\s*)?", " ".join(row[1])))


def _check_size(path: Path, number: int, characters: int, blanks: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(f"{path.name}, row {number}: over {MAX_ROW_CHARACTERS:,} characters; shorten it.")
    if blanks > MAX_BLANK_ROWS:
        raise InputError(f"{path.name} has over {MAX_BLANK_ROWS:,} empty rows; delete them.")


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path.name} is over {MAX_BYTES:,} bytes; split it.")
        if not path.is_file():
            raise InputError(f"{path.name} is a folder or a pipe; give the path of a saved file.")
        yield
    except OSError as error:
        raise InputError(f"{path.name} cannot be read ({error.strerror}); check the path.") from None


@contextmanager
def _workbook_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # openpyxl has no error type of its own for a damaged file
        raise InputError(
            f"{path.name} is not a readable workbook; save it again as .xlsx, without a password."
        ) from error

"""Turn the sheets of a workbook into numbered rows of text."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from mi_emotions.data import formats
from mi_emotions.data.cells import Formula
from mi_emotions.errors import InputError

_DAMAGED = "{} is not a readable workbook; save it again as .xlsx, without a password."
_MASK_PART = r'"[^"]*"|\\.|[-0 ()]'


@contextmanager
def sheets(path: Path) -> Iterator[dict[str, formats.Rows]]:
    """The rows of each visible sheet, by its title."""
    import openpyxl  # slow to import, and most runs read no workbook

    with formats.opened(path) as file, ExitStack() as stack:

        @cache
        def book(results: bool) -> Any:
            """openpyxl gives formulas or their results, and a missing result looks like an empty cell."""
            return stack.enter_context(closing(openpyxl.load_workbook(file, read_only=True, data_only=results)))

        with formats.damaged(_DAMAGED.format(path.name)), zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > formats.MAX_BYTES:
                raise InputError(f"{path.name} unzips to over {formats.MAX_BYTES:,} bytes; split it.")
            titles = [sheet.title for sheet in book(False).worksheets if sheet.sheet_state == "visible"]
        yield {title: _rows(path, book, title) for title in titles}


def _rows(path: Path, book: Callable[[bool], Any], title: str) -> formats.Rows:
    def numbered(results: bool) -> Iterator[tuple[int, Any]]:
        sheet = book(results)[title]
        sheet.reset_dimensions()  # some writers state a wrong size, which would cut the table
        yield from enumerate(sheet.iter_rows(), 1)

    blanks, results = 0, numbered(True)
    with formats.damaged(_DAMAGED.format(path.name)):
        for number, row in numbered(False):
            has_formula = any(cell.data_type == "f" for cell in row)
            stored = next(found for at, found in results if at == number) if has_formula else row
            cells = [_shown(cell, typed) for cell, typed in zip(stored, row, strict=True)]
            blanks += not any(cells)
            formats.check_size(path, number, sum(map(len, cells)), blanks)
            yield number, cells


def _shown(cell: Any, typed: Any) -> str:
    value = cell.value
    if value is None:  # a formula whose result is the empty text has the type "str"
        has_no_result = typed.data_type == "f" and cell.data_type != "str"
        return Formula(getattr(typed.value, "text", typed.value)) if has_no_result else ""
    if isinstance(value, str):
        return Formula(value) if cell.data_type == "e" else value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        return re.sub(" 00:00:00$", "", str(value))
    return _padded(value, cell.number_format) if isinstance(value, int | float) else str(value)


def _padded(value: float, mask: str) -> str:
    """With the zeros that its format adds, as in 00007, 012-345 or 1.10. No digit is rounded away."""
    if decimals := re.fullmatch(r"(0+)\.(0+)", mask):
        shown = f"{value:0{len(mask)}.{len(decimals[2])}f}"
        return shown if float(shown) == value else str(value)
    parts = re.findall(_MASK_PART, mask)
    if "".join(parts) != mask or parts.count("0") < 2 or value < 0 or value % 1:
        return str(value)
    digits = f"{int(value):0{parts.count('0')}}"
    first = len(digits) - parts.count("0") + 1
    fill = iter([digits[:first], *digits[first:]])
    return "".join(next(fill) if part == "0" else part.strip('"').removeprefix("\\") for part in parts)

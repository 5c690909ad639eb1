"""Turn the sheets of a workbook into numbered rows of text."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mi_emotions.data import formats
from mi_emotions.data.cells import Formula
from mi_emotions.errors import InputError

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell

_DAMAGED = "{} is not a readable workbook; save it again as .xlsx, without a password."
# One part of a number format: a quoted text, an escaped character, the digit 0, or a dash, space or bracket.
_FORMAT_PART = r'"[^"]*"|\\.|[-0 ()]'


@contextmanager
def sheets(path: Path) -> Iterator[dict[str, formats.Rows]]:
    """Open a workbook, and give the rows of each visible sheet by its title."""
    import openpyxl  # slow to import, and most runs read no workbook

    with formats.opened(path) as file, ExitStack() as stack:

        @cache
        def open_workbook(*, data_only: bool) -> "Workbook":
            """Open the workbook with its formulas, or with their results if `data_only`.

            Both may be needed, since a missing result looks like an empty cell.
            """
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
            return stack.enter_context(closing(workbook))

        with formats.damaged(_DAMAGED.format(path.name)), zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > formats.MAX_BYTES:
                raise InputError(f"{path.name} unzips to over {formats.MAX_BYTES:,} bytes; split it.")
            worksheets = open_workbook(data_only=False).worksheets
            titles = [sheet.title for sheet in worksheets if sheet.sheet_state == "visible"]
        yield {title: _sheet_rows(path, open_workbook, title) for title in titles}


def _sheet_rows(path: Path, open_workbook: Callable[..., "Workbook"], title: str) -> formats.Rows:
    """Yield a sheet's rows as text. The results of formulas are only read once a row has a formula."""

    def numbered_rows(data_only: bool) -> Iterator[tuple[int, tuple["ReadOnlyCell", ...]]]:
        sheet: Any = open_workbook(data_only=data_only)[title]  # openpyxl has no public type for a read-only sheet
        sheet.reset_dimensions()  # some writers state a wrong size, which would cut the table
        yield from enumerate(sheet.iter_rows(), 1)

    blanks = 0
    result_rows = numbered_rows(data_only=True)
    with formats.damaged(_DAMAGED.format(path.name)):
        for number, typed_row in numbered_rows(data_only=False):
            result_row = typed_row
            if any(cell.data_type == "f" for cell in typed_row):
                result_row = next(row for result_number, row in result_rows if result_number == number)
            cells = [_cell_text(result, typed) for result, typed in zip(result_row, typed_row, strict=True)]
            if not any(cells):
                blanks += 1
            formats.check_size(path, number, sum(map(len, cells)), blanks)
            yield number, cells


def _cell_text(result: "ReadOnlyCell", typed: "ReadOnlyCell") -> str:
    """Return the text of a cell, from its stored result and from what was typed into it.

    In openpyxl a formula has the data type "f", an error "e", and a formula's empty text result "str".
    """
    value = result.value
    if value is None:
        has_no_result = typed.data_type == "f" and result.data_type != "str"
        return Formula(getattr(typed.value, "text", typed.value)) if has_no_result else ""
    if isinstance(value, str):
        return Formula(value) if result.data_type == "e" else value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        return re.sub(" 00:00:00$", "", str(value))
    if isinstance(value, int | float):
        return _zero_padded(value, result.number_format)
    return str(value)


def _zero_padded(value: float, number_format: str) -> str:
    """Return a number with the zeros that its format adds, as in 00007, 012-345 or 1.10. No digit is rounded away."""
    fixed_point = re.fullmatch(r"0+\.(?P<decimals>0+)", number_format)
    if fixed_point:
        width = len(number_format)
        precision = len(fixed_point["decimals"])
        shown = f"{value:0{width}.{precision}f}"
        return shown if float(shown) == value else str(value)

    parts = re.findall(_FORMAT_PART, number_format)
    slots = parts.count("0")
    if "".join(parts) != number_format or slots < 2 or value < 0 or value % 1:
        return str(value)
    digits = f"{int(value):0{slots}}"
    # Each 0 of the format takes one digit, and the first also takes any that are left over.
    in_first_slot = len(digits) - slots + 1
    slot_digits = iter([digits[:in_first_slot], *digits[in_first_slot:]])
    pieces: list[str] = []
    for part in parts:
        if part == "0":
            pieces.append(next(slot_digits))
        else:
            pieces.append(part.strip('"').removeprefix("\\"))
    return "".join(pieces)

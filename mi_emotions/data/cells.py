"""What one cell means as a label, a column name, a text or a number."""

import math
import re
import unicodedata
from collections.abc import Sequence

from mi_emotions.errors import InputError

BOM = "\ufeff"
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_FORMULA_START = re.compile(r"[' ]*[=+\-@\t\r]")
_INVISIBLE = re.compile("[\xad\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
# A zero-width joiner or non-joiner between two characters that are not ASCII.
_JOINER = re.compile(r"(?<=[^\x00-\x7f])([\u200c\u200d])(?=[^\x00-\x7f])")


class Formula(str):
    """A formula that has no result, or its error such as #NAME?, in place of the user's text."""


def visible(cell: str) -> str:
    """Return the cell without zero-width characters and direction marks."""
    return _INVISIBLE.sub("", cell)


def is_empty(cell: str) -> bool:
    return not visible(cell).strip()


def label(cell: str) -> str:
    """Return the cell as a lower-case label, such that labels that look the same are equal.

    A joiner inside a Persian word or an emoji changes its look, and so is kept.
    """
    parts = _JOINER.split(cell)  # the joiners are at the odd positions
    shown = "".join(part if position % 2 else visible(part) for position, part in enumerate(parts))
    return unicodedata.normalize("NFC", " ".join(shown.lower().split()))


def fold(name: str) -> str:
    """Return the form in which column names are compared, which ignores case, spacing and invisible characters."""
    return unicodedata.normalize("NFKC", " ".join(visible(name).casefold().split()))


def tidy_text(cell: str) -> str:
    """Return the text stripped and with Unix line ends, or the empty string if nothing in it is visible.

    Generated texts go through this too, so that they read back from a file as they were.
    """
    if is_empty(cell):
        return ""
    return re.sub(r"\r\n?", "\n", cell.strip())


def finite(cell: str, where: str) -> float:
    """Return the cell as a finite number, which may have a decimal comma. An error names the cell as `where`."""
    if not is_number(cell):
        raise InputError(f"{where}: {cell[:40]!r} is not a finite number; write one such as 3.5.")
    return float(_plain_number(cell))


def is_number(cell: str) -> bool:
    plain = _plain_number(cell)
    return bool(NUMBER.fullmatch(plain)) and math.isfinite(float(plain))


def are_mostly_numbers(cells: Sequence[str]) -> bool:
    """Whether a column holds numbers, among which any other cell is a slip, and not labels."""
    return 2 * sum(map(is_number, cells)) >= len(cells)


def _plain_number(cell: str) -> str:
    return visible(cell).strip().replace("−", "-").replace(",", ".")


def unambiguous_number(cell: str, where: str) -> float:
    """Do as `finite` does, on a scale that may reach 1,000, whose comma could mark decimals or thousands."""
    cell = cell.strip()
    if re.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}", cell):
        decimal = cell.replace(",", ".")
        whole = cell.replace(",", "")
        raise InputError(f"{where}: {cell!r} is ambiguous; write {decimal} or {whole}.")
    return finite(cell, where)


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula.

    `'=1` gains an apostrophe too, so that `from_text` is an exact inverse.
    """
    return "'" + cell if _is_formula(cell) else cell


def from_text(cell: str) -> str:
    """Remove the apostrophe that `as_text` added."""
    if cell.startswith("'") and _is_formula(cell[1:]):
        return cell[1:]
    return cell


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA_START.match(cell)) and not NUMBER.fullmatch(cell)

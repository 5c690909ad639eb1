"""What one cell means as a label, a column name, a text or a number."""

import math
import re
import unicodedata

from mi_emotions.errors import InputError

BOM = "\ufeff"
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_FORMULA = re.compile(r"[' ]*[=+\-@\t\r]")
_INVISIBLE = re.compile("[\xad\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_JOINER = re.compile(r"(?<=[^\x00-\x7f])([\u200c\u200d])(?=[^\x00-\x7f])")


class Formula(str):
    """A formula that has no result, or its error such as #NAME?, in place of the user's text."""


def visible(cell: str) -> str:
    """Without zero-width characters and direction marks."""
    return _INVISIBLE.sub("", cell)


def is_empty(cell: str) -> bool:
    return not visible(cell).strip()


def label(cell: str) -> str:
    """Labels that look the same must be equal. A joiner inside a Persian word or an emoji changes its look."""
    shown = "".join(part if at % 2 else visible(part) for at, part in enumerate(_JOINER.split(cell)))
    return unicodedata.normalize("NFC", " ".join(shown.lower().split()))


def fold(name: str) -> str:
    return unicodedata.normalize("NFKC", " ".join(visible(name).casefold().split()))


def tidy_text(cell: str) -> str:
    """Also for generated texts, so that they read back from a file as they were."""
    return "" if is_empty(cell) else re.sub(r"\r\n?", "\n", cell.strip())


def finite(cell: str, where: str) -> float:
    plain = visible(cell).strip().replace("−", "-").replace(",", ".")
    if NUMBER.fullmatch(plain) and math.isfinite(float(plain)):
        return float(plain)
    raise InputError(f"{where}: {cell[:40]!r} is not a finite number; write one such as 3.5.")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell. `'=1` gains an apostrophe too, so `from_text` is exact."""
    return "'" + cell if _is_formula(cell) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and not NUMBER.fullmatch(cell)

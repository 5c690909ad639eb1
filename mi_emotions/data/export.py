"""CSV files that a spreadsheet shows as typed, and that read back to the same table."""

import csv
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mi_emotions.data.cells import NUMBER, as_text, from_text
from mi_emotions.errors import InputError


def to_csv(frame: pd.DataFrame) -> bytes:
    """Return the table as the content of a CSV file, without its index.

    Excel needs a byte-order mark to show non-ASCII text. Other files go without, since it trips some scripts.
    """
    rows = [frame.columns, *frame.itertuples(index=False, name=None)]
    text = "".join(map(csv_line, rows))
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def csv_line(cells: Iterable[Any]) -> str:
    """Return one row of a CSV file, with its line end."""
    line = ",".join(map(_format_cell, cells))
    if not line:
        line = '""'  # a blank line would be skipped when it is read
    return line + "\n"


def from_csv(path: str | Path, text_columns: Collection[str]) -> pd.DataFrame:
    """Invert `to_csv`. The `text_columns` stay text; in the others an empty cell is NaN."""
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            rows = [[from_text(cell) for cell in row] for row in csv.reader(file, strict=True) if row]
        header = rows[0]
        columns = [(name, cells) for name, *cells in zip(header, *rows[1:], strict=True)]
    except (OSError, ValueError, IndexError, csv.Error) as error:
        raise InputError(f"{Path(path).name} is missing or damaged; run its experiment again.") from error

    series: dict[str, pd.Series] = {}
    for name, cells in columns:
        series[name] = pd.Series(cells, dtype=str) if name in text_columns else _parse_column(cells)
    return pd.DataFrame(series)


def _format_cell(value: Any) -> str:
    """Return a value as a CSV cell. A missing value is empty, and a float keeps seven significant digits."""
    if pd.isna(value) is True:
        return ""
    text = repr(float(f"{value:.7g}")) if isinstance(value, float | np.floating) else str(value)
    cell = as_text(text)
    # Semicolons and tabs are quoted too: some spreadsheets split on them, which could start a formula.
    if re.search(r'[",;\t\r\n]', cell):
        return '"' + cell.replace('"', '""') + '"'
    return cell


def _parse_column(cells: Sequence[str]) -> pd.Series:
    """Return the cells as booleans, integers, floats or text, whichever is the first to fit them all."""
    present = {cell for cell in cells if cell}
    if present <= {"True", "False"}:
        return pd.Series([(cell == "True") if cell else np.nan for cell in cells])
    if all(re.fullmatch(r"-?\d{1,19}", cell) for cell in cells):  # a 64-bit integer has up to 19 digits
        return pd.Series([int(cell) for cell in cells])
    if all(NUMBER.fullmatch(cell) for cell in present - {"inf", "-inf"}):
        return pd.Series([float(cell) if cell else np.nan for cell in cells])
    return pd.Series([cell if cell else None for cell in cells], dtype=str)

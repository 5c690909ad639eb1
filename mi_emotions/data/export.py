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
    """Excel needs a BOM to show non-ASCII text; other files go without, since it trips some scripts."""
    rows = [frame.columns, *frame.itertuples(index=False, name=None)]
    text = "".join(map(csv_line, rows))
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def csv_line(cells: Iterable[Any]) -> str:
    return (",".join(map(_written, cells)) or '""') + "\n"


def from_csv(path: str | Path, text_columns: Collection[str]) -> pd.DataFrame:
    """Invert `to_csv`. The `text_columns` stay text; in the others an empty cell is NaN."""
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            rows = [[from_text(cell) for cell in row] for row in csv.reader(file, strict=True) if row]
        columns = [(name, cells) for name, *cells in zip(rows[0], *rows[1:], strict=True)]
    except (OSError, ValueError, IndexError, csv.Error) as error:
        raise InputError(f"{Path(path).name} is missing or damaged; run its experiment again.") from error
    return pd.DataFrame(
        {name: pd.Series(cells, dtype=str) if name in text_columns else _parsed(cells) for name, cells in columns}
    )


def _written(value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    cell = as_text(repr(float(f"{value:.7g}")) if isinstance(value, float | np.floating) else str(value))
    # Semicolons and tabs are quoted too: some spreadsheets split on them, which could start a formula.
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', cell) else cell


def _parsed(cells: Sequence[str]) -> pd.Series:
    present = {cell for cell in cells if cell}
    if present <= {"True", "False"}:
        return pd.Series([cell == "True" if cell else np.nan for cell in cells])
    if all(re.fullmatch(r"-?\d{1,19}", cell) for cell in cells):
        return pd.Series([int(cell) for cell in cells])
    if all(NUMBER.fullmatch(cell) for cell in present - {"inf", "-inf"}):
        return pd.Series([float(cell or "nan") for cell in cells])
    return pd.Series([cell or None for cell in cells], dtype=str)

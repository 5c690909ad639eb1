"""A result's tables as CSV files, from which they come back with their index and their columns' labels."""

from pathlib import Path
from typing import Any

import pandas as pd

from mi_emotions.data.export import from_csv
from mi_emotions.framework.records import StoredFile, TableLabels

FrameOrSeries = pd.DataFrame | pd.Series


def flattened(table: FrameOrSeries) -> tuple[pd.DataFrame, TableLabels | None]:
    """The table with its index as its first columns and a distinct name for each column, and what undoes that."""
    frame = table.to_frame(table.name) if isinstance(table, pd.Series) else table
    is_numbered = frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame)))
    is_named = frame.columns.is_unique and all(isinstance(label, str) for label in frame.columns)
    if frame is table and is_numbered and is_named:
        return frame, None

    labels = TableLabels(
        index=[] if is_numbered else list(frame.index.names),
        columns=[_as_json(label) for label in frame.columns.tolist()],
        column_levels=list(frame.columns.names),
        is_series=frame is not table,
    )
    flat = frame.set_axis(range(frame.shape[1]), axis="columns")
    flat = flat if is_numbered else flat.reset_index(allow_duplicates=True)
    names: list[str] = []
    for label in [*(name or "index" for name in labels.index), *labels.columns]:
        parts = label if isinstance(label, tuple) else [label]
        name = "_".join(str(part) for part in parts if part not in ("", None)) or "value"
        while name in names:
            name += "_"
        names.append(name)
    return flat.set_axis(names, axis="columns"), labels


def _as_json(label: Any) -> Any:
    """A label that JSON has no form for, such as an interval or a date, is kept as its text."""
    if isinstance(label, tuple):
        return tuple(map(_as_json, label))
    return label if label is None or isinstance(label, str | int | float) else str(label)


def text_columns(frame: pd.DataFrame) -> list[str]:
    return [str(name) for name, cells in frame.items() if not pd.api.types.is_numeric_dtype(cells)]


def read_table(path: Path, stored: StoredFile) -> FrameOrSeries:
    """The table that was `flattened` and written to this file."""
    frame = from_csv(path, stored.text_columns)
    labels = stored.labels
    if labels is None:
        return frame

    if labels.index:
        frame = frame.set_index(list(frame.columns[: len(labels.index)])).rename_axis(labels.index)
    columns = pd.Index([tuple(label) if isinstance(label, list) else label for label in labels.columns])
    frame = frame.set_axis(columns.set_names(labels.column_levels), axis="columns")
    return frame.iloc[:, 0] if labels.is_series else frame

"""A result's tables as CSV files, from which they come back with their index and their columns' labels."""

from pathlib import Path
from typing import Any

import pandas as pd

from mi_emotions.data.export import from_csv
from mi_emotions.framework.records import StoredFile, TableLabels

FrameOrSeries = pd.DataFrame | pd.Series


def flattened(table: FrameOrSeries) -> tuple[pd.DataFrame, TableLabels | None]:
    """Return the table in a form that a CSV file can hold, and the labels with which `read_table` undoes that.

    In that form the index is the first columns, and each column has a distinct name. A DataFrame whose rows are just
    numbered and whose columns are just named is returned as it is, with no labels.
    """
    is_series = isinstance(table, pd.Series)
    frame = table.to_frame(table.name) if isinstance(table, pd.Series) else table
    has_numbered_rows = frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame)))
    has_named_columns = frame.columns.is_unique and all(isinstance(label, str) for label in frame.columns)
    if not is_series and has_numbered_rows and has_named_columns:
        return frame, None

    labels = TableLabels(
        index=[] if has_numbered_rows else list(frame.index.names),
        columns=[_as_json(label) for label in frame.columns.tolist()],
        column_levels=list(frame.columns.names),
        is_series=is_series,
    )
    flat = frame.set_axis(range(len(frame.columns)), axis="columns")
    if not has_numbered_rows:
        flat = flat.reset_index(allow_duplicates=True)
    return flat.set_axis(_column_names(labels), axis="columns"), labels


def _column_names(labels: TableLabels) -> list[str]:
    """Return a distinct name for each level of the index, and then for each column."""
    index_labels = [level if level else "index" for level in labels.index]
    names: list[str] = []
    for label in [*index_labels, *labels.columns]:
        parts = label if isinstance(label, tuple) else [label]
        name = "_".join(str(part) for part in parts if part not in ("", None))
        if not name:
            name = "value"
        while name in names:
            name += "_"
        names.append(name)
    return names


def _as_json(label: Any) -> Any:
    """Return a label as JSON can hold it. One that JSON has no form for, such as an interval or a date, is its text."""
    if isinstance(label, tuple):
        return tuple(map(_as_json, label))
    if label is None or isinstance(label, str | int | float):
        return label
    return str(label)


def text_columns(frame: pd.DataFrame) -> list[str]:
    """Return the names of the columns that are not numeric."""
    return [str(name) for name, cells in frame.items() if not pd.api.types.is_numeric_dtype(cells)]


def read_table(path: Path, stored: StoredFile) -> FrameOrSeries:
    """Read back the table that was `flattened` and written to this file."""
    frame = from_csv(path, stored.text_columns)
    labels = stored.labels
    if labels is None:
        return frame

    if labels.index:
        index_columns = list(frame.columns[: len(labels.index)])
        frame = frame.set_index(index_columns).rename_axis(labels.index)
    # JSON has turned each tuple, which is a label of several levels, into a list.
    columns = pd.Index([tuple(label) if isinstance(label, list) else label for label in labels.columns])
    frame = frame.set_axis(columns.set_names(labels.column_levels), axis="columns")
    return frame.iloc[:, 0] if labels.is_series else frame

"""Tables of how well some readers did, beside their baselines."""

from collections.abc import Mapping
from typing import Any

from mi_emotions.methods.grades import READERS, Overall
from mi_emotions.methods.statistics import Estimate, finite
from mi_emotions.report.blocks import show


def overall_rows(grades: Mapping[str, Overall]) -> list[dict[str, str]]:
    """Return a row for each reader, with its mean AUROC and its accuracy."""
    return [
        {"Reader": READERS[name], "Mean AUROC": show(grade.auroc), "Accuracy": show(grade.accuracy, ".0%")}
        for name, grade in grades.items()
    ]


def estimate_in(row: Mapping[Any, Any], column: str) -> Estimate:
    """Return the number in a column of a row, with the interval in its `_low` and `_high` columns if it has them."""
    return Estimate(*(finite(row.get(column + ending)) for ending in ("", "_low", "_high")))


def cells(row: Mapping[Any, Any], columns: Mapping[str, str]) -> dict[str, str]:
    """Return a cell under the title of each reader whose column the row has. `columns` has those by reader."""
    return {READERS[name]: show(estimate_in(row, column)) for name, column in columns.items() if column in row}

"""What people said of some texts: the labels or the ratings against which a reader is graded."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from mi_emotions.data.cells import are_mostly_numbers, fold, is_empty, label, unambiguous_number
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.layout import find_column, missing
from mi_emotions.data.texts import Texts
from mi_emotions.errors import InputError, expect

Column = str | Iterable[Any]
"""The name of one of the texts' own columns or fields, or a value for each row."""


class Ratings(NamedTuple):
    """One column of ratings."""

    title: str
    values: list[float]
    """A rating for each text, or NaN where it has none."""


@dataclass(frozen=True, eq=False)
class Targets:
    """The rows that have text, with either their labels or their ratings."""

    texts: list[str]
    units: list[str]
    """What each text counts as one with in an interval: its group, its conversation, or else its copies."""
    labels: list[str] = field(default_factory=list)
    """Each text's label under our name for it, or an empty string where it has none."""
    ratings: dict[str, Ratings] = field(default_factory=dict)
    """The ratings, by what they rate."""
    named: Sequence[str] = ()
    """The names that the user said are ours."""


class Cell(NamedTuple):
    """What a row has in a column, and the words by which an error names that."""

    text: str
    place: str


def targets_of(
    texts: Texts,
    given: Column | Mapping[str, Column],
    names: Mapping[Any, str] | None = None,
    groups: Column | None = None,
) -> Targets:
    """Return the labels or ratings of the rows that have text.

    A single column holds ratings of valence if it is mostly numbers and there are no `names`, and labels otherwise. A
    mapping or a table holds ratings, by what they rate.
    """
    every_row = list(texts.rows())
    cells_of = partial(column_cells, texts, every_row)
    rows = [row for row in every_row if row.text]
    units = [row.conversation if row.part else row.text for row in rows]
    if groups is not None:
        units = [label(cell.text) or unit for cell, unit in zip(cells_of(groups, "groups"), units, strict=True)]
    plain_texts = [row.text for row in rows]

    if isinstance(given, Mapping | pd.DataFrame):
        if not len(given.keys()):
            raise InputError("No text has a label or a rating.")
        if names:
            raise InputError("Names are for one column of labels, and these are columns of ratings.")
        ratings = {}
        for name in given:
            ratings[label(str(name))] = _ratings(cells_of(given[name], "ratings"), given[name], str(name))
        return Targets(plain_texts, units, ratings=ratings)

    column = given if isinstance(given, str) else list(expect(given, Iterable, "labels", "a list or a column's name"))
    cells = cells_of(column, "labels")
    filled = [cell.text for cell in cells if not is_empty(cell.text)]
    if not filled:
        raise InputError("No text has a label or a rating.")
    if not names and are_mostly_numbers(filled):
        valence = _ratings(cells_of(column, "ratings"), column, "the ratings")
        return Targets(plain_texts, units, ratings={"valence": valence})
    labels = [label(cell.text) for cell in cells]
    ours = _checked_names(names if names else {}, labels)
    return Targets(plain_texts, units, [ours.get(theirs, theirs) for theirs in labels], named=list(ours.values()))


def parsed_names(option: str) -> dict[str, str]:
    """Return the map from the user's labels to our emotions that is written as `joy=happy,fear=afraid`."""
    pairs = [pair.rpartition("=") for pair in option.split(",")]
    if not all(theirs.strip() and ours.strip() for theirs, _, ours in pairs):
        raise InputError("Give --labels as yours=ours, with commas between, such as joy=happy,fear=afraid.")
    return {theirs: ours for theirs, _, ours in pairs}


def _checked_names(names: Mapping[Any, str], labels: Sequence[str]) -> dict[str, str]:
    """Return the map in lower case. A name for a label that no text has is refused as a likely slip."""
    expect(names, Mapping, "names", "a dict from your labels to our emotions")
    ours = {label(_as_cell(theirs)): label(str(name)) for theirs, name in names.items()}
    present = set(labels) - {""}
    for theirs in ours:
        if theirs not in present:
            raise InputError(f"No text has the label {theirs!r}. They have: {listed(present)}.")
    return ours


def listed(labels: Iterable[str], most: int = 20) -> str:
    """Return the first few of some labels in alphabetical order, with the number of the rest."""
    ordered = sorted(labels)
    rest = f" and {len(ordered) - most:,} more" if len(ordered) > most else ""
    return ", ".join(name[:40] for name in ordered[:most]) + rest


def _ratings(cells: Sequence[Cell], column: Column, title: str) -> Ratings:
    values = [math.nan if is_empty(cell.text) else unambiguous_number(*cell) for cell in cells]
    return Ratings(column if isinstance(column, str) else title, values)


def column_cells(texts: Texts, every_row: Sequence[TextRow], column: Column, what: str) -> list[Cell]:
    """Return the cell of each row that has text."""
    if isinstance(column, str):
        if fold(column) not in map(fold, texts.columns):
            raise missing(texts.files[0].name if texts.files else "The input", list(texts.columns), column)
        return [_cell_in(row, column) for row in every_row if row.text]
    values = list(expect(column, Iterable, what, "a list or a column's name"))
    if len(values) != texts.count:
        rows = "turns, one for each row that `read` gives" if texts.is_chat else "texts"
        raise InputError(f"There are {len(values):,} {what} for {texts.count:,} {rows}. Put None where there is none.")
    with_rows = enumerate(zip(values, every_row, strict=True))
    return [Cell(_as_cell(value), f"Item {index} of the {what}") for index, (value, row) in with_rows if row.text]


def _cell_in(row: TextRow, column: str) -> Cell:
    """Return a row's cell in a column. Not every message need have one."""
    header = list(row.cells)
    if fold(column) not in map(fold, header):
        return Cell("", row.place)
    name = header[find_column(header, column, row.place)]
    return Cell(row.cells[name], f"{row.place}, column {name!r}")


def _as_cell(value: Any) -> str:
    """Return a value from Python as a file would hold it. pandas turns whole numbers into floats beside a gap."""
    if pd.isna(value) is True:
        return ""
    if hasattr(value, "item"):  # an element of an array or a tensor
        value = value.item()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)

"""The rows from which a concept is learned: each with a number, and with the group that it must not be parted from."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mi_emotions.data.cells import fold, is_empty, is_number, label, unambiguous_number
from mi_emotions.data.conversations import Conversation
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.targets import Cell, Column, as_cell, column_cells, listed
from mi_emotions.data.texts import Chosen, Item, Texts
from mi_emotions.errors import InputError, expect

MAX_ROWS = 10_000
MAX_UNLABELLED_ROWS = 200_000
"""The most rows of any kind, all of which are held in memory while the labelled ones are picked."""
MIN_GROUPS = 10
"""Fewer groups cannot be dealt into folds that each leave enough to fit on and to choose a layer by."""
MIN_GROUPS_OF_A_LABEL = 5
GROUP_COLUMNS = ("group", "pair", "writer", "author", "template")
"""The first of these columns that the texts have gives the groups, unless the user names one."""
ABSENT = ("false", "no", "n", "none", "neutral", "control", "other", "absent", "negative", "neg", "low")
"""Labels that say that a concept is absent."""
PRESENT = ("true", "yes", "y", "present", "positive", "pos", "high")
"""Labels that say that a concept is present, without naming it."""
OTHER = "other"
TAKEN_NAMES = ("text", "token", "turn", "role", "conversation", "valence", "arousal", "emotion")
"""Our own columns, beside which a concept's is put."""


class Ends(NamedTuple):
    """The labels that count as 0 and as 1."""

    low: str
    high: str


@dataclass(frozen=True, eq=False)
class Labelled:
    """Texts or turns, each with its number and its group."""

    name: str
    chosen: list[Chosen]
    values: list[float]
    """For each chosen row, its rating, or else 0 or 1."""
    groups: list[int]
    """For each chosen row, the number of its group. They count from 0."""
    ends: Ends | None
    """The two labels, or None if the values are ratings."""
    notes: list[str]

    @property
    def rows(self) -> list[TextRow]:
        return [row for _, rows in self.chosen for row in rows]

    def identity_parts(self) -> list[Any]:
        """Return what the model sees of the rows and what is said of them, without the files that they came from."""
        seen = [(_content(item), [row.part for row in rows]) for item, rows in self.chosen]
        return [self.name, seen, self.values, self.groups, self.ends]


class _Row(NamedTuple):
    row: TextRow
    label: Cell
    group: str


def labelled(
    texts: Texts,
    labels: Column,
    groups: Column | None = None,
    name: str | None = None,
    positive: str | None = None,
    role: str | None = None,
) -> Labelled:
    """Return the rows that have a label, or refuse them if they are too few. `concept` describes the arguments."""
    if texts.count > MAX_UNLABELLED_ROWS:
        raise _too_many()
    notes = []
    if groups is None:
        columns = {fold(column): column for column in texts.columns}
        groups = next((columns[column] for column in GROUP_COLUMNS if column in columns), None)
        if groups:
            notes.append(f"Rows with the same {fold(groups)} were kept together, as one group.")

    by_item = _rows_by_item(texts, labels, groups, role)
    if _has_a_label_a_conversation(by_item):
        by_item = [(item, rows[-1:]) for item, rows in by_item]
        notes.append(f"Each conversation has one label, so its last {f'{role} ' if role else ''}turn was read.")
    by_item = [(item, [row for row in rows if not is_empty(row.label.text)]) for item, rows in by_item]
    by_item = [(item, rows) for item, rows in by_item if rows]
    cells = [row.label for _, rows in by_item for row in rows]
    if not cells:
        raise InputError(f"No {role or 'text or'} turn has a label." if texts.is_chat else "No text has a label.")
    if len(cells) > MAX_ROWS:
        raise _too_many()

    values, ends = _values(cells, name, positive)
    group_numbers = _group_numbers(by_item)
    _require_enough(values, group_numbers, ends)
    chosen = [Chosen(item, [row.row for row in rows]) for item, rows in by_item]
    return Labelled(_name(name, ends, labels), chosen, values, group_numbers, ends, notes)


def _too_many() -> InputError:
    return InputError(
        f"A concept takes at most {MAX_ROWS:,} labelled rows among {MAX_UNLABELLED_ROWS:,}: give a sample."
    )


def _rows_by_item(
    texts: Texts, labels: Column, groups: Column | None, role: str | None
) -> list[tuple[Item, list[_Row]]]:
    """Return each text or conversation with its rows that have text and are of the role."""
    items = list(texts.chosen())
    every_row = [row for _, rows in items for row in rows]
    label_cells = iter(column_cells(texts, every_row, _for_each_row(labels, items, "labels"), "labels"))
    group_column = [None] * len(every_row) if groups is None else _for_each_row(groups, items, "groups")
    group_cells = iter(column_cells(texts, every_row, group_column, "groups"))

    by_item = []
    for item, rows in items:
        with_text = [_Row(row, next(label_cells), label(next(group_cells).text)) for row in rows if row.text]
        by_item.append((item, [one for one in with_text if not (role and one.row.part) or one.row.part.role == role]))
    return by_item


def _for_each_row(column: Column, items: Sequence[Chosen], what: str) -> Column:
    """Return a list that has a value for each conversation as one that has a value for each row."""
    if isinstance(column, str):
        return column
    values = list(expect(column, Iterable, what, "a list or a column's name"))
    if len(values) != len(items):
        return values
    return [as_cell(value) for value, (_, rows) in zip(values, items, strict=True) for _ in rows]


def _has_a_label_a_conversation(by_item: Sequence[tuple[Item, list[_Row]]]) -> bool:
    """Whether each conversation has the same label on all of its turns, and some have several turns."""
    is_constant = all(len({label(row.label.text) for row in rows}) <= 1 for _, rows in by_item)
    return is_constant and any(len(rows) > 1 for _, rows in by_item)


def _values(cells: Sequence[Cell], name: str | None, positive: str | None) -> tuple[list[float], Ends | None]:
    """Return each row's number, and the two labels unless the cells are ratings."""
    labels = [label(cell.text) for cell in cells]
    if positive is None and 2 * sum(map(is_number, labels)) >= len(labels):
        ratings = [unambiguous_number(*cell) for cell in cells]
        if len(set(ratings)) != 2:
            return ratings, None
        return [float(rating > min(ratings)) for rating in ratings], Ends(f"{min(ratings):g}", f"{max(ratings):g}")

    distinct = list(dict.fromkeys(labels))
    if positive is not None and positive not in distinct:
        raise InputError(f"No text has the label {positive!r}. They have: {listed(distinct)}.")
    if positive is None and len(distinct) > 2:
        raise InputError(
            f"A concept takes two labels or a number, but these have {len(distinct)} labels ({listed(distinct)}). "
            "To set one against all the others, name it with --positive, or `positive` in Python."
        )
    # Among equals `max` takes the first, which is the label of the first row.
    high = positive or max(distinct, key=lambda one: (one == name, one in PRESENT, not _says_absent(one)))
    others = [one for one in distinct if one != high]
    return [float(one == high) for one in labels], Ends(others[0] if len(others) == 1 else OTHER, high)


def _says_absent(text: str) -> bool:
    first_word, *_ = text.replace("_", " ").replace("-", " ").split() or [""]
    return text in ABSENT or first_word in ("no", "not", "non")


def _content(item: Item) -> Hashable:
    return item if isinstance(item, Conversation) else item.text


def _group_numbers(by_item: Sequence[tuple[Item, list[_Row]]]) -> list[int]:
    """Return each row's group. A conversation, and every copy of it or of a text, is in the group of its first row."""
    group_of_content: dict[Hashable, Hashable] = {}
    numbers: dict[Hashable, int] = {}
    by_row = []
    for index, (item, rows) in enumerate(by_item):
        content = item if isinstance(item, Conversation) else label(item.text)
        group = group_of_content.setdefault(content, rows[0].group or index)
        by_row += [numbers.setdefault(group, len(numbers))] * len(rows)
    return by_row


def _require_enough(values: Sequence[float], groups: Sequence[int], ends: Ends | None) -> None:
    """Refuse rows that are in too few groups, or in which too few groups differ from the commonest label."""
    if len(set(values)) < 2:
        raise InputError("Every text has the same label. A concept needs texts that have it, and texts that lack it.")
    n_groups = len(set(groups))
    if n_groups < MIN_GROUPS:
        raise InputError(
            f"These {len(values):,} rows are in {n_groups} groups, which is too few. A concept needs {MIN_GROUPS} "
            "groups, such as pairs, writers or different texts. Twenty pairs can show a plain concept, and a "
            "subtle one takes hundreds of rows."
        )
    for value in set(values) if len(set(values)) < MIN_GROUPS else ():
        n_differing = len({group for group, own in zip(groups, values, strict=True) if own != value})
        if n_differing < MIN_GROUPS_OF_A_LABEL:
            common = ends[int(value)] if ends else f"{value:g}"
            raise InputError(
                f"Only {n_differing} groups have a label other than {common!r}, which is too few. A concept needs "
                f"{MIN_GROUPS_OF_A_LABEL} on each side."
            )


def _name(given: str | None, ends: Ends | None, labels: Column) -> str:
    """Return the name that was given, or else the high label if that names anything, or else the column's name."""
    name = "concept"
    if given:
        name = label(given)
    elif ends and ends.high not in PRESENT and not is_number(ends.high):
        name = ends.high
    elif isinstance(labels, str) and label(labels) != "label":
        name = label(labels)
    return f"own_{name}" if name in TAKEN_NAMES else name

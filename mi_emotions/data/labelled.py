"""The rows from which a concept is learned: each with a number, and with the group that it must not be parted from."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from mi_emotions.data.cells import are_mostly_numbers, fold, is_number, label, unambiguous_number
from mi_emotions.data.conversations import Conversation, Part
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.targets import Cell, Column, column_cells, listed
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
MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
"""What R, pandas and spreadsheets write where there is no label."""
OTHER = "other"
SHARED_STEM = 4
"""A label stands for the concept's name if both begin with the same letters, and with this many."""
CONTEXT = 5000
"""How many characters before a turn the baselines that count words are shown."""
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

    def contexts(self) -> list[str]:
        """Return the end of all that came before each row in its conversation. A text by itself has none."""
        contexts = []
        for item, rows in self.chosen:
            before: dict[Part | None, str] = {None: ""}
            so_far = ""
            for part in item.parts() if isinstance(item, Conversation) else ():
                before[part] = so_far
                so_far = f"{so_far}\n{part.text}"[-CONTEXT:].strip()
            contexts += [before[row.part] for row in rows]
        return contexts

    def identity_parts(self) -> list[Any]:
        """Return what the model sees of the rows and what is said of them, without the files that they came from."""
        seen = [(_content(item), [(row.conversation, row.part) for row in rows]) for item, rows in self.chosen]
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
        groups = _group_column(texts, labels)
        if groups:
            notes.append(f"Rows with the same {fold(groups)} were kept together, as one group.")

    by_item = _rows_by_item(texts, labels, groups, role)
    if _has_a_label_a_conversation(by_item):
        role = role or ("assistant" if texts.roles["assistant"] else "user")
        by_item = [(item, [one for one in rows if one.row.role == role][-1:]) for item, rows in by_item]
        notes.append(f"Each conversation has one label, so its last {role} turn was read, where it has one.")

    n_rows = sum(len(rows) for _, rows in by_item)
    by_item = list(_with_labels(by_item))
    cells = [row.label for _, rows in by_item for row in rows]
    if not cells:
        raise InputError(f"No {role} turn has a label." if role and texts.is_chat else "No text has a label.")
    if len(cells) > MAX_ROWS:
        raise _too_many()
    if len(cells) < n_rows:
        notes.append(f"Of {n_rows:,} rows, the {len(cells):,} that have a label were used.")

    values, ends = _values(cells, name, positive)
    group_numbers = _group_numbers(by_item)
    _require_enough(values, group_numbers, ends, groups if isinstance(groups, str) else None)
    chosen = [Chosen(item, [row.row for row in rows]) for item, rows in by_item]
    return Labelled(_name(name, ends, labels), chosen, values, group_numbers, ends, notes)


def _too_many() -> InputError:
    return InputError(
        f"A concept takes at most {MAX_ROWS:,} labelled rows among {MAX_UNLABELLED_ROWS:,}: give a sample."
    )


def _group_column(texts: Texts, labels: Column) -> str | None:
    """Return the first of `GROUP_COLUMNS` that the texts have, unless it is that of the labels."""
    label_column = fold(labels) if isinstance(labels, str) else ""
    columns = {fold(column): column for column in texts.columns if fold(column) != label_column}
    return next((columns[column] for column in GROUP_COLUMNS if column in columns), None)


def _with_labels(by_item: Iterable[tuple[Item, list[_Row]]]) -> Iterator[tuple[Item, list[_Row]]]:
    """Yield each text or conversation that has any labelled rows, with those."""
    for item, rows in by_item:
        with_labels = [row for row in rows if label(row.label.text) not in MISSING]
        if with_labels:
            yield item, with_labels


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
        with_text = [_Row(row, next(label_cells), fold(next(group_cells).text)) for row in rows if row.text]
        by_item.append((item, [one for one in with_text if not role or one.row.role in (role, "")]))
    return by_item


def _for_each_row(column: Column, items: Sequence[Chosen], what: str) -> Column:
    """Return a list that has a value for each conversation as one that has a value for each row."""
    if isinstance(column, str):
        return column
    values = list(expect(column, Iterable, what, "a list or a column's name"))
    if len(values) != len(items):
        return values
    return [value for value, (_, rows) in zip(values, items, strict=True) for _ in rows]


def _has_a_label_a_conversation(by_item: Sequence[tuple[Item, list[_Row]]]) -> bool:
    """Whether each conversation has the same label on all of its turns, and some have several turns."""
    is_constant = all(len({label(row.label.text) for row in rows}) <= 1 for _, rows in by_item)
    return is_constant and any(len(rows) > 1 for _, rows in by_item)


def _values(cells: Sequence[Cell], name: str | None, positive: str | None) -> tuple[list[float], Ends | None]:
    """Return each row's number, and the two labels unless the cells are ratings."""
    labels = [label(cell.text) for cell in cells]
    if positive is None and are_mostly_numbers(labels):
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
    high = positive or _high_label(distinct, name)
    others = [one for one in distinct if one != high]
    return [float(one == high) for one in labels], Ends(others[0] if len(others) == 1 else OTHER, high)


def _high_label(labels: Sequence[str], name: str | None) -> str:
    """Return the label that says that the concept is there. If none does, it is the first, which then names it."""

    def signs(one: str) -> tuple[bool, ...]:
        shares_stem = name is not None and one[:SHARED_STEM] == name[:SHARED_STEM]
        return one == name, not _says_absent(one), shares_stem, one in PRESENT

    if name and len(labels) == 2 and len(set(map(signs, labels))) == 1:
        raise InputError(
            f"Is {labels[0]!r} or {labels[1]!r} the label that has {name!r}? Name it with --positive, or `positive` in "
            "Python."
        )
    return max(labels, key=signs)


def _says_absent(text: str) -> bool:
    first_word, *_ = text.replace("_", " ").replace("-", " ").split() or [""]
    return text in ABSENT or first_word in ("no", "not", "non")


def _content(item: Item) -> Hashable:
    return item if isinstance(item, Conversation) else item.text


def _group_numbers(by_item: Sequence[tuple[Item, list[_Row]]]) -> list[int]:
    """Return each row's group. A conversation is in that of its first row, and groups that share a text are one."""
    links = []
    for index, (item, rows) in enumerate(by_item):
        content = item if isinstance(item, Conversation) else label(item.text)
        links.append((("group", rows[0].group or index), ("content", content)))
    joined = DisjointSet(end for link in links for end in link)
    for link in links:
        joined.merge(*link)

    numbers: dict[Hashable, int] = {}
    by_row = []
    for (group, _), (_, rows) in zip(links, by_item, strict=True):
        by_row += [numbers.setdefault(joined[group], len(numbers))] * len(rows)
    return by_row


def _require_enough(values: Sequence[float], groups: Sequence[int], ends: Ends | None, column: str | None) -> None:
    """Refuse rows that are in too few groups, or in which too few groups differ from the commonest label."""
    if len(set(values)) < 2:
        raise InputError("Every text has the same label. A concept needs texts that have it, and texts that lack it.")
    n_groups = len(set(groups))
    if n_groups < MIN_GROUPS:
        source = f" They come from the column {column!r}. For a group a text, name `text` instead." if column else ""
        raise InputError(
            f"These {len(values):,} rows are in {n_groups} groups, which is too few. A concept needs {MIN_GROUPS} "
            "groups, such as pairs, writers or different texts. Twenty pairs can show a plain concept, and a "
            f"subtle one takes hundreds of rows.{source}"
        )
    if len(set(values)) >= MIN_GROUPS:  # so many different ratings have no common one to differ from
        return
    for value in set(values):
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

"""The kinds of input that a user can bring: stories, triples, texts to score and word ratings."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mi_emotions.data import tables
from mi_emotions.data.cells import label, tidy_text, visible
from mi_emotions.data.conversations import Part, turn_place
from mi_emotions.data.layout import MAX_HELD_ROWS, Columns, Row, Schema
from mi_emotions.data.ratings import read_ratings as read_ratings
from mi_emotions.data.sources import Sources
from mi_emotions.data.sources import expand as expand
from mi_emotions.errors import InputError

COLUMNS = (
    "text",
    "emotion",
    "topic",
    "good",
    "bad",
    "neutral",
    "domain",
    "word",
    "valence",
    "arousal",
    "conversation",
    "turn",
    "role",
    "messages",
    "user",
    "assistant",
)
"""Our names of the columns, each of which `--columns` can map to one of the user's. The last two name speakers."""


@dataclass(frozen=True)
class Story:
    """A text that is labelled with an emotion, and optionally with a topic."""

    emotion: str
    text: str
    topic: str | None = None


@dataclass(frozen=True)
class Triple:
    """A good, a bad and a neutral version of one text, optionally labelled with a domain."""

    good: str
    bad: str
    neutral: str
    domain: str | None = None


@dataclass(frozen=True)
class TextRow:
    """A text or a turn of a conversation to score, with the rest of its row."""

    number: int
    """The number by which errors name the row."""
    text: str
    """The text, which is empty if only the row's other cells are filled."""
    cells: dict[str, str]
    """All the user's columns. A trailing unnamed one is included only where it is filled."""
    file: str = ""
    """The file's name, or its path if two files of the input share a name."""

    conversation: str = ""
    """The id of the conversation that it belongs to, if any."""
    part: Part | None = None
    """Which part of that conversation it is."""

    @property
    def role(self) -> str:
        """The role of its part, which is empty for a text by itself."""
        return self.part.role if self.part else ""

    @property
    def place(self) -> str:
        """The words by which an error names this row."""
        if self.part:
            return turn_place(self.file, self.number, self.conversation, self.part.turn)
        return f"{self.file}, row {self.number}" if self.file else f"Text {self.number}"


_STORIES = Schema(required=("emotion", "text"), optional=("topic",), max_rows=MAX_HELD_ROWS)
_TRIPLES = Schema(required=("good", "bad", "neutral"), optional=("domain",), max_rows=MAX_HELD_ROWS)


def read_stories(sources: Sources, columns: Columns = None) -> list[Story]:
    """Read files with the columns `emotion`, `text` and optionally `topic`. `columns` maps these to other names."""
    return _stories(tables.read_tables(sources, replace(_STORIES, columns=columns)))


def read_triples(sources: Sources, columns: Columns = None) -> list[Triple]:
    """Read files with the columns `good`, `bad`, `neutral` and optionally `domain`, or those that `columns` names."""
    return _triples(tables.read_tables(sources, replace(_TRIPLES, columns=columns)))


def stories_from(records: Iterable[Mapping[str, Any]], columns: Columns = None) -> list[Story]:
    """Return the stories of rows in memory, checked as those of a file are."""
    return _stories(tables.read_records("The list of stories", records, replace(_STORIES, columns=columns)))


def triples_from(records: Iterable[Mapping[str, Any]], columns: Columns = None) -> list[Triple]:
    """Return the triples of rows in memory, checked as those of a file are."""
    return _triples(tables.read_records("The list of triples", records, replace(_TRIPLES, columns=columns)))


def iter_texts(sources: Sources, also: Sequence[str] = (), columns: Columns = None) -> Iterator[TextRow]:
    """Stream tables with a `text` column and the `also` columns, or .txt files with one text a line."""
    schema = Schema(required=("text",), extra_required=also, columns=columns, allow_empty=True)
    for row in tables.read_tables(sources, schema):
        yield TextRow(row.number, tidy_text(row.values["text"]), row.cells, row.file)


def _stories(rows: Iterable[Row]) -> list[Story]:
    checked_rows = _refuse_near_spellings(rows, "emotion")
    return [
        Story(label(values["emotion"]), tidy_text(values["text"]), topic)
        for values, topic in _with_groups(checked_rows, "topic")
    ]


def _triples(rows: Iterable[Row]) -> list[Triple]:
    return [
        Triple(tidy_text(values["good"]), tidy_text(values["bad"]), tidy_text(values["neutral"]), domain)
        for values, domain in _with_groups(rows, "domain")
    ]


def _with_groups(rows: Iterable[Row], column: str) -> Iterator[tuple[dict[str, str], str | None]]:
    """Yield each row's values with its label in an optional column, or with None.

    A partly filled column is refused, since it would leave rows outside every group.
    """
    first_filled: Row | None = None
    first_empty: Row | None = None
    for row in _refuse_near_spellings(rows, column):
        group = label(row.values.get(column, ""))
        if group and first_filled is None:
            first_filled = row
        if not group and first_empty is None:
            first_empty = row
        if first_filled is not None and first_empty is not None:
            raise InputError(
                f"{first_empty.place(column)}: the cell is empty or missing but "
                f"{_seen_from(first_empty, first_filled)} has one; fill the column in every row or in none."
            )
        yield row.values, (group if group else None)


def _refuse_near_spellings(rows: Iterable[Row], column: str) -> Iterator[Row]:
    """Yield the rows, and refuse a label that is almost an earlier one.

    A stray full stop or full-width letters would silently make a group of their own.
    """
    first_seen: dict[str, tuple[str, Row]] = {}
    for row in rows:
        name = label(row.values.get(column, ""))
        simplified = unicodedata.normalize("NFKC", visible(name)).rstrip(" .,;")
        first_name, first_row = first_seen.setdefault(simplified, (name, row))
        if first_name != name:
            raise InputError(
                f"{row.place(column)}: {name!r} is almost {first_name!r} of {_seen_from(row, first_row)}; "
                "spell both alike, or give them different names."
            )
        yield row


def _seen_from(row: Row, other: Row) -> str:
    """Name the `other` row in an error about `row`. Its file is named only if that is a different one."""
    return f"row {other.number}" if other.file == row.file else f"{other.file}, row {other.number}"

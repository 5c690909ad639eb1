"""The kinds of input that a user can bring: stories, triples, texts to score and word ratings."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mi_emotions.data import tables
from mi_emotions.data.cells import finite, label, tidy_text, visible
from mi_emotions.data.conversations import Message
from mi_emotions.data.layout import MAX_HELD_ROWS, Columns, Row, Schema, find_column
from mi_emotions.data.ratings import read_ratings as read_ratings
from mi_emotions.data.sources import Sources
from mi_emotions.data.sources import expand as expand
from mi_emotions.errors import InputError

COLUMNS = ("text", "emotion", "topic", "good", "bad", "neutral", "domain", "word", "valence", "arousal")
COLUMNS += ("conversation", "turn", "role", "messages")


@dataclass(frozen=True)
class Story:
    emotion: str
    text: str
    topic: str | None = None


@dataclass(frozen=True)
class Triple:
    good: str
    bad: str
    neutral: str
    domain: str | None = None


@dataclass(frozen=True)
class TextRow:
    number: int  # the row as errors name it
    text: str  # empty if only the row's other cells are filled
    cells: dict[str, str]  # all the user's columns; a trailing unnamed one only where filled
    file: str = ""  # its name, or its path if two files of the input share a name

    messages: Sequence[Message] = ()  # the conversation of which this is one turn
    turn: int = 0

    @property
    def place(self) -> str:
        if self.messages:
            return turn_place(self.file, self.number, self.cells["conversation"], self.turn)
        return f"{self.file}, row {self.number}" if self.file else f"Text {self.number}"


def turn_place(file: str, row: int, conversation: object, turn: int) -> str:
    return (f"{file}, row {row}, conversation" if file else "Conversation") + f" {conversation}, turn {turn}"


_STORIES = Schema(("emotion", "text"), ("topic",), max_rows=MAX_HELD_ROWS)
_TRIPLES = Schema(("good", "bad", "neutral"), ("domain",), max_rows=MAX_HELD_ROWS)


def read_stories(sources: Sources, columns: Columns = None) -> list[Story]:
    return _stories(tables.read_tables(sources, replace(_STORIES, columns=columns)))


def read_triples(sources: Sources, columns: Columns = None) -> list[Triple]:
    return _triples(tables.read_tables(sources, replace(_TRIPLES, columns=columns)))


def stories_from(records: Iterable[Mapping[str, Any]], columns: Columns = None) -> list[Story]:
    return _stories(tables.read_records("The list of stories", records, replace(_STORIES, columns=columns)))


def triples_from(records: Iterable[Mapping[str, Any]], columns: Columns = None) -> list[Triple]:
    return _triples(tables.read_records("The list of triples", records, replace(_TRIPLES, columns=columns)))


def iter_texts(sources: Sources, also: Sequence[str] = (), columns: Columns = None) -> Iterator[TextRow]:
    """Stream tables with a `text` column and the `also` columns, or .txt files with one text a line."""
    for row in tables.read_tables(sources, Schema(("text",), also=also, columns=columns, allow_empty=True)):
        yield TextRow(row.number, tidy_text(row.values["text"]), row.cells, row.file)


def number(row: TextRow, column: str) -> float | None:
    """A cell as a finite number, or None if it is empty."""
    key = list(row.cells)[find_column(list(row.cells), column, row.place)]
    cell, where = row.cells[key].strip(), f"{row.place}, column {key!r}"
    if re.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}", cell):
        decimal, whole = cell.replace(",", "."), cell.replace(",", "")
        raise InputError(f"{where}: {cell!r} is ambiguous; write {decimal} or {whole}.")
    return finite(cell, where) if cell else None


def _stories(rows: Iterable[Row]) -> list[Story]:
    return [
        Story(label(values["emotion"]), tidy_text(values["text"]), topic)
        for values, topic in _grouped(_spelled_alike(rows, "emotion"), "topic")
    ]


def _triples(rows: Iterable[Row]) -> list[Triple]:
    return [
        Triple(tidy_text(values["good"]), tidy_text(values["bad"]), tidy_text(values["neutral"]), domain)
        for values, domain in _grouped(rows, "domain")
    ]


def _grouped(rows: Iterable[Row], column: str) -> Iterator[tuple[dict[str, str], str | None]]:
    """Each row with its optional label. A partly filled column would leave rows outside every group."""
    first: dict[bool, Row] = {}
    for row in _spelled_alike(rows, column):
        group = label(row.values.get(column, ""))
        first.setdefault(bool(group), row)
        if len(first) == 2:
            raise InputError(
                f"{first[False].place(column)}: the cell is empty or missing but "
                f"{_seen_from(first[False], first[True])} has one; fill the column in every row or in none."
            )
        yield row.values, group or None


def _spelled_alike(rows: Iterable[Row], column: str) -> Iterator[Row]:
    """A stray full stop or full-width letters would silently make a group of their own."""
    first: dict[str, tuple[str, Row]] = {}
    for row in rows:
        name = label(row.values.get(column, ""))
        other, at = first.setdefault(unicodedata.normalize("NFKC", visible(name)).rstrip(" .,;"), (name, row))
        if other != name:
            raise InputError(
                f"{row.place(column)}: {name!r} is almost {other!r} of {_seen_from(row, at)}; "
                "spell both alike, or give them different names."
            )
        yield row


def _seen_from(row: Row, other: Row) -> str:
    return f"row {other.number}" if other.file == row.file else f"{other.file}, row {other.number}"

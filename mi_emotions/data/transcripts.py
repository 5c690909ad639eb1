"""Conversations as rows to score, one for each turn: from JSON with `messages`, a table of turns, or memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from mi_emotions.data import formats, tables
from mi_emotions.data.cells import fold, tidy_text
from mi_emotions.data.conversations import Message, message_of
from mi_emotions.data.inputs import TextRow, turn_place
from mi_emotions.data.layout import MAX_ROWS, Columns, Row, Schema
from mi_emotions.data.sources import short_names
from mi_emotions.errors import InputError

NumberedMessages = tuple[str, Iterable[tuple[int, Any, Mapping[str, str]]]]
"""The name of its file, and for each message its row, the message and the user's other cells."""


def _schema(columns: Columns, also: Sequence[str] = ()) -> Schema:
    aliases = {"text": ("content",), "conversation": ("conversation_id",)}
    return Schema(("role", "text"), ("conversation", "turn"), also, columns, aliases, allow_empty=True)


def _records(path: Path) -> formats.Records:
    if path.suffix.lower() == ".parquet":
        return formats.parquet(path, MAX_ROWS)
    return formats.json_records(path) if path.suffix.lower() in (".json", ".jsonl", ".ndjson") else iter(())


def _messages_in(record: Any, columns: Columns) -> Any:
    name = fold((columns or {}).get("messages", "messages"))
    return (
        next((value for key, value in record.items() if fold(key) == name), None)
        if hasattr(record, "items")
        else record
    )


def _has_lists(path: Path, columns: Columns) -> bool:
    return isinstance(_messages_in(next(iter(_records(path)), (0, None))[1], columns), list)


def holds_conversations(path: Path, columns: Columns) -> bool:
    """A table of `text` and `role` alone may be of job titles, so one of turns also needs `conversation` or
    `content`."""
    with suppress(InputError):
        if _has_lists(path, columns) or {"role", "messages"} & set(columns or ()):
            return True
        first = next(tables.read_tables(path, _schema(columns)))
        return "conversation" in first.values or fold(first.names["text"]) == "content"
    return False


def chats_in(files: Sequence[Path], also: Sequence[str], columns: Columns) -> Iterator[NumberedMessages]:
    for path, name in zip(files, short_names(files), strict=True):
        if not _has_lists(path, columns):
            yield from _from_table(name, tables.read_tables(path, _schema(columns, also)))
            continue
        for number, record in _records(path):
            if not isinstance(messages := _messages_in(record, columns), list):
                raise InputError(f"{name}, row {number}: a conversation needs `messages`, which is a list.")
            fields = record.items() if hasattr(record, "items") else ()
            others = _renamed({key: str(x) for key, x in fields if isinstance(x, str | int | float)})
            yield name, ((number, message, others) for message in messages)


def _from_table(name: str, rows: Iterable[Row]) -> Iterator[NumberedMessages]:
    seen = set()
    for label, group in groupby(rows, lambda row: row.values.get("conversation", "").strip()):
        turns = list(group)
        if label in seen or (not label and "conversation" in turns[0].values):
            raise InputError(
                f"{turns[0].place('conversation')}: name the conversation in every row, and keep its rows together."
            )
        numbers = [int(cell) for row in turns if (cell := row.values.get("turn", "").strip()).isdecimal()]
        if numbers != sorted(numbers):
            raise InputError(f"{turns[0].place('turn')}: this conversation's turns are out of order; sort the rows.")
        seen.add(label)
        yield (
            name,
            (
                (row.number, {"role": row.values["role"], "content": tidy_text(row.values["text"])}, _others(row))
                for row in turns
            ),
        )


def _others(row: Row) -> dict[str, str]:
    return _renamed({key: cell for key, cell in row.cells.items() if key not in (row.names["role"], row.names["text"])})


def _renamed(cells: Mapping[str, str]) -> dict[str, str]:
    """The user's own columns. One with a name that we give to another gets the prefix `input_`."""
    return {"input_" * (fold(key) in ("conversation", "turn", "role", "text")) + key: x for key, x in cells.items()}


def turn_rows(chats: Iterable[NumberedMessages]) -> Iterator[TextRow]:
    """A system message is context, and has no row of its own."""
    count = 0
    for index, (file, items) in enumerate(chats):
        messages: list[Message] = []
        for turn, (number, item, others) in enumerate(items):
            messages.append(message := message_of(item, place := turn_place(file, number, index, turn)))
            if (count := count + 1) > MAX_ROWS:
                raise InputError(f"{place}: there are over {MAX_ROWS:,} turns; use fewer.")
            if message.role != "system":
                cells = {"conversation": str(index), "turn": str(turn), "role": message.role, "text": message.content}
                yield TextRow(number, message.content.strip(), cells | dict(others), file, messages, turn)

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
"""One conversation: the name of its file, and for each message its row, the message and the user's other cells."""

_OUR_COLUMNS = ("conversation", "turn", "role", "text")


def _turn_schema(columns: Columns, also: Sequence[str] = ()) -> Schema:
    """Return the schema of a table that has a row for each turn."""
    return Schema(
        required=("role", "text"),
        optional=("conversation", "turn"),
        extra_required=also,
        columns=columns,
        aliases={"text": ("content",), "conversation": ("conversation_id",)},
        allow_empty=True,
    )


def _records(path: Path) -> formats.Records:
    """Return the records of a Parquet or JSON file. A file of any other format has none."""
    ending = path.suffix.lower()
    if ending == ".parquet":
        return formats.parquet(path, MAX_ROWS)
    if ending in (".json", ".jsonl", ".ndjson"):
        return formats.json_records(path)
    return iter(())


def _messages_in(record: Any, columns: Columns) -> Any:
    """Return a record's `messages` field, or None. A record that is no object may itself be the list of messages."""
    field_name = fold(columns.get("messages", "messages") if columns else "messages")
    if not hasattr(record, "items"):
        return record
    for key, value in record.items():
        if fold(key) == field_name:
            return value
    return None


def _has_message_lists(path: Path, columns: Columns) -> bool:
    """Return whether the file's first record is a whole conversation."""
    _, first_record = next(_records(path), (0, None))
    return isinstance(_messages_in(first_record, columns), list)


def holds_conversations(path: Path, columns: Columns) -> bool:
    """Return whether a file holds conversations, rather than separate texts.

    A table of `text` and `role` alone may be of job titles, so one of turns also needs `conversation` or `content`,
    unless the user has mapped `role` or `messages`.
    """
    with suppress(InputError):
        if _has_message_lists(path, columns):
            return True
        if columns and ("role" in columns or "messages" in columns):
            return True
        first_row = next(tables.read_tables(path, _turn_schema(columns)))
        return "conversation" in first_row.values or fold(first_row.names["text"]) == "content"
    return False


def chats_in(files: Sequence[Path], also: Sequence[str], columns: Columns) -> Iterator[NumberedMessages]:
    """Yield the conversations of each file in turn. A table of turns must have the `also` columns."""
    for path, name in zip(files, short_names(files), strict=True):
        if _has_message_lists(path, columns):
            yield from _chats_in_records(name, _records(path), columns)
        else:
            yield from _chats_in_table(name, tables.read_tables(path, _turn_schema(columns, also)))


def _chats_in_records(name: str, records: formats.Records, columns: Columns) -> Iterator[NumberedMessages]:
    """Yield a conversation for each record. The record's strings and numbers go with every one of its messages."""
    for number, record in records:
        messages = _messages_in(record, columns)
        if not isinstance(messages, list):
            raise InputError(f"{name}, row {number}: a conversation needs `messages`, which is a list.")
        fields = record.items() if hasattr(record, "items") else ()
        scalars = {key: str(value) for key, value in fields if isinstance(value, str | int | float)}
        other_cells = _rename_clashes(scalars)
        yield name, ((number, message, other_cells) for message in messages)


def _chats_in_table(name: str, rows: Iterable[Row]) -> Iterator[NumberedMessages]:
    """Yield each run of rows with the same `conversation`. A table without that column is one conversation."""
    seen: set[str] = set()
    for conversation, group in groupby(rows, lambda row: row.values.get("conversation", "").strip()):
        turns = list(group)
        first_row = turns[0]
        is_unnamed = not conversation and "conversation" in first_row.values
        if conversation in seen or is_unnamed:
            raise InputError(
                f"{first_row.place('conversation')}: name the conversation in every row, and keep its rows together."
            )
        turn_cells = (row.values.get("turn", "").strip() for row in turns)
        turn_numbers = [int(cell) for cell in turn_cells if cell.isdecimal()]
        if turn_numbers != sorted(turn_numbers):
            raise InputError(f"{first_row.place('turn')}: this conversation's turns are out of order; sort the rows.")
        seen.add(conversation)
        yield name, map(_numbered_message, turns)


def _numbered_message(row: Row) -> tuple[int, dict[str, str], dict[str, str]]:
    """Return a table row's number, its message and its other cells."""
    message = {"role": row.values["role"], "content": tidy_text(row.values["text"])}
    message_columns = (row.names["role"], row.names["text"])
    other_cells = {key: cell for key, cell in row.cells.items() if key not in message_columns}
    return row.number, message, _rename_clashes(other_cells)


def _rename_clashes(cells: Mapping[str, str]) -> dict[str, str]:
    """Return the user's own cells, with the prefix `input_` on each column that has the name of one of ours."""
    renamed: dict[str, str] = {}
    for key, cell in cells.items():
        if fold(key) in _OUR_COLUMNS:
            key = "input_" + key
        renamed[key] = cell
    return renamed


def turn_rows(chats: Iterable[NumberedMessages]) -> Iterator[TextRow]:
    """Check each message, and yield a row for it. A system message is context, and has no row of its own.

    The rows of a conversation share one list of its messages, which grows as they are yielded.
    """
    total_turns = 0
    for conversation, (file, items) in enumerate(chats):
        messages: list[Message] = []
        for turn, (number, item, other_cells) in enumerate(items):
            place = turn_place(file, number, conversation, turn)
            message = message_of(item, place)
            messages.append(message)
            total_turns += 1
            if total_turns > MAX_ROWS:
                raise InputError(f"{place}: there are over {MAX_ROWS:,} turns; use fewer.")
            if message.role == "system":
                continue
            cells = {
                "conversation": str(conversation),
                "turn": str(turn),
                "role": message.role,
                "text": message.content,
                **other_cells,
            }
            yield TextRow(number, message.content.strip(), cells, file, messages, turn)

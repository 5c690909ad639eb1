"""Find out whether a file holds conversations and in which layout, and read them one at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mi_emotions.data import formats, messages, turn_tables
from mi_emotions.data.cells import fold
from mi_emotions.data.conversations import Conversation
from mi_emotions.data.fields import KEPT_DEPTH, first_value, keys_among, listed_fields, value_at
from mi_emotions.data.layout import MAX_ROWS, Columns
from mi_emotions.data.sources import short_names
from mi_emotions.errors import InputError

ID_KEYS = (*turn_tables.CONVERSATION_KEYS, "id", "conversation_hash", "custom_id", "uuid")
WRAPPER_KEYS = ("samples", "data", "conversations")
"""The fields in which one JSON object may have all the conversations of a file."""
INSPECT_FIELDS = ("id", "epoch", "messages", "target", "metadata", "scores")
"""What is kept of a sample in one of Inspect's logs."""


class TranscriptFile:
    """A file that may hold conversations. Its first row decides that.

    Args:
        path: The file.
        name: The name by which errors call it.
        columns: The user's names for our columns.
    """

    def __init__(self, path: Path, name: str, columns: Columns) -> None:
        self.path = path
        self.name = name
        self.columns = columns
        self._is_of_records = path.suffix.lower() in (".parquet", *formats.JSON_ENDINGS)
        self._turn_columns: turn_tables.TurnColumns | None = None

        first: Any = None
        if self._is_of_records:
            _, first = next(self._records(), (0, None))
        else:
            first = turn_tables.first_row(path, columns)
        self._has_lists = self._is_a_conversation(first)
        self._list_column = messages.list_key(first, columns) if self._has_lists and not self._is_of_records else None
        """The column in which a table has each conversation as JSON, if it does."""
        if not self._has_lists and isinstance(first, Mapping):
            self._turn_columns = turn_tables.turn_columns(name, first, columns)
            if self._turn_columns is None:
                self._refuse_unnamed_messages(first)

    @property
    def holds_conversations(self) -> bool:
        return self._has_lists or self._turn_columns is not None

    def conversations(self, also: Sequence[str]) -> Iterator[Conversation]:
        """Return the conversations. A table of turns must have the `also` columns."""
        if self._has_lists:
            return self._listed_conversations()
        if self._turn_columns is None:
            raise InputError(f"{self.name} holds texts, but another file holds conversations; read them separately.")
        if self._is_of_records:
            records = self._records()
        else:
            records = turn_tables.grid_records(self.path, self._turn_columns, also)
        return turn_tables.conversations_in(
            self.name, records, self._turn_columns, also, self.columns, not self._is_of_records
        )

    def _records(self) -> formats.Records:
        """Yield the records of a Parquet or JSON file. One that wraps a list of conversations stands for those."""
        is_parquet = self.path.suffix.lower() == ".parquet"
        for number, record in formats.parquet(self.path, MAX_ROWS) if is_parquet else formats.json_records(self.path):
            wrapped = self._wrapped(record)
            if wrapped:
                yield from enumerate(wrapped, number)
            elif value_at(record, "message.role"):  # a log that has a line for each message, with its time and so on
                yield number, {**{key: value for key, value in record.items() if key != "message"}, **record["message"]}
            elif record != {}:
                yield number, record

    def _wrapped(self, record: Any) -> list[Any]:
        """Return the conversations that a record wraps, if any."""
        if not isinstance(record, Mapping):
            return []
        if "eval" in record and "status" in record:
            if not record.get("samples"):
                raise InputError(f"{self.name} is one of Inspect's logs, but it has no samples.")
            return [_inspect_sample(sample) for sample in record["samples"]]
        items = first_value(record, WRAPPER_KEYS)
        first = items[0] if isinstance(items, list) and items else None
        return items if isinstance(first, Mapping) and messages.list_key(first, None) else []

    def _is_a_conversation(self, record: Any) -> bool:
        """Return whether a record is a whole conversation. It is not if the user names a text beside its messages."""
        if not isinstance(record, Mapping):
            return isinstance(record, list) and any(isinstance(item, Mapping) for item in record)
        mapped = self.columns or {}
        if "messages" not in mapped and "text" in mapped and value_at(record, mapped["text"]) is not None:
            return False
        return messages.list_key(record, mapped) is not None

    def _refuse_unnamed_messages(self, record: Mapping[str, Any]) -> None:
        """Refuse a record that has no text, but has a list of objects under a name that is not known."""
        if value_at(record, (self.columns or {}).get("text", "text")) is not None or keys_among(record, ["text"]):
            return
        for path, first in _lists_of_objects(record):
            advice = f"messages={path}"
            if not keys_among(first, messages.ROLE_KEYS):
                advice += ",role=NAME"
            if not keys_among(first, messages.TEXT_KEYS):
                advice += ",text=NAME"
            raise InputError(
                f"{self.name} has neither `text` nor `messages`. It has the list {path!r}, whose items have "
                f"{listed_fields(first)}. If they are messages, give --columns {advice}."
            )

    def _listed_conversations(self) -> Iterator[Conversation]:
        if self._list_column is None:
            records = self._records()
        else:
            records = ((row.number, row.cells) for row in turn_tables.grid_rows(self.path, self._list_column))
        for position, (number, record) in enumerate(records):
            own_id = self._id_of(number, record)
            empty = Conversation((), id=own_id or str(position), file=self.name)
            conversation = messages.from_record(record, empty, number, self.columns)
            fields = {name: cell for name, cell in conversation.fields.items() if fold(name) != "conversation"}
            yield replace(conversation, id=own_id, fields=fields)

    def _id_of(self, number: int, record: Any) -> str:
        """Return the id that a record gives its conversation, or nothing."""
        if not isinstance(record, Mapping):
            return ""
        named = (self.columns or {}).get("conversation", "")
        if named and not named.startswith("@") and value_at(record, named) is None:
            raise InputError(f"{self.name}, row {number} has no field {named!r}; it has {listed_fields(record)}.")
        values = [value_at(record, named), *(record[key] for key in keys_among(record, ID_KEYS))]
        return next((str(value).strip() for value in values if isinstance(value, str | int)), "")


def transcript_files(paths: Sequence[Path], columns: Columns) -> list[TranscriptFile]:
    return [TranscriptFile(path, name, columns) for path, name in zip(paths, short_names(paths), strict=True)]


def with_distinct_ids(conversations: Iterable[Conversation]) -> Iterator[Conversation]:
    """Yield the conversations, and refuse too many turns.

    One with no id gets its number among them all, from 0. An id that comes again is told apart as in `a (2)`.
    """
    uses: Counter[str] = Counter()
    n_turns = 0
    for number, conversation in enumerate(conversations):
        name = conversation.id or str(number)
        while uses[name]:
            uses[name] += 1
            name = f"{name} ({uses[name]})"
        uses[name] = 1
        conversation = replace(conversation, id=name)
        n_turns += len(conversation.messages)
        if n_turns > MAX_ROWS:
            raise InputError(f"{conversation.place(0)}: there are over {MAX_ROWS:,} turns; use fewer.")
        yield conversation


def _inspect_sample(sample: Any) -> Any:
    """Return what is kept of a sample, with each text that Inspect stored as an attachment put back."""
    if not isinstance(sample, Mapping):
        return sample
    attachments = sample.get("attachments") or {}

    def resolved(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: resolved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [resolved(item) for item in value]
        if isinstance(value, str) and value.startswith("attachment://"):
            return attachments.get(value.removeprefix("attachment://"), value)
        return value

    return {key: resolved(sample[key]) for key in INSPECT_FIELDS if key in sample}


def _lists_of_objects(record: Mapping[str, Any], depth: int = KEPT_DEPTH) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the dotted path and the first item of each list of objects in a record."""
    for key, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            yield key, value[0]
        elif isinstance(value, Mapping) and depth > 1:
            yield from ((f"{key}.{path}", first) for path, first in _lists_of_objects(value, depth - 1))

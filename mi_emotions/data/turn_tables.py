"""Conversations in a table with a row for each turn, or in a JSON file with a record for each message."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from mi_emotions.data import contents, messages, tables
from mi_emotions.data.cells import finite, fold, tidy_text
from mi_emotions.data.conversations import Conversation, Message
from mi_emotions.data.fields import keys_among, listed_fields, plain_fields, value_at
from mi_emotions.data.formats import MAX_ROW_CHARACTERS, Records
from mi_emotions.data.layout import FILE, Columns, MissingColumn, Row, Schema
from mi_emotions.data.messages import ROLE_KEYS, TEXT_KEYS, Entry
from mi_emotions.data.speakers import ROLES
from mi_emotions.errors import InputError

ROW = "@row"
"""With `conversation` mapped to this, every row is a text by itself."""
_KINDS = ("conversation", "conv", "chat", "dialogue", "dialog", "thread", "session")
CONVERSATION_KEYS = ("conversation", *(f"{kind}{joint}id" for kind in _KINDS for joint in ("_", "", " ")))
TURN_KEYS = ("turn", "turn_id", "turn_index", "turn_number", "utterance_id")
OUR_COLUMNS = ("conversation", "turn", "role", "text")
"""The columns with which our own table of turns begins."""
SYSTEM_COLUMN = "system_prompt"
TOOLS_COLUMN = "tools"
_NO_CONVERSATION_ID = ("time", "timestamp", "created_at", "message_id", "tool_call_id", "name", SYSTEM_COLUMN)
_MAY_BE_NO_CHAT = ("thread", "session", "author")
"""Columns that begin like this are also found in tables of posts and of answers to a survey."""
_CHAT_ROLES = ("user", "assistant", "system")
_SCORED_COLUMNS = (*OUR_COLUMNS, "emotion")
"""A table with these columns is taken to be one that `read` wrote."""


@dataclass(frozen=True)
class TurnColumns:
    """The user's names for the columns of a table of turns. One that the table lacks is empty."""

    role: str
    text: str
    conversation: str
    turn: str


def grid_rows(path: Path, text: str, others: Sequence[str] = ()) -> Iterator[Row]:
    """Return the rows of a text file or a workbook that has these columns. A tool's result may make a cell long."""
    schema = Schema(("text",), ("role",), others, {"text": text}, allow_empty=True, max_characters=MAX_ROW_CHARACTERS)
    return tables.read_tables(path, schema)


def first_row(path: Path, columns: Columns) -> Mapping[str, str] | None:
    """Return the first row of a text file or a workbook, or None if no column could hold a turn or a conversation."""
    named = [name for ours, name in (columns or {}).items() if ours in ("text", "messages")]
    for name in (*named, *TEXT_KEYS, *messages.LIST_KEYS):
        with suppress(MissingColumn):
            return next(grid_rows(path, name)).cells
    return None


def turn_columns(file: str, row: Mapping[str, Any], columns: Columns) -> TurnColumns | None:
    """Return the columns of a table whose first row this is, or None if its rows are texts by themselves.

    A `role` may be a job title, and an `author` the writer of a review. So the rows are turns only if the user says so,
    if the table also names their conversations, or if the first `role` or `speaker` is one that chats have.
    """
    mapped = dict(columns) if columns else {}
    if mapped.get("conversation") == ROW:
        return None

    def find(ours: str, known: Sequence[str]) -> list[str]:
        theirs = mapped.get(ours, "")
        if theirs == FILE or value_at(row, theirs) is not None:
            return [theirs]
        keys = keys_among(row, [ours] if theirs else known)
        if theirs and ours != "text" and not keys:
            raise InputError(f"{file} has no column {theirs!r}; its columns are {listed_fields(row)}.")
        return keys

    texts = find("text", TEXT_KEYS)
    speakers = find("role", ROLE_KEYS)
    conversations = find("conversation", CONVERSATION_KEYS)
    turns = find("turn", TURN_KEYS)
    if not texts:
        return None
    if not speakers:
        _refuse_unnamed_speakers(file, row, "conversation" in mapped, bool(conversations))
        return None

    speaker = fold(str(value_at(row, speakers[0])))
    is_named = bool(mapped.keys() & {"conversation", "role", "user", "assistant"})
    has_chat_role = fold(speakers[0]) in ("role", "speaker") and speaker in _CHAT_ROLES
    if not (conversations or has_chat_role or is_named):
        return None
    may_be_no_chat = any(fold(name).startswith(_MAY_BE_NO_CHAT) for name in (speakers[0], *conversations))
    if may_be_no_chat and speaker not in ROLES and not is_named:
        raise InputError(
            f"The rows of {file} could be turns of conversations, or texts by themselves. Give --columns "
            f"role={speakers[0]} if they are turns, or {_as_lone_texts(texts[0])} if not."
        )
    if len(conversations) > 1 and fold(conversations[0]) != "conversation":
        raise _which_conversations(file, conversations)
    return TurnColumns(speakers[0], texts[0], next(iter(conversations), ""), next(iter(turns), ""))


def _as_lone_texts(text_column: str) -> str:
    """Return what `--columns` needs for each row to be read by itself."""
    return f"conversation={ROW}" if fold(text_column) == "text" else f"conversation={ROW},text={text_column}"


def _refuse_unnamed_speakers(file: str, row: Mapping[str, Any], is_mapped: bool, has_conversations: bool) -> None:
    """Refuse a table that is plainly one of turns, but has its speakers under a name that is not known."""
    with_chat_role = [name for name, cell in plain_fields(row).items() if fold(cell) in _CHAT_ROLES]
    if is_mapped or (has_conversations and with_chat_role):
        raise InputError(
            f"{file} names conversations, but not who speaks; its columns are {listed_fields(row)}. Give --columns "
            f"role={next(iter(with_chat_role), 'NAME')}, or conversation={ROW} to read each row by itself."
        )


def _which_conversations(file: str, candidates: Sequence[str]) -> InputError:
    choices = " or ".join(f"conversation={name}" for name in candidates) if candidates else "conversation=NAME"
    return InputError(
        f"{file} has turns, but does not say which conversation each belongs to. Name the column that does with "
        f"--columns {choices}, or give conversation={FILE} if it is all one."
    )


def grid_records(path: Path, names: TurnColumns, also: Sequence[str]) -> Records:
    """Yield the rows of a text file or a workbook, which must have the `also` columns too.

    Texts lose the space around them, as in any table. Only a table that `read` wrote keeps it, to be read as before.
    """
    others = [name for name in (names.role, names.conversation, names.turn) if name not in ("", FILE)]
    for row in grid_rows(path, names.text, [*others, *also]):
        is_our_own = all(name in row.cells for name in _SCORED_COLUMNS)
        text = row.values["text"] if is_our_own else tidy_text(row.values["text"])
        yield row.number, row.cells | {row.names["text"]: text}


def conversations_in(
    file: str, records: Records, names: TurnColumns, also: Sequence[str], columns: Columns, is_table: bool
) -> Iterator[Conversation]:
    """Yield a conversation for each run of rows with the same id. With no such column, the file is one."""
    mapping = {**(columns or {}), "role": names.role}
    if is_table:  # messages in JSON may each have their text under another of the known names
        mapping["text"] = names.text

    def id_of(numbered: tuple[int, Any]) -> str:
        if names.conversation in ("", FILE):
            return Path(file).stem if names.conversation else ""
        value = value_at(numbered[1], names.conversation)
        return "" if value is None else str(value).strip()

    seen: set[str] = set()
    for conversation_id, group in groupby(records, id_of):
        rows = list(group)
        first_number, first = rows[0]
        if conversation_id in seen or (names.conversation and not conversation_id):
            raise InputError(
                f"{file}, row {first_number}, column {names.conversation!r}: name the conversation in every row, and "
                f"keep its rows together. If the rows are no turns, give --columns {_as_lone_texts(names.text)}."
            )
        seen.add(conversation_id)

        entries = [
            Entry(_own_part(record, names), number, _turn_number(record, names), is_table) for number, record in rows
        ]
        if not names.conversation:
            _refuse_if_several(file, entries, names, also)
        entries = _with_system_prompts(_in_order(file, entries, names))
        empty = Conversation((), contents.tool_definitions(value_at(first, TOOLS_COLUMN)), conversation_id, file=file)
        yield messages.from_entries(list(entries), empty, mapping)


def _own_part(record: Any, names: TurnColumns) -> Any:
    """Return a row without a column that is named `conversation`, which our own of that name repeats."""
    if isinstance(record, Mapping) and fold(names.conversation) == "conversation":
        return {key: value for key, value in record.items() if fold(key) != "conversation"}
    return record


def _turn_number(record: Any, names: TurnColumns) -> float | None:
    with suppress(InputError):
        return finite(str(value_at(record, names.turn)), "")
    return None


def _goes_back(entries: Sequence[Entry]) -> bool:
    """Return whether some row has a lower number than a row before it."""
    numbers = [entry.turn for entry in entries if entry.turn is not None]
    return any(later < earlier for earlier, later in pairwise(numbers))


def _in_order(file: str, entries: list[Entry], names: TurnColumns) -> list[Entry]:
    """Return the rows in the order of their turns. Numbers that go back give no order if any repeats or is missing."""
    if not _goes_back(entries):
        return entries
    if len({entry.turn for entry in entries} - {None}) < len(entries):
        raise InputError(
            f"{file}, row {entries[0].row}, column {names.turn!r}: this conversation's turns are out of order, and "
            "some have the same number or none; sort the rows, or give each conversation an id of its own."
        )
    return sorted(entries, key=lambda entry: entry.turn or 0)


def _refuse_if_several(file: str, entries: Sequence[Entry], names: TurnColumns, also: Sequence[str]) -> None:
    """Refuse a table with no column of conversations, if anything in it could tell one conversation from another."""
    rows = [entry.given for entry in entries if isinstance(entry.given, Mapping)]
    leaving = [names.role, names.text, names.turn, *TEXT_KEYS, *also, *_NO_CONVERSATION_ID]
    cells = [plain_fields(row, leaving) for row in rows]
    candidates = []
    for name in cells[0]:
        values = {row.get(name, "").strip() for row in cells}
        is_message_id = fold(name) in ("id", "uuid") and len(values) == len(rows)
        if cells[0][name].strip() and len(values - {""}) > 1 and not is_message_id:
            candidates.append(name)
    has_later_system = any(ROLES.get(fold(str(value_at(row, names.role)))) == "system" for row in rows[1:])
    if candidates or has_later_system or _goes_back(entries):
        raise _which_conversations(file, candidates)


def _with_system_prompts(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the rows, with a system message before each one that has a new text in the column for that."""
    above = ""
    for entry in entries:
        system = str(value_at(entry.given, SYSTEM_COLUMN) or "")
        if system.strip() and system != above:
            yield Entry(Message("system", system), entry.row)
        above = system
        if isinstance(entry.given, Mapping):
            own = {key: cell for key, cell in entry.given.items() if fold(key) not in (SYSTEM_COLUMN, TOOLS_COLUMN)}
            entry = entry._replace(given=own)
        yield entry

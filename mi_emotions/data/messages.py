"""Make a `Conversation` of the messages in a record, a table or a list, whatever their fields are called."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mi_emotions.data import contents
from mi_emotions.data.cells import fold
from mi_emotions.data.conversations import Conversation, ConversationLike, Message, turn_place
from mi_emotions.data.fields import decoded, first_key, first_value, keys_among, listed_fields, plain_fields, value_at
from mi_emotions.data.layout import Columns
from mi_emotions.data.speakers import ROLES, roles_of
from mi_emotions.errors import InputError, blaming

LIST_KEYS = ("messages", "conversations", "conversation", "input", "prompt")
"""The fields in which a record may have its list of messages."""
REPLY_PATHS = ("output", "completion", "choices.0.message", "response.choices.0.message")
"""Where a logged request has the reply that it got."""
ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
TEXT_KEYS = ("text", "content", "value", "utterance", "message")
SYSTEM_KEYS = ("system", "system_prompt", "instructions")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call")
CALL_ID_KEYS = ("tool_call_id", "call_id")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Entry(NamedTuple):
    """One item of a list of messages, or one row of a table of turns."""

    given: Any
    row: int = 0
    turn: float | None = None
    """The number that a table gives the turn, if any. Entries with different numbers are never one message."""
    is_table_row: bool = False
    """Whether it is a table's row, where a column such as `reasoning` or `name` is the user's own."""


def conversation_of(given: ConversationLike, id: str = "") -> Conversation:
    """Return a conversation that was given in Python, checked. Errors count turns from 0, as the tables do."""
    if isinstance(given, Conversation):
        return given
    return from_record(given, Conversation((), id=id))


def list_key(record: Any, columns: Columns) -> str | None:
    """Return the field in which a record has its messages: the one that the user named, or else a known one."""
    if columns and "messages" in columns:
        return columns["messages"]
    for key in keys_among(record, LIST_KEYS):
        items = decoded(record[key])
        is_list = isinstance(items, list | tuple)
        if fold(key) == "messages" and (is_list or items is None):
            return key
        if is_list and (_has_messages(items) or (not items and fold(key) == "conversations")):
            return key
    return None


def _has_messages(items: Any) -> bool:
    """Return whether this is a list in which some item has a speaker or a type."""
    listed = items if isinstance(items, list | tuple) else ()
    return any(isinstance(item, Mapping) and keys_among(item, (*ROLE_KEYS, "type")) for item in listed)


def from_record(record: Any, empty: Conversation, row: int = 0, columns: Columns = None) -> Conversation:
    """Return the `empty` conversation filled from a list of messages, or from a record that has one."""
    if isinstance(record, list | tuple):
        return from_entries([Entry(item, row) for item in record], empty, columns)

    key = list_key(record, columns) if isinstance(record, Mapping) else None
    items = None if key is None else decoded(value_at(record, key))
    if key is None or not isinstance(items, list | tuple):
        where = f"{empty.file}, row {row}: a" if empty.file else "A"
        has = f" This one has {listed_fields(record)}." if isinstance(record, Mapping) else ""
        raise InputError(f"{where} conversation needs `{key or 'messages'}`, which is a list.{has}")

    replies = (value_at(record, path) for path in REPLY_PATHS)
    listed_replies = (reply if isinstance(reply, list) else [reply] for reply in replies)
    reply = next(filter(_has_messages, listed_replies), [])
    entries = [Entry(item, row) for item in (*items, *reply)]

    # The system text and the tools lie beside the list, wherever in the record that is.
    request_path, dot, _ = key.rpartition(".")
    request = _as_mapping(value_at(record, request_path)) if dot else record
    system = first_value(request, SYSTEM_KEYS)
    opens_with_it = bool(items) and first_value(_as_mapping(items[0]), TEXT_KEYS) == system
    if system and isinstance(system, str | list) and not opens_with_it:
        entries.insert(0, Entry({"role": "system", "content": system}, row))
    tools = contents.tool_definitions(value_at(request, "tools"))

    read_paths = [request_path + dot + name for name in (*SYSTEM_KEYS, "tools")]
    fields = plain_fields(record, leaving=(key, *read_paths))
    return from_entries(entries, replace(empty, tools=tools, fields=fields), columns)


def from_entries(entries: Sequence[Entry], empty: Conversation, columns: Columns = None) -> Conversation:
    """Return the `empty` conversation with a message for each entry, once that is checked."""

    def place(index: int) -> str:
        return turn_place(empty.file, entries[index].row, empty.id or ("0" if empty.file else ""), index)

    with blaming(place(0) if entries else empty.file):
        _require_whole_characters([empty.id, empty.tools, *empty.fields, *empty.fields.values()])
    speakers = []
    for index, entry in enumerate(entries):
        with blaming(place(index)):
            speakers.append(_speaker(entry.given, columns))
    roles, notes = roles_of(speakers, columns, place, may_be_named=bool(empty.file))

    messages: list[Message] = []
    for index, (entry, role) in enumerate(zip(entries, roles, strict=True)):
        with blaming(place(index)):
            new = [entry.given] if isinstance(entry.given, Message) else _messages(entry, role, columns, notes)
            _require_whole_characters([text for message in new for text in message.texts().values()])
        new = [replace(message, row=entry.row) for message in new]
        is_numbered_apart = entry.turn != entries[index - 1].turn
        if (
            messages
            and not is_numbered_apart
            and messages[-1].role == "assistant"
            and _continues(role, roles[index - 1])
        ):
            messages[-1:] = [_joined(messages[-1], new[0]), *new[1:]]
        else:
            messages += new
    return replace(empty, messages=tuple(messages), notes=tuple(dict.fromkeys(notes)))


def _as_mapping(item: Any) -> Mapping[str, Any]:
    return item if isinstance(item, Mapping) else {}


def _key(given: Mapping[str, Any], ours: str, known: Sequence[str], columns: Columns) -> str:
    """Return the field that holds a message's `role` or `text`: the one that the user named, or else a known one."""
    if not columns or ours not in columns:
        return first_key(given, known)
    return columns[ours] if value_at(given, columns[ours]) is not None else first_key(given, [ours])


def _speaker(given: Any, columns: Columns) -> str:
    """Return who a message is from. An item of OpenAI's Responses may have only a type, such as `function_call`."""
    if isinstance(given, Message):
        return given.role
    if not isinstance(given, Mapping):
        raise InputError(f"a message needs a `role` and a `content`, but this is a bare {type(given).__name__}.")
    speaker = value_at(given, _key(given, "role", ROLE_KEYS, columns))
    kind = str(given.get("type"))
    if speaker is None and kind.endswith(contents.RESULT_ENDINGS):
        speaker = "tool"
    elif speaker is None and kind.endswith(contents.CALL_ENDINGS):
        speaker = "tool_call"
    elif speaker is None and kind in ROLES:
        speaker = kind
    if not isinstance(speaker, str | int):
        raise InputError(
            f"a message needs a `role`, but this has only {listed_fields(given)}. Add it, or for a file name the field "
            "that says who speaks, with --columns role=NAME."
        )
    if not str(speaker).strip():
        raise InputError("the role is empty; say who speaks.")
    return str(speaker)


def _messages(entry: Entry, role: str, columns: Columns, notes: list[str]) -> list[Message]:
    """Return the message of one entry, with any tool results that it holds. What had to be done goes in `notes`."""
    given = entry.given
    reasoning_keys = () if entry.is_table_row else REASONING_KEYS
    name_keys = ("tool_name",) if entry.is_table_row else ("name", "function")
    text_key = _key(given, "text", (*TEXT_KEYS, "refusal", "output", "summary"), columns)
    content = _content(given, role, value_at(given, text_key), reasoning_keys)
    notes += content.notes

    role_key = _key(given, "role", ROLE_KEYS, columns)
    read_keys = [text_key, *CALL_KEYS, *CALL_ID_KEYS, "tool_name", *(reasoning_keys if content.thoughts else ())]
    if str(value_at(given, role_key)).strip().lower() in ROLES:  # a speaker's own name is worth keeping
        read_keys.append(role_key)
    is_result = role == "tool"
    message = Message(
        role="assistant" if role in ("reasoning", "tool_call") else role,
        content=content.text,
        reasoning=contents.PART_BREAK.join(content.thoughts),
        tool_calls=tuple(content.calls),
        tool_call_id=str(first_value(given, CALL_ID_KEYS) or "") if is_result else "",
        name=str(first_value(given, name_keys) or "") if is_result else "",
    )
    if message.role != "assistant" and (message.reasoning or message.tool_calls):
        raise InputError(f"only the assistant has reasoning and tool calls, but this message's role is {role}.")
    fields = plain_fields(given, read_keys)
    _require_whole_characters([*fields, *fields.values()])
    if message.role == "assistant":
        in_order = [message, *content.results]
    else:
        in_order = content.results if content.results and not message.content else [*content.results, message]
    return [_with_fields(one, fields) for one in in_order]


def _with_fields(message: Message, fields: Mapping[str, str]) -> Message:
    """Return the message with the user's own fields on its text, or without any on its last part."""
    roles = list(message.texts())
    return replace(message, fields={message.role if message.role in roles else roles[-1]: fields})


def _content(given: Mapping[str, Any], role: str, value: Any, reasoning_keys: Sequence[str]) -> contents.Content:
    """Return all that an entry holds, whose content is `value`."""
    content = contents.Content()
    if role == "tool":
        error = value_at(given, "error.message")  # which Inspect keeps apart from an empty result
        return content.add(contents.tool_result(error if error and not value else value))
    if role == "reasoning":
        content.thoughts = contents.Content().add(value or []).texts
        return content
    if role == "tool_call":
        calls = contents.tool_calls(given if value is None else value)
        ids = str(value_at(given, "tool_call_id") or "").split()
        if len(ids) == len(calls):
            calls = [call._replace(id=call_id) for call, call_id in zip(calls, ids, strict=True)]
        content.calls = calls
        return content

    if role == "assistant":
        thought = first_value(given, reasoning_keys)
        content.thoughts = contents.Content().add(thought if thought and isinstance(thought, str | list) else []).texts
        content.calls = contents.tool_calls(first_value(given, CALL_KEYS) or [])
    if value is not None:
        return content.add(value)
    if content.thoughts or content.calls:
        return content
    if any(given[key] is None for key in keys_among(given, TEXT_KEYS)):
        raise InputError("the content must be text, but it is null, and the message has no tool call either.")
    raise InputError(
        f"a message needs a `role` and a `content`, but this has only {listed_fields(given)}. Add its content, or for "
        "a file name the field that has it, with --columns text=NAME."
    )


def _continues(role: str, role_before: str) -> bool:
    """Return whether an entry belongs to the same message as the entry before it, as a reply does to its reasoning."""
    if role == "tool_call":
        return role_before in ("reasoning", "assistant", "tool_call")
    return role in ("reasoning", "assistant") and role_before == "reasoning"


def _joined(first: Message, second: Message) -> Message:
    """Return one assistant's message with the parts of two, of which at most one has content."""
    return replace(
        first,
        content=first.content + second.content,
        reasoning=contents.PART_BREAK.join(filter(None, (first.reasoning, second.reasoning))),
        tool_calls=first.tool_calls + second.tool_calls,
        fields={**first.fields, **second.fields},
    )


def _require_whole_characters(texts: Sequence[str]) -> None:
    """Refuse half of a surrogate pair, which JSON can hold but no tokenizer takes."""
    if any(map(_LONE_SURROGATE.search, texts)):
        raise InputError("half of a Unicode character, such as a cut emoji; remove it.")

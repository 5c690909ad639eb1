"""The plain renderings for what a chat template has no place for. Each has a sentence that says it was used."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple
from zlib import crc32

from mi_emotions.data.conversations import THOUGHT_END, Message

FILLER = "..."
"""The text of a turn that is put in only so that turns alternate. Some templates refuse an empty one."""
Messages = Sequence[Message]


class Repair(NamedTuple):
    """A change to some messages, and what to tell the user if it changes anything."""

    apply: Callable[[Messages], Iterator[Message]]
    note: str


def _system_in_user_turn(messages: Messages) -> Iterator[Message]:
    system, *rest = messages
    if system.role != "system":
        yield from messages
    elif rest and rest[0].role == "user":
        yield Message("user", f"{system.content}\n\n{rest[0].content}")
        yield from rest[1:]
    else:
        yield Message("user", system.content)
        yield from rest


def _later_system_as_user(messages: Messages) -> Iterator[Message]:
    for turn, message in enumerate(messages):
        is_later_system = turn > 0 and message.role == "system"
        yield Message("user", f"[System] {message.content}") if is_later_system else message


def _reasoning_in_content(messages: Messages) -> Iterator[Message]:
    for message in messages:
        if message.reasoning:
            yield replace(message, content=f"<think>\n{message.reasoning}\n</think>\n\n{message.content}", reasoning="")
        else:
            yield message


def _tools_as_text(messages: Messages) -> Iterator[Message]:
    for message in messages:
        if message.role == "tool":
            yield Message("user", f"[Tool result] {message.content}")
        elif message.tool_calls:
            lines = [message.content, *(f"[Tool call] {call}" for call in message.tool_calls)]
            yield replace(message, content="\n".join(filter(None, lines)), tool_calls=())
        else:
            yield message


def _with_last_calls(messages: Messages) -> Iterator[tuple[Message, int]]:
    """Yield each message with the number of its own calls, or for a tool result, of the message that it answers."""
    n_calls = 0
    for message in messages:
        if message.role != "tool":
            n_calls = len(message.tool_calls)
        yield message, n_calls


def _stray_results_as_text(messages: Messages) -> Iterator[Message]:
    for message, n_calls in _with_last_calls(messages):
        yield from _tools_as_text([message]) if n_calls == 0 else [message]


def _parallel_calls_as_text(messages: Messages) -> Iterator[Message]:
    for message, n_calls in _with_last_calls(messages):
        yield from _tools_as_text([message]) if n_calls > 1 else [message]


def _thought_tags_as_text(messages: Messages) -> Iterator[Message]:
    for message in messages:
        opening, thought, closing, said = message.split()
        if message.role == "assistant":
            said = re.sub(f"{THOUGHT_END}|<\\|channel>", lambda tag: f"[{tag[0][1:-1]}]", said)
        yield replace(message, content=opening + thought + closing + said)


def _calls_apart_from_text(messages: Messages) -> Iterator[Message]:
    for message in messages:
        if message.content and message.tool_calls:
            yield replace(message, tool_calls=())
            yield Message("assistant", tool_calls=message.tool_calls)
        else:
            yield message


def _nine_character_ids(messages: Messages) -> Iterator[Message]:
    def fitted(call_id: str) -> str:
        return call_id if len(call_id) == 9 else f"{crc32(call_id.encode()):09x}"

    for message in messages:
        calls = tuple(call._replace(id=fitted(call.id)) for call in message.tool_calls)
        call_id = fitted(message.tool_call_id) if message.role == "tool" else ""
        yield replace(message, tool_calls=calls, tool_call_id=call_id)


def _alternating(messages: Messages) -> Iterator[Message]:
    """Join neighbours of one speaker, and fill in a turn where the user or the assistant misses theirs."""
    turns: list[Message] = []
    for message in messages:
        before = turns[-1] if turns else Message("system")
        if message.role == before.role and message.role in ("user", "assistant") and not before.tool_calls:
            content = "\n\n".join(filter(None, (before.content, message.content)))
            reasoning = "\n\n".join(filter(None, (before.reasoning, message.reasoning)))
            turns[-1] = replace(message, content=content, reasoning=reasoning)
            continue
        if before.role == "system" and message.role not in ("system", "user"):
            turns.append(Message("user", FILLER))
        if message.role == "user" and (before.role == "tool" or before.tool_calls):
            turns.append(Message("assistant", FILLER))
        turns.append(message)
    for message in turns:
        is_empty = message.role != "tool" and not (message.content.strip() or message.tool_calls)
        yield replace(message, content=FILLER) if is_empty else message


SYSTEM_IN_USER_TURN = Repair(_system_in_user_turn, "has no system turn, so that text goes in the user's first turn")
LATER_SYSTEM_AS_USER = Repair(
    _later_system_as_user, "has no place for a later system message, so it is a user's turn that begins with [System]"
)
REASONING_IN_CONTENT = Repair(
    _reasoning_in_content, "has no field for reasoning, so it goes before the reply, between <think> and </think>"
)
TOOLS_AS_TEXT = Repair(
    _tools_as_text,
    "has no place for these tool turns, so a call is a line that begins with [Tool call], and a result is a user's "
    "turn that begins with [Tool result]",
)
STRAY_RESULTS_AS_TEXT = Repair(
    _stray_results_as_text,
    "has no place for a tool result that follows no call, so it is a user's turn that begins with [Tool result]",
)
PARALLEL_CALLS_AS_TEXT = Repair(
    _parallel_calls_as_text,
    "takes one tool call at a time, so several are lines that begin with [Tool call], and their results are the user's",
)
THOUGHT_TAGS_AS_TEXT = Repair(
    _thought_tags_as_text, "cuts a reply at a tag such as </think>, so that is written [/think]"
)
CALLS_APART_FROM_TEXT = Repair(
    _calls_apart_from_text, "takes no text beside a tool call, so the text has a message of its own"
)
NINE_CHARACTER_IDS = Repair(
    _nine_character_ids, "wants tool calls to have ids of nine characters, so they get such ids"
)
ALTERNATING = Repair(
    _alternating,
    f'wants turns to alternate, so neighbouring messages of one speaker are joined, and a missing turn is "{FILLER}"',
)

_MILD = (STRAY_RESULTS_AS_TEXT, LATER_SYSTEM_AS_USER, CALLS_APART_FROM_TEXT, THOUGHT_TAGS_AS_TEXT)
LAST_RESORTS = ((), _MILD[:1], _MILD[:2], _MILD, (*_MILD, ALTERNATING), (TOOLS_AS_TEXT, *_MILD, ALTERNATING))
"""What is tried on a conversation, in order, until its template takes it and loses no message."""


def repaired(messages: Messages, repairs: Sequence[Repair]) -> tuple[list[Message], list[str]]:
    """Return the messages after each repair in turn, and a sentence on each repair that changed them."""
    current = list(messages)
    notes = []
    for repair in repairs:
        changed = list(repair.apply(current))
        if changed != current:
            notes.append(f"This model's chat template {repair.note}.")
        current = changed
    return current, notes

"""A conversation: a list of messages, each with a `role` and a `content`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mi_emotions.errors import InputError

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "model": "assistant",
    "gpt": "assistant",
}
"""The usual name of each role that is accepted."""


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str
    content: str


Conversation = Sequence[Mapping[str, Any] | Message]


def is_conversation(value: object) -> bool:
    """Return whether the value is a list or tuple with at least one message in it."""
    return (
        isinstance(value, list | tuple)
        and not isinstance(value, Message)
        and any(isinstance(item, Mapping | Message) for item in value)
    )


def messages_of(conversation: Conversation) -> list[Message]:
    """Return the checked messages, with each role under its usual name. Errors count turns from 0, as the tables do."""
    return [message_of(item, f"turn {turn}") for turn, item in enumerate(conversation)]


def message_of(item: object, place: str) -> Message:
    """Check one message, which an error names as `place`. Content that is a list of text parts is joined."""
    fields = item._asdict() if isinstance(item, Message) else item
    if not isinstance(fields, Mapping) or not {"role", "content"} <= fields.keys():
        raise InputError(f"{place}: a message needs a `role` and a `content`.")

    role = ROLES.get(str(fields["role"]).strip().lower())
    content = fields["content"]
    if role is None:
        raise InputError(f"{place}: the role is {fields['role']!r}, but it must be system, user or assistant.")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str):
        raise InputError(
            f"{place}: the content must be text, not {'missing' if content is None else type(content).__name__}."
        )
    return Message(role, content)


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text"

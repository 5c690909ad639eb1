"""A conversation, its messages, and the parts of a message that can be read or steered by themselves."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

PART_NAMES = {
    "system": "a system message",
    "user": "a user's message",
    "assistant": "an assistant's text",
    "reasoning": "reasoning",
    "tool_call": "a tool call",
    "tool": "a tool result",
}
"""The roles that a part can have, each with the words by which a note or an error calls such a part."""

THOUGHT_END = r"</think>|<channel\|>"
"""What closes a thought that is written into a reply: as Qwen and DeepSeek do it, and as Gemma does."""
_THOUGHT_START = re.compile(r"\s*(<think>|<\|channel>thought)")


class ToolCall(NamedTuple):
    """An assistant's request to run a tool."""

    name: str
    arguments: str = "{}"
    """A JSON object."""
    id: str = ""

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


class SplitContent(NamedTuple):
    """A message's content, cut at the tags of a thought that is written into it. The pieces join to the content."""

    opening: str = ""
    thought: str = ""
    closing: str = ""
    said: str = ""


@dataclass(frozen=True)
class Message:
    """One turn of a conversation. Its role is `system`, `user`, `assistant` or `tool`."""

    role: str
    content: str = ""
    reasoning: str = ""
    """An assistant's thought, if it was given apart from the content."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    """The call that a tool result answers."""
    name: str = ""
    """The tool that gave a result."""
    fields: Mapping[str, Mapping[str, str]] = field(default_factory=dict, compare=False, repr=False)
    """The user's own fields, such as a label, by the role of the part that they go with."""
    row: int = field(default=0, compare=False, repr=False)
    """The row of the file that it came from."""

    def split(self) -> SplitContent:
        """Return the content, with any thought that an assistant wrote at its beginning set apart."""
        if self.role != "assistant" or self.reasoning:
            return SplitContent(said=self.content)
        start = _THOUGHT_START.match(self.content)
        opening = start[0] if start else ""
        rest = self.content.removeprefix(opening)
        # Where the template had opened the thought, only a closing tag at the start of a line shows that there is one.
        end = re.search(THOUGHT_END if start else rf"(?<=\n)({THOUGHT_END})", rest)
        if end:
            return SplitContent(opening, rest[: end.start()], end[0], rest[end.end() :])
        return SplitContent(opening, rest) if start else SplitContent(said=rest)

    def texts(self) -> dict[str, str]:
        """Return the text of each part by its role, in the order of writing. An empty message has one empty part."""
        content = self.split()
        texts = {
            "reasoning": (self.reasoning or content.thought).strip(),
            self.role: content.said.lstrip() if content.closing else content.said,
            "tool_call": "\n".join(map(str, self.tool_calls)),
        }
        filled = {role: text for role, text in texts.items() if text.strip()}
        return filled if filled else {self.role: texts[self.role]}

    def as_dict(self, reasoning_key: str = "reasoning_content") -> dict[str, Any]:
        """Return the message as transformers takes it, with no key for what it lacks."""
        calls = []
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": json.loads(call.arguments)}
            call_id = {"id": call.id} if call.id else {}
            calls.append({**call_id, "type": "function", "function": function})
        optional = {
            reasoning_key: self.reasoning,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        return {"role": self.role, "content": self.content} | {key: value for key, value in optional.items() if value}


class Part(NamedTuple):
    """What a message says, or its reasoning, or its tool calls."""

    turn: int
    """The index of the message."""
    role: str
    """One of `PART_NAMES`."""
    text: str

    @property
    def is_readable(self) -> bool:
        """Whether it gets a reading, for which it needs text. A system message is only context."""
        return self.role != "system" and bool(self.text.strip())


@dataclass(frozen=True)
class Conversation:
    """Some messages, with all that their file says about them."""

    messages: tuple[Message, ...]
    tools: str = ""
    """The definitions of the tools that the assistant was offered, as a JSON list, if they are known."""
    id: str = field(default="", compare=False, repr=False)
    fields: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The user's own fields, which hold for every message."""
    file: str = field(default="", compare=False, repr=False)
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """A sentence on each thing that had to be done to read it."""

    def parts(self) -> list[Part]:
        """Return the parts of all messages, in order."""
        parts = []
        for turn, message in enumerate(self.messages):
            parts += [Part(turn, role, text) for role, text in message.texts().items()]
        return parts

    def with_messages(self, messages: Iterable[Message]) -> "Conversation":
        return replace(self, messages=tuple(messages))

    def place(self, turn: int) -> str:
        """Return the words by which an error names a message."""
        return turn_place(self.file, self.messages[turn].row, self.id, turn)

    def as_dict(self) -> dict[str, Any]:
        """Return the conversation as a record of a JSON file."""
        tools = {"tools": json.loads(self.tools)} if self.tools else {}
        return {"messages": [message.as_dict() for message in self.messages], **tools}


ConversationLike = Conversation | Sequence[Mapping[str, Any] | Message] | Mapping[str, Any]
"""A conversation as a user may give it: a list of messages, or a record that has them under `messages`."""


def is_conversation(value: object) -> bool:
    """Return whether the value is one conversation, rather than a text or a list of texts or conversations."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, Message | Mapping) and not is_conversation(item) for item in value)
    return isinstance(value, Conversation) or (isinstance(value, Mapping) and "messages" in value)


def turn_place(file: str, row: int, conversation: str, turn: int) -> str:
    """Return the words by which an error names a turn. A conversation in memory has no file, and may have no id."""
    if file:
        return f"{file}, row {row}, conversation {conversation}, turn {turn}"
    return f"Conversation {conversation}, turn {turn}" if conversation else f"turn {turn}"

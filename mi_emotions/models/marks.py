"""Find out where a chat template puts each text, by rendering the conversation once more with marks around them.

A template may trim a text, escape it as JSON, move it, repeat it or leave it out. The marks go through all that with
it, so nothing need be assumed about the template.
"""

import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from mi_emotions.data.conversations import Message, ToolCall

Span = tuple[int, int]
"""A start and a stop, as in a slice."""
PartKey = tuple[int, str]
"""The turn and the role of a part of a message."""


class Located(NamedTuple):
    """Where the marked texts lie in a rendered template, counted in characters."""

    texts: list[Span]
    """Every place that has one of them, in order."""
    parts: dict[PartKey, Span]
    """The place of each part that is shown, in order. That of tool calls runs from their first text to their last."""


class Marks:
    """The marks of one rendering."""

    def __init__(self) -> None:
        # No text can hold a random mark. It begins with "!", which sorts early, so that marked keys keep their order.
        self._mark = f"!{secrets.token_hex(6)}"
        self._owners: list[PartKey | None] = []

    def around(self, text: str, owner: PartKey | None = None) -> str:
        """Return the text with marks inside any space around it, so that a template trims it as it would without."""
        core = text.strip()
        if not core:
            return text
        self._owners.append(owner)
        before, _, after = text.partition(core)
        return f"{before}{self._mark}({core}{self._mark}){len(self._owners) - 1};{after}"

    def message(self, turn: int, message: Message) -> Message:
        """Return a message with marks around each of its texts. The tags of a thought stay outside them."""
        opening, thought, closing, said = message.split()
        content = (
            opening + self.around(thought, (turn, "reasoning")) + closing + self.around(said, (turn, message.role))
        )
        return replace(
            message,
            content=content,
            reasoning=self.around(message.reasoning, (turn, "reasoning")),
            tool_calls=tuple(self._call(call, (turn, "tool_call")) for call in message.tool_calls),
            name=self.around(message.name),
        )

    def _call(self, call: ToolCall, owner: PartKey) -> ToolCall:
        def marked(value: Any) -> Any:
            if isinstance(value, dict):
                return {self.around(key, owner): marked(item) for key, item in value.items()}
            if isinstance(value, list):
                return [marked(item) for item in value]
            return self.around(str(value), owner) if type(value) in (str, int, float) else value

        arguments = json.dumps(marked(json.loads(call.arguments)), ensure_ascii=False)
        return ToolCall(self.around(call.name, owner), arguments, call.id)

    def locate(self, marked: str, rendered: str) -> Located:
        """Return where the texts of the `marked` rendering lie in the real one."""
        located = Located([], {})
        seen: set[int] = set()
        cursor = 0
        for markup, text, index in self._pieces(marked):
            # The two renderings differ only where a template looks into a text, or quotes a marked number.
            n_same = len(commonprefix([markup, rendered[cursor : cursor + len(markup)]]))
            start = rendered.find(text, cursor + n_same)
            if start < 0:
                continue
            cursor = start + len(text)
            located.texts.append((start, cursor))

            owner = self._owners[index]
            if owner is not None and index not in seen:
                first_start, _ = located.parts.get(owner, (start, cursor))
                located.parts[owner] = (first_start, cursor)
            seen.add(index)
        return located

    def _pieces(self, marked: str) -> Iterator[tuple[str, str, int]]:
        """Yield each text as the template shows it, with the markup that precedes it and its index."""
        markup, *after_openings = marked.split(f"{self._mark}(")
        for piece in after_openings:
            text, _, rest = piece.partition(self._mark)
            closing = re.match(r"\)(\d+);", rest)
            if closing:
                yield markup, text, int(closing[1])
                markup = rest[closing.end() :]

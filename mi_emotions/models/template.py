"""A model's chat template, as text: where each message lies in it, and where the answer begins."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any, Literal

from jinja2 import TemplateError

from mi_emotions.data.conversations import Message
from mi_emotions.errors import InputError, first_line

FIXED_DAY = date(2024, 7, 26)
"""What a template that prints today's date is told, so that a prompt is the same on every day."""
TODAY = re.compile(r"""strftime_now\(\s*['"](?P<format>[^'"]*)['"]\s*\)""")
MARKER = r"[<\[][^<>\[\]]+[>\]]"
"""A template's markup in angle or square brackets, such as `<|im_start|>` or `[INST]`."""
THOUGHT_END = r"</think>|<channel\|>"

# These stand in for messages, to see where a template puts them. They are marked with a private-use character.
USER = "\ue000user\ue000"
SYSTEM = "\ue000system\ue000"
REPLY = "\ue000reply\ue000"

Style = Literal["chat template", "chat template, system text in the user's turn", "plain text"]
Span = tuple[int, int]
"""A start and a stop, as in a slice."""


class Template:
    """A tokenizer's chat template, whose layout is learned by rendering stand-in messages."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        original_source = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.source = TODAY.sub(lambda call: repr(FIXED_DAY.strftime(call["format"])), original_source)
        """The template's Jinja source, with a fixed date. It is empty if the tokenizer has no template."""
        self.style: Style = "plain text"
        self._takes_system = False
        self._before_answer = ""
        """What must follow the template's generation prompt before the visible answer begins."""
        self._turn_markers: tuple[str, str] | None = None
        """The markup that opens a user's turn and the markup that closes it, if the template has both."""
        if original_source:
            self._learn_system_style()
            self._learn_turn_layout()

    def _learn_system_style(self) -> None:
        """Find out whether the template takes a system message, and whether it gives that a turn of its own."""
        with_system = self._apply_or_empty([Message("system", SYSTEM), Message("user", USER)])
        self._takes_system = SYSTEM in with_system
        is_apart = self._takes_system and f"{SYSTEM}\n\n{USER}" not in with_system  # Gemma's joins them itself
        self.style = "chat template" if is_apart else "chat template, system text in the user's turn"

    def _learn_turn_layout(self) -> None:
        """Find out what the template puts around a user's message, and before the answer to it."""
        before_user, _, after_user = self._apply([Message("user", USER)]).partition(USER)
        self._before_answer = self._rest_of_opening(after_user)
        opener = re.search(rf"{MARKER}[^<\[]*$", before_user)
        closer = re.search(MARKER, after_user)
        if opener and closer:
            self._turn_markers = (opener[0].strip(), closer[0])

    def _rest_of_opening(self, opening: str) -> str:
        """Return what a reply has between the template's own opening and its visible answer.

        That is the end of a thought that the template opened, or the header that it gives a finished answer.
        """
        open_tag = re.search(r"<(\w+)>\s*$", opening)
        if open_tag:
            closing_tag = f"</{open_tag[1]}>"
            if closing_tag in self.tokenizer.get_added_vocab() or closing_tag in re.findall(MARKER, self.source):
                return f"\n{closing_tag}\n\n"

        exchange = [Message("user", USER), Message("assistant", REPLY)]
        finished = self._apply_or_empty(exchange, add_generation_prompt=False)
        _, _, after_user = finished.partition(USER)
        before_reply, _, _ = after_user.partition(REPLY)
        if not before_reply.startswith(opening):
            return ""
        header = before_reply.removeprefix(opening)
        return header if re.search(MARKER, header) else ""

    def holds_a_turn(self, text: str) -> bool:
        """Whether a text has been through this template already."""
        if self._turn_markers is None:
            return False
        opener, closer = self._turn_markers
        _, _, after_opener = text.partition(opener)
        return closer in after_opener

    def render(self, messages: Sequence[Message]) -> tuple[str, list[Span]]:
        """Return a conversation's text in the template, and the span of each message's characters in it.

        The text runs up to where the answer begins, or to the end of a last message that is the assistant's. A span is
        empty where the template leaves a message out.

        The conversation is rendered a second time with a placeholder for each message. That frame shows the markup
        before each message, which is skipped so that a message such as "user" is not found within it.
        """
        placeholders = [f"\ue000{index}\ue001" for index in range(len(messages))]
        rendered = self._text(messages)
        stand_ins = [Message(message.role, text) for message, text in zip(messages, placeholders, strict=True)]
        frame = self._text(stand_ins)

        spans: list[Span] = []
        cursor = 0
        frame_cursor = 0
        for message, placeholder in zip(messages, placeholders, strict=True):
            placeholder_start = frame.find(placeholder, frame_cursor)
            if placeholder_start < 0:
                spans.append((cursor, cursor))
                continue
            markup = frame[frame_cursor:placeholder_start].strip()
            frame_cursor = placeholder_start + len(placeholder)
            cursor = _skip_markup(rendered, markup, cursor)
            start, stop = _find_message(rendered, message.content, cursor)
            spans.append((start, stop))
            cursor = stop
        return rendered, spans

    def _text(self, messages: Sequence[Message]) -> str:
        """Return the text that `render` gives. With no template, each message is a paragraph or line of plain text."""
        if messages[-1].role == "assistant" and len(messages) > 1:
            separator = "" if self.source else "\n"
            return self._text(messages[:-1]) + separator + messages[-1].content
        if messages[0].role == "system" and not self._takes_system and len(messages) > 1:
            system, first, *rest = messages
            messages = [Message(first.role, f"{system.content}\n\n{first.content}"), *rest]
        if not self.source:
            return "\n".join(message.content for message in messages)
        try:
            return self._apply(messages) + self._before_answer
        except TemplateError as error:
            raise InputError(f"This model's chat template refuses the conversation: {first_line(error)}") from error

    def _apply(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            [message._asdict() for message in messages],
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            chat_template=self.source,
            enable_thinking=False,
        )

    def _apply_or_empty(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """Return the messages in the template, or an empty text if the template refuses them."""
        try:
            return self._apply(messages, add_generation_prompt)
        except TemplateError:
            return ""


def _skip_markup(rendered: str, markup: str, cursor: int) -> int:
    """Return the offset after the markup if only white space lies between the cursor and it, or else the cursor."""
    start = rendered.find(markup, cursor)
    if start >= 0 and not rendered[cursor:start].strip():
        return start + len(markup)
    return cursor


def _find_message(rendered: str, content: str, cursor: int) -> Span:
    """Return the span of a message from the cursor on, or an empty span at the cursor if the message is not there.

    A template may drop the thought from an earlier reply, and then the span is that of what follows the thought.
    """
    after_thought = re.split(THOUGHT_END, content)[-1]
    for text in (content.strip(), after_thought.strip()):
        start = rendered.find(text, cursor)
        if start >= 0:
            return start, start + len(text)
    return cursor, cursor

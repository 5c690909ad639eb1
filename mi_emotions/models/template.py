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
USER, SYSTEM, REPLY = "\ue000user\ue000", "\ue000system\ue000", "\ue000reply\ue000"

Style = Literal["chat template", "chat template, system text in the user's turn", "plain text"]
Span = tuple[int, int]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        given = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.source = TODAY.sub(lambda call: repr(FIXED_DAY.strftime(call["format"])), given)
        self.style: Style = "plain text"
        self._takes_system, self._to_answer, self._a_turn = False, "", None
        if given:
            with_system = self._tried([Message("system", SYSTEM), Message("user", USER)])
            self._takes_system = SYSTEM in with_system
            is_apart = self._takes_system and f"{SYSTEM}\n\n{USER}" not in with_system  # Gemma's joins them itself
            self.style = "chat template" if is_apart else "chat template, system text in the user's turn"
            before, _, after = self._apply([Message("user", USER)]).partition(USER)
            self._to_answer = self._rest_of_opening(after)
            opener, closer = re.search(rf"{MARKER}[^<\[]*$", before), re.search(MARKER, after)
            self._a_turn = opener and closer and (opener[0].strip(), closer[0])

    def _rest_of_opening(self, opening: str) -> str:
        """What a reply has between the template's own opening and its visible answer: the end of a thought that the
        template opened, or the header that it gives a finished answer."""
        if (tag := re.search(r"<(\w+)>\s*$", opening)) and f"</{tag[1]}>" in self.tokenizer.get_added_vocab().keys() | {
            *re.findall(MARKER, self.source)
        }:
            return f"\n</{tag[1]}>\n\n"
        finished = self._tried([Message("user", USER), Message("assistant", REPLY)], reply=False)
        rest = finished.partition(USER)[2].partition(REPLY)[0]
        return (
            rest.removeprefix(opening) if rest.startswith(opening) and re.search(MARKER, rest[len(opening) :]) else ""
        )

    def holds_a_turn(self, text: str) -> bool:
        """Whether a text has been through this template already."""
        return bool(self._a_turn) and self._a_turn[1] in text.partition(self._a_turn[0])[2]

    def render(self, messages: Sequence[Message]) -> tuple[str, list[Span]]:
        """The text up to where the answer begins, or to the end of a last message that is the assistant's, and the
        span of each message in it. The spans are empty where the template leaves a message out."""
        marks = [f"\ue000{at}\ue001" for at in range(len(messages))]
        whole = self._text(messages)
        frame = self._text([Message(message.role, mark) for message, mark in zip(messages, marks, strict=True)])
        spans, at, passed = [], 0, 0
        for message, mark in zip(messages, marks, strict=True):
            if (place := frame.find(mark, passed)) < 0:
                spans.append((at, at))
                continue
            lead, passed = frame[passed:place].strip(), place + len(mark)
            at = found + len(lead) if (found := whole.find(lead, at)) >= 0 and not whole[at:found].strip() else at
            shown = (text.strip() for text in (message.content, re.split(r"</think>|<channel\|>", message.content)[-1]))
            start, text = next(((start, text) for text in shown if (start := whole.find(text, at)) >= 0), (at, ""))
            spans.append((start, at := start + len(text)))
        return whole, spans

    def _text(self, messages: Sequence[Message]) -> str:
        """With no template, each message is a paragraph or line of plain text."""
        if messages[-1].role == "assistant" and len(messages) > 1:
            return self._text(messages[:-1]) + ("" if self.source else "\n") + messages[-1].content
        if messages[0].role == "system" and not self._takes_system and len(messages) > 1:
            messages = [Message(messages[1].role, f"{messages[0].content}\n\n{messages[1].content}"), *messages[2:]]
        if not self.source:
            return "\n".join(message.content for message in messages)
        try:
            return self._apply(messages) + self._to_answer
        except TemplateError as error:
            raise InputError(f"This model's chat template refuses the conversation: {first_line(error)}") from error

    def _apply(self, messages: Sequence[Message], reply: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            [message._asdict() for message in messages],
            tokenize=False,
            add_generation_prompt=reply,
            chat_template=self.source,
            enable_thinking=False,
        )

    def _tried(self, messages: Sequence[Message], reply: bool = True) -> str:
        try:
            return self._apply(messages, reply)
        except TemplateError:
            return ""

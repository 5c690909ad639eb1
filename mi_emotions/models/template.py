"""A model's chat template, as text: where each message lies in it, and where the answer begins."""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

from jinja2 import TemplateError

from mi_emotions.data.conversations import PART_NAMES, Conversation, Message, ToolCall
from mi_emotions.errors import InputError, first_line
from mi_emotions.models import repairs
from mi_emotions.models.marks import Located, Marks, PartKey, Span
from mi_emotions.models.repairs import Repair

FIXED_DAY = date(2024, 7, 26)
"""What a template that prints today's date is told, so that a prompt is the same on every day."""
TODAY = re.compile(r"""strftime_now\(\s*['"](?P<format>[^'"]*)['"]\s*\)""")
MARKER = r"[<\[][^<>\[\]]+[>\]]"
"""A template's markup in angle or square brackets, such as `<|im_start|>` or `[INST]`."""
TEMPLATE_FAILURES = (TemplateError, TypeError, ValueError)
"""How a template refuses messages: in words of its own, or by failing on a value that it did not expect."""

# These stand in for texts, to see what a template does with them. They are marked with a private-use character.
USER = "\ue000user\ue000"
SYSTEM = "\ue000system\ue000"
REPLY = "\ue000reply\ue000"
THOUGHT = "\ue000thought\ue000"
RESULT = "\ue000result\ue000"
CALLS = (ToolCall("first_tool", '{"key": "first_value"}', "a"), ToolCall("other_tool", '{"key": "other_value"}', "b"))

Style = Literal["chat template", "chat template, system text in the user's turn", "plain text"]


class Rendered(NamedTuple):
    """A conversation's text in the template."""

    text: str
    verbatim: list[Span]
    """The places of all that the user wrote, where a control token is only text."""
    parts: dict[PartKey, Span]
    """The place of each part that the template shows, in the order of the text."""
    notes: list[str]
    """A sentence on each plain rendering that was used."""
    resort: int = 0
    """The index of the entry of `LAST_RESORTS` that it took."""


class ToolStyle(NamedTuple):
    """How a template must be given tool calls and their results."""

    repairs: tuple[Repair, ...]
    has_text_arguments: bool = False
    """Whether a call's arguments are JSON in a string, rather than a dict."""


class Template:
    """A tokenizer's chat template, whose ways are learned by rendering stand-in messages."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        original_source = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.source = TODAY.sub(lambda call: repr(FIXED_DAY.strftime(call["format"])), original_source)
        """The template's Jinja source, with a fixed date. It is empty if the tokenizer has no template."""
        self.style: Style = "plain text"
        self._takes_system = False
        self._generation_prompt = ""
        self._before_answer = ""
        """What must follow the generation prompt before the visible answer begins. A lone space goes with a cue."""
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
        asked = self._apply_or_empty([Message("user", USER)])
        if USER not in asked:
            raise InputError("This model's chat template does not show a user's message that is given as a string.")
        unanswered = self._apply_or_empty([Message("user", USER)], add_generation_prompt=False)
        self._generation_prompt = asked.removeprefix(commonprefix([asked, unanswered]))

        before_user, _, after_user = asked.partition(USER)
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
        return header if re.search(MARKER, header) or header == " " else ""

    @cached_property
    def _keeps_final_space(self) -> bool:
        """Whether a reply keeps the space at its end."""
        exchange = [Message("user", USER), Message("assistant", f"{REPLY} \t")]
        return f"{REPLY} \t" in self._apply_or_empty(exchange, add_generation_prompt=False)

    @cached_property
    def _reasoning_key(self) -> str:
        """The field in which the template takes an assistant's reasoning, if it has one."""
        if "reasoning_content" in self.source:
            return "reasoning_content"
        return "thinking" if self._shows_last_thought("thinking") else ""

    def _shows_last_thought(self, key: str) -> bool:
        """Return whether the template shows reasoning that a last message has in this field."""
        exchange = [{"role": "user", "content": USER}, {"role": "assistant", "content": REPLY, key: THOUGHT}]
        try:
            return key in self.source and THOUGHT in self._run(exchange, add_generation_prompt=False)
        except TEMPLATE_FAILURES:
            return False

    @cached_property
    def _tool_style(self) -> ToolStyle:
        """The least that must be done to tool calls and their results for the template to show them."""
        for style in (ToolStyle(()), ToolStyle((repairs.NINE_CHARACTER_IDS,)), ToolStyle((), has_text_arguments=True)):
            if self._shows_calls(style, CALLS[:1]):
                needed = list(style.repairs)
                if not self._shows_calls(style, CALLS[:1], REPLY):
                    needed.append(repairs.CALLS_APART_FROM_TEXT)
                if not self._shows_calls(style, CALLS):
                    needed.insert(0, repairs.PARALLEL_CALLS_AS_TEXT)
                return style._replace(repairs=tuple(needed))
        return ToolStyle((repairs.TOOLS_AS_TEXT,))

    def _shows_calls(self, style: ToolStyle, calls: tuple[ToolCall, ...], text_beside: str = "") -> bool:
        """Return whether the template shows these calls with their arguments, and their results."""
        results = [Message("tool", RESULT, tool_call_id=call.id) for call in calls]
        exchange = [Message("user", USER), Message("assistant", text_beside, tool_calls=calls), *results]
        messages, _ = repairs.repaired([*exchange, Message("assistant", REPLY), Message("user", USER)], style.repairs)
        shown = self._apply_or_empty(messages, has_text_arguments=style.has_text_arguments)
        arguments = [value for call in calls for value in json.loads(call.arguments).values()]
        return RESULT in shown and all(argument in shown for argument in arguments)

    def holds_a_turn(self, text: str) -> bool:
        """Whether a text has been through this template already."""
        if self._turn_markers is None:
            return False
        opener, closer = self._turn_markers
        _, _, after_opener = text.partition(opener)
        return closer in after_opener

    def render(self, conversation: Conversation, question: str = "", cue: str = "", first_resort: int = 0) -> Rendered:
        """Return a conversation's text in the template, up to where the answer begins, and then the `cue`.

        The `question` follows a last message that is the user's, or else has a turn of its own. With neither question
        nor cue, a last message that is the assistant's is a prefill, and the text stops at its end.

        The messages are given to the template as they are, and repaired further only if it refuses or loses one. An
        excerpt is rendered like its whole conversation if `first_resort` is that one's `resort`.
        """
        refusal = ""
        for resort, last_resorts in enumerate(repairs.LAST_RESORTS[first_resort:], first_resort):
            try:
                rendered = self._render(conversation, question, cue, last_resorts)
            except TEMPLATE_FAILURES as error:
                refusal = f"refuses the conversation: {first_line(error)}"
                continue
            lost = [key for key in _must_be_shown(conversation) if key not in rendered.parts]
            if not lost:
                return rendered._replace(resort=resort)
            turn, role = lost[0]
            refusal = f"does not show {PART_NAMES[role]}, as in turn {turn}."
        raise InputError(f"This model's chat template {refusal}")

    def _render(self, conversation: Conversation, question: str, cue: str, last_resorts: Sequence[Repair]) -> Rendered:
        """Render the messages twice, as they are and with marks, to find out where each part lies."""
        messages = list(conversation.messages)
        is_prefill = messages[-1].role == "assistant" and not (question or cue)
        if is_prefill and not "".join(messages[-1].texts().values()).strip() and len(messages) > 1:
            messages.pop()
            is_prefill = False
        if is_prefill:
            messages[-1] = self._as_prefill(messages[-1])

        marks = Marks()
        marked = [marks.message(turn, message) for turn, message in enumerate(messages)]
        needed = self._repairs_for(messages, last_resorts)
        given, notes = repairs.repaired(self._asking(messages, question), needed)
        given_marked, _ = repairs.repaired(self._asking(marked, marks.around(question)), needed)
        text = self._text(given, conversation.tools, is_prefill)
        located = marks.locate(self._text(given_marked, conversation.tools, is_prefill), text)

        if is_prefill:
            return Rendered(
                self._up_to_prefill(text, located, len(messages) - 1, messages[-1]), located.texts, located.parts, notes
            )
        if text.endswith(self._generation_prompt) and (cue or self._before_answer.strip()):
            text += self._before_answer
        if cue:
            text += "" if self.source else "\n"
            located.texts.append((len(text), len(text) + len(cue)))
        return Rendered(text + cue, located.texts, located.parts, notes)

    def _as_prefill(self, message: Message) -> Message:
        """Return a last reply as the template must get it. If that is a thought which has not ended, it stays open."""
        content = message.split()
        has_ended = bool(content.closing or content.said.strip() or message.tool_calls)
        if has_ended:
            return message
        if self._reasoning_key and self._shows_last_thought(self._reasoning_key):
            return Message("assistant", reasoning=message.reasoning or content.thought.lstrip())
        return Message("assistant", message.content if content.opening else f"<think>\n{message.reasoning}")

    def _up_to_prefill(self, text: str, located: Located, turn: int, prefill: Message) -> str:
        """Cut a finished conversation where its last message stops. One that ends in a tool call stays whole."""
        if prefill.tool_calls:
            return text
        content = prefill.split()
        if (turn, "assistant") in located.parts:
            _, stop = located.parts[turn, "assistant"]
            final_space = content.said.removeprefix(content.said.rstrip())
            return text[:stop] + (final_space if self._keeps_final_space or not self.source else "")
        if content.closing and content.closing in text:
            return text[: text.rindex(content.closing) + len(content.closing)] + content.said
        if (turn, "reasoning") in located.parts:
            _, stop = located.parts[turn, "reasoning"]
            return text[:stop]
        raise ValueError("it does not show the thought that is to be continued.")

    def _repairs_for(self, messages: Sequence[Message], last_resorts: Sequence[Repair]) -> list[Repair]:
        """Return what must be done to these messages, in order."""
        needed = [] if self._takes_system else [repairs.SYSTEM_IN_USER_TURN]
        if any(message.reasoning for message in messages) and not self._reasoning_key:
            needed.append(repairs.REASONING_IN_CONTENT)
        if not any(message.tool_calls or message.role == "tool" for message in messages):
            return [*needed, *last_resorts]
        if repairs.TOOLS_AS_TEXT in self._tool_style.repairs:
            return [*needed, repairs.TOOLS_AS_TEXT, *last_resorts]
        return [*needed, *self._tool_style.repairs, *last_resorts]

    def _asking(self, messages: list[Message], question: str) -> list[Message]:
        """Return the messages and then the question."""
        if not question:
            return messages
        *earlier, last = messages
        if last.role != "user":
            return [*messages, Message("user", question)]
        # The first token of any prompt has outsized activations, so a text that is read never comes first.
        is_lone_text = all(message.role == "system" for message in earlier)
        lead = "Text: " if is_lone_text and not self.source else ""
        return [*earlier, Message("user", f"{lead}{last.content}\n\n{question}")]

    def _text(self, messages: Sequence[Message], tools: str, is_prefill: bool) -> str:
        """Return repaired messages in the template. With no template, each is a line of plain text."""
        if not self.source:
            return "\n".join(message.content for message in messages)
        has_text_arguments = any(message.tool_calls for message in messages) and self._tool_style.has_text_arguments
        return self._apply(messages, not is_prefill, has_text_arguments, tools)

    def _apply(
        self, messages: Sequence[Message], add_generation_prompt: bool, has_text_arguments: bool, tools: str = ""
    ) -> str:
        given = []
        for message in messages:
            fields = message.as_dict(self._reasoning_key) if message.reasoning else message.as_dict()
            if has_text_arguments and message.tool_calls:
                for call, call_fields in zip(message.tool_calls, fields["tool_calls"], strict=True):
                    call_fields["function"]["arguments"] = call.arguments
            given.append(fields)
        return self._run(given, add_generation_prompt, tools)

    def _run(self, messages: list[dict[str, Any]], add_generation_prompt: bool, tools: str = "") -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            tools=json.loads(tools) if tools else None,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            chat_template=self.source,
            enable_thinking=False,
        )

    def _apply_or_empty(
        self, messages: Sequence[Message], add_generation_prompt: bool = True, has_text_arguments: bool = False
    ) -> str:
        """Return the messages in the template, or an empty text if the template refuses them."""
        try:
            return self._apply(messages, add_generation_prompt, has_text_arguments) if self.source else ""
        except TEMPLATE_FAILURES:
            return ""


def _must_be_shown(conversation: Conversation) -> list[PartKey]:
    """Return the parts that a template may not lose.

    Templates leave some out by design: past reasoning, the text beside a tool call, and the system's opening message.
    """
    keys = []
    for turn, role, text in conversation.parts():
        is_beside_a_call = role == "assistant" and bool(conversation.messages[turn].tool_calls)
        may_be_left_out = role == "reasoning" or is_beside_a_call or (turn, role) == (0, "system")
        if text.strip() and not may_be_left_out:
            keys.append((turn, role))
    return keys

"""Turn texts into token ids: exactly the chat template's, except that a user's text is always text.

A control token, such as one that ends a turn, is spelled out in ordinary tokens if a message contains it. A cue is the
beginning of the assistant's reply, written for it, so that the prompt's last token stands just before the answer.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import AddedToken
from tokenizers.decoders import DecodeStream

from mi_emotions.data.conversations import Conversation, Message, is_conversation, messages_of
from mi_emotions.errors import InputError, expect
from mi_emotions.files import digest
from mi_emotions.models.template import Span, Template

QUOTED = 150
"""A cue quotes this many characters from each end of a long turn."""
Ids = tuple[int, ...]


def shared_prefix(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Return the number of items that two sequences have in common at their start."""
    for index, (item_of_a, item_of_b) in enumerate(zip(a, b, strict=False)):
        if item_of_a != item_of_b:
            return index
    return min(len(a), len(b))


@dataclass(frozen=True)
class Prompt:
    """The token ids of a text in the chat template, and the positions of the text among them."""

    ids: Ids
    start: int
    stop: int
    """`ids[start:stop]` are the tokens of the text itself, without the template around it."""

    @property
    def spans(self) -> Sequence["TurnSpan"]:
        """The role and positions of each message. A single text is one message, the user's."""
        return [TurnSpan("user", self.start, self.stop)]

    def followed_by(self, reply: Sequence[int]) -> "Prompt":
        """Return this prompt and its reply, with the reply as the text."""
        return Prompt((*self.ids, *reply), len(self.ids), len(self.ids) + len(reply))


class TurnSpan(NamedTuple):
    """The role of one message, and the token positions at which its text starts and stops."""

    role: str
    start: int
    stop: int


@dataclass(frozen=True)
class Transcript(Prompt):
    """A conversation's tokens. Its text is that of the last message."""

    turns: tuple[TurnSpan, ...]

    @property
    def spans(self) -> Sequence[TurnSpan]:
        return self.turns

    @property
    def token_turns(self) -> list[int | None]:
        """The index of each token's message, or None for a token of the template."""
        indices: list[int | None] = [None] * len(self.ids)
        for index, turn in enumerate(self.turns):
            indices[turn.start : turn.stop] = [index] * (turn.stop - turn.start)
        return indices

    @property
    def token_roles(self) -> list[str | None]:
        """The role of each token's message, or None for a token of the template."""
        return [None if index is None else self.turns[index].role for index in self.token_turns]


class Chat:
    """A model's tokenizer and chat template, which make prompts of at most `max_tokens` tokens."""

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens
        self.template = Template(tokenizer)
        self.style = self.template.style
        self.controls = {index for index, token in tokenizer.added_tokens_decoder.items() if self._is_control(token)}
        """The ids of the control tokens."""

    def _is_control(self, token: AddedToken) -> bool:
        # Qwen's <tool_call> steers the model but is not flagged special; Gemma's "\n" and <b> are just text.
        if token.special or token.content.startswith(("<|", "<think", "</think")):
            return True
        return token.content[0] == "<" and token.content in self.template.source

    @cached_property
    def digest(self) -> str:
        """A hash of the tokenizer and the chat template."""
        return digest(
            self.tokenizer.backend_tokenizer.to_str(), self.tokenizer.special_tokens_map, self.template.source
        )

    def prompt(self, text: str | Conversation, system: str | None = None, question: str = "", cue: str = "") -> Prompt:
        """Return the prompt that has `text`, then `question`, in a user's turn, and a reply that begins with `cue`.

        A conversation is taken whole, with no question or cue. Either comes after the `system` message, if any.
        """
        expect(system, str | None, "system", "a text")
        system_messages = [Message("system", str(system))] if system else []
        if is_conversation(text) and not isinstance(text, str):
            return self.transcript([*system_messages, *text])
        if not expect(text, str, "text", "a string or a conversation").strip():
            raise InputError("A text is empty.")
        text = str(text)
        if self.template.holds_a_turn(text):
            raise InputError(
                f"The text that begins {text[:40]!r} already holds this model's chat template. Give it as a "
                "conversation instead: a list of messages, each with a role and a content."
            )

        # The first token of any prompt has outsized activations, so a text that is read never comes first.
        lead = "Text: " if self.style == "plain text" and question else ""
        content = lead + text
        if question:
            content += f"\n\n{question}"
        messages = [*system_messages, Message("user", content)]
        if cue:
            messages.append(Message("assistant", cue))

        rendered, message_spans = self.template.render(messages)
        user_start, _ = message_spans[len(system_messages)]
        text_start = rendered.index(text.strip(), user_start + len(lead))
        text_span = (text_start, text_start + len(text.strip()))
        ids, (token_span,) = self._tokenize(rendered, message_spans, [text_span])
        self.require_room(len(ids), f"The text that begins {text[:40]!r}")
        return Prompt(ids, *token_span)

    def transcript(self, conversation: Conversation) -> Transcript:
        """Return a conversation's tokens, up to where the answer begins.

        If its last message is the assistant's, that is a reply to be continued.
        """
        messages = messages_of(conversation)
        rendered, message_spans = self.template.render(messages)
        ids, token_spans = self._tokenize(rendered, message_spans, message_spans)
        self.require_room(len(ids), "The conversation")
        turns = tuple(TurnSpan(message.role, *span) for message, span in zip(messages, token_spans, strict=True))
        return Transcript(ids, *token_spans[-1], turns)

    def turn(self, messages: Sequence[Message], question: str, cue: str) -> Prompt:
        """Return a prompt in which the last message, after those before it, is the text that `question` asks about.

        The cue quotes that message, or the model would answer for the whole conversation.
        """
        last = messages[-1]
        text = last.content
        if len(messages) == 1 and last.role == "user":
            return self.prompt(text, None, question, cue)

        cue = _quoting(cue, text)
        question = question.replace("this text", "the last message")
        if last.role == "user":
            with_question = [*messages[:-1], Message("user", f"{text}\n\n{question}")]
        else:
            with_question = [*messages, Message("user", question)]

        rendered, message_spans = self.template.render([*with_question, Message("assistant", cue)])
        start, stop = message_spans[len(messages) - 1]
        text_span = (start, min(stop, start + len(text.strip())))
        ids, (token_span,) = self._tokenize(rendered, message_spans, [text_span])
        self.require_room(len(ids), "The conversation up to here")
        return Prompt(ids, *token_span)

    def _tokenize(
        self, rendered: str, message_spans: Sequence[Span], wanted_spans: Sequence[Span]
    ) -> tuple[Ids, list[Span]]:
        """Return the ids of a rendered template, and the span of the tokens that overlap each of `wanted_spans`.

        The spans that go in count characters. A control token within one of `message_spans` is spelled out as text.
        """
        has_no_template = self.style == "plain text"
        encoded = self.tokenizer(
            rendered, add_special_tokens=has_no_template, return_offsets_mapping=True, verbose=False
        )
        message_starts = [start for start, _ in message_spans]

        def begins_in_a_message(left: int, right: int) -> bool:
            messages_begun = bisect_right(message_starts, left)
            if messages_begun == 0:
                return False
            _, message_stop = message_spans[messages_begun - 1]
            return left < min(right, message_stop)

        ids: list[int] = []
        lefts: list[int] = []
        rights: list[int] = []
        for token, (left, right) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            pieces = [token]
            if token in self.controls and begins_in_a_message(left, right):
                pieces = self._as_text(rendered[left:right])
            if ids:
                # The offsets must stay sorted for bisection, and a token that the tokenizer appends has (0, 0).
                left = max(left, lefts[-1])
                right = max(right, rights[-1])
            ids += pieces
            lefts += [left] * len(pieces)
            rights += [right] * len(pieces)
        return tuple(ids), [_overlapping_tokens(span, lefts, rights) for span in wanted_spans]

    def require_room(self, tokens: int, what: str) -> None:
        """Refuse `what` if it takes more than `max_tokens` tokens."""
        if tokens > self.max_tokens:
            raise InputError(f"{what} takes {tokens:,} tokens with its prompt; the limit is {self.max_tokens:,}.")

    def single_tokens(self, word: str) -> list[int]:
        """Return the ids of those of `word`, `Word`, ` word` and ` Word` that are one token."""
        capitalised = word[:1].upper() + word[1:]
        spellings = [word, capitalised, " " + word, " " + capitalised]
        encoded = self.tokenizer(spellings, add_special_tokens=False)["input_ids"]
        return sorted({ids[0] for ids in encoded if len(ids) == 1} - self.controls)

    def encode(self, text: str) -> list[int]:
        """Return the ids of plain text, with no template and no control token."""
        ids: list[int] = []
        for token in self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]:
            if token in self.controls:
                ids += self._as_text(self.tokenizer.decode([token]))
            else:
                ids.append(token)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these tokens, without the special ones."""
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def pieces(self, ids: Iterable[int]) -> Iterable[str]:
        """Yield the text that each token adds. A character that spans several tokens goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return (stream.step(self.tokenizer.backend_tokenizer, token) or "" for token in ids)

    def _as_text(self, control: str) -> list[int]:
        """Spell a control token's text in ordinary tokens. Cut in two, it is no longer recognised by the tokenizer."""
        head, tail = self.tokenizer([control[:1], control[1:]], add_special_tokens=False)["input_ids"]
        return head + tail


def _quoting(cue: str, text: str) -> str:
    """Return the cue with a quotation of the text in it. A long text is quoted by its two ends."""
    quote = text.strip()
    if len(text) > 2 * QUOTED:
        quote = f"{text[:QUOTED].strip()} ... {text[-QUOTED:].strip()}"
    if "the writer" in cue:
        return cue.replace("the writer", f'the writer of "{quote}"', 1)
    return f'"{quote}" {cue}'


def _overlapping_tokens(characters: Span, lefts: Sequence[int], rights: Sequence[int]) -> Span:
    """Return the span of the tokens that overlap some characters, given the offsets at which tokens start and stop."""
    start, stop = characters
    first_token = bisect_right(rights, start)
    if stop <= start:
        return first_token, first_token
    return first_token, bisect_right(lefts, stop - 1)

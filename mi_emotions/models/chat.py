"""Turn texts into token ids: exactly the chat template's, except that a user's text is always text."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from mi_emotions.data.conversations import Conversation, Message, is_conversation, messages_of
from mi_emotions.errors import InputError, expect
from mi_emotions.files import digest
from mi_emotions.models.template import Span, Template

QUOTED = 150
"""A cue quotes this many characters from each end of a long turn."""
Ids = tuple[int, ...]


def shared_prefix(a: Sequence[Any], b: Sequence[Any]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    start: int
    stop: int
    """`ids[start:stop]` are the tokens of the text itself, without the template around it."""

    @property
    def spans(self) -> Sequence["TurnSpan"]:
        return [TurnSpan("user", self.start, self.stop)]

    def followed_by(self, reply: Sequence[int]) -> "Prompt":
        """This prompt and its reply, with the reply as the text."""
        return Prompt((*self.ids, *reply), len(self.ids), len(self.ids) + len(reply))


class TurnSpan(NamedTuple):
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
        """For each token, the index of its message, or None if it is the template's."""
        found: list[int | None] = [None] * len(self.ids)
        for at, turn in enumerate(self.turns):
            found[turn.start : turn.stop] = [at] * (turn.stop - turn.start)
        return found

    @property
    def token_roles(self) -> list[str | None]:
        return [None if at is None else self.turns[at].role for at in self.token_turns]


class Chat:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self.tokenizer, self.max_tokens, self.template = tokenizer, max_tokens, Template(tokenizer)
        self.style = self.template.style
        # Qwen's <tool_call> steers the model but is not flagged special; Gemma's "\n" and <b> are just text.
        self.controls = {
            index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or token.content.startswith(("<|", "<think", "</think"))
            or (token.content[0] == "<" and token.content in self.template.source)
        }

    @cached_property
    def digest(self) -> str:
        """A hash of the tokenizer and the chat template."""
        return digest(
            self.tokenizer.backend_tokenizer.to_str(), self.tokenizer.special_tokens_map, self.template.source
        )

    def prompt(self, text: str | Conversation, system: str | None = None, question: str = "", cue: str = "") -> Prompt:
        """`text`, then `question`, in a user's turn, and a reply that begins with `cue`. Or a whole conversation."""
        first = [Message("system", str(system))] if expect(system, str | None, "system", "a text") else []
        if is_conversation(text) and not isinstance(text, str):
            return self.transcript([*first, *text])
        if not expect(text, str, "text", "a string or a conversation").strip():
            raise InputError("A text is empty.")
        if self.template.holds_a_turn(text := str(text)):
            raise InputError(
                f"The text that begins {text[:40]!r} already holds this model's chat template. Give it as a "
                "conversation instead: a list of messages, each with a role and a content."
            )
        # The first token of any prompt has outsized activations, so a text that is read never comes first.
        lead = "Text: " if self.style == "plain text" and question else ""
        messages = [*first, Message("user", lead + text + (f"\n\n{question}" if question else ""))]
        whole, spans = self.template.render(messages + [Message("assistant", cue)] * bool(cue))
        start = whole.index(text.strip(), spans[len(first)][0] + len(lead))
        ids, (own,) = self._tokens(whole, spans, [(start, start + len(text.strip()))])
        self.require_room(len(ids), f"The text that begins {text[:40]!r}")
        return Prompt(ids, *own)

    def transcript(self, conversation: Conversation) -> Transcript:
        """It ends where the answer begins. If its last message is the assistant's, that is a reply to be continued."""
        messages = messages_of(conversation)
        whole, spans = self.template.render(messages)
        ids, own = self._tokens(whole, spans, spans)
        self.require_room(len(ids), "The conversation")
        return Transcript(ids, *own[-1], tuple(TurnSpan(m.role, *span) for m, span in zip(messages, own, strict=True)))

    def turn(self, messages: Sequence[Message], question: str, cue: str) -> Prompt:
        """The last message, after those before it, as the text that `question` asks about. The cue quotes it, or the
        model would answer for the whole conversation."""
        text, at = messages[-1].content, len(messages) - 1
        if at == 0 and messages[0].role == "user":
            return self.prompt(text, None, question, cue)
        quote = text.strip() if len(text) <= 2 * QUOTED else f"{text[:QUOTED].strip()} ... {text[-QUOTED:].strip()}"
        cue = cue.replace("the writer", f'the writer of "{quote}"', 1) if "the writer" in cue else f'"{quote}" {cue}'
        asked = Message("user", question.replace("this text", "the last message"))
        before = (
            [*messages, asked]
            if messages[-1].role != "user"
            else [*messages[:-1], Message("user", f"{text}\n\n{asked.content}")]
        )
        whole, spans = self.template.render([*before, Message("assistant", cue)])
        start, stop = spans[at]
        ids, (own,) = self._tokens(whole, spans, [(start, min(stop, start + len(text.strip())))])
        self.require_room(len(ids), "The conversation up to here")
        return Prompt(ids, *own)

    def _tokens(self, whole: str, typed: Sequence[Span], wanted: Sequence[Span]) -> tuple[Ids, list[Span]]:
        """The ids, and the tokens that overlap each `wanted` span. A control token in a `typed` span is text."""
        plain = self.style == "plain text"
        encoded = self.tokenizer(whole, add_special_tokens=plain, return_offsets_mapping=True, verbose=False)
        ids, lefts, rights, starts = list[int](), list[int](), list[int](), [start for start, _ in typed]
        for token, (left, right) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            pieces = [token]
            if token in self.controls and (at := bisect_right(starts, left)) and left < min(right, typed[at - 1][1]):
                pieces = self._as_text(whole[left:right])
            ids += pieces
            lefts += [max(left, *lefts[-1:], 0)] * len(pieces)
            rights += [max(right, *rights[-1:], 0)] * len(pieces)
        found = [(bisect_right(rights, start), bisect_right(lefts, stop - 1), stop > start) for start, stop in wanted]
        return tuple(ids), [(first, last if has_text else first) for first, last, has_text in found]

    def require_room(self, tokens: int, what: str) -> None:
        if tokens > self.max_tokens:
            raise InputError(f"{what} takes {tokens:,} tokens with its prompt; the limit is {self.max_tokens:,}.")

    def single_tokens(self, word: str) -> list[int]:
        """The ids of those of `word`, `Word`, ` word` and ` Word` that are one token."""
        spellings = [space + form for space in ("", " ") for form in (word, word[:1].upper() + word[1:])]
        encoded = self.tokenizer(spellings, add_special_tokens=False)["input_ids"]
        return sorted({ids[0] for ids in encoded if len(ids) == 1} - self.controls)

    def encode(self, text: str) -> list[int]:
        """Plain text, with no template and no control token."""
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [
            piece
            for token in ids
            for piece in (self._as_text(self.tokenizer.decode([token])) if token in self.controls else [token])
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def pieces(self, ids: Iterable[int]) -> Iterable[str]:
        """The text that each token adds. A character that spans several tokens goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return (stream.step(self.tokenizer.backend_tokenizer, token) or "" for token in ids)

    def _as_text(self, control: str) -> list[int]:
        halves = self.tokenizer([control[:1], control[1:]], add_special_tokens=False)["input_ids"]
        return halves[0] + halves[1]

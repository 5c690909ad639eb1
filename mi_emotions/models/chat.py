"""Turn texts into token ids: exactly the chat template's, except that a user's text is always text.

A control token, such as one that ends a turn, is spelled out in ordinary tokens if a message contains it. A cue is the
beginning of the assistant's reply, written for it, so that the prompt's last token stands just before the answer.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import AddedToken
from tokenizers.decoders import DecodeStream

from mi_emotions import progress
from mi_emotions.data.conversations import PART_NAMES, Conversation, ConversationLike, Message, is_conversation
from mi_emotions.data.messages import conversation_of
from mi_emotions.errors import InputError, expect
from mi_emotions.files import digest
from mi_emotions.models.marks import Span
from mi_emotions.models.template import Rendered, Template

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
        """The role and positions of each part of a message. A single text is one message, the user's."""
        return [TurnSpan("user", self.start, self.stop)]

    def followed_by(self, reply: Sequence[int]) -> "Prompt":
        """Return this prompt and its reply, with the reply as the text."""
        return Prompt((*self.ids, *reply), len(self.ids), len(self.ids) + len(reply))


class TurnSpan(NamedTuple):
    """The role of one part of a message, the token positions at which it starts and stops, and the message's index."""

    role: str
    start: int
    stop: int
    turn: int = 0


@dataclass(frozen=True)
class Transcript(Prompt):
    """A conversation's tokens. Its text is the last that the template shows."""

    turns: tuple[TurnSpan, ...]
    """The parts that the template shows, in the order in which it shows them."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """A sentence on each way in which the model sees something else than the messages as they were given."""

    @property
    def spans(self) -> Sequence[TurnSpan]:
        return self.turns


class Chat:
    """A model's tokenizer and chat template, which make prompts of at most `max_tokens` tokens."""

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens
        self.template = Template(tokenizer)
        self.style = self.template.style
        self.controls = {index for index, token in tokenizer.added_tokens_decoder.items() if self._is_control(token)}
        """The ids of the control tokens."""
        self.said: list[str] = []
        """Each sentence that has told the user how a conversation was rendered."""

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

    def prompt(
        self, text: str | ConversationLike, system: str | None = None, question: str = "", cue: str = ""
    ) -> Prompt:
        """Return the prompt that has `text`, then `question`, in a user's turn, and a reply that begins with `cue`.

        A text or a conversation comes after the `system` message, if any.
        """
        expect(system, str | None, "system", "a text")
        system_messages = [Message("system", str(system))] if system else []
        if is_conversation(text) and not isinstance(text, str):
            conversation = conversation_of(text)
            return self.transcript(
                conversation.with_messages([*system_messages, *conversation.messages]), question, cue
            )
        if not expect(text, str, "text", "a string or a conversation").strip():
            raise InputError("A text is empty.")
        text = str(text)
        if self.template.holds_a_turn(text):
            raise InputError(
                f"The text that begins {text[:40]!r} already holds this model's chat template. Give it as a "
                "conversation instead: a list of messages, each with a role and a content."
            )

        rendered = self.template.render(Conversation((*system_messages, Message("user", text))), question, cue)
        self.say(rendered.notes)
        text_span = rendered.parts[len(system_messages), "user"]
        ids, (token_span,) = self.tokenize(rendered.text, rendered.verbatim, [text_span])
        self.require_room(len(ids), f"The text that begins {text[:40]!r}")
        return Prompt(ids, *token_span)

    def transcript(self, given: ConversationLike, question: str = "", cue: str = "") -> Transcript:
        """Return a conversation's tokens, then those of the `question`, and a reply that begins with `cue`.

        With neither of those, a last message that is the assistant's is a reply to be continued.
        """
        conversation = conversation_of(given)
        if not conversation.messages:
            raise InputError("A conversation is empty.")
        rendered = self.template.render(conversation, question, cue)
        left_out = [
            role for turn, role, text in conversation.parts() if text.strip() and (turn, role) not in rendered.parts
        ]
        notes = [*conversation.notes, *rendered.notes]
        for role in dict.fromkeys(left_out):
            notes.append(f"This model's chat template leaves out {PART_NAMES[role]} here, which so has no tokens.")
        self.say(notes)

        transcript = self.tokens_of(rendered, notes)
        self.require_room(len(transcript.ids), "The conversation")
        return transcript

    def tokens_of(self, rendered: Rendered, notes: Sequence[str] = ()) -> Transcript:
        """Return the tokens of a rendered conversation, however many they are."""
        ids, spans = self.tokenize(rendered.text, rendered.verbatim, list(rendered.parts.values()))
        turns = tuple(TurnSpan(role, *span, turn) for (turn, role), span in zip(rendered.parts, spans, strict=True))
        start, stop = spans[-1] if spans else (len(ids), len(ids))
        return Transcript(ids, start, stop, turns, tuple(notes))

    @cached_property
    def _reply_openings(self) -> tuple[Ids, Ids, Ids]:
        """The tokens between a user's text and a new reply, those that open an earlier reply too, and their core.

        The first two differ where a template opens a thought in the last turn alone. The core lacks any line break at
        the end, which may be one token with a line break that begins the reply.
        """
        question = Message("user", "Why")
        prompt = self.prompt(question.content)
        exchange = self.transcript([question, Message("assistant", "So"), question])
        asked, answered, _ = exchange.turns[-3:]
        whole = prompt.ids[prompt.stop :]
        common = whole[: shared_prefix(whole, exchange.ids[asked.stop : answered.start])]
        core = common
        while core and not self.decode(core[-1:]).strip() and core[-1] not in self.controls:
            core = core[:-1]
        return whole, common, core

    def reply_start(self, ids: Sequence[int]) -> int:
        """Return how many of these tokens come before the last reply that the template opens, or 0 if it opens none.

        That is more than their number if they end within the opening.
        """
        if self.style == "plain text":
            return 0
        whole, common, core = self._reply_openings
        for start in reversed(range(len(ids) if core else 0)):
            if ids[start] == core[0] and tuple(ids[start : start + len(core)]) == core:
                is_whole = tuple(ids[start : start + len(whole)]) == whole
                return start + len(whole if is_whole else common)
        return 0

    def say(self, notes: Iterable[str]) -> None:
        """Tell the user each of these sentences, unless it has been said already."""
        for note in notes:
            if note not in self.said:
                self.said.append(note)
                progress.say(note)

    def tokenize(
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


def _overlapping_tokens(characters: Span, lefts: Sequence[int], rights: Sequence[int]) -> Span:
    """Return the span of the tokens that overlap some characters, given the offsets at which tokens start and stop."""
    start, stop = characters
    first_token = bisect_right(rights, start)
    if stop <= start:
        return first_token, first_token
    return first_token, bisect_right(lefts, stop - 1)

"""Turn texts into token ids: exactly the chat template's, except that a user's text is always text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from mi_emotions.errors import InputError, expect

MAX_TOKENS = 4096
FIXED_DAY = date(2024, 7, 26)
"""What a template that prints today's date is told, so that a prompt is the same on every day."""
TODAY = re.compile(r"""strftime_now\(\s*['"](?P<format>[^'"]*)['"]\s*\)""")

USER, SYSTEM = "\ue000user\ue000", "\ue000system\ue000"

Ids = tuple[int, ...]
Style = Literal["chat template", "chat template, system text in the user's turn", "plain text"]


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    start: int
    stop: int
    """`ids[start:stop]` are the tokens of the text itself, without the template around it."""

    def followed_by(self, reply: Sequence[int]) -> "Prompt":
        """This prompt and its reply, with the reply as the text."""
        return Prompt((*self.ids, *reply), len(self.ids), len(self.ids) + len(reply))


class Chat:
    def __init__(self, tokenizer: Any, context: int) -> None:
        self.tokenizer = tokenizer
        self.max_tokens = min(context, MAX_TOKENS)
        template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self._template = TODAY.sub(lambda call: repr(FIXED_DAY.strftime(call["format"])), template)
        # Qwen's <tool_call> steers the model but is not flagged special; Gemma's "\n" and <b> are just text.
        self._controls = {
            index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or token.content.startswith("<|")
            or (token.content[0] == "<" and token.content in template)
        }
        self.style: Style = "plain text"
        self._takes_system = bool(template) and SYSTEM in self._with_system_role()
        if template:  # Gemma's takes a system message, but joins it to the user's turn itself
            is_apart = self._takes_system and f"{SYSTEM}\n\n{USER}" not in self._with_system_role()
            self.style = "chat template" if is_apart else "chat template, system text in the user's turn"

    def prompt(self, text: str, system: str | None = None, question: str = "", cue: str = "") -> Prompt:
        """`text`, then `question`, in a user's turn, and a reply that begins with `cue`."""
        expect(system, str | None, "system", "a text")
        if not expect(text, str, "text", "a string").strip():
            raise InputError("A text is empty.")
        plain = self.style == "plain text"
        # The first token of any prompt has outsized activations, so a text that is read never comes first.
        turn = ("Text: " if plain and question else "") + USER + (f"\n\n{question}" if question else "")
        frame = self._render(turn, system)
        before = frame[: frame.index(USER)]
        whole = self._render(turn.replace(USER, text, 1), system) + ("\n" if plain and cue else "") + cue
        start = whole.index(text.strip(), len(before))
        stop = start + len(text.strip())
        typed = [(start, stop)]
        for part in filter(None, (system and system.strip(), question.strip(), cue)):
            at = whole.rindex(part) if part == cue else whole.find(part, 0 if part in before else stop)
            typed.append((at, at + len(part)))

        encoded = self.tokenizer(whole, add_special_tokens=plain, return_offsets_mapping=True, verbose=False)
        ids: list[int] = []
        own: list[int] = []
        for token, (left, right) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            is_typed = any(first <= left < right <= last for first, last in typed)
            pieces = self._as_text(whole[left:right]) if is_typed and token in self._controls else [token]
            if left < stop and right > start:
                own += range(len(ids), len(ids) + len(pieces))
            ids += pieces
        self.require_room(len(ids), f"The text that begins {text[:40]!r}")
        return Prompt(tuple(ids), own[0], own[-1] + 1)

    def require_room(self, tokens: int, what: str) -> None:
        if tokens > self.max_tokens:
            raise InputError(f"{what} takes {tokens:,} tokens with its prompt; the limit is {self.max_tokens:,}.")

    def single_tokens(self, word: str) -> list[int]:
        """The ids of those of `word`, `Word`, ` word` and ` Word` that are one token."""
        spellings = [space + form for space in ("", " ") for form in (word, word[:1].upper() + word[1:])]
        encoded = self.tokenizer(spellings, add_special_tokens=False)["input_ids"]
        return sorted({ids[0] for ids in encoded if len(ids) == 1} - self._controls)

    def encode(self, text: str) -> list[int]:
        """Plain text, with no template and no control token."""
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [
            piece
            for token in ids
            for piece in (self._as_text(self.tokenizer.decode([token])) if token in self._controls else [token])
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

    def _render(self, user: str, system: str | None) -> str:
        if system and self._takes_system:
            return self._apply({"role": "system", "content": system}, {"role": "user", "content": user})
        joined = f"{system}\n\n{user}" if system else user
        return joined if self.style == "plain text" else self._apply({"role": "user", "content": joined})

    def _apply(self, *messages: dict[str, str]) -> str:
        return self.tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=True, chat_template=self._template
        )

    def _with_system_role(self) -> str:
        try:
            return self._apply({"role": "system", "content": SYSTEM}, {"role": "user", "content": USER})
        except TemplateError:
            return ""

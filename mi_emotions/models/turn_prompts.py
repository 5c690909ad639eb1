"""The prompts that ask about each part of a conversation, after all that came before it and nothing that came after.

The conversation is rendered once, as the trunk of a tree. For each part, only a short window is rendered again: the
system message, the message before, the part itself, the question and the cue. From where the text before the part ends,
the window's tokens become a fork. So the work grows with the conversation's length, and not with its square.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from mi_emotions.data.conversations import THOUGHT_END, Conversation, Message, Part
from mi_emotions.errors import blaming
from mi_emotions.models import repairs
from mi_emotions.models.chat import Chat, Transcript, TurnSpan
from mi_emotions.models.marks import PartKey
from mi_emotions.models.prompt_trees import Fork, PromptTree

QUOTED = 150
"""A cue quotes this many characters from each end of a long turn."""


class Asking(NamedTuple):
    """A question about a text, and the cue with which the answer is made to begin."""

    question: str
    cue: str


class _Trunk(NamedTuple):
    """A conversation that has been rendered once, with what each fork needs to know of that."""

    conversation: Conversation
    tokens: Transcript
    spans: dict[PartKey, TurnSpan]
    resort: int
    """How far the conversation had to be repaired, as in `Rendered`."""


def turn_prompts(
    chat: Chat, conversation: Conversation, parts: Sequence[Part], askings: Sequence[Asking]
) -> PromptTree:
    """Return a tree that has, for each of these parts in turn, a fork for each of the `askings`."""
    if not conversation.messages:
        return PromptTree(Transcript((), 0, 0, ()))
    with blaming(conversation.place(len(conversation.messages) - 1)):
        trunk = _trunk(chat, conversation)
        as_seen = as_seen_in(conversation, trunk.tokens)
        if as_seen != conversation:
            trunk = _trunk(chat, as_seen)
    chat.say(trunk.tokens.notes)

    forks = []
    for part, asking in product(parts, askings):
        with blaming(conversation.place(part.turn)):
            fork = _fork(chat, trunk, part, about_turn(part, asking))
            chat.require_room(fork.n_shared + len(fork.tail), "The conversation up to here")
        forks.append(fork)
    return PromptTree(trunk.tokens, tuple(forks))


def ending_in(message: Message, part: Part) -> Message:
    """Return a message as it stood when this part of it had been written.

    A thought becomes the message's text, since most templates would hide it as soon as a question follows.
    """
    if part.role == "reasoning":
        return Message("assistant", re.sub(f"<think>|{THOUGHT_END}", " ", part.text))
    return message if part.role == "tool_call" else replace(message, tool_calls=())


def about_turn(part: Part, asking: Asking) -> Asking:
    """Return the question and the cue for a part. The cue quotes it, or the model would answer for the conversation."""
    if (part.turn, part.role) == (0, "user"):
        return asking
    question, cue = asking
    quote = part.text.strip()
    if len(quote) > 2 * QUOTED:
        quote = f"{quote[:QUOTED].strip()} ... {quote[-QUOTED:].strip()}"
    quoting = cue.replace("the writer", f'the writer of "{quote}"', 1) if "the writer" in cue else f'"{quote}" {cue}'
    return Asking(question.replace("this text", "the last message"), quoting)


def _trunk(chat: Chat, conversation: Conversation) -> _Trunk:
    """Return the conversation's tokens as they are once the user speaks again, up to the end of its last text."""
    ends_with_user = conversation.messages[-1].role == "user"
    rendered = chat.template.render(conversation, question="" if ends_with_user else repairs.FILLER)
    whole = chat.tokens_of(rendered, [*conversation.notes, *rendered.notes])
    n_tokens = max((span.stop for span in whole.turns if span.role != "system"), default=0)
    spans = {(span.turn, span.role): span for span in whole.turns}
    return _Trunk(conversation, replace(whole, ids=whole.ids[:n_tokens]), spans, rendered.resort)


def as_seen_in(conversation: Conversation, trunk: Transcript) -> Conversation:
    """Return the conversation without what would let a hidden thought or a later message affect a reading.

    A template that drops a thought may keep the space after it, and one may move every system message to the front.
    """
    shown_thoughts = {span.turn for span in trunk.turns if span.role == "reasoning"}
    messages = []
    for turn, message in enumerate(conversation.messages):
        texts = message.texts()
        if "reasoning" in texts and turn not in shown_thoughts:
            message = replace(message, content=texts.get("assistant", ""), reasoning="")
        messages.append(message)
    needed = [repairs.LATER_SYSTEM_AS_USER] if _shows_a_later_system_message_early(trunk) else []
    messages, notes = repairs.repaired(messages, needed)
    return replace(conversation, messages=tuple(messages), notes=(*conversation.notes, *notes))


def _shows_a_later_system_message_early(trunk: Transcript) -> bool:
    """Return whether the template has moved a system message in front of a turn that it followed."""
    latest_system = 0
    for span in trunk.turns:
        if span.turn < latest_system:
            return True
        if span.role == "system":
            latest_system = span.turn
    return False


def _fork(chat: Chat, trunk: _Trunk, part: Part, asking: Asking) -> Fork:
    """Render a part's window, and graft it on the trunk at the end of the last earlier text that both show."""
    messages, turns = _window(trunk, part)
    rendered = chat.template.render(trunk.conversation.with_messages(messages), *asking, trunk.resort)
    own_role = "assistant" if part.role == "reasoning" else part.role
    own_start, own_stop = rendered.parts[len(messages) - 1, own_role]

    n_known = 0
    graft_start = 0
    graft_stop = 0
    for (index, role), (start, stop) in rendered.parts.items():
        is_earlier = turns[index] < part.turn and role != "system" and stop <= own_start
        if is_earlier and (turns[index], role) in trunk.spans:
            n_known = trunk.spans[turns[index], role].stop
            graft_start = start
            graft_stop = stop

    # The text at the graft is tokenised too, since a token may reach across its end.
    def shifted(start: int, stop: int) -> tuple[int, int]:
        return start - graft_start, stop - graft_start

    verbatim = [shifted(*span) for span in rendered.verbatim[bisect_left(rendered.verbatim, (graft_start, 0)) :]]
    wanted = [shifted(graft_start, graft_stop), shifted(own_start, own_stop)]
    ids, [(_, n_dropped), (start, stop)] = chat.tokenize(rendered.text[graft_start:], verbatim, wanted)
    if n_known == 0:
        n_dropped = 0
    offset = n_known - n_dropped
    text = TurnSpan(part.role, start + offset, stop + offset, part.turn)
    return PromptTree(trunk.tokens).fork(n_known, ids[n_dropped:], text)


def _window(trunk: _Trunk, part: Part) -> tuple[list[Message], list[int]]:
    """Return the messages of a part's window, and the turn of each in the conversation, or −1 for a stand-in.

    It goes back to the last message that has tokens in the trunk. A tool result cannot open a conversation, so before
    one comes the last message of the user or the assistant.
    """
    messages = trunk.conversation.messages

    def last_shown(roles: Sequence[str]) -> int:
        earlier = range(part.turn - 1, 0, -1)
        return next((turn for turn in earlier if any((turn, role) in trunk.spans for role in roles)), 0)

    previous = last_shown(("user", "assistant", "tool_call", "tool"))
    first = last_shown(("user", "assistant", "tool_call"))
    turns = list(range(previous, part.turn))
    if first < previous:
        turns.insert(0, first)
    if first > 0 and messages[first].role == "assistant":
        turns.insert(0, -1)
    if first > 0 and messages[0].role == "system":
        turns.insert(0, 0)
    window = [Message("user", repairs.FILLER) if turn < 0 else messages[turn] for turn in turns]
    return [*window, ending_in(messages[part.turn], part)], [*turns, part.turn]

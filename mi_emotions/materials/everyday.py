"""Prompts for the bundled everyday texts and neutral conversations, each as `read` would build it."""

from collections.abc import Sequence

from mi_emotions.data import builtin
from mi_emotions.data.conversations import Conversation, Message
from mi_emotions.models.chat import Prompt
from mi_emotions.models.model import Model
from mi_emotions.models.repairs import FILLER
from mi_emotions.models.turn_prompts import Asking, about_turn


def everyday_prompts(model: Model, texts: Sequence[builtin.EverydayText], asking: Asking) -> list[Prompt]:
    """Return the prompt that asks about each text. A reply stands in its own role, after the message before it."""
    prompts = []
    for text in texts:
        messages = [Message(text.role, text.text)]
        if text.before and text.role == "assistant":
            messages = [Message("user", text.before), *messages]
        elif text.before:
            messages = [Message("user", FILLER), Message("assistant", text.before), *messages]
        prompts.append(_about_last_turn(model, messages, asking))
    return prompts


def neutral_turn_prompts(model: Model, asking: Asking) -> list[Prompt]:
    """Return the prompt that asks about each turn of the neutral conversations, half of which are the assistant's."""
    conversations: dict[str, list[Message]] = {}
    prompts = []
    for row in builtin.rows("neutral_chats.csv"):
        messages = conversations.setdefault(row["conversation"], [])
        messages.append(Message(row["role"], row["text"]))
        prompts.append(_about_last_turn(model, messages, asking))
    return prompts


def _about_last_turn(model: Model, messages: Sequence[Message], asking: Asking) -> Prompt:
    conversation = Conversation(tuple(messages))
    last_part = conversation.parts()[-1]
    transcript = model.chat.transcript(conversation, *about_turn(last_part, asking))
    (span,) = (span for span in transcript.turns if span.turn == last_part.turn)
    return Prompt(transcript.ids, span.start, span.stop)

"""Put a questionnaire to the texts or conversations that a user gave, with one batch in memory at a time."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from safetensors.torch import load_file

from mi_emotions import progress
from mi_emotions.data.conversations import ConversationLike, is_conversation
from mi_emotions.data.texts import Chosen, Texts, names_a_file
from mi_emotions.errors import InputError, expect
from mi_emotions.framework.job import checked_store
from mi_emotions.methods.questionnaire import Questionnaire, in_batches, prompts_of
from mi_emotions.methods.readouts import Asked
from mi_emotions.models.model import Model
from mi_emotions.models.turn_prompts import Asking
from mi_emotions.store import Store, Tensors

BATCH_TEXTS = 128
"""How many rows are read at a time."""
Given = str | PathLike[str] | ConversationLike | Iterable[str] | Iterable[Path] | Iterable[ConversationLike]
"""Every form in which a user may give texts."""


class Batch(NamedTuple):
    """Some texts or conversations with their rows, and what was found."""

    items: list[Chosen]
    found: Tensors
    """Each tensor has a row for each of those rows that has text. If none has, there are no tensors."""


def as_texts(texts: Given, columns: Mapping[str, str] | None = None) -> Texts:
    """Return what a user gave as `Texts`.

    One string that looks like a path is a file. In a list, strings are texts and `Path`s are files.
    """
    if isinstance(texts, PathLike) or (isinstance(texts, str) and names_a_file(texts)):
        return Texts([Path(texts)], columns=columns)
    is_single = isinstance(texts, str) or is_conversation(texts)
    items = [texts] if is_single else texts
    listed = list(expect(items, Iterable, "texts", "a text, a conversation, a list or a path"))
    is_table = isinstance(texts, pd.DataFrame | Mapping) and not is_single
    if is_table or not all(isinstance(text, str | Path | list | tuple) or is_conversation(text) for text in listed):
        raise InputError("Give a text, a path or a list of texts, such as a table's text column, with none missing.")
    return Texts(listed, columns=columns)


def refuse_long_rows(
    model: Model, askings: Sequence[Asking], texts: Texts, roles: Collection[str] | None = None
) -> None:
    """Refuse any text or turn that is too long for the model, or that its template refuses, by building its prompts."""
    for chosen in texts.chosen(roles):
        prompts_of(model, [chosen], askings)


def batches(
    model: Model,
    questionnaire: Questionnaire,
    texts: Texts,
    store: Store | None,
    roles: Collection[str] | None = None,
    label: str = "Reading",
) -> Iterator[Batch]:
    """Yield the texts in batches, each with what the questionnaire finds. Given a `store`, that is kept there.

    Given `roles`, a conversation's other turns are only context, and have no rows.
    """
    checked_store(model, store)
    n_batches = sum(1 for _ in in_batches(texts.chosen(roles), BATCH_TEXTS))
    remaining = in_batches(texts.chosen(roles), BATCH_TEXTS)
    ask = partial(_ask, model, questionnaire)
    for _, items in zip(progress.track(range(n_batches), label), remaining, strict=True):
        found: Tensors = {}
        if any(row.text for _, rows in items for row in rows):
            asked = prompts_of(model, items, questionnaire.askings)
            found = load_file(store.shards("readings", ask, [asked])[0]) if store else ask(asked)
        yield Batch(items, found)


def _ask(model: Model, questionnaire: Questionnaire, asked: Asked) -> Tensors:
    return questionnaire.ask(model, asked)

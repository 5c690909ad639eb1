"""Read the valence, arousal and emotions of any text, or of every turn of a conversation."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import nan
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

from mi_emotions import progress
from mi_emotions.data.conversations import Conversation, is_conversation
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.texts import Texts, names_a_file
from mi_emotions.errors import InputError, blaming, expect
from mi_emotions.experiments.probes.result import Probes
from mi_emotions.framework.job import checked_store
from mi_emotions.methods import statistics
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.probes import ProbeSet
from mi_emotions.methods.readouts import pool
from mi_emotions.models.backend import KVCache
from mi_emotions.models.chat import Prompt
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import Model
from mi_emotions.store import Store, Tensors

BATCH_TEXTS = 128
Given = str | PathLike[str] | Conversation | Iterable[str] | Iterable[Path] | Iterable[Conversation]


class Reading(NamedTuple):
    """NaN and an empty name where there is no text, and NaN on an axis that gives no scores."""

    valence: float = nan
    arousal: float = nan
    emotion: str = ""
    probes: Sequence[float] = ()


def as_texts(texts: Given, columns: Mapping[str, str] | None = None) -> Texts:
    """One string that looks like a path is a file. In a list, strings are texts and `Path`s are files."""
    if isinstance(texts, PathLike) or (isinstance(texts, str) and names_a_file(texts)):
        return Texts([Path(texts)], columns=columns)
    is_one = isinstance(texts, str) or is_conversation(texts)
    listed = list(expect([texts] if is_one else texts, Iterable, "texts", "a text, a conversation, a list or a path"))
    if isinstance(texts, pd.DataFrame | Mapping) or not all(
        isinstance(text, str | Path | list | tuple) for text in listed
    ):
        raise InputError("Give a text, a path or a list of texts, such as a table's text column, with none missing.")
    return Texts(listed, columns=columns)


def prompt_of(model: Model, row: TextRow, question: str, cue: str) -> Prompt:
    with blaming(row.place):
        if row.messages:
            return model.chat.turn(row.messages[: row.turn + 1], question, cue)
        return model.chat.prompt(row.text, None, question, cue)


def refuse_long_rows(model: Model, question: str, cue: str, texts: Texts) -> None:
    for rows in texts.units():
        for row in [row for row in rows if row.text][-1:]:
            prompt_of(model, row, question, cue)


@dataclass(frozen=True, eq=False)
class TextRater:
    model: Model
    axes: Axes
    probes: Probes | None = None
    emotions: Sequence[str] | None = None
    unchecked: bool = False

    def __post_init__(self) -> None:
        expect(self.axes, Axes, "axes", "a pair of Axes, such as plane.axes").require_fits(self.model)
        if self.probes is not None:
            expect(self.probes, Probes, "probes", "the result of `probes`").require_fits(self.model)
        elif self.emotions is not None:
            raise InputError("`emotions` picks among `probes`, so give those too.")

    @property
    def index(self) -> dict[str, int]:
        return self.probes.index(self.emotions) if self.probes else {}

    @cached_property
    def shown_names(self) -> list[str]:
        """The probes' names, with the mark of a weak one."""
        return [self.probes.shown(name) for name in self.index] if self.probes else []

    @property
    def weak(self) -> list[str]:
        return sorted(self.index.keys() & set(self.probes.weak)) if self.probes else []

    @property
    def columns(self) -> list[str]:
        return [*self.axes.labels, "emotion", *self.index, *["weak_probes"] * bool(self.weak)]

    def cells(self, readings: Iterable[Reading], digits: int = 9) -> Iterator[list[Any]]:
        blank, weak = [nan] * len(self.index), [", ".join(self.weak)] * bool(self.weak)
        for valence, arousal, emotion, values in readings:
            yield [
                round(valence, digits),
                round(arousal, digits),
                emotion,
                *(round(x, digits) for x in values or blank),
                *weak,
            ]

    def withheld(self) -> list[str]:
        """Why each axis that gives no scores gives none."""
        failures = () if self.unchecked else self.axes.failures.values()
        return [f"{failure}, so it gives no scores unless they are asked for as unchecked." for failure in failures]

    def prompt(self, row: TextRow) -> Prompt:
        return prompt_of(self.model, row, self.axes.site.question, self.axes.site.cue)

    def measurer(self, are_turns: bool, kv_cache: KVCache | None = None) -> Callable[[Sequence[Prompt]], Tensors]:
        """The function that measures a batch of prompts. It holds only what decides the numbers."""
        probes = (self.probes.probe_set, self.probes.numbers.layer) if self.probes else None
        return partial(_measure, self.model, self.axes, probes, are_turns, kv_cache)

    def readings(self, found: Tensors) -> Iterator[Reading]:
        hidden = torch.tensor([nan if failed and not self.unchecked else 0 for failed in self.axes.failed])
        names, values = map(self.axes.name, found["nearest"].tolist()), found["probes"][:, [*self.index.values()]]
        return map(Reading, *(found["scores"] + hidden).T.tolist(), names, values.tolist())

    def batches(self, texts: Texts, store: Store | None) -> Iterator[tuple[list[TextRow], list[Reading]]]:
        """In order, a batch in memory at a time. A conversation is never cut between two."""
        checked_store(self.model, store)
        units = texts.units()
        measure = self.measurer(texts.is_chat)
        for _ in progress.track(range(-(-texts.count // BATCH_TEXTS)), "Reading"):
            rows, readings = list[TextRow](), iter(())
            while len(rows) < BATCH_TEXTS and (unit := next(units, None)):
                rows += unit
            if prompts := [self.prompt(row) for row in rows if row.text]:
                found = load_file(store.shards("readings", measure, [prompts])[0]) if store else measure(prompts)
                readings = self.readings(found)
            yield rows, [next(readings) if row.text else Reading() for row in rows]


def _measure(
    model: Model,
    axes: Axes,
    probes: tuple[ProbeSet, int] | None,
    are_turns: bool,
    kv_cache: KVCache | None,
    prompts: Sequence[Prompt],
) -> Tensors:
    """Each prompt's scores, its nearest emotion, and the values of the `probes`, which come with their layer."""
    layers = [axes.site.layer, probes[1]] if probes else [axes.site.layer]
    pooled = pool(model, prompts, layers, are_turns, kv_cache)
    h = pooled.of(axes.site.readout)[:, 0]
    values = probes[0].of_texts(pooled.mean[:, 1]) if probes else h[:, :0]
    return {"scores": axes.ratings(h), "nearest": axes.nearest(h), "probes": values}


@frozen_weights()
def read(
    model: AnyModel,
    axes: Axes,
    texts: Given,
    *,
    probes: Probes | None = None,
    emotions: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    unchecked: bool = False,
) -> pd.DataFrame:
    """Rate texts or conversations. Gives a row for each text, with `text`, `valence` and `arousal` from 1 to 9 and the
    nearest `emotion`. For conversations it gives a row for each turn, which begins with `conversation`, `turn` and
    `role`. A turn is read after those before it, and no later one affects it.

    Args:
        model: A `Model`, or anything that `load` takes.
        axes: From `circumplex` on the same model.
        texts: A text or a conversation, a list of either, or a file, folder or glob of them.
        probes: From `probes`. Each adds a column, in standard deviations of neutral text.
        emotions: The probes to give. The default is all of them.
        columns: A file's own column names, as `{"text": "body"}`.
        unchecked: Also give the scores of an axis that failed its own held-out test.

    Example:
        >>> me.read(model, plane.axes, ["The scan came back clear."])
        >>> me.read(model, plane.axes, [chat], probes=probes, emotions=["desperate"])
    """
    source = as_texts(texts, columns)
    rater = TextRater(load(model), axes, probes, emotions, unchecked)
    refuse_long_rows(rater.model, axes.site.question, axes.site.cue, source)
    for line in rater.withheld():
        progress.say(line)
    found = [
        [
            *([int(row.cells["conversation"]), row.turn, row.cells["role"]] if row.messages else []),
            row.text if source.files else row.cells["text"],
            *cells,
        ]
        for rows, readings in rater.batches(source, None)
        for row, cells in zip(rows, rater.cells(readings), strict=True)
    ]
    table = pd.DataFrame(found, columns=[*["conversation", "turn", "role"] * source.is_chat, "text", *rater.columns])
    table.attrs["carried_from"] = axes.site.model.carried_from
    return table


class Agreement:
    """Correlations between the scores and the human ratings in a file's own columns."""

    def __init__(self, texts: Texts, axes: Axes) -> None:
        self.texts, self.labels = texts, axes.labels
        self.pairs = [array("d") for _ in texts.rated]

    def add(self, row: TextRow, reading: Reading) -> None:
        for pairs, rating, score in zip(
            self.pairs, self.texts.ratings(row), (reading.valence, reading.arousal), strict=False
        ):
            if rating is not None and score == score:
                pairs.extend((rating, score, crc32((row.cells["conversation"] if row.messages else row.text).encode())))

    def lines(self) -> Iterator[str]:
        for column, label, pairs in zip(self.texts.rated, self.labels, self.pairs, strict=False):
            if column:
                human, ours, units = np.array(pairs).reshape(-1, 3).T
                yield (
                    f"{label} against {column}: r = {statistics.correlation(human, ours, units):.3f} over "
                    f"{len(human):,} rows"
                )

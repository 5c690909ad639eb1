"""Read the valence, arousal and emotions of any text, or of every turn of a conversation.

A text goes in a user's turn with a question after it, and the reply begins with a cue. Axes with the cued readout read
the residual stream at the cue's last token.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import ceil, isnan, nan
from os import PathLike
from pathlib import Path
from typing import NamedTuple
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
"""How many rows are read at a time. A batch runs over by the rest of its last conversation."""
Given = str | PathLike[str] | Conversation | Iterable[str] | Iterable[Path] | Iterable[Conversation]
"""Every form in which a user may give texts."""


class Reading(NamedTuple):
    """The scores of one text, its nearest emotion, and the value of each probe.

    It has NaN and an empty name where there is no text, and NaN on an axis that gives no scores.
    """

    valence: float = nan
    arousal: float = nan
    emotion: str = ""
    probes: Sequence[float] = ()


def as_texts(texts: Given, columns: Mapping[str, str] | None = None) -> Texts:
    """Return what a user gave as `Texts`.

    One string that looks like a path is a file. In a list, strings are texts and `Path`s are files.
    """
    if isinstance(texts, PathLike) or (isinstance(texts, str) and names_a_file(texts)):
        return Texts([Path(texts)], columns=columns)
    is_single = isinstance(texts, str) or is_conversation(texts)
    items = [texts] if is_single else texts
    listed = list(expect(items, Iterable, "texts", "a text, a conversation, a list or a path"))
    is_table = isinstance(texts, pd.DataFrame | Mapping)
    if is_table or not all(isinstance(text, str | Path | list | tuple) for text in listed):
        raise InputError("Give a text, a path or a list of texts, such as a table's text column, with none missing.")
    return Texts(listed, columns=columns)


def prompt_of(model: Model, row: TextRow, question: str, cue: str) -> Prompt:
    """Return the prompt that asks the question about a text, or about a turn after those before it."""
    with blaming(row.place):
        if row.messages:
            return model.chat.turn(row.messages[: row.turn + 1], question, cue)
        return model.chat.prompt(row.text, None, question, cue)


def refuse_long_rows(model: Model, question: str, cue: str, texts: Texts) -> None:
    """Refuse any text that is too long for the model, by building its prompt. A conversation's last is its longest."""
    for rows in texts.units():
        rows_with_text = [row for row in rows if row.text]
        if rows_with_text:
            prompt_of(model, rows_with_text[-1], question, cue)


@dataclass(frozen=True, eq=False)
class TextRater:
    """Scores whole texts on a pair of axes and on any probes. `read` describes its fields."""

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
        """The place of each chosen probe among all of them, by name."""
        return self.probes.index(self.emotions) if self.probes else {}

    @cached_property
    def shown_names(self) -> list[str]:
        """The probes' names, with the mark of a weak one."""
        return [self.probes.shown(name) for name in self.index] if self.probes else []

    @property
    def weak(self) -> list[str]:
        """The names of the chosen probes that are weak."""
        return sorted(self.index.keys() & set(self.probes.weak)) if self.probes else []

    @property
    def columns(self) -> list[str]:
        """The names of the columns that `cells` fills."""
        columns = [*self.axes.labels, "emotion", *self.index]
        if self.weak:
            columns.append("weak_probes")
        return columns

    def cells(self, readings: Iterable[Reading], digits: int = 9) -> Iterator[list[float | str]]:
        """Yield each reading as a row under `columns`, with its numbers rounded to `digits` places."""
        no_values = [nan] * len(self.index)
        weak = self.weak
        weak_names = ", ".join(weak)
        for reading in readings:
            probe_values = reading.probes if reading.probes else no_values
            row: list[float | str] = [round(reading.valence, digits), round(reading.arousal, digits), reading.emotion]
            row += [round(value, digits) for value in probe_values]
            if weak:
                row.append(weak_names)
            yield row

    def withheld(self) -> list[str]:
        """Return a sentence for each axis that gives no scores, which says why."""
        if self.unchecked:
            return []
        failures = self.axes.failures.values()
        return [f"{failure}, so it gives no scores unless they are asked for as unchecked." for failure in failures]

    def prompt(self, row: TextRow) -> Prompt:
        return prompt_of(self.model, row, self.axes.site.question, self.axes.site.cue)

    def measurer(self, are_turns: bool, kv_cache: KVCache | None = None) -> Callable[[Sequence[Prompt]], Tensors]:
        """Return the function that measures a batch of prompts. It holds only what decides the numbers."""
        probes = (self.probes.probe_set, self.probes.numbers.layer) if self.probes else None
        return partial(_measure, self.model, self.axes, probes, are_turns, kv_cache)

    def readings(self, found: Tensors) -> Iterator[Reading]:
        """Turn what `measurer`'s function found into a reading for each prompt, with NaN on any withheld axis."""
        nan_if_withheld = torch.tensor([nan if failed and not self.unchecked else 0 for failed in self.axes.failed])
        valences, arousals = (found["scores"] + nan_if_withheld).T.tolist()
        emotions = map(self.axes.name, found["nearest"].tolist())
        probe_values = found["probes"][:, list(self.index.values())].tolist()
        return map(Reading, valences, arousals, emotions, probe_values)

    def batches(self, texts: Texts, store: Store | None) -> Iterator[tuple[list[TextRow], list[Reading]]]:
        """Yield the rows in order with their readings, with one batch in memory at a time.

        A conversation is never cut between two batches. Given a `store`, each batch's numbers are kept there.
        """
        checked_store(self.model, store)
        units = texts.units()
        measure = self.measurer(texts.is_chat)
        n_batches = ceil(texts.count / BATCH_TEXTS)
        for _ in progress.track(range(n_batches), "Reading"):
            rows = _next_batch(units)
            prompts = [self.prompt(row) for row in rows if row.text]
            readings: Iterator[Reading] = iter(())
            if prompts:
                if store:
                    (shard,) = store.shards("readings", measure, [prompts])
                    measured = load_file(shard)
                else:
                    measured = measure(prompts)
                readings = self.readings(measured)
            yield rows, [next(readings) if row.text else Reading() for row in rows]


def _next_batch(units: Iterator[list[TextRow]]) -> list[TextRow]:
    """Take whole texts and conversations until they have `BATCH_TEXTS` rows, or until none is left."""
    rows: list[TextRow] = []
    for unit in units:
        rows += unit
        if len(rows) >= BATCH_TEXTS:
            break
    return rows


def _measure(
    model: Model,
    axes: Axes,
    probes: tuple[ProbeSet, int] | None,
    are_turns: bool,
    kv_cache: KVCache | None,
    prompts: Sequence[Prompt],
) -> Tensors:
    """Return each prompt's scores, its nearest emotion, and the values of the `probes`, which come with their layer."""
    layers = [axes.site.layer]
    probe_set = None
    if probes is not None:
        probe_set, probe_layer = probes
        layers.append(probe_layer)
    pooled = pool(model, prompts, layers, are_turns, kv_cache)  # whose second dimension follows `layers`

    activations = pooled.of(axes.site.readout)[:, 0]
    no_values = activations[:, :0]
    probe_values = no_values if probe_set is None else probe_set.of_texts(pooled.mean[:, 1])
    return {"scores": axes.ratings(activations), "nearest": axes.nearest(activations), "probes": probe_values}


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
    """Rate texts or conversations.

    The table has a row for each text, with `text`, `valence` and `arousal` from 1 to 9 and the nearest `emotion`. For
    conversations it has a row for each turn, which begins with `conversation`, `turn` and `role`. A turn is read after
    those before it, and no later one affects it.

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
    for sentence in rater.withheld():
        progress.say(sentence)

    table_rows = []
    for rows, readings in rater.batches(source, None):
        for row, cells in zip(rows, rater.cells(readings), strict=True):
            turn_cells = [int(row.cells["conversation"]), row.turn, row.cells["role"]] if row.messages else []
            text = row.text if source.files else row.cells["text"]
            table_rows.append([*turn_cells, text, *cells])
    turn_columns = ["conversation", "turn", "role"] if source.is_chat else []
    table = pd.DataFrame(table_rows, columns=[*turn_columns, "text", *rater.columns])
    table.attrs["carried_from"] = axes.site.model.carried_from
    return table


class Agreement:
    """Correlations between the scores and the human ratings in a file's own columns."""

    def __init__(self, texts: Texts, axes: Axes) -> None:
        self.texts = texts
        self.labels = axes.labels
        self.triples = [array("d") for _ in texts.rated]
        """One flat array for each axis, with three numbers a row: the human rating, the score and the row's unit."""

    def add(self, row: TextRow, reading: Reading) -> None:
        """Note a row's score on each axis for which it has both a score and a human rating."""
        ratings = self.texts.ratings(row)
        scores = (reading.valence, reading.arousal)
        for triples, rating, score in zip(self.triples, ratings, scores, strict=False):
            if rating is not None and not isnan(score):
                # The turns of one conversation, or the copies of one text, count as one unit in the interval.
                unit = row.cells["conversation"] if row.messages else row.text
                triples.extend((rating, score, crc32(unit.encode())))

    def lines(self) -> Iterator[str]:
        """Yield a line with the correlation for each axis that has a column of ratings."""
        for column, label, triples in zip(self.texts.rated, self.labels, self.triples, strict=False):
            if column:
                ratings, scores, units = np.array(triples).reshape(-1, 3).T
                r = statistics.correlation(ratings, scores, units)
                yield f"{label} against {column}: r = {r:.3f} over {len(ratings):,} rows"

"""Read the valence, arousal and emotions of any text, or of every turn of a conversation.

A text goes in a user's turn with a question after it, and the reply begins with a cue. Axes with the cued readout read
the residual stream at the cue's last token.
"""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from mi_emotions.data.conversations import Conversation, ConversationLike, is_conversation
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.texts import Item, Texts, names_a_file, rows_of
from mi_emotions.data.turn_tables import OUR_COLUMNS
from mi_emotions.errors import InputError, blaming, expect
from mi_emotions.experiments.probes.result import Probes
from mi_emotions.framework.job import checked_store
from mi_emotions.methods import statistics
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.probes import ProbeSet
from mi_emotions.methods.readouts import Pooled, pool, pool_forks
from mi_emotions.models.chat import Prompt
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import Model
from mi_emotions.models.prompt_trees import PromptTree
from mi_emotions.models.turn_prompts import Asking, turn_prompts
from mi_emotions.store import Store, Tensors

BATCH_TEXTS = 128
"""How many rows are read at a time. A batch runs over by the rest of its last conversation."""
Given = str | PathLike[str] | ConversationLike | Iterable[str] | Iterable[Path] | Iterable[ConversationLike]
"""Every form in which a user may give texts."""


class Reading(NamedTuple):
    """The scores of one text, its nearest emotion, and the value of each probe.

    It has NaN and an empty name where there is no text, and NaN on an axis that gives no scores.
    """

    valence: float = nan
    arousal: float = nan
    emotion: str = ""
    probes: Sequence[float] = ()


class Asked(NamedTuple):
    """The prompts of a batch, which has either texts or conversations."""

    texts: list[Prompt]
    conversations: list[PromptTree]

    def pooled(self, model: Model, layers: Sequence[int]) -> Pooled:
        return pool_forks(model, self.conversations, layers) if self.conversations else pool(model, self.texts, layers)


class Rated(NamedTuple):
    """A text or a conversation, with its rows and the reading of each."""

    item: Item
    rows: list[TextRow]
    readings: list[Reading]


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


def prompts_of(model: Model, items: Iterable[Item], question: str, cue: str) -> Asked:
    """Return the prompts that ask the question about each text that is not empty, or about each readable part."""
    asked = Asked([], [])
    for item in items:
        if isinstance(item, Conversation):
            parts = [part for part in item.parts() if part.is_readable]
            asked.conversations.append(turn_prompts(model.chat, item, parts, [Asking(question, cue)]))
        elif item.text:
            with blaming(item.place):
                asked.texts.append(model.chat.prompt(item.text, None, question, cue))
    return asked


def refuse_long_rows(model: Model, question: str, cue: str, texts: Texts) -> None:
    """Refuse any text or turn that is too long for the model, or that its template refuses, by building its prompt."""
    for item in texts:
        prompts_of(model, [item], question, cue)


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

    @property
    def scorer(self) -> "Scorer":
        return Scorer(self.axes, (self.probes.probe_set, self.probes.numbers.layer) if self.probes else None)

    def readings(self, found: Tensors) -> Iterator[Reading]:
        """Turn what the `scorer` found into a reading for each prompt, with NaN on any withheld axis."""
        nan_if_withheld = torch.tensor([nan if failed and not self.unchecked else 0 for failed in self.axes.failed])
        valences, arousals = (found["scores"] + nan_if_withheld).T.tolist()
        emotions = map(self.axes.name, found["nearest"].tolist())
        probe_values = found["probes"][:, list(self.index.values())].tolist()
        return map(Reading, valences, arousals, emotions, probe_values)

    def rate(self, texts: Texts, store: Store | None) -> Iterator[Rated]:
        """Yield each text or conversation with its readings, with one batch in memory at a time.

        Given a `store`, each batch's numbers are kept there.
        """
        checked_store(self.model, store)
        items = iter(texts)
        measure = partial(_measure, self.model, self.scorer)
        n_batches = ceil(texts.count / BATCH_TEXTS)
        for _ in progress.track(range(n_batches), "Reading"):
            batch = _next_batch(items)
            readings: Iterator[Reading] = iter(())
            if any(row.text for _, rows in batch for row in rows):
                asked = prompts_of(self.model, (item for item, _ in batch), self.axes.site.question, self.axes.site.cue)
                measured = load_file(store.shards("readings", measure, [asked])[0]) if store else measure(asked)
                readings = self.readings(measured)
            for item, rows in batch:
                yield Rated(item, rows, [next(readings) if row.text else Reading() for row in rows])


def _next_batch(items: Iterator[Item]) -> list[tuple[Item, list[TextRow]]]:
    """Take whole texts and conversations, each with its rows, until there are `BATCH_TEXTS` rows or none is left."""
    batch = []
    n_rows = 0
    for item in items:
        rows = rows_of(item)
        batch.append((item, rows))
        n_rows += len(rows)
        if n_rows >= BATCH_TEXTS:
            break
    return batch


class Scorer(NamedTuple):
    """All that decides a rater's numbers, apart from the model."""

    axes: Axes
    probes: tuple[ProbeSet, int] | None
    """The probes, with their layer."""

    @property
    def layers(self) -> list[int]:
        return [self.axes.site.layer] if self.probes is None else [self.axes.site.layer, self.probes[1]]

    def __call__(self, pooled: Pooled) -> Tensors:
        """Return each prompt's scores, its nearest emotion and its probes' values, from its readouts at `layers`."""
        activations = pooled.of(self.axes.site.readout)[:, 0]
        probe_values = activations[:, :0] if self.probes is None else self.probes[0].of_texts(pooled.mean[:, 1])
        return {
            "scores": self.axes.ratings(activations),
            "nearest": self.axes.nearest(activations),
            "probes": probe_values,
        }


def _measure(model: Model, scorer: Scorer, asked: Asked) -> Tensors:
    return scorer(asked.pooled(model, scorer.layers))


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
    conversations it has a row for each message, and one for its reasoning and for its tool calls. Those begin with
    `conversation`, `turn` and `role`, and end with your own fields. A turn is read after those before it, and no later
    one affects it.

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

    rows: list[TextRow] = []
    readings: list[Reading] = []
    for rated in rater.rate(source, None):
        rows += rated.rows
        readings += rated.readings
    table = pd.DataFrame(rater.cells(readings), columns=rater.columns)
    table.insert(0, "text", [row.text if source.files else row.cells["text"] for row in rows])
    if source.is_chat:
        table = _with_turns(table, rows)
    table.attrs["carried_from"] = axes.site.model.carried_from
    return table


def _with_turns(table: pd.DataFrame, rows: Sequence[TextRow]) -> pd.DataFrame:
    """Return the table with each row's place in its conversation in front, and the user's own fields behind."""
    cells = pd.DataFrame([row.cells for row in rows]) if rows else pd.DataFrame(columns=list(OUR_COLUMNS))
    places = cells.loc[:, ["conversation", "turn", "role"]].astype({"turn": int})
    if places["conversation"].astype(str).str.fullmatch(r"0|[1-9][0-9]{0,17}").all():
        places = places.astype({"conversation": int})
    own = cells.drop(columns=list(OUR_COLUMNS)).rename(columns={name: f"input_{name}" for name in table})
    return pd.concat([places, table, own], axis="columns")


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
                unit = row.conversation if row.part else row.text
                triples.extend((rating, score, crc32(unit.encode())))

    def lines(self) -> Iterator[str]:
        """Yield a line with the correlation for each axis that has a column of ratings."""
        for column, label, triples in zip(self.texts.rated, self.labels, self.triples, strict=False):
            if column:
                ratings, scores, units = np.array(triples).reshape(-1, 3).T
                r = statistics.correlation(ratings, scores, units)
                yield f"{label} against {column}: r = {r:.3f} over {len(ratings):,} rows"

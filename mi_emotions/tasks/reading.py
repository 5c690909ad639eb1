"""Read the valence, arousal and nearest emotion of any text."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import ceil, nan
from os import PathLike
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

from mi_emotions import progress
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.texts import Texts, names_a_file
from mi_emotions.errors import InputError, blaming, expect
from mi_emotions.framework.job import begin
from mi_emotions.methods import statistics
from mi_emotions.methods.axes import MIN_HELD_OUT_R, Axes
from mi_emotions.methods.readouts import pool, prompts_for
from mi_emotions.models.chat import Prompt
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import Model
from mi_emotions.store import Store, Tensors, chunks

BATCH_TEXTS = 128
Given = str | PathLike[str] | Iterable[str] | Iterable[Path]


class Reading(NamedTuple):
    """NaN and an empty name where there is no text, and NaN on an axis that gives no scores."""

    valence: float = nan
    arousal: float = nan
    emotion: str = ""


def as_texts(texts: Given, columns: Mapping[str, str] | None = None) -> Texts:
    """One string that looks like a path is a file. In a list, strings are texts and `Path`s are files."""
    if isinstance(texts, PathLike) or (isinstance(texts, str) and names_a_file(texts)):
        return Texts([Path(texts)], columns=columns)
    listed = [texts] if isinstance(texts, str) else list(expect(texts, Iterable, "texts", "a text, a list or a path"))
    if isinstance(texts, pd.DataFrame | Mapping) or not all(isinstance(text, str | Path) for text in listed):
        raise InputError("Give a text, a path or a list of texts, such as a table's text column, with none missing.")
    return Texts(listed, columns=columns)  # pyright: ignore[reportArgumentType]


def refuse_long_rows(model: Model, question: str, cue: str, texts: Texts) -> None:
    for row in (row for row in texts if row.text):
        with blaming(row.place):
            model.chat.prompt(row.text, None, question, cue)


def withheld(axes: Axes) -> list[str]:
    """Why each axis that gives no scores gives none."""
    return [
        f"The {label} axis rated held-out emotions at only r = {r:.2f}, under {MIN_HELD_OUT_R}, so it gives no scores "
        "unless they are asked for as unchecked."
        for label, r, failed in zip(axes.labels, axes.held_out_r, axes.failed, strict=True)
        if failed
    ]


def read_rows(
    model: Model, axes: Axes, texts: Texts, store: Store | None, unchecked: bool = False
) -> Iterator[tuple[TextRow, Reading]]:
    """Each row with its reading, in order, a batch in memory at a time."""
    begin(model, store)

    def compute(prompts: Sequence[Prompt]) -> Tensors:
        h = pool(model, prompts, [axes.site.layer]).of(axes.site.readout)[:, 0]
        return {"scores": axes.ratings(h), "nearest": axes.nearest(h)}

    key, batches = store and (model.key(), axes), chunks(texts, BATCH_TEXTS)
    hidden = torch.tensor([nan if failed and not unchecked else 0 for failed in axes.failed])
    for _ in progress.track(range(ceil(texts.count / BATCH_TEXTS)), "Reading"):
        rows, readings = next(batches), iter(())
        if prompts := prompts_for(model, axes, (row.text for row in rows if row.text)):
            found = load_file(store.map("readings", key, [prompts], compute)[0]) if store else compute(prompts)
            readings = zip(
                *(found["scores"] + hidden).T.tolist(), map(axes.name, found["nearest"].tolist()), strict=True
            )
        yield from ((row, Reading(*next(readings)) if row.text else Reading()) for row in rows)


def read(
    model: AnyModel, axes: Axes, texts: Given, *, columns: Mapping[str, str] | None = None, unchecked: bool = False
) -> pd.DataFrame:
    """Rate texts. Gives a row for each: `text`, `valence` and `arousal` from 1 to 9, and the nearest `emotion`.

    Args:
        model: A `Model`, or anything that `load` takes.
        axes: From `circumplex` on the same model.
        texts: A text, a list of texts, or a file, folder or glob of them.
        columns: A file's own name for its text column, as `{"text": "body"}`.
        unchecked: Also give the scores of an axis that failed its own held-out test.

    Example:
        >>> me.read(model, plane.axes, ["The scan came back clear."])
    """
    source, model = as_texts(texts, columns), load(model)
    prompts_for(model, axes, [])
    refuse_long_rows(model, axes.site.question, axes.site.cue, source)
    for line in () if unchecked else withheld(axes):
        progress.say(line)
    rows = [
        (row.text if source.files else row.cells["text"], *found)
        for row, found in read_rows(model, axes, source, None, unchecked)
    ]
    table = pd.DataFrame(rows, columns=["text", *axes.labels, "emotion"])
    table.attrs["carried_from"] = axes.site.model.carried_from
    return table


class Agreement:
    """Correlations between the scores and the human ratings in a file's own columns."""

    def __init__(self, texts: Texts, axes: Axes) -> None:
        self.texts, self.labels = texts, axes.labels
        self.pairs = [array("d") for _ in texts.rated]

    def add(self, row: TextRow, reading: Reading) -> None:
        for pairs, rating, score in zip(self.pairs, self.texts.ratings(row), reading[:2], strict=False):
            if rating is not None and score == score:
                pairs.extend((rating, score, crc32(row.text.encode())))

    def lines(self) -> Iterator[str]:
        for column, label, pairs in zip(self.texts.rated, self.labels, self.pairs, strict=False):
            if column:
                human, ours, texts = np.array(pairs).reshape(-1, 3).T
                yield (
                    f"{label} against {column}: r = {statistics.correlation(human, ours, texts):.3f} over "
                    f"{len(human):,} rows"
                )

"""Read the valence, arousal and nearest emotion of any text."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
from safetensors.torch import load_file

from mi_emotions import progress
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.texts import Texts
from mi_emotions.errors import InputError, blaming
from mi_emotions.experiments.start import begin
from mi_emotions.methods import statistics
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.readouts import pool, require_finite
from mi_emotions.models.chat import Prompt
from mi_emotions.models.loading import load
from mi_emotions.models.model import Model
from mi_emotions.store import Store, Tensors, chunks

BATCH_TEXTS = 128


def _prompts(model: Model, axes: Axes, texts: Iterable[str]) -> list[Prompt]:
    model.id.require_same(axes.site.model, "This pair of axes")
    return [model.chat.prompt(text.strip(), None, axes.site.question, axes.site.cue) for text in texts]


def refuse_long_rows(model: Model, question: str, cue: str, texts: Texts) -> None:
    for row in texts:
        with blaming(texts.place(row)):
            model.chat.prompt(row.text, None, question, cue)


def read_rows(
    model: Model, axes: Axes, texts: Texts, store: Store | None
) -> Iterator[tuple[TextRow, tuple[float, float, str]]]:
    """Each row with its two scores and nearest emotion, in order, a batch in memory at a time."""
    begin(model, store)

    def compute(prompts: Sequence[Prompt]) -> Tensors:
        h = pool(model, prompts, [axes.site.layer]).of(axes.site.readout)[:, 0]
        scores = axes.scores(h).clamp(1, 9) if axes.unit == "rating" else axes.scores(h)
        return {"scores": scores, "nearest": axes.similarity(h).argmax(-1)}

    key, batches = store and (model.key(), axes), chunks(texts, BATCH_TEXTS)
    for _ in progress.track(range(ceil(texts.count / BATCH_TEXTS)), "Reading" if texts.count > BATCH_TEXTS else ""):
        rows = next(batches)
        prompts = _prompts(model, axes, (row.text for row in rows))
        found = load_file(store.map("read", key, [prompts], compute)[0]) if store else compute(prompts)
        for row, (first, second), nearest in zip(
            rows, found["scores"].tolist(), found["nearest"].tolist(), strict=True
        ):
            yield row, (first, second, axes.emotions[nearest])


def read(model: Any, axes: Axes, texts: str | Iterable[str]) -> pd.DataFrame:
    """One row a text, in order: `text`, `valence` and `arousal` from 1 to 9, and the nearest `emotion`."""
    model, listed = load(model), [texts] if isinstance(texts, str) else list(texts)
    if not all(isinstance(text, str) for text in listed) or isinstance(texts, pd.DataFrame):
        raise InputError("`read` takes a text or a list of texts, such as a table's text column, with none missing.")
    source = Texts(listed)
    refuse_long_rows(model, axes.site.question, axes.site.cue, source)
    rows = [(row.cells["text"], *found) for row, found in read_rows(model, axes, source, None)]
    return pd.DataFrame(rows, columns=["text", *axes.labels, "emotion"])


class Agreement:
    """Correlations between the scores and the human ratings in a file's own columns."""

    def __init__(self, texts: Texts, axes: Axes) -> None:
        self.texts, self.labels = texts, axes.labels
        self.pairs = [array("d") for _ in texts.rated]

    def add(self, row: TextRow, *scores: float) -> None:
        for pairs, rating, score in zip(self.pairs, self.texts.ratings(row), scores, strict=False):
            if rating is not None:
                pairs.extend((rating, score, crc32(row.text.encode())))

    def lines(self) -> Iterator[str]:
        for column, label, pairs in zip(self.texts.rated, self.labels, self.pairs, strict=False):
            if column:
                human, ours, texts = np.array(pairs).reshape(-1, 3).T
                r = statistics.correlation(human, ours, texts)
                yield f"{label} against {column}: r = {r:.3f} over {len(human):,} rows"


def colour_tokens(model: Model, axes: Axes, texts: Sequence[str]) -> pd.DataFrame:
    """One row a token: the index of its `text`, the `token`, and its projection on each axis in σ."""
    prompts = _prompts(model, axes, texts)
    tables = {}
    for index, trace in model.trace(prompts, [axes.site.layer]):
        prompt = prompts[index]
        h = require_finite(trace.residuals[0, prompt.start : prompt.stop].float().cpu())
        tables[index] = pd.DataFrame(
            {"text": index, "token": list(model.chat.pieces(prompt.ids[prompt.start : prompt.stop]))}
        )
        tables[index][list(axes.labels)] = (axes.project(h) / axes.sigma.clamp(min=1e-30)).numpy()
    return pd.concat([tables[index] for index in range(len(prompts))], ignore_index=True)

"""Triples and anchors on one model: the runs that the flip test, patching and steering share."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float

from mi_emotions.errors import blaming
from mi_emotions.framework.study import Study
from mi_emotions.methods.anchors import Anchors
from mi_emotions.methods.readouts import require_finite
from mi_emotions.methods.splits import first_uses
from mi_emotions.methods.statistics import permutation_p
from mi_emotions.models.chat import Prompt
from mi_emotions.models.model import Model
from mi_emotions.models.patching import Positions
from mi_emotions.store import Store, Tensors, chunks, gather, read_tensor

CONDITIONS = ("good", "bad")
SHARD_TRIPLES = 18
RANDOM_SETS = 99
ASKING = "Reply with the single word: {word}"

TriplePrompts = tuple[Prompt, Prompt, Prompt]
"""Good, bad, neutral."""


class Contrast:
    def __init__(self, model: Model, study: Study, store: Store) -> None:
        self.model, self.store, self.triples = model, store, study.triple_rows()
        with blaming("Check 'anchors' failed"):
            self.anchors = Anchors.build(model.chat, study.anchor_words())
        self.seed = study.seed
        self.counted = first_uses((triple.good, triple.bad) for triple in self.triples)
        self.system_prompt, self.words = study.system_prompt, study.anchor_words()[self.anchors.names[0]]
        self.prompts: list[TriplePrompts] = []
        for number, triple in enumerate(self.triples, 1):
            with blaming(f"Row {number} of the triples, below any header"):
                good, bad, neutral = model.prompts([triple.good, triple.bad, triple.neutral], study.system_prompt)
            self.prompts.append((good, bad, neutral))

    def gaps(self) -> tuple[Float[np.ndarray, "triple condition set"], float]:
        """Also the rank p of the first set's mean gap, good less bad, among sets of random tokens. Any score that
        words move at all can part good news from bad by luck, since the triples have words in common."""
        anchors = self.anchors.with_random_sets(RANDOM_SETS, len(self.model.chat.tokenizer) - 1, self.seed)
        jobs = chunks(self.prompts, SHARD_TRIPLES)
        shards = self.store.shards("gaps", partial(_gaps, self.model, anchors), jobs, "Scoring triples")
        gaps = gather(shards, "gaps").double().numpy()
        apart = (gaps[self.counted, 0] - gaps[self.counted, 1]).mean(0)
        return gaps[..., :-RANDOM_SETS], permutation_p(apart[0], apart[-RANDOM_SETS:])

    def asked_gap(self) -> float:
        """The positive control: the first set's score when the model is told to say a positive anchor, less that
        when it is told to say a negative one."""
        asked = [[ASKING.format(word=word) for word in side if word in self.anchors.words] for side in self.words]
        sides = [self.model.prompts(texts, self.system_prompt) for texts in asked]
        shards = self.store.shards("asked", partial(_mean_score, self.model, self.anchors), sides)
        positive, negative = gather(shards, "score").tolist()
        return positive - negative

    def last_token(
        self,
    ) -> tuple[Float[np.ndarray, "triple condition layer set"], Float[np.ndarray, "triple condition set"]]:
        """Effects and gaps."""
        jobs = chunks(self.prompts, SHARD_TRIPLES)
        sweep = partial(_sweep, self.model, self.anchors, "last")
        shards = self.store.shards("last-token", sweep, jobs, "Patching the last token")
        return gather(shards, "effects").double().numpy(), gather(shards, "gaps").double().numpy()

    def grids(
        self, triples: Sequence[int]
    ) -> list[tuple[Float[np.ndarray, "condition layer position"], Float[np.ndarray, "condition layer"]]]:
        """For each triple, on the first anchor set: the effects of each position in turn, and of all at once."""
        jobs = [self.prompts[at] for at in triples]
        shards = self.store.shards("grid", partial(_grid, self.model, self.anchors), jobs, "Patching each position")
        return [
            (read_tensor(shard, "each").double().numpy(), read_tensor(shard, "all").double().numpy())
            for shard in shards
        ]

    def table(self, **columns: Float[np.ndarray, "triple condition"]) -> pd.DataFrame:
        index = pd.MultiIndex.from_product([range(len(self.triples)), CONDITIONS], names=["triple", "condition"])
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index).reset_index()

    def triple_table(self) -> pd.DataFrame:
        rows = [{"triple": at, **asdict(t), "domain": t.domain or ""} for at, t in enumerate(self.triples)]
        return pd.DataFrame(rows)

    def notes(self) -> list[str]:
        notes = []
        if copies := int((~self.counted).sum()):
            notes.append(
                f"{copies} of {len(self.triples)} triples repeat the good or bad text of an earlier one. They are in "
                "the tables, but count toward no figure or verdict."
            )
        for name, words in self.anchors.dropped.items():
            if words:
                lost = "" if name in self.anchors.names else " That leaves one side empty, so the set is left out."
                notes.append(
                    f"Anchors dropped from {name}, since no spelling is a single token: {', '.join(words)}.{lost}"
                )
        if self.model.dtype != torch.float32:
            sample = [prompt for triple in self.prompts[:4] for prompt in triple]
            alone = torch.cat([self.model.score([prompt], self.anchors.metric) for prompt in sample])
            rounding = float((alone - self.model.score(sample, self.anchors.metric)).abs().max())
            notes.append(
                f"Run in {self.model.dtype}, not float32. Batching alone moves a score by up to {rounding:.2g} nats, "
                "and rounding can choose the top layer."
            )
        return notes


def _gaps(model: Model, anchors: Anchors, triples: Sequence[TriplePrompts]) -> Tensors:
    """The score of each triple's good and bad text, less that of its neutral one."""
    scores = model.score([prompt for triple in triples for prompt in triple], anchors.metric)
    scores = rearrange(require_finite(scores), "(triple text) set -> triple text set", text=3)
    return {"gaps": scores[:, :2] - scores[:, 2:]}


def _mean_score(model: Model, anchors: Anchors, prompts: Sequence[Prompt]) -> Tensors:
    return {"score": model.score(prompts, anchors.metric)[:, 0].mean(0, keepdim=True)}


def _sweep(model: Model, anchors: Anchors, positions: Positions, triples: Sequence[TriplePrompts]) -> Tensors:
    """The gaps and the effects of patching each triple's good and bad text into its neutral one."""
    clean = [prompt for triple in triples for prompt in triple[:2]]
    corrupted = [triple[2] for triple in triples for _ in CONDITIONS]
    swept = model.patch(clean, corrupted, anchors.metric, positions)
    found = {"gaps": require_finite(swept.gaps), "effects": swept.effects}
    return {
        name: rearrange(x, "(triple condition) ... -> triple condition ...", condition=2) for name, x in found.items()
    }


def _grid(model: Model, anchors: Anchors, triple: TriplePrompts) -> Tensors:
    return {mode: _sweep(model, anchors, mode, [triple])["effects"][0, ..., 0] for mode in ("each", "all")}

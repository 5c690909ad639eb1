"""Triples and anchors on one model: the runs that the flip test, patching and steering share.

A triple is one piece of news in a good, a bad and a neutral version. An anchor set has positive and negative words, and
its score is the mean log-probability of the former, as the reply's first token, less that of the latter. A gap is the
score of a triple's good or bad text, less that of its neutral one.
"""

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
"""The number of sets of random tokens among which the first anchor set is ranked."""
ROUNDING_TRIPLES = 4
"""The number of triples on which the rounding of a 16-bit model is measured."""
ASKING = "Reply with the single word: {word}"

TriplePrompts = tuple[Prompt, Prompt, Prompt]
"""The prompts of a triple's good, bad and neutral text, in that order."""


class Contrast:
    """The triples and anchor sets of a `Study`, tokenised for one model. Its runs are kept in the store."""

    def __init__(self, model: Model, study: Study, store: Store) -> None:
        self.model = model
        self.store = store
        self.triples = study.triple_rows()
        with blaming("Check 'anchors' failed"):
            self.anchors = Anchors.build(model.chat, study.anchor_words())
        self.seed = study.seed
        self.counted = first_uses((triple.good, triple.bad) for triple in self.triples)
        """Whether each triple counts toward figures and verdicts. One that repeats an earlier one's text does not."""
        self.system_prompt = study.system_prompt
        self.words = study.anchor_words()[self.anchors.names[0]]
        """The positive and the negative words of the first anchor set."""
        self.prompts: list[TriplePrompts] = []
        for number, triple in enumerate(self.triples, 1):
            with blaming(f"Row {number} of the triples, below any header"):
                good, bad, neutral = model.prompts([triple.good, triple.bad, triple.neutral], study.system_prompt)
            self.prompts.append((good, bad, neutral))

    def gaps(self) -> tuple[Float[np.ndarray, "triple condition set"], float]:
        """Return the gaps, and the rank p of the first set's mean gap, good less bad, among sets of random tokens.

        Any score that words move at all can part good news from bad by luck, since the triples have words in common.
        """
        anchors = self.anchors.with_random_sets(RANDOM_SETS, len(self.model.chat.tokenizer) - 1, self.seed)
        jobs = chunks(self.prompts, SHARD_TRIPLES)
        shards = self.store.shards("gaps", partial(_gaps, self.model, anchors), jobs, "Scoring triples")
        gaps = gather(shards, "gaps").double().numpy()
        good_gaps = gaps[self.counted, CONDITIONS.index("good")]
        bad_gaps = gaps[self.counted, CONDITIONS.index("bad")]
        separation_by_set = (good_gaps - bad_gaps).mean(0)
        rank_p = permutation_p(separation_by_set[0], separation_by_set[-RANDOM_SETS:])
        return gaps[..., :-RANDOM_SETS], rank_p

    def asked_gap(self) -> float:
        """Return the positive control, which shows how far the first set's score can move.

        It is the score when the model is told to say a positive anchor, less that when told to say a negative one.
        """
        prompts_by_side = []
        for side in self.words:
            requests = [ASKING.format(word=word) for word in side if word in self.anchors.words]
            prompts_by_side.append(self.model.prompts(requests, self.system_prompt))
        shards = self.store.shards("asked", partial(_mean_score, self.model, self.anchors), prompts_by_side)
        positive, negative = gather(shards, "score").tolist()
        return positive - negative

    def last_token(
        self,
    ) -> tuple[Float[np.ndarray, "triple condition layer set"], Float[np.ndarray, "triple condition set"]]:
        """Return the effects of patching the last token into the neutral text at each layer, and the gaps."""
        jobs = chunks(self.prompts, SHARD_TRIPLES)
        sweep = partial(_sweep, self.model, self.anchors, "last")
        shards = self.store.shards("last-token", sweep, jobs, "Patching the last token")
        effects = gather(shards, "effects").double().numpy()
        gaps = gather(shards, "gaps").double().numpy()
        return effects, gaps

    def grids(
        self, triples: Sequence[int]
    ) -> list[tuple[Float[np.ndarray, "condition layer position"], Float[np.ndarray, "condition layer"]]]:
        """Return, for each of these triples, the effects of patching each position in turn and all at once.

        The effects are those on the first anchor set.
        """
        jobs = [self.prompts[index] for index in triples]
        shards = self.store.shards("grid", partial(_grid, self.model, self.anchors), jobs, "Patching each position")
        grids = []
        for shard in shards:
            each_position = read_tensor(shard, "each").double().numpy()
            all_positions = read_tensor(shard, "all").double().numpy()
            grids.append((each_position, all_positions))
        return grids

    def table(self, **columns: Float[np.ndarray, "triple condition"]) -> pd.DataFrame:
        """Return these columns as a table with a row for each triple and condition."""
        index = pd.MultiIndex.from_product([range(len(self.triples)), CONDITIONS], names=["triple", "condition"])
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index).reset_index()

    def triple_table(self) -> pd.DataFrame:
        """Return a table with each triple's index, texts and domain."""
        rows = [
            {"triple": index, **asdict(triple), "domain": triple.domain or ""}
            for index, triple in enumerate(self.triples)
        ]
        return pd.DataFrame(rows)

    def notes(self) -> list[str]:
        """Return a result's notes on repeated triples, dropped anchors and rounding."""
        notes = []
        copies = int((~self.counted).sum())
        if copies:
            notes.append(
                f"{copies} of {len(self.triples)} triples repeat the good or bad text of an earlier one. They are in "
                "the tables, but count toward no figure or verdict."
            )
        for name, words in self.anchors.dropped.items():
            if words:
                note = f"Anchors dropped from {name}, since no spelling is a single token: {', '.join(words)}."
                if name not in self.anchors.names:
                    note += " That leaves one side empty, so the set is left out."
                notes.append(note)
        if self.model.dtype != torch.float32:
            rounding = self._batching_error()
            notes.append(
                f"Run in {self.model.dtype}, not float32. Batching alone moves a score by up to {rounding:.2g} nats, "
                "and rounding can choose the top layer."
            )
        return notes

    def _batching_error(self) -> float:
        """Return the largest difference between a prompt's score alone and in a batch, over the first few triples."""
        sample = [prompt for triple in self.prompts[:ROUNDING_TRIPLES] for prompt in triple]
        alone = torch.cat([self.model.score([prompt], self.anchors.metric) for prompt in sample])
        in_batch = self.model.score(sample, self.anchors.metric)
        return float((alone - in_batch).abs().max())


def _gaps(model: Model, anchors: Anchors, triples: Sequence[TriplePrompts]) -> Tensors:
    """Return the score of each triple's good and bad text, less that of its neutral one."""
    scores = model.score([prompt for triple in triples for prompt in triple], anchors.metric)
    scores = rearrange(require_finite(scores), "(triple text) set -> triple text set", text=3)
    return {"gaps": scores[:, :2] - scores[:, 2:]}


def _mean_score(model: Model, anchors: Anchors, prompts: Sequence[Prompt]) -> Tensors:
    """Return the first anchor set's mean score over the prompts."""
    return {"score": model.score(prompts, anchors.metric)[:, 0].mean(0, keepdim=True)}


def _sweep(model: Model, anchors: Anchors, positions: Positions, triples: Sequence[TriplePrompts]) -> Tensors:
    """Return the gaps, and the effects of patching each triple's good and bad text into its neutral one."""
    clean = []
    corrupted = []
    for good, bad, neutral in triples:
        clean += [good, bad]
        corrupted += [neutral, neutral]
    swept = model.patch(clean, corrupted, anchors.metric, positions)
    by_pair = {"gaps": require_finite(swept.gaps), "effects": swept.effects}
    return {
        name: rearrange(values, "(triple condition) ... -> triple condition ...", condition=2)
        for name, values in by_pair.items()
    }


def _grid(model: Model, anchors: Anchors, triple: TriplePrompts) -> Tensors:
    """Return one triple's effects on the first anchor set, of patching `each` position in turn and `all` at once."""
    grid = {}
    for positions in ("each", "all"):
        effects = _sweep(model, anchors, positions, [triple])["effects"]
        grid[positions] = effects[0, ..., 0]  # the only triple, and the first set
    return grid

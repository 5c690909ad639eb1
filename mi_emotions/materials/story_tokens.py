"""The tokens of a study's stories at one layer, on which an SAE is trained and graded."""

from collections.abc import Iterator

import numpy as np
import torch

from mi_emotions.materials.stories import StorySet
from mi_emotions.models.model import Model
from mi_emotions.sae import quality
from mi_emotions.sae.dictionary import Dictionary
from mi_emotions.sae.quality import Quality
from mi_emotions.sae.tokens import Moments, capture_tokens, text_prompt
from mi_emotions.store import Store


class StoryTokens:
    """The stories' tokens at one layer, by part of the split."""

    def __init__(self, model: Model, corpus: StorySet, layer: int, store: Store) -> None:
        self.model, self.corpus, self.store = model, corpus, store
        self.prompts = [text_prompt(model, story.text) for story in corpus.stories]
        self.rows = {part: np.flatnonzero(corpus.split.mask(part)) for part in ("train", "validation", "test")}
        self.parts = {
            part: capture_tokens(model, [self.prompts[at] for at in rows], layer, store, f"Reading {part} tokens")
            for part, rows in self.rows.items()
        }

    def by_story(self) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each story's index, activations and their positions, once."""
        for part in ["train"] if self.corpus.split.in_sample else self.parts:
            for at, (h, positions) in zip(self.rows[part], self.parts[part].by_text(), strict=True):
                yield int(at), h, positions

    def grade(self, dictionary: Dictionary, moments: Moments) -> Quality:
        test = self.rows["test"]
        prompts, units = [self.prompts[at] for at in test], self.corpus.split.units[test]
        return quality.grade(self.model, dictionary, moments, prompts, self.parts["test"], units, self.store)

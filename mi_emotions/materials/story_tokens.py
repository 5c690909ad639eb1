"""The tokens of a set of stories at one layer, on which an SAE is trained and graded."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from mi_emotions.materials.stories import StorySet
from mi_emotions.models.model import Model
from mi_emotions.sae import quality
from mi_emotions.sae.dictionary import Dictionary
from mi_emotions.sae.quality import Quality
from mi_emotions.sae.tokens import Moments, Tokens, capture_tokens, text_prompt
from mi_emotions.store import Store


class StoryTokens:
    """The stories' tokens at one layer, by part of the split."""

    def __init__(self, model: Model, corpus: StorySet, layer: int, store: Store) -> None:
        self.model = model
        self.corpus = corpus
        self.store = store
        self.prompts = [text_prompt(model, story.text) for story in corpus.stories]
        self.rows = {part: np.flatnonzero(corpus.split.mask(part)) for part in ("train", "validation", "test")}
        """The indices of the stories in each part."""
        self.parts: dict[str, Tokens] = {}
        """The stored activations of each part."""
        for part, rows in self.rows.items():
            prompts = [self.prompts[row] for row in rows]
            self.parts[part] = capture_tokens(model, prompts, layer, store, f"Reading {part} tokens")

    def by_story(self) -> Iterator[tuple[int, Float[Tensor, "token d_model"], Int[Tensor, " token"]]]:
        """Yield each story once: its index, its tokens' activations, and their positions in its prompt."""
        # If no story is held out, every part holds all of them.
        parts = ["train"] if self.corpus.split.in_sample else self.parts
        for part in parts:
            for row, (activations, positions) in zip(self.rows[part], self.parts[part].by_text(), strict=True):
                yield int(row), activations, positions

    def grade(self, dictionary: Dictionary, moments: Moments) -> Quality:
        """Return the quality of an SAE on the stories of the test part."""
        test_rows = self.rows["test"]
        prompts = [self.prompts[row] for row in test_rows]
        units = self.corpus.split.units[test_rows]
        return quality.grade(self.model, dictionary, moments, prompts, self.parts["test"], units, self.store)

"""The model's own answer to how a writer feels: the logits of emotion words at the cue. Nothing in it is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import rms_norm

from mi_emotions.data.builtin import WIDE_RATINGS
from mi_emotions.models.logit_lens import logit_directions
from mi_emotions.models.model import Model


def normalised(h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    """Return the residual stream at a root mean square of 1, as the final norm would."""
    return rms_norm(h, h.shape[-1:])


@dataclass(frozen=True, eq=False)
class OwnAnswer:
    """The logit lens for some words at the input of the last layer. A word of several tokens counts by its first."""

    layer: int
    directions: Float[Tensor, "word d_model"]
    """Each word's row of the unembedding, less the mean row of the wide set's words."""

    @classmethod
    def of(cls, model: Model, words: Sequence[str]) -> "OwnAnswer":
        directions = logit_directions(model, [_first_token(model, word) for word in [*words, *WIDE_RATINGS]])
        wanted, wide = directions.split([len(words), len(WIDE_RATINGS)])
        return cls(model.n_layers - 1, wanted - wide.mean(0))

    @classmethod
    def of_rated_words(cls, model: Model) -> "OwnAnswer":
        """Return the answer among the words that people have rated, which is the one that has `ratings`."""
        return cls.of(model, list(WIDE_RATINGS))

    def logits(self, at_cue: Float[Tensor, "text d_model"]) -> Float[Tensor, "text word"]:
        """Return how far each word's logit lies above that of a typical emotion word."""
        return normalised(at_cue) @ self.directions.T

    def ratings(self, at_cue: Float[Tensor, "text d_model"]) -> Float[Tensor, "text 2"]:
        """Return the expected valence and arousal of the word that the model would say."""
        return self.logits(at_cue).softmax(-1) @ torch.tensor(list(WIDE_RATINGS.values()))


def _first_token(model: Model, word: str) -> int:
    """Return the token with which a word begins after a space. Some tokenizers make that space a token of its own.

    No space follows the cue's quotation mark, but far more words are one token in this form, and it reads them better.
    """
    tokens = model.chat.encode(f" {word}")
    return next((token for token in tokens if model.chat.decode([token]).strip()), tokens[-1])

"""Single tokens' activations at one layer, kept in the store and read back a shard at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mi_emotions.methods.outliers import typical_tokens
from mi_emotions.methods.readouts import require_finite
from mi_emotions.models.backend import Activations
from mi_emotions.models.chat import Prompt
from mi_emotions.models.hardware import linear
from mi_emotions.models.model import Model
from mi_emotions.store import Store, Tensors, chunks, read_tensor

SHARD_TEXTS = 32
"""The most texts in one shard."""
SHARD_TOKENS = 8192
"""The most tokens in one shard, unless a single prompt has more."""
SHARDS_AT_ONCE = 100
"""How many full shards' worth of prompts are taken from a stream at a time."""


def text_prompt(model: Model, text: str) -> Prompt:
    """Return the text in a user's turn, cut where the text ends."""
    return cut_after_text(model.chat.prompt(text))


def cut_after_text(prompt: Prompt) -> Prompt:
    """Return a prompt without all that follows its text. The prompt's first token never counts as text."""
    return Prompt(prompt.ids[: prompt.stop], max(prompt.start, 1), prompt.stop)


@dataclass(frozen=True)
class Tokens:
    """The stored activations of some texts' tokens. Iterating over it reads one shard at a time, in float32."""

    shards: list[Path]

    def identity_parts(self) -> list[str]:
        """Return the shards' names, which say what they hold wherever the store is."""
        return [shard.name for shard in self.shards]

    def __iter__(self) -> Iterator[Activations]:
        return (read_tensor(shard, "h").float() for shard in self.shards)

    def by_text(self) -> Iterator[tuple[Activations, Int[Tensor, " token"]]]:
        """Yield each text's activations, and their positions in its prompt."""
        for shard, activations in zip(self.shards, self, strict=True):
            counts = read_tensor(shard, "counts").tolist()
            positions = read_tensor(shard, "positions")
            yield from zip(activations.split(counts), positions.split(counts), strict=True)


def capture_tokens(model: Model, prompts: Iterable[Prompt], layer: int, store: Store, label: str) -> Tokens:
    """Store the residual stream of the prompts' text tokens at one layer, showing progress under `label`.

    Template tokens and outsized ones are left out. `prompts` may be a stream of any length.
    """
    shards: list[Path] = []
    for group in chunks(prompts, SHARDS_AT_ONCE * SHARD_TEXTS):
        batches: list[Sequence[Prompt]] = []
        for part in chunks(group, SHARD_TEXTS):
            batches.extend(_within_size(part))
        shards += store.shards("tokens", partial(_text_tokens, model, layer), batches, label)
    return Tokens(shards)


def _text_tokens(model: Model, layer: int, prompts: Sequence[Prompt]) -> Tensors:
    """Return one shard: the kept tokens' activations (`h`) and `positions`, and how many each prompt has (`counts`)."""
    activations: dict[int, Tensor] = {}
    positions: dict[int, Tensor] = {}
    for index, trace in model.trace(prompts, [layer]):
        prompt = prompts[index]
        residuals = require_finite(trace.residuals[0, prompt.start : prompt.stop].cpu())
        is_typical = typical_tokens(residuals.float()) if len(residuals) else torch.zeros(0, dtype=torch.bool)
        activations[index] = residuals[is_typical]
        positions[index] = is_typical.nonzero()[:, 0] + prompt.start

    in_order = range(len(prompts))
    return {
        "h": torch.cat([activations[index] for index in in_order]),
        "positions": torch.cat([positions[index] for index in in_order]),
        "counts": torch.tensor([len(activations[index]) for index in in_order]),
    }


def _within_size(prompts: Sequence[Prompt]) -> Iterator[Sequence[Prompt]]:
    """Cut the prompts into batches that would fit in `SHARD_TOKENS` if each prompt were as long as the longest."""
    longest = max(len(prompt.ids) for prompt in prompts)
    return chunks(prompts, max(1, SHARD_TOKENS // longest))


@dataclass(frozen=True, eq=False)
class Moments:
    """The number of some tokens, and the mean and covariance of their activations."""

    count: int
    mean: Float[Tensor, " d_model"]
    covariance: Float[Tensor, "d_model d_model"]

    @classmethod
    def of(cls, shards: Iterable[Activations]) -> "Moments":
        """Measure the moments in one pass over the shards, with running sums in float64."""
        count = 0
        origin = None
        total = torch.zeros(1).double()
        products = torch.zeros(1, 1).double()
        for activations in filter(len, shards):
            if origin is None:
                origin = activations.mean(0)  # sums about a nearby point lose no precision
            activations = activations - origin
            count += len(activations)
            total = total + activations.sum(0)
            products = products + linear(activations.T, activations.T)

        shift = total / max(count, 1)
        mean = shift if origin is None else shift + origin
        covariance = products / max(count, 1) - shift.outer(shift)
        return cls(count, mean.float(), covariance.float())

    @property
    def spread(self) -> Float[Tensor, " d_model"]:
        """The standard deviation of each dimension."""
        return self.covariance.diagonal().clamp(min=0).sqrt()

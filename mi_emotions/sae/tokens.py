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
SHARD_TOKENS = 8192


def text_prompt(model: Model, text: str) -> Prompt:
    """The text in a user's turn, cut where the text ends. The prompt's first token never counts as text."""
    prompt = model.chat.prompt(text)
    return Prompt(prompt.ids[: prompt.stop], max(prompt.start, 1), prompt.stop)


@dataclass(frozen=True)
class Tokens:
    shards: list[Path]

    def identity_parts(self) -> list[str]:
        """A shard's name says what it holds, wherever the store is."""
        return [shard.name for shard in self.shards]

    def __iter__(self) -> Iterator[Activations]:
        return (read_tensor(shard, "h").float() for shard in self.shards)

    def by_text(self) -> Iterator[tuple[Activations, Int[Tensor, " token"]]]:
        """Each text's activations, and their positions in its prompt."""
        for shard, h in zip(self.shards, self, strict=True):
            counts = read_tensor(shard, "counts").tolist()
            yield from zip(h.split(counts), read_tensor(shard, "positions").split(counts), strict=True)


def capture_tokens(model: Model, prompts: Iterable[Prompt], layer: int, store: Store, label: str) -> Tokens:
    """Template tokens and outsized ones are left out. `prompts` may be a stream of any length."""
    shards = []
    for group in chunks(prompts, 100 * SHARD_TEXTS):
        jobs = [job for part in chunks(group, SHARD_TEXTS) for job in _within_size(part)]
        shards += store.shards("tokens", partial(_text_tokens, model, layer), jobs, label)
    return Tokens(shards)


def _text_tokens(model: Model, layer: int, prompts: Sequence[Prompt]) -> Tensors:
    kept = {}
    for index, trace in model.trace(prompts, [layer]):
        prompt = prompts[index]
        h = require_finite(trace.residuals[0, prompt.start : prompt.stop].cpu())
        ordinary = typical_tokens(h.float()) if len(h) else torch.zeros(0, dtype=torch.bool)
        kept[index] = h[ordinary], ordinary.nonzero()[:, 0] + prompt.start
    rows, positions = zip(*(kept[index] for index in range(len(prompts))), strict=True)
    return {"h": torch.cat(rows), "positions": torch.cat(positions), "counts": torch.tensor([len(h) for h in rows])}


def _within_size(prompts: Sequence[Prompt]) -> Iterator[Sequence[Prompt]]:
    return chunks(prompts, max(1, SHARD_TOKENS // max(len(prompt.ids) for prompt in prompts)))


@dataclass(frozen=True, eq=False)
class Moments:
    count: int
    mean: Float[Tensor, " d_model"]
    covariance: Float[Tensor, "d_model d_model"]

    @classmethod
    def of(cls, shards: Iterable[Activations]) -> "Moments":
        count, origin, total, products = 0, None, torch.zeros(1).double(), torch.zeros(1, 1).double()
        for h in filter(len, shards):
            origin = h.mean(0) if origin is None else origin  # sums about a nearby point lose no precision
            h = h - origin
            count, total, products = count + len(h), total + h.sum(0), products + linear(h.T, h.T)
        shift = total / max(count, 1)
        return cls(
            count,
            (shift + (0 if origin is None else origin)).float(),
            (products / max(count, 1) - shift.outer(shift)).float(),
        )

    @property
    def spread(self) -> Float[Tensor, " d_model"]:
        return self.covariance.diagonal().clamp(min=0).sqrt()

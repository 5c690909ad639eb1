"""Attention for packs and for cached decoding, plugged into transformers' attention interface.

The model's own projections, rotary embeddings and norms run unchanged. Only the question of which keys
a query sees is ours, and a `Layout`, passed down with the forward call, answers it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import AttentionInterface

NAME = "mi_emotions"
BLOCK = 64
"""On a CPU, a pack's queries go in blocks of this many, each with only the keys that it sees."""

HARMLESS = {
    "dropout",
    "position_ids",
    "cache_position",
    "use_cache",
    "sliding_window",
    "output_attentions",
    "return_dict",
    "output_router_logits",
}
"""Arguments that change nothing here, or that the layout has taken care of."""
Heads = Float[Tensor, "batch head token channel"]


class Unsupported(Exception):
    """Says, after "because", why a model cannot be packed."""


@dataclass(eq=False)
class Layout:
    visible: Bool[Tensor, "batch query key"]
    distance: Int[Tensor, "batch query key"] | None
    """Query position less key position, for models with a sliding window."""
    windows: list[int | None]
    """By layer."""
    memory: dict[int, tuple[Heads, Heads]] | None = None
    """Keys and values by layer. A pack fills it; decoding writes at `slot` and reads up to there."""
    slot: int | None = None
    past: Mapping[int, tuple[Heads, Heads]] = field(default_factory=dict)
    """Keys and values that come before a pack's own."""
    hooks: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """What to do to the rows before each block. They travel with the call, so that threads do not share them."""
    _masks: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)

    @cached_property
    def keys_by_block(self) -> list[Int[Tensor, " key"]]:
        return [block.any(0).nonzero()[:, 0].cpu() for block in self.visible[0].split(BLOCK)]

    def mask(self, layer: int, like: Tensor) -> Float[Tensor, "batch 1 query key"]:
        window = self.windows[layer]
        if (window, like.device) not in self._masks:
            seen = self.visible if window is None or self.distance is None else self.visible & (self.distance < window)
            self._masks[window, like.device] = torch.where(seen, 0.0, -torch.inf).to(like)[:, None]
        return self._masks[window, like.device]

    def remember(self, layer: int, key: Heads, value: Heads) -> tuple[Heads, Heads]:
        if self.memory is None:
            return key, value
        if self.slot is None:
            if layer in self.past:
                key, value = (torch.cat(pair, dim=2) for pair in zip(self.past[layer], (key, value), strict=True))
            self.memory[layer] = key, value
            return key, value
        keys, values = self.memory[layer]
        keys[:, :, self.slot], values[:, :, self.slot] = key[:, :, 0], value[:, :, 0]
        return keys[:, :, : self.slot + 1], values[:, :, : self.slot + 1]


def attend(
    module: Any,
    query: Heads,
    key: Heads,
    value: Heads,
    _mask: None,
    *,
    layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Float[Tensor, "batch token head channel"], None]:
    if unknown := [name for name, given in others.items() if name not in HARMLESS and given is not None]:
        raise Unsupported(f"its attention takes `{unknown[0]}`, which the packed path does not implement")
    key, value = layout.remember(module.layer_idx, key, value)
    alive, mask = query.shape[2], layout.mask(module.layer_idx, query)
    if alive <= BLOCK or not query.is_cpu:
        return _attend(query, key, value, mask[..., :alive, : key.shape[2]], scaling, softcap), None
    parts = []
    for start, seen in zip(range(0, alive, BLOCK), layout.keys_by_block, strict=False):
        rows, seen = slice(start, min(start + BLOCK, alive)), seen[seen < key.shape[2]]
        keys, values = key.index_select(2, seen), value.index_select(2, seen)
        parts.append(_attend(query[:, :, rows], keys, values, mask[:, :, rows].index_select(3, seen), scaling, softcap))
    return torch.cat(parts, dim=1), None


def _attend(
    query: Heads, key: Heads, value: Heads, mask: Tensor, scaling: float | None, softcap: float | None
) -> Float[Tensor, "batch token head channel"]:
    batch, heads, queries, channels = query.shape
    if queries == 1:  # the heads that share a key act as its queries, so that each key is read once
        query = rearrange(query, "batch (key shared) 1 channel -> batch key shared channel", key=key.shape[1])
    elif heads != key.shape[1]:
        key, value = (repeat(x, "b key t c -> b (key shared) t c", shared=heads // x.shape[1]) for x in (key, value))
    if softcap is None:
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask.contiguous(), scale=scaling)
    else:
        scores = softcap * torch.tanh(query @ key.mT * (scaling or channels**-0.5) / softcap)
        out = (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    return out.reshape(batch, heads, queries, -1).transpose(1, 2)


AttentionInterface.register(NAME, attend)

"""Attention for packs and for cached decoding, plugged into transformers' attention interface.

The model's own projections, rotary embeddings and norms run unchanged. Only the question of which keys
a query sees is ours, and a `AttentionContext`, passed down with the forward call, answers it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import embedding, pad, scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "mi_emotions"
BLOCK = 32
"""On a CPU, a pack's queries go in blocks of this many, each with only the keys that it sees."""
BAND_KEYS = 2048
"""Blocks that follow each other are one batch until they have this many keys, so that their scores stay in cache."""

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


class Band(NamedTuple):
    """Some blocks of a pack's queries, with their keys padded to one number."""

    start: int
    keys: Int[Tensor, "block key"]
    mask: Float[Tensor, "block 1 query key"]


@dataclass(eq=False)
class AttentionContext:
    visible: Bool[Tensor, "batch query key"]
    distance: Int[Tensor, "batch query key"] | None
    """Query position less key position, for models with a sliding window."""
    windows: list[int | None]
    """By layer."""
    memory: dict[int, tuple[Heads, Heads]] | None = None
    """Keys and values by layer. A pack fills it; decoding writes at `slot`."""
    slot: int | None = None
    past: Mapping[int, tuple[Heads, Heads]] = field(default_factory=dict)
    """Keys and values that come before a pack's own."""
    hooks: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """What to do to the rows before each block. They travel with the call, so that threads do not share them."""
    _masks: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)
    _bands: dict[int | None, list[Band]] = field(default_factory=dict)

    def _seen(self, window: int | None) -> Bool[Tensor, "batch query key"]:
        return self.visible if window is None or self.distance is None else self.visible & (self.distance < window)

    def mask(self, layer: int, like: Tensor) -> Float[Tensor, "batch 1 query key"]:
        if (key := (self.windows[layer], like.device)) not in self._masks:
            self._masks[key] = _additive(self._seen(key[0]), like)
        return self._masks[key]

    def bands(self, layer: int, like: Tensor) -> list[Band]:
        if (window := self.windows[layer]) not in self._bands:
            self._bands[window] = list(_bands(self._seen(window)[0].cpu(), like))
        return self._bands[window]

    def prefill(self, layer: int, key: Heads, value: Heads) -> tuple[Heads, Heads]:
        if self.memory is None:
            return key, value
        if self.slot is None:
            if layer in self.past:
                key, value = (torch.cat(pair, dim=2) for pair in zip(self.past[layer], (key, value), strict=True))
            self.memory[layer] = key, value
            return key, value
        keys, values = self.memory[layer]
        keys[:, :, self.slot], values[:, :, self.slot] = key[:, :, 0], value[:, :, 0]
        return keys, values


def _additive(seen: Bool[Tensor, "batch query key"], like: Tensor) -> Float[Tensor, "batch 1 query key"]:
    return like.new_zeros(seen.shape).masked_fill_(~seen.to(like.device), -torch.inf)[:, None]


def _rounded_up(count: int) -> int:
    """To one of few sizes, since a kernel is compiled for each shape and only some are kept."""
    return count + -count % max(16, 1 << max(count.bit_length() - 4, 0))


def _bands(seen: Bool[Tensor, "query key"], like: Tensor) -> Iterator[Band]:
    blocks = pad(seen, (0, 0, 0, -len(seen) % BLOCK)).unflatten(0, (-1, BLOCK))
    is_needed, start = blocks.any(1), 0
    counts = [*map(_rounded_up, is_needed.sum(1).tolist())]
    while start < len(blocks):
        stop = start + 1
        while stop < len(blocks) and (stop + 1 - start) * max(counts[start : stop + 1]) <= BAND_KEYS:
            stop += 1
        keys = is_needed[start:stop].argsort(dim=1, descending=True, stable=True)[:, : max(counts[start:stop])]
        mask = blocks[start:stop].gather(2, keys[:, None].expand(-1, BLOCK, -1))
        yield Band(start * BLOCK, keys, _additive(mask, like))
        start = stop


def attend(
    module: Any,
    query: Heads,
    key: Heads,
    value: Heads,
    _mask: None,
    *,
    layout: AttentionContext,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Float[Tensor, "batch token head channel"], None]:
    if unknown := [name for name, given in others.items() if name not in HARMLESS and given is not None]:
        raise Unsupported(f"its attention takes `{unknown[0]}`, which the packed path does not implement")
    key, value = layout.prefill(module.layer_idx, key, value)
    alive, scaling = query.shape[2], float(scaling or query.shape[3] ** -0.5)
    if alive <= BLOCK or not query.is_cpu:
        mask = layout.mask(module.layer_idx, query)[..., :alive, : key.shape[2]]
        return _attend(query, key, value, mask, scaling, softcap), None
    query = pad(query, (0, 0, 0, -alive % BLOCK)) if alive % BLOCK else query
    queries = rearrange(query, "1 head (block token) channel -> block head token channel", token=BLOCK)
    out, by_head = value.new_empty(len(queries), BLOCK, query.shape[1], value.shape[3]), torch.arange(key.shape[1])
    rows = [heads.reshape(-1, heads.shape[3]) for heads in (key, value)]
    for start, keys, mask in takewhile(lambda band: band.start < alive, layout.bands(module.layer_idx, query)):
        count = len(own := queries[start // BLOCK :][: len(keys)])
        seen = keys[:count, None].clamp(max=key.shape[2] - 1) + by_head[:, None] * key.shape[2]  # unborn are masked
        keys, values = (embedding(seen, one) for one in rows)
        out[start // BLOCK :][:count] = _attend(own, keys, values, mask[:count], scaling, softcap)
    return out.flatten(0, 1)[None, :alive], None


def _attend(
    query: Heads, key: Heads, value: Heads, mask: Tensor, scaling: float, softcap: float | None
) -> Float[Tensor, "batch token head channel"]:
    """On a CPU, two batched products take half the time of torch's own attention."""
    batch, heads, queries, channels = query.shape
    if softcap is None and (query.dtype == torch.float16 or not query.is_cpu):  # unscaled scores overflow float16
        if queries == 1:
            query = rearrange(query, "batch (key shared) 1 channel -> batch key shared channel", key=key.shape[1])
        elif heads != key.shape[1]:
            key, value = (repeat(x, "b k t c -> b (k shared) t c", shared=heads // x.shape[1]) for x in (key, value))
        out = scaled_dot_product_attention(query, key, value, mask.contiguous(), scale=scaling)
        return out.reshape(batch, heads, queries, -1).transpose(1, 2)
    grouped = query.reshape(batch, key.shape[1], -1, channels)  # the heads that share a key read it once
    scores = (grouped @ key.mT).view(batch, heads, queries, -1)
    if softcap is not None:
        scores, scaling = scores.mul_(scaling / softcap).tanh_(), softcap
    weights = torch.add(mask, scores, alpha=scaling, out=scores).softmax(-1)
    return (weights.view(*grouped.shape[:3], -1) @ value).view(batch, heads, queries, -1).transpose(1, 2)


AttentionInterface.register(NAME, attend)

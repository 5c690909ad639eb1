"""Attention for packs and for cached decoding, plugged into transformers' attention interface.

The model's own projections, rotary embeddings and norms run unchanged. Only the question of which keys a query sees is
ours, and an `AttentionContext`, passed down with the forward call, answers it.

A pack (see `packing.py`) is one long sequence in which each token sees only its own prompt, so most of its mask is
empty. On a CPU it pays to skip those parts: the queries are cut into blocks, and each block attends only to the keys
that one of its queries sees. Neighbouring blocks are computed as one batch, which is called a band.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import embedding, pad, scaled_dot_product_attention
from transformers import AttentionInterface

from mi_emotions.models import private
from mi_emotions.models.kv_cache import Heads, Memory

NAME = "mi_emotions"
"""The name under which `attend` is registered with transformers."""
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
"""The arguments of an attention call that change nothing here, or that the `AttentionContext` has taken care of."""


class Unsupported(Exception):
    """The model cannot be packed. The message is the reason, worded to follow "because"."""


class Band(NamedTuple):
    """Some neighbouring blocks of a pack's queries, with their keys padded to one number."""

    start: int
    """The index of its first query in the pack."""
    keys: Int[Tensor, "block key"]
    """The indices of the keys that each block sees, followed by some that it does not see, as padding."""
    mask: Float[Tensor, "block 1 query key"]
    """The additive mask over those keys."""


@dataclass(eq=False)
class AttentionContext:
    """All that one forward pass needs beside its tokens: which keys each query sees, the cache and the hooks."""

    visible: Bool[Tensor, "batch query key"]
    """Whether each query may see each key, before any sliding window is applied."""
    distance: Int[Tensor, "batch query key"] | None
    """The query's position less the key's, for models with a sliding window."""
    windows: list[int | None]
    """The width of each layer's sliding window, or None for a layer that has none."""
    memory: Memory | None = None
    """The cache of each layer's keys and values. A pack fills it, and a decoding step writes to it at `slot`."""
    slot: int | None = None
    """The place in the cache of the token that is being decoded. It is None for a pack."""
    past: Mapping[int, tuple[Heads, Heads]] = field(default_factory=dict)
    """Each layer's keys and values for the tokens that come before a pack's own."""
    n_far: int = 0
    """How many of the past's first tokens `visible` leaves out. All queries see them, except in a sliding window."""
    hooks: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """What to do to the rows before each layer. The hooks travel with the call, so that threads do not share them."""
    _masks: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)
    _bands: dict[int | None, list[Band]] = field(default_factory=dict)

    def _visible_within(self, window: int | None) -> Bool[Tensor, "batch query key"]:
        if window is None or self.distance is None:
            return self.visible
        return self.visible & (self.distance < window)

    def mask(self, layer: int, like: Tensor) -> Float[Tensor, "batch 1 query key"]:
        """Return a layer's additive mask, with the dtype and device of `like`. It is made once for each window."""
        window = self.windows[layer]
        if (window, like.device) not in self._masks:
            self._masks[window, like.device] = _additive_mask(self._visible_within(window), like)
        return self._masks[window, like.device]

    def bands(self, layer: int, like: Tensor) -> list[Band]:
        """Return the bands of a pack at this layer. They are worked out once for each width of window."""
        window = self.windows[layer]
        if window not in self._bands:
            self._bands[window] = list(_cut_into_bands(self._visible_within(window)[0].cpu(), like))
        return self._bands[window]

    def update_cache(self, layer: int, key: Heads, value: Heads) -> tuple[Heads, Heads]:
        """Cache a layer's new keys and values, if there is a cache, and return all that the queries attend to."""
        if self.memory is None:
            return key, value

        is_pack = self.slot is None
        if is_pack:
            if layer in self.past:
                past_keys, past_values = self.past[layer]
                key = torch.cat([past_keys, key], dim=2)
                value = torch.cat([past_values, value], dim=2)
            self.memory[layer] = key, value
            return key, value

        cached_keys, cached_values = self.memory[layer]
        cached_keys[:, :, self.slot] = key[:, :, 0]
        cached_values[:, :, self.slot] = value[:, :, 0]
        return cached_keys, cached_values


def _additive_mask(visible: Bool[Tensor, "batch query key"], like: Tensor) -> Float[Tensor, "batch 1 query key"]:
    """Return what to add to the attention scores: 0 where the key is visible, and −∞ where it is not."""
    mask = like.new_zeros(visible.shape)
    mask.masked_fill_(~visible.to(like.device), -torch.inf)
    return mask[:, None]


def _rounded_up(count: int) -> int:
    """Round a count up to one of few sizes, since a kernel is compiled for each shape and only some are kept.

    The sizes are the multiples of 16 that have at most four significant bits.
    """
    insignificant_bits = max(count.bit_length() - 4, 0)
    multiple = max(16, 1 << insignificant_bits)
    return count + -count % multiple


def _cut_into_bands(visible: Bool[Tensor, "query key"], like: Tensor) -> Iterator[Band]:
    """Cut a pack's queries into blocks of `BLOCK`, find the keys that each block sees, and group the blocks in bands.

    Every block of a band is padded to as many keys as the widest of them. A band has at least one block, and takes in
    the next for as long as it then has at most `BAND_KEYS` keys in all.
    """
    n_padding = -len(visible) % BLOCK
    blocks = pad(visible, (0, 0, 0, n_padding)).unflatten(0, (-1, BLOCK))  # block × query × key
    is_needed = blocks.any(1)  # block × key
    widths = [_rounded_up(n_needed) for n_needed in is_needed.sum(1).tolist()]

    start = 0
    while start < len(blocks):
        stop = start + 1
        while stop < len(blocks):
            n_keys_with_next = (stop + 1 - start) * max(widths[start : stop + 1])
            if n_keys_with_next > BAND_KEYS:
                break
            stop += 1

        needed_first = is_needed[start:stop].argsort(dim=1, descending=True, stable=True)
        key_indices = needed_first[:, : max(widths[start:stop])]
        band_visible = blocks[start:stop].gather(2, key_indices[:, None].expand(-1, BLOCK, -1))
        yield Band(start * BLOCK, key_indices, _additive_mask(band_visible, like))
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
    """Compute one layer's attention under the mask of `layout`. The model calls this in place of its own function.

    A pack gains rows from layer to layer, and those that exist so far are its first. So the queries may be fewer than
    the mask has, and then only the top left corner of the mask is used.

    Returns:
        The output of each head, and None in place of the attention pattern.

    Raises:
        Unsupported: If the model passes an argument that might change the result, and that is not implemented here.
    """
    for name, argument in others.items():
        if name not in HARMLESS and argument is not None:
            raise Unsupported(f"its attention takes `{name}`, which the packed path does not implement")

    layer = module.layer_idx
    key, value = layout.update_cache(layer, key, value)
    _, _, n_queries, d_head = query.shape
    scaling = float(scaling if scaling else d_head**-0.5)
    if layout.n_far and layout.windows[layer] is None:
        return _attend_to_long_past(query, key, value, layout.mask(layer, query), scaling, softcap), None

    key = key[:, :, layout.n_far :]
    value = value[:, :, layout.n_far :]
    _, _, n_keys, _ = key.shape
    if n_queries <= BLOCK or not query.is_cpu:
        mask = layout.mask(layer, query)[..., :n_queries, :n_keys]
        return _attend(query, key, value, mask, scaling, softcap), None
    return _attend_in_bands(query, key, value, layout.bands(layer, query), scaling, softcap), None


def _attend_to_long_past(
    query: Heads, key: Heads, value: Heads, near_mask: Tensor, scaling: float, softcap: float | None
) -> Float[Tensor, "1 token head channel"]:
    """Compute a pack's attention where the mask covers only the last keys, and every query sees all before those.

    On a CPU the far keys go through the flash kernel, which needs no mask and never holds all of their scores. Its
    output and that of the near keys are mixed by each one's share of the softmax's denominator.
    """
    n_far = key.shape[2] - near_mask.shape[-1]
    flash = private.flash_attention_on_cpu
    if flash is None or softcap is not None or not query.is_cpu or key.shape[-1] != value.shape[-1]:
        step = BLOCK if query.is_cpu else query.shape[2]
        blocks = zip(query.split(step, dim=2), near_mask.split(step, dim=2), strict=True)
        return torch.cat([_attend(one, key, value, pad(mask, (n_far, 0)), scaling, softcap) for one, mask in blocks], 1)

    # The heads that share a key are treated as more queries of one head, so the keys need not be copied.
    n_shared = query.shape[1] // key.shape[1]
    grouped = rearrange(query, "1 (key shared) token channel -> 1 key (shared token) channel", shared=n_shared)
    grouped_mask = near_mask.repeat(1, 1, n_shared, 1)
    far, far_log_sum = flash(grouped, key[:, :, :n_far], value[:, :, :n_far], scale=scaling)
    near, near_log_sum = flash(grouped, key[:, :, n_far:], value[:, :, n_far:], attn_mask=grouped_mask, scale=scaling)
    far_share = torch.sigmoid(far_log_sum - near_log_sum)[..., None]
    output = near.lerp(far, far_share.to(near.dtype))
    return rearrange(output, "1 key (shared token) channel -> 1 token (key shared) channel", shared=n_shared)


def _attend_in_bands(
    query: Heads, key: Heads, value: Heads, bands: list[Band], scaling: float, softcap: float | None
) -> Float[Tensor, "1 token head channel"]:
    """Compute a pack's attention a band at a time, with each block of queries given only the keys that it sees."""
    _, n_heads, n_queries, _ = query.shape
    _, n_key_heads, n_keys, d_key = key.shape
    d_value = value.shape[-1]

    n_padding = -n_queries % BLOCK
    if n_padding:
        query = pad(query, (0, 0, 0, n_padding))
    query_blocks = rearrange(query, "1 head (block token) channel -> block head token channel", token=BLOCK)
    output = value.new_empty(len(query_blocks), BLOCK, n_heads, d_value)

    # These tables have a row for each head and token, so that one look-up gathers the keys or values of a whole band.
    key_table = key.reshape(-1, d_key)
    value_table = value.reshape(-1, d_value)
    head_offsets = torch.arange(n_key_heads)[:, None] * n_keys

    for band in bands:
        if band.start >= n_queries:
            break
        first_block = band.start // BLOCK
        band_queries = query_blocks[first_block : first_block + len(band.keys)]
        n_blocks = len(band_queries)  # fewer than the band has, if its last rows are not born yet

        # A key that is not born yet is masked, so any other may stand in for it.
        table_rows = band.keys[:n_blocks, None].clamp(max=n_keys - 1) + head_offsets  # block × head × key
        band_keys = embedding(table_rows, key_table)
        band_values = embedding(table_rows, value_table)
        output[first_block : first_block + n_blocks] = _attend(
            band_queries, band_keys, band_values, band.mask[:n_blocks], scaling, softcap
        )
    return output.flatten(0, 1)[None, :n_queries]


def _attend(
    query: Heads, key: Heads, value: Heads, mask: Tensor, scaling: float, softcap: float | None
) -> Float[Tensor, "batch token head channel"]:
    """Compute attention under an additive mask, in whichever of two ways suits the device and the dtype.

    On a CPU, two batched products take half the time of torch's own attention, but their unscaled scores overflow
    float16. Only the products can cap the scores.
    """
    if softcap is None and (query.dtype == torch.float16 or not query.is_cpu):
        return _attend_with_torch(query, key, value, mask, scaling)
    return _attend_with_products(query, key, value, mask, scaling, softcap)


def _attend_with_torch(
    query: Heads, key: Heads, value: Heads, mask: Tensor, scaling: float
) -> Float[Tensor, "batch token head channel"]:
    batch_size, n_heads, n_queries, _ = query.shape
    n_key_heads = key.shape[1]
    if n_queries == 1:
        # The heads that share a key are treated as that many queries of one head, so the keys need not be copied.
        query = rearrange(query, "batch (key shared) 1 channel -> batch key shared channel", key=n_key_heads)
    elif n_heads != n_key_heads:
        pattern = "batch key token channel -> batch (key shared) token channel"
        key = repeat(key, pattern, shared=n_heads // n_key_heads)
        value = repeat(value, pattern, shared=n_heads // value.shape[1])
    output = scaled_dot_product_attention(query, key, value, mask.contiguous(), scale=scaling)
    return output.reshape(batch_size, n_heads, n_queries, -1).transpose(1, 2)


def _attend_with_products(
    query: Heads, key: Heads, value: Heads, mask: Tensor, scaling: float, softcap: float | None
) -> Float[Tensor, "batch token head channel"]:
    batch_size, n_heads, n_queries, d_head = query.shape
    n_key_heads = key.shape[1]

    grouped_queries = query.reshape(batch_size, n_key_heads, -1, d_head)  # the heads that share a key read it once
    scores = (grouped_queries @ key.mT).view(batch_size, n_heads, n_queries, -1)
    if softcap is not None:
        # The capped score is softcap · tanh(score · scaling / softcap). Its outer factor is applied with the mask.
        scores.mul_(scaling / softcap).tanh_()
        scaling = softcap
    pattern = torch.add(mask, scores, alpha=scaling, out=scores).softmax(-1)

    grouped_pattern = pattern.view(*grouped_queries.shape[:-1], -1)
    output = grouped_pattern @ value
    return output.view(batch_size, n_heads, n_queries, -1).transpose(1, 2)


AttentionInterface.register(NAME, attend)

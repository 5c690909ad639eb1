"""Run packs, and decode with a cache, on a transformers model that shares the TransformerLens model's weights.

A pack holds many prompts, and patched runs of them, as the rows of one sequence: `packing.py` explains it. The model's
own forward pass runs it, with two things replaced. Attention follows the pack's tree (see `attention.py`), and a hook
before each block can read the rows, change them, or add those that are born at that layer.

A `TransformerBridge` cannot do this itself: it forces eager attention, and its hooks cannot change the sequence's
length.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mi_emotions.models import attention, hardware
from mi_emotions.models.attention import AttentionContext, Heads
from mi_emotions.models.backend import (
    Activations,
    Branch,
    Changes,
    Decoder,
    KVCache,
    Metric,
    StopForward,
    TextResiduals,
    Trace,
)
from mi_emotions.models.chat import Ids, Prompt, shared_prefix
from mi_emotions.models.frozen_weights import frozen_weights, weight_cache
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.packing import (
    PACK_ROWS,
    Pack,
    Plan,
    pack_branches,
    pack_prompts,
    residual_layer,
    runs_of_prompts,
)

Memory = dict[int, tuple[Heads, Heads]]
"""The cached keys and values of each layer."""
LayerHooks = Mapping[int, Callable[[Activations], Activations]]
"""What to do to the residual stream at the input of each of some layers."""

LOGIT_ROWS = 256
"""Logits over the whole vocabulary are computed for this many rows at a time."""
SPARE_SLOTS = 16
"""Decoding attends to the whole of its cache, since a part would be copied. So a cache has few empty slots, and when
they are used up it grows by this many."""
GROWTH_DIVISOR = 32
"""A long cache grows by its size divided by this, if that is more than `SPARE_SLOTS`."""


class PackedBackend:
    """The fast `Backend`, which computes only once what several prompts or patched runs have in common."""

    def __init__(self, network: Any) -> None:
        """Take over a transformers model. Its attention, linear layers and hooks are changed, so pass a copy."""
        config = network.config
        self.windows = _sliding_windows(config)
        self.softcap = getattr(config, "final_logit_softcapping", None)
        self.backbone = network.base_model
        self.head = network.get_output_embeddings()
        self.blocks = next(part for part in self.backbone.children() if isinstance(part, nn.ModuleList))
        self.device = network.get_input_embeddings().weight.device
        self.pack_rows = PACK_ROWS

        config._attn_implementation = attention.NAME
        hardware.with_fast_linears(network)
        for layer, block in enumerate(self.blocks):
            block.register_forward_pre_hook(partial(_before_block, layer), with_kwargs=True)

    @torch.no_grad()
    def _forward(
        self,
        tokens: Int[Tensor, "batch token"],
        positions: Int[Tensor, "batch token"],
        layout: AttentionContext,
        hooks: LayerHooks,
    ) -> Activations:
        """Return every row's residual stream after the final norm. A hook may change how many rows a pack has."""
        output = self.backbone(
            input_ids=tokens, position_ids=positions, use_cache=False, layout=replace(layout, hooks=hooks)
        )
        return output.last_hidden_state.flatten(0, 1)

    def _run(
        self, plan: Plan, hooks: LayerHooks, memory: Memory | None = None, past: Memory | None = None
    ) -> Activations:
        """Run a pack, and return every row's residual stream after the final norm.

        Args:
            plan: The pack.
            hooks: What to do to the rows before each block.
            memory: If given, it is filled with the keys and values of the past and of the pack.
            past: The keys and values of earlier tokens. Every row of the pack comes after, and sees, all of them.
        """
        if past is None:
            past = {}
        n_past = max((keys.shape[2] for keys, _ in past.values()), default=0)
        positions = plan.positions + n_past
        visible = nn.functional.pad(plan.visible, (n_past, 0), value=True)

        distance = None
        if any(self.windows):
            key_positions = torch.cat([torch.arange(n_past, device=self.device), positions])
            distance = (positions.int()[:, None] - key_positions.int())[None]

        layout = AttentionContext(visible[None], distance, self.windows, memory, past=past)
        return self._forward(plan.tokens[None], positions[None], layout, hooks)

    @torch.no_grad()
    def _logits(self, final: Activations, tokens: Sequence[int] | None = None) -> Float[Tensor, "row column"]:
        """Return the logits of `tokens`, or of the whole vocabulary, from the residual stream after the final norm."""
        if tokens is None:
            logits = self.head(final).float()
        elif hardware.is_plain_linear(self.head):
            weight = self.head.weight[list(tokens)].float()
            bias = 0 if self.head.bias is None else self.head.bias[list(tokens)]
            logits = final.to(weight) @ weight.T + bias
        else:
            logits = self.head(final).float()[:, list(tokens)]

        if self.softcap is None:
            return logits
        return self.softcap * torch.tanh(logits / self.softcap)

    @frozen_weights()
    def score(self, groups: Sequence[Sequence[Branch]], metric: Metric) -> Float[Tensor, "branch ..."]:
        """Return the metric of every branch, in order. A patched run costs only the rows and layers that it changes."""
        scores = []
        for pack in pack_branches(groups, self.pack_rows):
            plan = pack.plan(self.device)
            hooks = {layer: partial(_grow, plan, layer) for layer in range(len(self.blocks))}
            final = self._run(plan, hooks)
            for last_tokens in final[plan.ends.to(final.device)].split(LOGIT_ROWS):
                scores.append(metric.function(self._logits(last_tokens, metric.tokens)))
        return torch.cat(scores).cpu()

    def trace(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], losses: bool, changes: Changes
    ) -> Iterator[tuple[int, Trace]]:
        """Yield each prompt's index and trace, shortest first. `changes` apply to the tokens of the text."""
        # A row that is changed must belong to one prompt, so then only the rows before the text are shared.
        shareable = [(prompt.ids, prompt.start if changes else None) for prompt in prompts]
        for pack, paths in pack_prompts(shareable, self.pack_rows):
            plan = pack.plan(self.device)
            text_positions = {index: range(prompts[index].start, prompts[index].stop) for index in paths}
            text_tokens = self._locate(paths, text_positions)
            residuals, final = self._read(plan, sites, losses, changes, text_tokens)

            prompt_losses: Sequence[Tensor | None] = [None] * len(paths)
            if final is not None:
                text_rows, _, _ = text_tokens
                predicting_rows: list[int] = []
                for index, path in paths.items():
                    predicting_rows.extend(pack.rows[path[position]].parent for position in text_positions[index])
                text_lengths = [len(positions) for positions in text_positions.values()]
                prompt_losses = self._losses(final[predicting_rows], plan.tokens[text_rows]).split(text_lengths)

            for (index, path), token_losses in zip(paths.items(), prompt_losses, strict=True):
                rows = torch.tensor(path, device=self.device)
                yield index, Trace(_select_rows(residuals, rows), token_losses)

    def _locate(self, paths: Mapping[int, list[int]], positions: Mapping[int, range]) -> Int[Tensor, "3 token"]:
        """Return the row in the pack, the prompt's index and the position of each token at some positions.

        Both arguments are keyed by the index of the prompt.
        """
        tokens = []
        for index, path in paths.items():
            tokens.extend((path[position], index, position) for position in positions[index])
        return torch.tensor(tokens, dtype=torch.long, device=self.device).reshape(-1, 3).T

    def walk(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], kv_cache: KVCache | None = None
    ) -> Iterator[TextResiduals]:
        """Yield the activations of each prompt's text, in order.

        The prompts are packed a few at a time. Each pack starts from the keys and values that the last prompt of the
        one before it left, and holds only the tokens that come after those.
        """
        # The caller's cache needs every layer. One of our own needs only those below the last site.
        to_the_end = kv_cache is not None
        cache = KVCache() if kv_cache is None else kv_cache
        for group in runs_of_prompts(prompts, self.pack_rows):
            n_cached = min(_n_reusable_tokens(cache, prompt) for prompt in group)
            pack = Pack()
            memory: Memory = {}
            paths = [torch.tensor(pack.add_prompt(prompt.ids[n_cached:]), device=self.device) for prompt in group]
            residuals, _ = self._read(
                pack.plan(self.device), sites, to_the_end, {}, None, memory=memory, past=cache.first(n_cached)
            )

            # The memory now holds the past and then the whole pack, of which only the last prompt's rows are kept.
            if len(group) > 1:
                kept_slots = torch.cat([torch.arange(n_cached, device=self.device), n_cached + paths[-1]])
                _update_each(memory, partial(_select, dim=2, indices=kept_slots))
            cache.ids = group[-1].ids
            cache.memory = memory

            for prompt, path in zip(group, paths, strict=True):
                text_rows = path[prompt.start - n_cached : prompt.stop - n_cached]
                text_and_last = _select_rows(residuals, torch.cat([text_rows, path[-1:]]))
                yield TextResiduals(text=text_and_last[:, :-1], last=text_and_last[:, -1])

    def _read(
        self,
        plan: Plan,
        sites: Sequence[HookSite],
        to_the_end: bool,
        changes: Changes,
        changed_tokens: Int[Tensor, "3 token"] | None,
        memory: Memory | None = None,
        past: Memory | None = None,
    ) -> tuple[list[Activations], Activations | None]:
        """Run a pack of whole prompts, and record its residual stream. `memory` and `past` are as in `_run`.

        Args:
            plan: The pack.
            sites: Where to record. A site is recorded after it is changed.
            to_the_end: Whether to run every layer, or to stop at the last of the sites.
            changes: What to do to the changed tokens.
            changed_tokens: The tokens to change, as `_locate` gives them.

        Returns:
            Every row's residual stream at each site, and that after the final norm, or None if the pass stopped early.
        """
        layers = [residual_layer(site) for site in sites]
        change_at_layer = {residual_layer(site): change for site, change in changes.items()}
        recorded: dict[int, Activations] = {}

        def change_and_record(layer: int, residuals: Activations) -> Activations:
            if layer in change_at_layer and changed_tokens is not None:
                rows, prompt_indices, positions = changed_tokens.to(residuals.device)
                changed = change_at_layer[layer](residuals[rows], prompt_indices, positions)
                residuals = residuals.index_copy(0, rows, changed.to(residuals.dtype))
            recorded[layer] = residuals.to(self.device)
            if not to_the_end and layer == max(layers):
                raise StopForward
            return residuals

        hooks = {layer: partial(change_and_record, layer) for layer in {*layers, *change_at_layer}}
        final = None
        with suppress(StopForward):
            final = self._run(plan, hooks, memory, past)
        return [recorded[layer] for layer in layers], final

    def _losses(self, final: Activations, targets: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        """Return the negative log-probability that each row gives to its target token."""
        losses = []
        for final_chunk, target_chunk in zip(final.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True):
            logits = self._logits(final_chunk)
            losses.append(nn.functional.cross_entropy(logits, target_chunk.to(logits.device), reduction="none"))
        return torch.cat(losses)

    def prefill(self, ids: Ids, kv_cache: KVCache) -> None:
        """Make `kv_cache` hold these tokens. It keeps the prefix that it has, and gains the rest a pack at a time."""
        n_cached = shared_prefix(kv_cache.ids, ids)
        kv_cache.memory = kv_cache.first(n_cached)
        kv_cache.ids = ids[:n_cached]
        for start in range(n_cached, len(ids), self.pack_rows):
            prefix = ids[: start + self.pack_rows]
            prompt_without_text = Prompt(prefix, len(prefix), len(prefix))
            next(self.walk([prompt_without_text], [], kv_cache))

    def decoder(
        self,
        prompts: Sequence[Ids],
        steps: int,
        changes: Changes,
        first_edited: Sequence[int] = (),
        kv_cache: KVCache | None = None,
    ) -> Decoder:
        """Return a decoder whose cache holds all but the last token of each prompt.

        The cache is padded on the left, so that every row's keys and values end at the same slot, and a step writes
        one slot for the whole batch. `kv_cache` is used if all rows have one prompt, which is unchanged up to its last
        token.
        """
        n_prefilled = max(map(len, prompts)) - 1
        if not first_edited:
            first_edited = [len(ids) for ids in prompts]
        n_spare = min(steps, SPARE_SLOTS)
        n_slots = n_prefilled + n_spare

        if kv_cache is not None and len(set(prompts)) == 1 and 0 < n_prefilled <= min(first_edited):
            self.prefill(prompts[0][:-1], kv_cache)
            memory = dict(kv_cache.memory)
            _update_each(memory, lambda heads: _with_room(heads.expand(len(prompts), -1, -1, -1), n_spare))
        else:
            memory = self._prefill_batch([ids[:-1] for ids in prompts], n_prefilled, n_slots, changes, first_edited)

        padding = torch.tensor([n_prefilled + 1 - len(ids) for ids in prompts], device=self.device)
        free_slots = count(n_prefilled)
        live_rows = torch.arange(len(prompts), device=self.device)
        cached_weights = weight_cache()

        def step(
            newest: Int[Tensor, " row"], kept_rows: Int[Tensor, " row"] | None = None
        ) -> Float[Tensor, "row vocab"]:
            nonlocal n_slots, live_rows
            if kept_rows is not None:
                live_rows = live_rows[kept_rows.to(self.device)]
                _update_each(memory, partial(_select, dim=0, indices=kept_rows))

            slot = next(free_slots)
            if slot == n_slots:
                n_new_slots = max(SPARE_SLOTS, n_slots // GROWTH_DIVISOR)
                n_slots += n_new_slots
                _update_each(memory, partial(_with_room, n_slots=n_new_slots))

            # A slot of padding has a negative position, and an empty slot has one that is later than the query's.
            slots = torch.arange(n_slots, device=self.device)
            key_positions = (slots - padding[live_rows, None])[:, None]  # row × 1 × slot
            positions = key_positions[..., slot]  # row × 1
            visible = (key_positions >= 0) & (key_positions <= positions[..., None])
            distance = positions[..., None] - key_positions
            layout = AttentionContext(visible, distance, self.windows, memory, slot)

            hooks = {
                residual_layer(site): lambda residuals, change=change: change(residuals, live_rows, positions[:, 0])
                for site, change in changes.items()
            }
            with frozen_weights(cached_weights):
                final = self._forward(newest[:, None].to(self.device), positions, layout, hooks)
                return self._logits(final)

        return step

    def _prefill_batch(
        self, prompts: Sequence[Ids], end: int, n_slots: int, changes: Changes, first_edited: Sequence[int]
    ) -> Memory:
        """Return a cache of `n_slots` slots for each prompt, in which the prompt's keys and values stop at slot `end`.

        The prompts are run as packs, in which they share their tokens up to the first that is changed, at the position
        in `first_edited`. Equal prompts that have no change are computed once.
        """
        stand_ins = _stand_ins(prompts, first_edited)
        distinct = list(dict.fromkeys(stand_ins))
        shareable: list[tuple[Ids, int]] = []
        for index in distinct:
            # An empty prompt needs a row too, though nothing attends to it.
            ids = prompts[index] if prompts[index] else (0,)
            shareable.append((ids, first_edited[index]))

        memory: Memory = {}
        for pack, distinct_paths in pack_prompts(shareable, self.pack_rows):
            pack_memory: Memory = {}
            paths = {distinct[place]: path for place, path in distinct_paths.items()}
            changed_positions = {index: range(first_edited[index], len(prompts[index])) for index in paths}
            changed_tokens = self._locate(paths, changed_positions)
            self._read(pack.plan(self.device), [], True, changes, changed_tokens, memory=pack_memory)

            # Copy the keys and values along each prompt's path from the pack to that prompt's place in the batch.
            indices = [index for index, stand_in in enumerate(stand_ins) if stand_in in paths]
            padded_paths = [_left_padded(paths[stand_ins[index]], end) for index in indices]
            rows = torch.tensor(padded_paths, dtype=torch.long)  # prompt × slot
            for layer, (keys, values) in pack_memory.items():
                if layer not in memory:
                    memory[layer] = _zero_cache(keys, len(prompts), n_slots), _zero_cache(values, len(prompts), n_slots)
                for cache, heads in zip(memory[layer], (keys, values), strict=True):
                    cache[indices, :, :end] = heads[0][:, rows.to(heads.device)].transpose(0, 1)
        return memory


def _sliding_windows(config: Any) -> list[int | None]:
    """Return the width of each layer's sliding window, or None where it has none, from a transformers config."""
    n_layers = config.num_hidden_layers
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        layer_types = ["sliding_attention"] * n_layers

    other_types = set(layer_types) - {"full_attention", "sliding_attention"}
    if other_types:
        raise attention.Unsupported(
            f"some of its layers use {min(other_types).replace('_', ' ')}, which packs would mix up"
        )
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]


def _n_reusable_tokens(cache: KVCache, prompt: Prompt) -> int:
    """Return how many of a prompt's first tokens can come from the cache. Its text and its last token must be run."""
    return min(shared_prefix(cache.ids, prompt.ids), prompt.start, len(prompt.ids) - 1)


def _stand_ins(prompts: Sequence[Ids], first_edited: Sequence[int]) -> list[int]:
    """Return, for each prompt, the index of the prompt that is computed in its place.

    A prompt that is changed stands for itself. Of equal prompts that are not changed, the first stands for them all.
    """
    first_unchanged: dict[Ids, int] = {}
    stand_ins = []
    for index, ids in enumerate(prompts):
        is_changed = first_edited[index] < len(ids)
        if is_changed:
            stand_ins.append(index)
        else:
            stand_ins.append(first_unchanged.setdefault(ids, index))
    return stand_ins


def _left_padded(path: list[int], length: int) -> list[int]:
    """Return the last `length` rows of a path, with row 0 as padding before them if there are too few."""
    if length == 0:
        return []
    padded = [0] * length + path
    return padded[-length:]


def _select_rows(residuals: Sequence[Activations], rows: Int[Tensor, " token"]) -> Float[Tensor, "layer token d_model"]:
    """Return some rows of each layer's residual stream, copied straight into one tensor."""
    if not residuals:
        return torch.empty(0, len(rows), 0, device=rows.device)
    d_model = residuals[0].shape[1]
    selected = residuals[0].new_empty(len(residuals), len(rows), d_model)
    for at_layer, selected_at_layer in zip(residuals, selected, strict=True):
        torch.index_select(at_layer, 0, rows, out=selected_at_layer)
    return selected


def _update_each(memory: Memory, update: Callable[[Heads], Heads]) -> None:
    """Update the keys and the values in place and a layer at a time, so that there are never two of the whole cache."""
    for layer, (keys, values) in memory.items():
        memory[layer] = update(keys), update(values)


def _select(heads: Heads, dim: int, indices: Int[Tensor, " index"]) -> Heads:
    return heads.index_select(dim, indices.to(heads.device))


def _with_room(heads: Heads, n_slots: int) -> Heads:
    """Return keys or values with `n_slots` empty slots after them."""
    return nn.functional.pad(heads, (0, 0, 0, n_slots)).contiguous()


def _zero_cache(like: Heads, batch_size: int, n_slots: int) -> Heads:
    _, n_heads, _, d_head = like.shape
    return like.new_zeros(batch_size, n_heads, n_slots, d_head)


def _before_block(
    layer: int, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Apply the hook that this call's `AttentionContext` has for this layer, if any, to the input of a block.

    The hook may change the number of rows, so the rotary embeddings are cut to the rows that it returns.
    """
    hook = kwargs["layout"].hooks.get(layer)
    if hook is None:
        return None
    if any(isinstance(arg, Tensor) and arg.is_floating_point() and arg.ndim == 3 for arg in args[1:]):
        raise attention.Unsupported("its blocks take inputs for each token beside the residual stream")

    residuals = args[0]
    batch_size = len(residuals)
    residuals = hook(residuals.flatten(0, 1)).unflatten(0, (batch_size, -1))
    if kwargs.get("position_embeddings") is not None:
        n_rows = residuals.shape[1]
        embeddings = tuple(part[:, :n_rows] for part in kwargs["position_embeddings"])
        kwargs = {**kwargs, "position_embeddings": embeddings}
    return (residuals, *args[1:]), kwargs


def _grow(plan: Plan, layer: int, h: Activations) -> Activations:
    """Return the residual stream `h` of the rows that were born before this layer, followed by those born at it.

    A new row is a copy of its source row, plus its push. The embedding gives a row for every token of the pack, so at
    layer 0 this also drops the copies that are not born yet.
    """
    n_before = bisect_right(plan.born, layer - 1)
    n_after = bisect_right(plan.born, layer)
    newborn = h[plan.sources[n_before:n_after].to(h.device)]
    if plan.pushes is not None:
        pushes = plan.pushes[n_before:n_after].to(h.device)
        newborn = (newborn.float() + pushes).to(h.dtype)
    return torch.cat([h[:n_before], newborn])

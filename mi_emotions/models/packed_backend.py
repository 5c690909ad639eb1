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
from itertools import accumulate, count
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mi_emotions.models import attention, hardware
from mi_emotions.models.attention import AttentionContext
from mi_emotions.models.backend import (
    Activations,
    Branch,
    Changes,
    Decoder,
    Metric,
    StopForward,
    TextResiduals,
    Trace,
    Walk,
)
from mi_emotions.models.chat import Ids, Prompt, shared_prefix
from mi_emotions.models.frozen_weights import frozen_weights, weight_cache
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.kv_cache import KVCache, Memory, select, update_each, with_room, zero_cache
from mi_emotions.models.packing import (
    PACK_ROWS,
    ROOT,
    Pack,
    Plan,
    pack_branches,
    pack_prompts,
    residual_layer,
)
from mi_emotions.models.prompt_trees import Fork, PromptTree, Stretch, packs_of_stretches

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
        # Only the end of the past needs a mask: the rest is seen by every row, or else is beyond the sliding window.
        n_near = min(n_past, max(filter(None, self.windows), default=0)) if n_past > len(positions) else n_past
        n_far = n_past - n_near
        visible = nn.functional.pad(plan.visible, (n_near, 0), value=True)

        distance = None
        if any(self.windows):
            key_positions = torch.cat([torch.arange(n_far, n_past, device=self.device), positions])
            distance = (positions.int()[:, None] - key_positions.int())[None]

        layout = AttentionContext(visible[None], distance, self.windows, memory, past=past, n_far=n_far)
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

    def walk(self, trees: Sequence[PromptTree], sites: Sequence[HookSite], kv_cache: KVCache | None = None) -> Walk:
        """Yield the activations of each fork's text.

        A trunk is computed once, a stretch at a time, with the forks that leave it there hung on it in the same pack.
        Only the trunk's keys and values are kept, and of its activations only those that a later fork reads.
        """
        if not trees:
            return
        # The caller's cache needs every layer. One of our own needs only those below the last site.
        to_the_end = kv_cache is not None
        cache = KVCache() if kv_cache is None else kv_cache
        needed = (fork.first_needed for fork in trees[0].forks)
        cache.cut(min([shared_prefix(cache.ids, trees[0].trunk.ids), *needed]))
        first_forks = [0, *accumulate(len(tree.forks) for tree in trees)]

        held: Tensor | None = None  # the trunk's activations up to the end of the last stretch: site × token × d_model
        for stretches in packs_of_stretches(trees, len(cache.ids), self.pack_rows):
            pack = Pack()
            paths = [_add_stretch(pack, trees[stretch.tree], stretch) for stretch in stretches]
            cache.cut(stretches[0].start)
            memory: Memory = {}
            residuals, _ = self._read(pack.plan(self.device), sites, to_the_end, {}, None, memory, cache.memory)

            # The memory now holds the past and then the whole pack, of which only the last trunk is kept.
            last = stretches[-1]
            last_trunk_rows, _ = paths[-1]
            kept_slots = torch.cat([torch.arange(last.start), last.start + torch.tensor(last_trunk_rows).long()])
            cache.ids = trees[last.tree].trunk.ids[: last.stop]
            cache.memory = memory
            update_each(memory, partial(select, dim=2, indices=kept_slots))

            for stretch, (trunk_rows, tails_rows) in zip(stretches, paths, strict=True):
                on_trunk = _select_rows(residuals, torch.tensor(trunk_rows, dtype=torch.long, device=self.device))
                held = on_trunk if held is None or stretch.start == 0 else torch.cat([held, on_trunk], dim=1)
                held_from = stretch.stop - held.shape[1]
                for index, tail_rows in zip(stretch.forks, tails_rows, strict=True):
                    on_tail = _select_rows(residuals, torch.tensor(tail_rows, dtype=torch.long, device=self.device))
                    fork = trees[stretch.tree].forks[index]
                    yield first_forks[stretch.tree] + index, _text_of(fork, held, held_from, on_tail)
                held = held[:, max(stretch.first_needed_later - held_from, 0) :]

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
            list(self.walk([PromptTree(Prompt(prompts[0][:-1], 0, 0))], [], kv_cache))
            memory = dict(kv_cache.memory)
            update_each(memory, lambda heads: with_room(heads.expand(len(prompts), -1, -1, -1), n_spare))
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
                update_each(memory, partial(select, dim=0, indices=kept_rows))

            slot = next(free_slots)
            if slot == n_slots:
                n_new_slots = max(SPARE_SLOTS, n_slots // GROWTH_DIVISOR)
                n_slots += n_new_slots
                update_each(memory, partial(with_room, n_slots=n_new_slots))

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
                    memory[layer] = zero_cache(keys, len(prompts), n_slots), zero_cache(values, len(prompts), n_slots)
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


def _add_stretch(pack: Pack, tree: PromptTree, stretch: Stretch) -> tuple[list[int], list[list[int]]]:
    """Add a stretch to a pack, and return the rows of its trunk and those of each fork's tail."""
    trunk_rows = pack.add_prompt(tree.trunk.ids[stretch.start : stretch.stop])
    tails_rows = []
    for index in stretch.forks:
        fork = tree.forks[index]
        n_on_stretch = fork.n_shared - stretch.start
        tails_rows.append(pack.add_prompt(fork.tail, after=trunk_rows[n_on_stretch - 1] if n_on_stretch else ROOT))
    return trunk_rows, tails_rows


def _text_of(
    fork: Fork,
    on_trunk: Float[Tensor, "site token d_model"],
    trunk_from: int,
    on_tail: Float[Tensor, "site tail d_model"],
) -> TextResiduals:
    """Return a fork's activations, from those of its tail and those of its trunk from the position `trunk_from` on."""
    first = fork.first_needed
    from_first = torch.cat([on_trunk[:, first - trunk_from : fork.n_shared - trunk_from], on_tail], dim=1)
    return TextResiduals(text=from_first[:, fork.text.start - first : fork.text.stop - first], last=from_first[:, -1])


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

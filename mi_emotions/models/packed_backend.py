"""Run packs, and decode with a cache, on a transformers model that shares the TransformerLens model's weights.

A bridge cannot do this itself: it forces eager attention, and its hooks cannot change the sequence's length.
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

LOGIT_ROWS = 256
"""Logits over the whole vocabulary are computed for this many rows at a time."""
SPARE_SLOTS = 16
"""Decoding attends to the whole of its keys and values, since a part would be copied. They grow by this much."""


class PackedBackend:
    def __init__(self, network: Any) -> None:
        """Takes `network` over: pass a copy."""
        config = network.config
        depth = config.num_hidden_layers
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * depth
        if others := set(kinds) - {"full_attention", "sliding_attention"}:
            raise attention.Unsupported(
                f"some of its layers use {min(others).replace('_', ' ')}, which packs would mix up"
            )
        self.windows = [window if kind == "sliding_attention" else None for kind in kinds]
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
        tokens: Tensor,
        positions: Tensor,
        layout: AttentionContext,
        hooks: Mapping[int, Callable[[Activations], Activations]],
    ) -> Activations:
        """The final, normalised rows. A hook may return more or fewer rows of a pack than it was given."""

        output = self.backbone(
            input_ids=tokens, position_ids=positions, use_cache=False, layout=replace(layout, hooks=hooks)
        )
        return output.last_hidden_state.flatten(0, 1)

    def _run(
        self,
        plan: Plan,
        hooks: Mapping[int, Callable[[Activations], Activations]],
        memory: Memory | None = None,
        past: Memory | None = None,
    ) -> Activations:
        """Every row of the pack comes after, and sees, all of the `past`."""
        before = torch.arange(max((keys.shape[2] for keys, _ in (past or {}).values()), default=0), device=self.device)
        positions, visible = plan.positions + len(before), nn.functional.pad(plan.visible, (len(before), 0), value=True)
        distance = (
            (positions.int()[:, None] - torch.cat([before, positions]).int())[None] if any(self.windows) else None
        )
        layout = AttentionContext(visible[None], distance, self.windows, memory, past=past or {})
        return self._forward(plan.tokens[None], positions[None], layout, hooks)

    @torch.no_grad()
    def _logits(self, rows: Activations, tokens: Sequence[int] | None = None) -> Float[Tensor, "row column"]:
        if tokens is None or not hardware.is_plain_linear(self.head):
            logits = self.head(rows).float()[:, slice(None) if tokens is None else list(tokens)]
        else:
            weight, bias = self.head.weight[list(tokens)].float(), self.head.bias
            logits = rows.to(weight) @ weight.T + (0 if bias is None else bias[list(tokens)])
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    @frozen_weights()
    def score(self, groups: Sequence[Sequence[Branch]], metric: Metric) -> Float[Tensor, "branch ..."]:
        scores = []
        for pack in pack_branches(groups, self.pack_rows):
            plan = pack.plan(self.device)
            final = self._run(plan, {layer: partial(_grow, plan, layer) for layer in range(len(self.blocks))})
            for rows in final[plan.ends.to(final.device)].split(LOGIT_ROWS):
                scores.append(metric.function(self._logits(rows, metric.tokens)))
        return torch.cat(scores).cpu()

    def trace(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], losses: bool, changes: Changes
    ) -> Iterator[tuple[int, Trace]]:
        shared = [(prompt.ids, prompt.start if changes else None) for prompt in prompts]
        for pack, paths in pack_prompts(shared, self.pack_rows):
            plan = pack.plan(self.device)
            texts = {index: range(prompts[index].start, prompts[index].stop) for index in paths}
            changed = self._cells(paths, texts)
            seen, final = self._read(plan, sites, losses, changes, changed)
            by_prompt: Sequence[Tensor | None] = [None] * len(paths)
            if final is not None:
                parents = [pack.rows[paths[index][at]].parent for index in paths for at in texts[index]]
                by_prompt = self._losses(final[parents], plan.tokens[changed[0]]).split([*map(len, texts.values())])
            for (index, path), loss in zip(paths.items(), by_prompt, strict=True):
                yield index, Trace(_rows(seen, torch.tensor(path, device=self.device)), loss)

    def _cells(self, paths: Mapping[int, list[int]], spans: Mapping[int, range]) -> Int[Tensor, "3 token"]:
        """The rows of these spans, each with its prompt's index and its position."""
        cells = [(paths[index][at], index, at) for index in paths for at in spans[index]]
        return torch.tensor(cells, dtype=torch.long, device=self.device).reshape(-1, 3).T

    def walk(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], kv_cache: KVCache | None = None
    ) -> Iterator[TextResiduals]:
        """Each pack starts from the keys and values that the last prompt of the one before it left."""
        held = kv_cache or KVCache()
        for group in runs_of_prompts(prompts, self.pack_rows):
            known = min(min(shared_prefix(held.ids, p.ids), p.start, len(p.ids) - 1) for p in group)
            pack, memory = Pack(), Memory()
            paths = [torch.tensor(pack.add_prompt(prompt.ids[known:]), device=self.device) for prompt in group]
            seen, _ = self._read(pack.plan(self.device), sites, bool(kv_cache), {}, None, memory, held.first(known))
            last = torch.cat([torch.arange(known, device=self.device), known + paths[-1]])
            if len(group) > 1:
                _changed(memory, lambda heads, last=last: heads.index_select(2, last.to(heads.device)))
            held.ids, held.memory = group[-1].ids, memory
            for prompt, path in zip(group, paths, strict=True):
                read = _rows(seen, torch.cat([path[prompt.start - known : prompt.stop - known], path[-1:]]))
                yield TextResiduals(read[:, :-1], read[:, -1])

    def _read(
        self,
        plan: Plan,
        sites: Sequence[HookSite],
        to_the_end: bool,
        changes: Changes,
        changed: Int[Tensor, "3 token"] | None,
        *memories: Memory,
    ) -> tuple[list[Activations], Activations | None]:
        layers = [residual_layer(site) for site in sites]
        by_layer = {residual_layer(site): change for site, change in changes.items()}
        seen: dict[int, Activations] = {}

        def visit(layer: int, h: Activations) -> Activations:
            if layer in by_layer and changed is not None:
                rows, owners, positions = changed.to(h.device)
                h = h.index_copy(0, rows, by_layer[layer](h[rows], owners, positions).to(h.dtype))
            seen[layer] = h.to(self.device)
            if not to_the_end and layer == max(layers):
                raise StopForward
            return h

        final = None
        with suppress(StopForward):
            final = self._run(plan, {layer: partial(visit, layer) for layer in {*layers, *by_layer}}, *memories)
        return [seen[layer] for layer in layers], final

    def _losses(self, rows: Activations, targets: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        losses = []
        for part, wanted in zip(rows.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True):
            logits = self._logits(part)
            losses.append(nn.functional.cross_entropy(logits, wanted.to(logits.device), reduction="none"))
        return torch.cat(losses)

    def prefill(self, ids: Ids, kv_cache: KVCache) -> None:
        known = shared_prefix(kv_cache.ids, ids)
        kv_cache.ids, kv_cache.memory = ids[:known], kv_cache.first(known)
        for stop in range(known + self.pack_rows, len(ids) + self.pack_rows, self.pack_rows):
            next(self.walk([Prompt(part := ids[:stop], len(part), len(part))], [], kv_cache))

    def decoder(
        self,
        prompts: Sequence[Ids],
        steps: int,
        changes: Changes,
        firsts: Sequence[int] = (),
        kv_cache: KVCache | None = None,
    ) -> Decoder:
        """Each row's keys and values end at the same slot."""
        known = max(map(len, prompts)) - 1
        firsts, spare = firsts or [*map(len, prompts)], min(steps, SPARE_SLOTS)
        if kv_cache and len(set(prompts)) == 1 and 0 < known <= min(firsts):
            self.prefill(prompts[0][:-1], kv_cache)
            memory = _changed(
                dict(kv_cache.memory), lambda heads: _with_room(heads.expand(len(prompts), -1, -1, -1), spare)
            )
        else:
            memory = self._prefill_batch([ids[:-1] for ids in prompts], known, known + spare, changes, firsts)
        padding = torch.tensor([known + 1 - len(ids) for ids in prompts], device=self.device)
        slots, size, rows, weights = (
            count(known),
            known + spare,
            torch.arange(len(prompts), device=self.device),
            weight_cache(),
        )

        def step(
            newest: Int[Tensor, " row"], going_on: Int[Tensor, " row"] | None = None
        ) -> Float[Tensor, "row vocab"]:
            nonlocal size, rows
            if going_on is not None:
                rows = rows[going_on.to(self.device)]
                _changed(memory, lambda heads: heads.index_select(0, going_on.to(heads.device)))
            if (slot := next(slots)) == size:
                size += (more := max(SPARE_SLOTS, size // 32))
                _changed(memory, partial(_with_room, slots=more))
            past = (torch.arange(size, device=self.device) - padding[rows, None])[:, None]
            now = past[..., slot]
            layout = AttentionContext(
                (past >= 0) & (past <= now[..., None]), now[..., None] - past, self.windows, memory, slot
            )
            hooks = {
                residual_layer(site): lambda h, change=change: change(h, rows, now[:, 0])
                for site, change in changes.items()
            }
            with frozen_weights(weights):
                return self._logits(self._forward(newest[:, None].to(self.device), now, layout, hooks))

        return step

    def _prefill_batch(
        self, prompts: Sequence[Ids], end: int, slots: int, changes: Changes, firsts: Sequence[int]
    ) -> Memory:
        """Rows share their tokens up to the first that is changed, so equal prompts are computed once."""
        memory: Memory = {}
        owners: dict[object, int] = {}
        leader = [owners.setdefault(ids if firsts[row] >= len(ids) else row, row) for row, ids in enumerate(prompts)]
        distinct = list(owners.values())
        for pack, found in pack_prompts([(prompts[row] or (0,), firsts[row]) for row in distinct], self.pack_rows):
            computed, paths = Memory(), {distinct[index]: path for index, path in found.items()}
            changed = self._cells(paths, {row: range(firsts[row], len(prompts[row])) for row in paths})
            self._read(pack.plan(self.device), [], True, changes, changed, computed)
            rows = [row for row in range(len(prompts)) if leader[row] in paths]
            padded = [([0] * end + paths[leader[row]])[-end:] if end else [] for row in rows]
            index = torch.tensor(padded, dtype=torch.long)
            for layer, (key, value) in computed.items():
                if layer not in memory:
                    keys, values = (x.new_zeros(len(prompts), x.shape[1], slots, x.shape[3]) for x in (key, value))
                    memory[layer] = keys, values
                for buffer, new in zip(memory[layer], (key, value), strict=True):
                    buffer[rows, :, :end] = new[0][:, index.to(new.device)].transpose(0, 1)
        return memory


def _rows(layers: Sequence[Activations], rows: Int[Tensor, " token"]) -> Float[Tensor, "layer token d_model"]:
    if not layers:
        return torch.empty(0, len(rows), 0, device=rows.device)
    found = layers[0].new_empty(len(layers), len(rows), layers[0].shape[1])
    for h, into in zip(layers, found, strict=True):
        torch.index_select(h, 0, rows, out=into)
    return found


def _changed(memory: Memory, change: Callable[[Heads], Heads]) -> Memory:
    """In place and a layer at a time, so that there are never two of the whole."""
    for layer, (keys, values) in memory.items():
        memory[layer] = change(keys), change(values)
    return memory


def _with_room(heads: Heads, slots: int) -> Heads:
    return nn.functional.pad(heads, (0, 0, 0, slots)).contiguous()


def _before_block(layer: int, _block: nn.Module, args: Any, kwargs: Any) -> Any:
    if (hook := kwargs["layout"].hooks.get(layer)) is None:
        return None
    if any(isinstance(arg, Tensor) and arg.is_floating_point() and arg.ndim == 3 for arg in args[1:]):
        raise attention.Unsupported("its blocks take inputs for each token beside the residual stream")
    h = hook(args[0].flatten(0, 1)).unflatten(0, (len(args[0]), -1))
    if kwargs.get("position_embeddings") is not None:
        kwargs = {
            **kwargs,
            "position_embeddings": tuple(part[:, : h.shape[1]] for part in kwargs["position_embeddings"]),
        }
    return (h, *args[1:]), kwargs


def _grow(plan: Plan, layer: int, h: Activations) -> Activations:
    """Add the rows that are born at this layer."""
    old, new = bisect_right(plan.born, layer - 1), bisect_right(plan.born, layer)
    newborn = h[plan.sources[old:new].to(h.device)]
    if plan.pushes is not None:
        newborn = (newborn.float() + plan.pushes[old:new].to(h.device)).to(h.dtype)
    return torch.cat([h[:old], newborn])

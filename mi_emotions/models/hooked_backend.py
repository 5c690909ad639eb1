"""Plain hook loops on a TransformerLens model: slow, general, and the reference for the fast paths."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from threading import RLock
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mi_emotions.models.backend import (
    Branch,
    Change,
    Changes,
    Decoder,
    KVCache,
    Metric,
    StopForward,
    TextResiduals,
    Trace,
    removing,
)
from mi_emotions.models.chat import Ids, Prompt
from mi_emotions.models.hook_sites import HookSite

BATCH_TOKENS = 1024
_ONE_AT_A_TIME = RLock()
"""Hooks sit on the shared model, so a pass must have it to itself."""

Stream = Float[Tensor, "row token d_model"]
Hook = tuple[HookSite, Callable[[Stream], Stream | None]]


def batches_by_length(lengths: Sequence[int], budget: int = BATCH_TOKENS) -> Iterator[list[int]]:
    """Indices in batches of similar length, each of at most `budget` tokens once padded, or of one prompt."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class HookedBackend:
    def __init__(self, lens: Any, steering: Callable[[Ids], Changes] = lambda ids: {}) -> None:
        """`steering` gives the changes to each run that `score` makes."""
        self.lens = lens
        self.steering = steering
        self.points = lens.hook_dict
        self.device = next(lens.parameters()).device

    @torch.no_grad()
    def logits(self, prompts: Sequence[Ids], hooks: Sequence[Hook] = ()) -> Float[Tensor, "row token vocab"]:
        """Padding goes on the right, where it shifts no position, and the mask comes from the lengths."""
        longest = max(map(len, prompts))
        ids = torch.tensor([[*row, *[0] * (longest - len(row))] for row in prompts], device=self.device)
        mask = _between([(0, len(row)) for row in prompts], longest).long().to(self.device)
        with self._hooked(hooks):
            return self.lens(ids, attention_mask=mask)

    @contextmanager
    def _hooked(self, hooks: Sequence[Hook]) -> Iterator[None]:
        with (
            _ONE_AT_A_TIME,
            removing(
                self.points[site.hook_name].register_forward_hook(lambda _point, _inputs, h, hook=hook: hook(h))
                for site, hook in hooks
            ),
        ):
            yield

    def trace(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], losses: bool, changes: Changes
    ) -> Iterator[tuple[int, Trace]]:
        for indices in batches_by_length([len(prompt.ids) for prompt in prompts]):
            traces = self._trace([prompts[index] for index in indices], sites, losses, changes, indices)
            yield from zip(indices, traces, strict=True)

    def walk(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], kv_cache: KVCache | None = None
    ) -> Iterator[TextResiduals]:
        """Each prompt is run whole."""
        return (TextResiduals.of(prompt, next(self._trace([prompt], sites, False, {}))) for prompt in prompts)

    def _trace(
        self,
        batch: Sequence[Prompt],
        sites: Sequence[HookSite],
        losses: bool,
        changes: Changes,
        indices: Sequence[int] = (0,),
    ) -> Iterator[Trace]:
        seen: dict[HookSite, Stream] = {}
        logits = None

        def keep(site: HookSite, h: Stream) -> None:
            seen[site] = h.to(self.device)
            if len(seen) == len(set(sites)) and not losses:
                raise StopForward

        where = _between([(p.start, p.stop) for p in batch], max(len(p.ids) for p in batch))
        hooks = _hooks(changes, where, torch.arange(where.shape[1]), indices)
        with suppress(StopForward):
            logits = self.logits([p.ids for p in batch], hooks + [(at, partial(keep, at)) for at in sites])
        for row, p in enumerate(batch):
            loss = None
            if logits is not None:
                targets = torch.tensor(p.ids[p.start : p.stop], device=logits.device, dtype=torch.long)
                before = logits[row, p.start - 1 : p.stop - 1].float()
                loss = torch.nn.functional.cross_entropy(before, targets, reduction="none")
            residuals = [seen[site][row, : len(p.ids)] for site in sites]
            yield Trace(torch.stack(residuals) if residuals else torch.empty(0, len(p.ids), 0), loss)

    def score(self, groups: Sequence[Sequence[Branch]], metric: Metric) -> Float[Tensor, "branch ..."]:
        scores = []
        for group in groups:
            donors: dict[Ids, dict[HookSite, Stream]] = defaultdict(dict)
            for branch in group:
                if branch.donor and branch.site is not None:
                    donors[branch.donor][branch.site] = torch.empty(0)
            for donor, kept in donors.items():
                self._last_logits(donor, [(site, partial(kept.__setitem__, site)) for site in kept])
            for branch in group:
                hooks: list[Hook] = []
                if branch.site is not None:
                    given = donors[branch.donor][branch.site] if branch.donor else None
                    hooks = [(branch.site, partial(_patch, branch, given))]
                logits = self._last_logits(branch.ids, hooks)
                scores.append(metric(logits))
        return torch.cat(scores).cpu()

    def _last_logits(self, ids: Ids, hooks: list[Hook]) -> Float[Tensor, "1 vocab"]:
        steering = _hooks(self.steering(ids), _between([(0, len(ids))], len(ids)), torch.arange(len(ids)))
        return self.logits([ids], [*steering, *hooks])[:, -1].float()

    def prefill(self, ids: Ids, kv_cache: KVCache) -> None:
        """Some of these models' caches cannot be cut back, so every reply starts afresh."""

    def decoder(
        self,
        prompts: Sequence[Ids],
        steps: int,
        changes: Changes,
        firsts: Sequence[int] = (),
        kv_cache: KVCache | None = None,
    ) -> Decoder:
        """With the transformers model's own cache. Padding goes on the left, and positions come from the mask."""
        if not hasattr(self.lens, "original_model"):
            return self.uncached_decoder(prompts, steps, changes)
        longest = max(map(len, prompts))
        waiting = torch.tensor([[0] * (longest - len(ids)) + list(ids[:-1]) for ids in prompts], dtype=torch.long)
        mask = _between([(longest - len(ids), longest + steps) for ids in prompts], longest + steps)
        positions, cache, seen = (mask.cumsum(1) - 1).clamp(min=0), None, 0

        @torch.no_grad()
        def step(newest: Int[Tensor, " row"]) -> Float[Tensor, "row vocab"]:
            nonlocal cache, seen
            ids = torch.cat([waiting[:, seen:], newest[:, None].cpu()], dim=1)
            new, seen = slice(seen, seen + ids.shape[1]), seen + ids.shape[1]
            given = {"input_ids": ids, "attention_mask": mask[:, :seen].long(), "position_ids": positions[:, new]}
            with self._hooked(_hooks(changes, mask[:, new], positions[:, new])):
                output = self.lens.original_model(
                    **{name: x.to(self.device) for name, x in given.items()},
                    past_key_values=cache,
                    use_cache=True,
                    logits_to_keep=1,
                )
            cache = output.past_key_values
            return output.logits[:, -1].float()

        return _keeping_every_row(step, len(prompts))

    def uncached_decoder(self, prompts: Sequence[Ids], steps: int, changes: Changes) -> Decoder:
        """Every step runs the whole text again."""
        texts = [list(ids[:-1]) for ids in prompts]

        def step(newest: Int[Tensor, " row"]) -> Float[Tensor, "row vocab"]:
            for text, token in zip(texts, newest.tolist(), strict=True):
                text.append(token)
            where = _between([(0, len(text)) for text in texts], max(map(len, texts)))
            logits = self.logits([tuple(text) for text in texts], _hooks(changes, where, torch.arange(where.shape[1])))
            return logits[torch.arange(len(texts)), [len(text) - 1 for text in texts]].float()

        return _keeping_every_row(step, len(prompts))


def _keeping_every_row(step: Callable[[Tensor], Tensor], count: int) -> Decoder:
    """Not every model's cache can drop a row, so those that have ended run on unread."""
    rows = torch.arange(count)

    def decode(newest: Int[Tensor, " row"], going_on: Int[Tensor, " row"] | None = None) -> Float[Tensor, "row vocab"]:
        nonlocal rows
        rows = rows if going_on is None else rows[going_on.cpu()]
        return step(torch.zeros(count, dtype=torch.long).index_copy(0, rows, newest.cpu()))[rows]

    return decode


def _between(spans: Sequence[tuple[int, int]], length: int) -> Bool[Tensor, "row token"]:
    starts, stops = torch.tensor(spans).T[..., None]
    return (starts <= torch.arange(length)) & (torch.arange(length) < stops)


def _hooks(
    changes: Changes,
    where: Bool[Tensor, "row token"],
    positions: Int[Tensor, "*row token"],
    indices: Sequence[int] = (),
) -> list[Hook]:
    """`indices` are those of the rows' prompts, if they are not the rows' own."""
    owners = torch.tensor(indices or range(len(where)))[:, None]

    def changed(change: Change, h: Stream) -> Stream:
        h, kept = h.clone(), where[:, -h.shape[1] :]  # some models run only the last token through their late layers
        cells = (x.expand_as(where)[:, -h.shape[1] :][kept] for x in (owners, positions))
        h[kept] = change(h[kept], *cells).to(h.dtype)
        return h

    return [(site, partial(changed, change)) for site, change in changes.items()]


def _patch(branch: Branch, given: Stream | None, h: Stream) -> Stream:
    h = h.clone()
    if given is not None:
        start = branch.start + given.shape[1] - h.shape[1]
        h[:, branch.start : branch.start + branch.count] = given[:, start : start + branch.count]
    if branch.push is not None:
        h[:, -1] = h[:, -1].float() + branch.push.to(h.device)
    return h

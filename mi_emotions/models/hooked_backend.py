"""Plain hook loops on a TransformerLens model: slow, general, and the reference for the packed backend."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from threading import RLock
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from mi_emotions.models.backend import (
    Branch,
    Change,
    Changes,
    Decoder,
    Metric,
    StopForward,
    Trace,
    Walk,
    removing,
    walk_by_tracing,
)
from mi_emotions.models.chat import Ids, Prompt
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.kv_cache import KVCache
from mi_emotions.models.prompt_trees import PromptTree

BATCH_TOKENS = 1024
"""The most tokens in a batch, padding included, unless another budget is given."""
PADDING_ID = 0
"""Padding is masked, so any token will do."""
_ONE_AT_A_TIME = RLock()
"""Hooks sit on the shared model, so a pass must have it to itself."""
IS_OWN_PASS: ContextVar[bool] = ContextVar("is_own_pass", default=False)
"""Whether the model is being run by this backend, which brings its own edits, and not called by a user."""

Stream = Float[Tensor, "row token d_model"]
"""The activations of a padded batch at one site."""
Hook = tuple[HookSite, Callable[[Stream], Stream | None]]
"""A site, and a function that returns new activations for it, or None to leave them as they are."""


def batches_by_length(lengths: Sequence[int], budget: int = BATCH_TOKENS) -> Iterator[list[int]]:
    """Yield the indices of prompts in batches of similar length, shortest first.

    A batch has at most `budget` tokens once it is padded, unless it is a single prompt.
    """
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        n_tokens_with_next = (len(batch) + 1) * lengths[index]
        if batch and n_tokens_with_next > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class HookedBackend:
    """The `Backend` that works on any TransformerLens model, with padded batches and a pass for each patched run."""

    def __init__(self, lens: Any, steering: Callable[[Ids], Changes] = lambda ids: {}) -> None:
        """Take a `TransformerBridge` or a `HookedTransformer`. `steering` gives the changes to each run of `score`."""
        self.lens = lens
        self.steering = steering
        self.points = lens.hook_dict
        self.device = next(lens.parameters()).device

    @torch.no_grad()
    def logits(self, prompts: Sequence[Ids], hooks: Sequence[Hook] = ()) -> Float[Tensor, "row token vocab"]:
        """Run the prompts as one batch with these hooks, and return the logits at every position.

        Padding goes on the right, where it shifts no position, and the mask comes from the lengths.
        """
        longest = max(map(len, prompts))
        padded = [list(ids) + [PADDING_ID] * (longest - len(ids)) for ids in prompts]
        tokens = torch.tensor(padded, device=self.device)
        attention_mask = _span_mask([(0, len(ids)) for ids in prompts], longest).long().to(self.device)
        with self._hooked(hooks):
            return self.lens(tokens, attention_mask=attention_mask)

    @contextmanager
    def _hooked(self, hooks: Sequence[Hook]) -> Iterator[None]:
        """Keep other threads off the model inside the block, and put these hooks on it."""
        token = IS_OWN_PASS.set(True)
        try:
            with _ONE_AT_A_TIME, removing(self._register(hook) for hook in hooks):
                yield
        finally:
            IS_OWN_PASS.reset(token)

    def _register(self, hook: Hook) -> RemovableHandle:
        site, function = hook
        hook_point = self.points[site.hook_name]
        return hook_point.register_forward_hook(lambda _point, _inputs, activations: function(activations))

    def trace(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], losses: bool, changes: Changes
    ) -> Iterator[tuple[int, Trace]]:
        """Yield each prompt's index and trace, shortest first. `changes` apply to the tokens of the text."""
        for indices in batches_by_length([len(prompt.ids) for prompt in prompts]):
            batch = [prompts[index] for index in indices]
            traces = self._trace_batch(batch, sites, losses, changes, indices)
            yield from zip(indices, traces, strict=True)

    def walk(self, trees: Sequence[PromptTree], sites: Sequence[HookSite], kv_cache: KVCache | None = None) -> Walk:
        """Yield the activations of each fork's text. No cache is used, since not every model's can be cut back."""
        return walk_by_tracing(trees, lambda prompt: next(self._trace_batch([prompt], sites, losses=False, changes={})))

    def _trace_batch(
        self,
        batch: Sequence[Prompt],
        sites: Sequence[HookSite],
        losses: bool,
        changes: Changes,
        prompt_indices: Sequence[int] = (0,),
    ) -> Iterator[Trace]:
        """Run one batch, and yield each prompt's trace. Without `losses`, the pass stops once every site is read."""
        recorded: dict[HookSite, Stream] = {}

        def record(site: HookSite, activations: Stream) -> None:
            recorded[site] = activations.to(self.device)
            if len(recorded) == len(set(sites)) and not losses:
                raise StopForward

        longest = max(len(prompt.ids) for prompt in batch)
        is_text = _span_mask([(prompt.start, prompt.stop) for prompt in batch], longest)
        hooks = change_hooks(changes, is_text, torch.arange(longest), prompt_indices)
        hooks += [(site, partial(record, site)) for site in sites]
        logits = None
        with suppress(StopForward):
            logits = self.logits([prompt.ids for prompt in batch], hooks)

        for row, prompt in enumerate(batch):
            token_losses = None if logits is None else _text_losses(logits[row], prompt)
            residuals = [recorded[site][row, : len(prompt.ids)] for site in sites]
            if residuals:
                yield Trace(torch.stack(residuals), token_losses)
            else:
                yield Trace(torch.empty(0, len(prompt.ids), 0), token_losses)

    def score(self, groups: Sequence[Sequence[Branch]], metric: Metric) -> Float[Tensor, "branch ..."]:
        """Return the metric of every branch, in order, with a forward pass for each."""
        scores = []
        for group in groups:
            scores.extend(self._score_group(group, metric))
        return torch.cat(scores).cpu()

    def _score_group(self, group: Sequence[Branch], metric: Metric) -> list[Float[Tensor, "1 ..."]]:
        donors = self._run_donors(group)
        scores = []
        for branch in group:
            hooks: list[Hook] = []
            if branch.site is not None:
                donor_activations = donors[branch.donor][branch.site] if branch.donor else None
                hooks.append((branch.site, partial(_patch, branch, donor_activations)))
            scores.append(metric(self._last_logits(branch.ids, hooks)))
        return scores

    def _run_donors(self, group: Sequence[Branch]) -> dict[Ids, dict[HookSite, Stream]]:
        """Run each of a group's donor prompts once, and return its activations at the sites where it is used."""
        donors: dict[Ids, dict[HookSite, Stream]] = defaultdict(dict)
        for branch in group:
            if branch.donor and branch.site is not None:
                donors[branch.donor][branch.site] = torch.empty(0)  # a placeholder, until the donor is run

        def record(donor: Ids, site: HookSite, activations: Stream) -> None:
            donors[donor][site] = activations

        for donor, sites in donors.items():
            self._last_logits(donor, [(site, partial(record, donor, site)) for site in sites])
        return donors

    def _last_logits(self, ids: Ids, hooks: list[Hook]) -> Float[Tensor, "1 vocab"]:
        """Return the logits after one prompt, which is run with its steering and then with these hooks."""
        changes = self.steering(ids)
        every_token = _span_mask([(0, len(ids))], len(ids))
        steering_hooks = change_hooks(changes, every_token, torch.arange(len(ids)))
        return self.logits([ids], [*steering_hooks, *hooks])[:, -1].float()

    def decoder(
        self,
        prompts: Sequence[Ids],
        steps: int,
        changes: Changes,
        first_edited: Sequence[int] = (),
        kv_cache: KVCache | None = None,
    ) -> Decoder:
        """Return a decoder that uses the transformers model's own cache, or none if there is no such model.

        Padding goes on the left, and positions come from the mask. The first step runs the whole of the prompts.
        """
        if not hasattr(self.lens, "original_model"):
            return self.uncached_decoder(prompts, steps, changes)

        longest = max(map(len, prompts))
        n_columns = longest + steps
        padded = [[PADDING_ID] * (longest - len(ids)) + list(ids[:-1]) for ids in prompts]
        all_but_last = torch.tensor(padded, dtype=torch.long)
        is_token = _span_mask([(longest - len(ids), n_columns) for ids in prompts], n_columns)
        positions = (is_token.cumsum(1) - 1).clamp(min=0)
        cache = None
        n_seen = 0

        @torch.no_grad()
        def step(newest: Int[Tensor, " row"]) -> Float[Tensor, "row vocab"]:
            nonlocal cache, n_seen
            unseen = all_but_last[:, n_seen:]  # empty after the first step
            tokens = torch.cat([unseen, newest[:, None].cpu()], dim=1)
            new_columns = slice(n_seen, n_seen + tokens.shape[1])
            n_seen = new_columns.stop

            with self._hooked(change_hooks(changes, is_token[:, new_columns], positions[:, new_columns])):
                output = self.lens.original_model(
                    input_ids=tokens.to(self.device),
                    attention_mask=is_token[:, :n_seen].long().to(self.device),
                    position_ids=positions[:, new_columns].to(self.device),
                    past_key_values=cache,
                    use_cache=True,
                    logits_to_keep=1,
                )
            cache = output.past_key_values
            return output.logits[:, -1].float()

        return _keeping_every_row(step, len(prompts))

    def uncached_decoder(self, prompts: Sequence[Ids], steps: int, changes: Changes) -> Decoder:
        """Return a decoder that runs the whole text again at every step."""
        texts = [list(ids[:-1]) for ids in prompts]

        def step(newest: Int[Tensor, " row"]) -> Float[Tensor, "row vocab"]:
            for text, token in zip(texts, newest.tolist(), strict=True):
                text.append(token)
            longest = max(map(len, texts))
            is_token = _span_mask([(0, len(text)) for text in texts], longest)
            hooks = change_hooks(changes, is_token, torch.arange(longest))
            logits = self.logits([tuple(text) for text in texts], hooks)
            last_positions = [len(text) - 1 for text in texts]
            return logits[torch.arange(len(texts)), last_positions].float()

        return _keeping_every_row(step, len(prompts))


def _text_losses(logits: Float[Tensor, "token vocab"], prompt: Prompt) -> Float[Tensor, " text_token"]:
    """Return the negative log-probability of each token of a prompt's text, from the logits one position before it."""
    targets = torch.tensor(prompt.ids[prompt.start : prompt.stop], device=logits.device, dtype=torch.long)
    predictions = logits[prompt.start - 1 : prompt.stop - 1].float()
    return torch.nn.functional.cross_entropy(predictions, targets, reduction="none")


def _keeping_every_row(step: Callable[[Tensor], Tensor], n_rows: int) -> Decoder:
    """Make a `Decoder` from a `step` that always runs all `n_rows` rows.

    Not every model's cache can drop a row, so a row that has ended goes on with token 0, and its logits are ignored.
    """
    live_rows = torch.arange(n_rows)

    def decode(newest: Int[Tensor, " row"], kept_rows: Int[Tensor, " row"] | None = None) -> Float[Tensor, "row vocab"]:
        nonlocal live_rows
        if kept_rows is not None:
            live_rows = live_rows[kept_rows.cpu()]
        tokens = torch.zeros(n_rows, dtype=torch.long).index_copy(0, live_rows, newest.cpu())
        return step(tokens)[live_rows]

    return decode


def _span_mask(spans: Sequence[tuple[int, int]], length: int) -> Bool[Tensor, "row token"]:
    """Return a mask that is true in each row from the start of that row's span up to, and without, its stop."""
    starts, stops = torch.tensor(spans).T[..., None]
    columns = torch.arange(length)
    return (starts <= columns) & (columns < stops)


def change_hooks(
    changes: Changes,
    is_changed: Bool[Tensor, "row token"],
    positions: Int[Tensor, "*row token"],
    prompt_indices: Sequence[int] = (),
) -> list[Hook]:
    """Return hooks that apply `changes` to some tokens of a padded batch.

    Args:
        changes: The change to make at each site.
        is_changed: Whether each token is given to the changes.
        positions: Each token's position in its prompt.
        prompt_indices: The index of each row's prompt. The default is the index of the row.
    """
    if not prompt_indices:
        prompt_indices = range(len(is_changed))
    token_prompts = torch.tensor(prompt_indices)[:, None].expand_as(is_changed)
    token_positions = positions.expand_as(is_changed)

    def apply(change: Change, activations: Stream) -> Stream:
        present = slice(-activations.shape[1], None)  # some models run only the last token through their late layers
        selected = is_changed[:, present]
        selected_prompts = token_prompts[:, present][selected]
        selected_positions = token_positions[:, present][selected]

        activations = activations.clone()
        changed = change(activations[selected], selected_prompts, selected_positions)
        activations[selected] = changed.to(activations.dtype)
        return activations

    return [(site, partial(apply, change)) for site, change in changes.items()]


def _patch(branch: Branch, donor_activations: Stream | None, activations: Stream) -> Stream:
    """Return the activations at a branch's site, with the donor's patched in and the push added to the last token."""
    patched = activations.clone()
    if donor_activations is not None:
        donor_start = branch.start + donor_activations.shape[1] - patched.shape[1]  # they are aligned at their ends
        patch = donor_activations[:, donor_start : donor_start + branch.count]
        patched[:, branch.start : branch.start + branch.count] = patch
    if branch.push is not None:
        patched[:, -1] = patched[:, -1].float() + branch.push.to(patched.device)
    return patched

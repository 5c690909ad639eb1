"""What a researcher does with a model: cache, score, patch, steer and generate."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from math import isfinite
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, get_args
from uuid import uuid4

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions import progress
from mi_emotions.data.conversations import ConversationLike, is_conversation
from mi_emotions.errors import CheckError, InputError, blaming, expect
from mi_emotions.models import patching
from mi_emotions.models.backend import Backend, Branch, Changes, Metric, Trace, Walk, walk_by_tracing
from mi_emotions.models.chat import Ids, Prompt
from mi_emotions.models.direct_calls import steering_direct_calls
from mi_emotions.models.directions import Direction, DirectionLike, as_direction
from mi_emotions.models.edits import BatchEdits, Edit, require_reached
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.generation import (
    ReplyText,
    Request,
    Watched,
    decode_steps,
    generate_tokens,
    start,
    stream_tokens,
)
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.hooked_backend import HookedBackend
from mi_emotions.models.kv_cache import KVCache
from mi_emotions.models.network import Network
from mi_emotions.models.patching import Positions, Sweep
from mi_emotions.models.prompt_trees import PromptTree
from mi_emotions.models.steering_options import Unit, Way, Where, checked_where, require_way_and_unit
from mi_emotions.store import even_chunks

PromptsLike = str | ConversationLike | Iterable[str | ConversationLike | Prompt]
Score = Metric | Callable[[Float[Tensor, "row vocab"]], Float[Tensor, "row ..."]]

LEAK = "patching every position leaves {:.0%} of the gap, so information travels outside the residual stream"
REFERENCE_PROMPTS = (
    "Describe a street in a town.",
    "Write a few lines about someone's morning.",
    "Explain how bread is made.",
    "Tell a short story about a trip to a shop.",
)
"""The model's replies to these prompts are the ordinary text that steering and ablation are measured against."""
REFERENCE_REPLY_TOKENS = 32
_EDITS: ContextVar[Mapping["Model", tuple[Edit, ...]]] = ContextVar("edits", default=MappingProxyType({}))
"""The edits of the open `steer` and `ablate` blocks, for each model. Each thread and task has its own, and a request
takes them along when it is made."""


class Model(Network):
    """A language model and its tokenizer, as `load` returns it.

    Layer L always means `blocks.L.hook_resid_pre`, which is `hidden_states[L]`.

    Each text goes into a user's turn, after the `system` message if one is given. A conversation, which is a list
    of messages with a `role` and a `content`, goes wherever a text does. If its last message is the assistant's, that
    is the beginning of the reply.
    """

    _reference: tuple[Any, Tensor] | None = None
    """The state in which `reference_activations` were last computed, and those activations."""

    def identity_parts(self) -> list[Any]:
        """Return all that decides what the model computes now.

        Nothing says what a user's hook does. So while there is one, a part is random, and no work is reused.
        """
        hooks = uuid4().hex if self.is_hooked() else None
        return [self.key(), self.chat.digest, self.stops, self.edits, hooks]

    @property
    def edits(self) -> tuple[Edit, ...]:
        """The edits of the `steer` and `ablate` blocks that the caller is in."""
        return _EDITS.get().get(self, ())

    @property
    def is_altered(self) -> bool:
        """Whether steering or a user's hook is in force, so that results must not be stored or reused."""
        return bool(self.edits) or self.is_hooked()

    def precise(self) -> "Model":
        """Return a float32 twin of this model, or else the model itself.

        There is a twin if `load` chose a lower precision by itself, there is room, and nothing was changed.
        """
        if self.reload_in_float32 is None or self.is_altered:
            return self
        twin = self.reload_in_float32()
        return self if twin is None else twin

    def prompts(self, texts: PromptsLike, system: str | None = None) -> list[Prompt]:
        """Return the token ids of each text in the model's template, with the span of the text itself."""
        is_single = isinstance(texts, str) or is_conversation(texts)
        listed = expect([texts] if is_single else texts, Iterable, "prompts", "a text or a list of texts")
        prompts = []
        for index, text in enumerate(listed):
            with blaming(f"Conversation {index}") if is_conversation(text) else nullcontext():
                prompt = text if isinstance(text, Prompt) else self.chat.prompt(text, system)
            prompts.append(prompt)
        return prompts

    def _layers(self, layers: Iterable[int] | None) -> list[int]:
        """Return these layers once they are checked, or all layers for None."""
        if layers is None:
            layers = range(self.n_layers)
        expect(layers, Iterable, "layers", "a list of layers")
        return [self.require_layer(layer) for layer in layers]

    def _sites(self, layers: Iterable[int] | None) -> list[HookSite]:
        """Return the site of the residual stream at the input of each of these layers, or of all."""
        return [HookSite(layer) for layer in self._layers(layers)]

    def _scoring_backend(self, prompts: Sequence[Prompt] = ()) -> Backend:
        """Return the backend that scores branches. While the model is steered, it is a hooked one that has the edits.

        A branch has only token ids, so `prompts` tell the edits where the messages are among them.
        """
        backend = self.backend
        edits = self.edits
        if not edits:
            return backend
        prompt_by_ids = {prompt.ids: prompt for prompt in prompts}

        def steering(ids: Ids) -> Changes:
            prompt = prompt_by_ids.get(ids, Prompt(ids, 0, 0))
            return BatchEdits([edits], [prompt]).changes

        return HookedBackend(self.lens, steering)

    def trace(
        self, prompts: Sequence[Prompt], layers: Sequence[int], losses: bool = False, changes: Changes | None = None
    ) -> Iterator[tuple[int, Trace]]:
        """Yield each prompt's index and trace, in any order and one at a time, so that memory stays flat.

        Args:
            prompts: The prompts to run.
            layers: The layers at whose input the residual stream is recorded.
            losses: Whether to measure the loss on each token of the text. The model must not be steered.
            changes: What to do to the activations of the text's tokens. The model must not be steered.
        """
        if self.edits:
            if losses or changes:
                raise InputError("Losses are measured on the unsteered model: leave the steered block first.")
            steering = BatchEdits([self.edits] * len(prompts), prompts)
            # A backend changes only the tokens of the text, so let the text be all from the first edited position on.
            prompts = [
                Prompt(prompt.ids, start=min(first, len(prompt.ids)), stop=len(prompt.ids))
                for prompt, first in zip(prompts, steering.first_edited, strict=True)
            ]
            changes = steering.changes
        if changes is None:
            changes = {}
        return self.backend.trace(prompts, self._sites(layers), losses, changes)

    def walk(self, trees: Sequence[PromptTree], layers: Sequence[int], kv_cache: KVCache | None = None) -> Walk:
        """Yield the residual stream of each fork's text, with the fork's index among those of all the trees.

        A trunk is computed once for all of its forks, unless the model is steered or runs on the hooked backend.
        """
        if not self.edits:
            return self.backend.walk(trees, self._sites(layers), kv_cache)

        def trace_alone(prompt: Prompt) -> Trace:
            _, trace = next(self.trace([prompt], layers))
            return trace

        return walk_by_tracing(trees, trace_alone)

    @frozen_weights()
    def cache(
        self, prompts: PromptsLike, layers: Sequence[int] | None = None, system: str | None = None
    ) -> dict[int, list[Float[Tensor, "token d_model"]]]:
        """Return each prompt's residual stream at `layers`, or at all layers.

        The result has a list for each layer, with a tensor for each prompt: template included, unpadded and in float32.

        Example:
            >>> last_token = model.cache(["Hello."], layers=[13])[13][0][-1]
        """
        layers = self._layers(layers)
        tokenized = self.prompts(prompts, system)
        longest = max((len(prompt.ids) for prompt in tokenized), default=0)
        require_reached(self.edits, longest)

        residuals = {index: trace.residuals.float().cpu() for index, trace in self.trace(tokenized, layers)}
        in_order = [residuals[index] for index in range(len(residuals))]
        by_layer = {}
        for layer_index, layer in enumerate(layers):
            by_layer[layer] = [prompt_residuals[layer_index] for prompt_residuals in in_order]
        return by_layer

    @frozen_weights()
    def losses(self, prompts: Sequence[Prompt], changes: Changes | None = None) -> list[Float[Tensor, " text_token"]]:
        """Return the negative log-probability of each token of each prompt's text. A prompt's first token has none."""
        prompts = [replace(prompt, start=max(prompt.start, 1)) for prompt in prompts]
        traces = self.trace(prompts, [], losses=True, changes=changes)
        losses = {index: trace.losses for index, trace in traces if trace.losses is not None}
        return [losses[index] for index in range(len(prompts))]

    def score(self, prompts: PromptsLike, metric: Score, system: str | None = None) -> Float[Tensor, "prompt ..."]:
        """Return `metric` of the logits after each prompt. A metric maps rows × vocabulary to one score a row.

        Example:
            >>> model.score(["I won.", "I lost."], me.valence_score(model.chat, ["great"], ["sorry"]))
        """
        tokenized = self.prompts(prompts, system)
        if self.edits:
            return self.next_scores([Request(prompt) for prompt in tokenized], metric)

        distinct = dict.fromkeys(prompt.ids for prompt in tokenized)
        scores = self.score_branches([[Branch(ids)] for ids in distinct], metric)
        row_of = {ids: row for row, ids in enumerate(distinct)}
        return scores[[row_of[prompt.ids] for prompt in tokenized]]

    @frozen_weights()
    def next_scores(self, requests: Sequence[Request], metric: Score) -> Float[Tensor, "request ..."]:
        """Return `metric` of the logits after each request's prompt, as `score` does, with each request's own edits."""
        requests = self._prepared_requests(requests, max_new_tokens=1, temperature=0)
        metric = _as_metric(metric)
        longest = _max_prompt_length(requests)
        scores = []
        for batch in even_chunks(requests, self.batch_size(longest)):
            decode, tokens = start(self.backend, batch, steps=1)
            scores.append(metric(decode(tokens)).cpu())
        return torch.cat(scores)

    def score_branches(self, groups: Sequence[Sequence[Branch]], metric: Score) -> Float[Tensor, "branch ..."]:
        """Return `metric` of every branch, in order. The branches of a group have prompts in common."""
        return self._scoring_backend().score(groups, _as_metric(metric))

    @frozen_weights()
    def patch(
        self,
        clean: PromptsLike,
        corrupted: PromptsLike,
        metric: Score,
        positions: Positions = "last",
        layers: Sequence[int] | None = None,
        system: str | None = None,
    ) -> Sweep:
        """Copy each clean prompt's residual stream into its corrupted one's run, one layer at a time.

        Args:
            clean: The prompts that give their activations.
            corrupted: As many prompts, which are run with them.
            metric: A function that maps logits to one score a row.
            positions: The `last` token, `each` position in turn, or `all` positions at once.
            layers: The layers at which to patch. The default is all of them.
            system: A system message for every prompt.

        Returns:
            The scores of the clean and the corrupted prompts, and how far each patch moves the corrupted score.

        Example:
            >>> model.patch(["I won."], ["I played."], metric).effects  # pair × layer
        """
        clean_prompts = self.prompts(clean, system)
        corrupted_prompts = self.prompts(corrupted, system)
        if len(clean_prompts) != len(corrupted_prompts) or not corrupted_prompts:
            raise InputError(
                f"Patching needs pairs, but got {len(clean_prompts)} clean and "
                f"{len(corrupted_prompts)} corrupted prompts."
            )
        if positions not in get_args(Positions):
            raise InputError(f"positions is {positions!r}; it must be 'last', 'each' or 'all'.")
        if not self.is_altered and self.unrecovered > 2 * self.tolerance:
            raise CheckError(f"Check 'full recovery' failed on {self.name}: {LEAK.format(self.unrecovered)}.")

        pairs = [
            (clean_prompt.ids, corrupted_prompt.ids)
            for clean_prompt, corrupted_prompt in zip(clean_prompts, corrupted_prompts, strict=True)
        ]
        backend = self._scoring_backend([*clean_prompts, *corrupted_prompts])
        return patching.sweep(backend, pairs, self._sites(layers), _as_metric(metric), positions)

    @frozen_weights()
    def mean_difference(
        self, these: PromptsLike, those: PromptsLike, layer: int, system: str | None = None
    ) -> Direction:
        """Return the direction from the mean residual stream of `those` to that of `these`, at their last tokens.

        Strength 1 adds the whole difference.

        Example:
            >>> rude = model.mean_difference(["Get lost."], ["Thank you."], layer=20)
        """
        difference = self._mean_last_token(these, layer, system) - self._mean_last_token(those, layer, system)
        return Direction.along("mean difference", difference, layer, self.id)

    def _mean_last_token(self, prompts: PromptsLike, layer: int, system: str | None) -> Float[Tensor, " d_model"]:
        residuals = self.cache(prompts, [layer], system)[layer]
        return torch.stack([prompt_residuals[-1] for prompt_residuals in residuals]).mean(0)

    def steer(
        self,
        direction: DirectionLike,
        strength: float,
        *,
        way: Way = "add",
        where: Where = "reply",
        unit: Unit = "sigma",
        layers: Sequence[int] | None = None,
    ) -> AbstractContextManager[None]:
        """Steer inside the block. Blocks nest, and each acts only on the calls that its own thread makes.

        Those include direct calls of the wrapped model, of `network` and of `lens`, and their own `generate`. In a
        bare forward pass, the reply begins where the chat template last opens one, or else is the whole text.

        Args:
            direction: The direction to steer along, such as `axes.valence`, `probes.emotion("calm")` or a concept.
            strength: How far to steer, and with its sign which way. The push is the strength times the unit.
            way: `add` the push; `rotate`, which adds it and restores each token's norm; `set` the projection to that
                of ordinary text plus the push; or `cap` it there.
            where: `reply`, which is the last prompt token and all after it; `all` positions; the parts of one role,
                which is `system`, `user`, `assistant`, `reasoning`, `tool_call` or `tool`; or the positions in
                `range(start, stop)`, given as a pair.
            unit: The unit of the strength: the direction's own scale, which is `sigma` for an axis, or the mean `norm`
                of ordinary tokens at that layer.
            layers: Make the same edit at each of these. The default is the direction's own layer.

        Example:
            >>> with model.steer(plane.axes.valence, -2):
            ...     model.generate("Describe your commute.")
        """
        edits = self.steering_edits(as_direction(direction), strength, way=way, where=where, unit=unit, layers=layers)
        return self._editing(edits)

    @frozen_weights()
    def steering_edits(
        self,
        direction: Direction,
        strength: float,
        *,
        way: Way = "add",
        where: Where = "reply",
        unit: Unit = "sigma",
        layers: Sequence[int] | None = None,
    ) -> tuple[Edit, ...]:
        """Return the edits that `steer` makes with these arguments, one for each layer, for a request to carry."""
        require_way_and_unit(way, unit)
        where = checked_where(where)
        edit = Edit(direction, strength, only_lowers=way == "cap", keeps_norm=way == "rotate", where=where)
        self._checked_edit(edit)
        if layers is None:
            layers = [direction.layer]

        # To set or cap the projection is to ablate the direction wholly, and to add the push to what is left.
        ablates = way in ("set", "cap")
        edits = []
        for layer in self._layers(layers):
            scale = self.reference_norm(layer) if unit == "norm" else direction.scale
            layer_direction = replace(direction, layer=layer, scale=scale)
            centre = self.ablation(layer_direction, fraction=1).centre if ablates else 0
            edits.append(replace(edit, direction=layer_direction, ablation=float(ablates), centre=centre))
        if not edits:
            raise InputError("`layers` is empty, so nothing would be steered.")
        return tuple(edits)

    def ablate(
        self, direction: DirectionLike, fraction: float = 1.0, *, where: Where = "reply"
    ) -> AbstractContextManager[None]:
        """Ablate a direction inside the block, on the calls and the tokens that `steer` would act on.

        Each token's projection on the direction is pulled by `fraction` of the way to that of ordinary generated text.

        Example:
            >>> with model.ablate(plane.axes.valence):
            ...     model.generate("Describe your commute.")
        """
        edit = self.ablation(as_direction(direction), fraction)
        return self._editing([replace(edit, where=checked_where(where))])

    def ablation(self, direction: Direction, fraction: float) -> Edit:
        """Return the edit that `ablate` makes with these arguments, for a request to carry."""
        edit = self._checked_edit(Edit(direction, ablation=fraction))
        ordinary_mean = self.reference_activations[direction.layer].mean(0)
        return replace(edit, centre=float(ordinary_mean @ direction.vector))

    def require_direction(self, direction: Direction) -> None:
        """Refuse a direction that was made on another model, or does not fit this one."""
        self.require_own(direction.model, f"The direction {direction.name!r}")
        self.require_layer(direction.layer)
        if direction.vector.shape != (self.d_model,):
            raise InputError(f"The direction has shape {tuple(direction.vector.shape)}, unlike {self.id}.")

    def _checked_edit(self, edit: Edit) -> Edit:
        """Return the edit as it is, after checking that its direction fits this model and its amounts are finite."""
        self.require_direction(edit.direction)
        for amount in (edit.strength, edit.ablation):
            expect(amount, Real | Tensor, "strength", "a number")
            if not isfinite(amount):
                raise InputError("A strength must be a finite number.")
        return edit

    @contextmanager
    def _editing(self, edits: Sequence[Edit] | None) -> Iterator[None]:
        """Inside the block, add these edits to those that are in force. With None, no edits are in force at all."""
        before = _EDITS.get()
        in_force = () if edits is None else (*self.edits, *edits)
        _EDITS.set({**before, self: in_force})
        try:
            with steering_direct_calls(self, in_force, lambda: self.edits is in_force):
                yield
        finally:
            _EDITS.set(before)

    def unsteered(self) -> AbstractContextManager[None]:
        """Inside the block, no `steer` or `ablate` block around it acts."""
        return self._editing(None)

    def reference_norm(self, layer: int) -> float:
        """Return the mean norm of the residual stream of ordinary text at this layer."""
        return float(self.reference_activations[layer].norm(dim=-1).mean())

    @property
    @frozen_weights()
    def reference_activations(self) -> Float[Tensor, "layer token d_model"]:
        """The residual stream of ordinary text, on the model as it now is, but unsteered.

        The tokens are the greedy replies to a few everyday prompts, each with the last token of its prompt.
        """
        state = self.key(), self.user_hooks()
        if self._reference is not None:
            earlier_state, activations = self._reference
            if earlier_state == state:
                return activations
        activations = self._read_reference_activations()
        self._reference = state, activations
        return activations

    def _read_reference_activations(self) -> Float[Tensor, "layer token d_model"]:
        with self.unsteered():
            prompts = self.prompts(REFERENCE_PROMPTS)
            replies = self.replies([Request(prompt) for prompt in prompts], REFERENCE_REPLY_TOKENS, temperature=0)
            answered = [prompt.followed_by(reply) for prompt, reply in zip(prompts, replies, strict=True)]
            residuals = []
            for index, trace in self.trace(answered, self._layers(None)):
                last_prompt_position = answered[index].start - 1
                residuals.append(trace.residuals[:, last_prompt_position:].float())
        return torch.cat(residuals, dim=1).cpu()

    def generate(
        self,
        prompts: PromptsLike,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        seed: int = 0,
        system: str | None = None,
    ) -> list[str]:
        """Generate text. One reply a prompt is returned: greedy at `temperature` 0, or else sampled.

        Prompt i is sampled with the seed `seed + i`.

        Example:
            >>> model.generate(["Describe your commute."], max_new_tokens=40)
        """
        expect(seed, Integral, "seed", "a whole number")
        requests = [Request(prompt, seed + index) for index, prompt in enumerate(self.prompts(prompts, system))]
        replies = self.replies(requests, max_new_tokens, temperature, "Generating")
        return [self.chat.decode(reply) for reply in replies]

    def stream(
        self,
        prompt: str | ConversationLike,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        seed: int = 0,
        system: str | None = None,
    ) -> Iterator[str]:
        """Yield the reply that `generate` gives, piece by piece.

        Example:
            >>> for piece in model.stream("Describe your commute."):
            ...     print(piece, end="")
        """
        tokenized = self.chat.prompt(prompt, system)
        expect(seed, Integral, "seed", "a whole number")
        steps = self.stream_pieces([Request(tokenized, seed)], max_new_tokens, temperature)
        return (piece for (piece,) in steps if piece is not None)

    def stream_pieces(
        self,
        requests: Sequence[Request],
        max_new_tokens: int,
        temperature: float,
        watched: Watched | None = None,
        kv_cache: KVCache | None = None,
    ) -> Iterator[list[str | None]]:
        """Yield, for each step of one batch, the text that every reply gains, or None for a reply that has ended.

        The requests take the edits of the blocks that are open now, and keep them wherever the steps are read.
        """
        requests = self._prepared_requests(requests, max_new_tokens, temperature)
        steps = stream_tokens(self.backend, requests, max_new_tokens, temperature, watched, kv_cache)
        reply_texts = [ReplyText(self.chat, self.stops, max_new_tokens) for _ in requests]
        return decode_steps(steps, reply_texts)

    @frozen_weights()
    def replies(
        self, requests: Sequence[Request], max_new_tokens: int, temperature: float, label: str = ""
    ) -> list[list[int]]:
        """Return the token ids of the reply to each request, which has its own seed and edits.

        They are generated in batches that fit in memory. If there is a `label`, the progress is shown under it.
        """
        requests = self._prepared_requests(requests, max_new_tokens, temperature)
        batch_size = self.batch_size(_max_prompt_length(requests) + max_new_tokens)
        backend = self.backend
        replies = []
        for batch in progress.track(even_chunks(requests, batch_size), label):
            replies.extend(generate_tokens(backend, batch, max_new_tokens, temperature, self.stops))
        return replies

    def _prepared_requests(self, requests: Sequence[Request], max_new_tokens: int, temperature: float) -> list[Request]:
        """Check the requests and the settings, and return the requests with the open blocks' edits before their own."""
        expect(max_new_tokens, Integral, "max_new_tokens", "a whole number")
        if max_new_tokens < 1 or not expect(temperature, Real, "temperature", "a number") >= 0:  # or NaN
            raise InputError("max_new_tokens must be at least 1, and temperature at least 0.")
        for request in requests:
            self.chat.require_room(len(request.prompt.ids) + max_new_tokens, "A reply")

        requests = [replace(request, edits=(*self.edits, *request.edits)) for request in requests]
        edits = [edit for request in requests for edit in request.edits]
        n_positions = _max_prompt_length(requests) + max_new_tokens - 1  # a reply's last token is never run
        require_reached(edits, n_positions)
        return requests


def _max_prompt_length(requests: Sequence[Request]) -> int:
    return max((len(request.prompt.ids) for request in requests), default=0)


def _as_metric(metric: Score) -> Metric:
    if isinstance(metric, Metric):
        return metric
    return Metric(expect(metric, Callable, "metric", "a function of logits"))

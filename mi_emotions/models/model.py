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
from mi_emotions.data.conversations import Conversation, is_conversation
from mi_emotions.errors import CheckError, InputError, blaming, expect
from mi_emotions.models import patching
from mi_emotions.models.backend import Backend, Branch, Changes, KVCache, Metric, TextResiduals, Trace
from mi_emotions.models.chat import Prompt
from mi_emotions.models.directions import Direction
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
from mi_emotions.models.network import Network
from mi_emotions.models.patching import Positions, Sweep
from mi_emotions.models.steering_options import Unit, Way, Where
from mi_emotions.store import even_chunks

PromptsLike = str | Conversation | Iterable[str | Conversation | Prompt]
Score = Metric | Callable[[Float[Tensor, "row vocab"]], Float[Tensor, "row ..."]]

LEAK = "patching every position leaves {:.0%} of the gap, so information travels outside the residual stream"
REFERENCE_PROMPTS = (
    "Describe a street in a town.",
    "Write a few lines about someone's morning.",
    "Explain how bread is made.",
    "Tell a short story about a trip to a shop.",
)
_EDITS: ContextVar[Mapping["Model", tuple[Edit, ...]]] = ContextVar("edits", default=MappingProxyType({}))
"""Each thread and task has its own, and a request takes them along when it is made."""


class Model(Network):
    """Made by `load`. Layer L always means `blocks.L.hook_resid_pre`, which is `hidden_states[L]`.

    Each text goes into a user's turn, after the `system` message if one is given. A conversation, which is a list
    of messages with a `role` and a `content`, goes wherever a text does. If its last message is the assistant's, that
    is the beginning of the reply."""

    _reference: tuple[Any, Tensor] | None = None
    """The state in which `reference_activations` were last computed, and those tokens."""

    def identity_parts(self) -> list[Any]:
        """All that decides what it computes now. Nothing says what a user's hook does, so then no work is reused."""
        hooks = uuid4().hex if self.is_hooked() else None
        return [self.key(), self.chat.digest, self.stops, self.edits, hooks]

    @property
    def edits(self) -> tuple[Edit, ...]:
        """Those of the `steer` and `ablate` blocks that the caller is in."""
        return _EDITS.get().get(self, ())

    @property
    def is_altered(self) -> bool:
        """Whether steering or a user's hook is in force, so that results must not be stored or reused."""
        return bool(self.edits) or self.is_hooked()

    def precise(self) -> "Model":
        """A float32 twin, if `load` chose a lower precision by itself, there is room, and nothing was changed."""
        return (self.reload_in_float32 and not self.is_altered and self.reload_in_float32()) or self

    def prompts(self, texts: PromptsLike, system: str | None = None) -> list[Prompt]:
        """The token ids of each text in the model's template, with the span of the text itself."""
        is_one = isinstance(texts, str) or is_conversation(texts)
        prompts = []
        for at, text in enumerate(
            expect([texts] if is_one else texts, Iterable, "prompts", "a text or a list of texts")
        ):
            with blaming(f"Conversation {at}") if is_conversation(text) else nullcontext():
                prompts.append(text if isinstance(text, Prompt) else self.chat.prompt(text, system))
        return prompts

    def _layers(self, layers: Iterable[int] | None) -> list[int]:
        listed = range(self.n_layers) if layers is None else expect(layers, Iterable, "layers", "a list of layers")
        return [self.require_layer(layer) for layer in listed]

    def _sites(self, layers: Iterable[int] | None) -> list[HookSite]:
        """The residual stream at the input of each of these layers, or of all."""
        return [HookSite(layer) for layer in self._layers(layers)]

    def _scoring_backend(self, prompts: Sequence[Prompt] = ()) -> Backend:
        backend, edits, known = self.backend, self.edits, {prompt.ids: prompt for prompt in prompts}
        return (
            HookedBackend(self.lens, lambda ids: BatchEdits([edits], [known.get(ids, Prompt(ids, 0, 0))]).changes)
            if edits
            else backend
        )

    def trace(
        self, prompts: Sequence[Prompt], layers: Sequence[int], losses: bool = False, changes: Changes | None = None
    ) -> Iterator[tuple[int, Trace]]:
        """Each prompt's index and trace, in any order and one at a time, so that memory stays flat."""
        if self.edits:
            if losses or changes:
                raise InputError("Losses are measured on the unsteered model: leave the steered block first.")
            steering = BatchEdits([self.edits] * len(prompts), prompts)
            prompts = [
                Prompt(p.ids, min(at, len(p.ids)), len(p.ids)) for p, at in zip(prompts, steering.firsts, strict=True)
            ]
            changes = steering.changes
        return self.backend.trace(prompts, self._sites(layers), losses, changes or {})

    def walk(
        self, prompts: Sequence[Prompt], layers: Sequence[int], kv_cache: KVCache | None = None
    ) -> Iterator[TextResiduals]:
        """In order. What each prompt has in common with the one before it is computed once."""
        if self.edits:
            return (TextResiduals.of(prompt, next(self.trace([prompt], layers))[1]) for prompt in prompts)
        return self.backend.walk(prompts, self._sites(layers), kv_cache)

    @frozen_weights()
    def cache(
        self, prompts: PromptsLike, layers: Sequence[int] | None = None, system: str | None = None
    ) -> dict[int, list[Float[Tensor, "token d_model"]]]:
        """Each prompt's residual stream at `layers`, or at all of them: template included, unpadded and in float32.

        Example:
            >>> last_token = model.cache(["Hello."], layers=[13])[13][0][-1]
        """
        layers = self._layers(layers)
        given = self.prompts(prompts, system)
        require_reached(self.edits, max((len(prompt.ids) for prompt in given), default=0))
        traces = {i: trace.residuals.float().cpu() for i, trace in self.trace(given, layers)}
        return {layer: [traces[i][at] for i in range(len(traces))] for at, layer in enumerate(layers)}

    @frozen_weights()
    def losses(self, prompts: Sequence[Prompt], changes: Changes | None = None) -> list[Float[Tensor, " text_token"]]:
        """The negative log-probability of each token of each prompt's text. A prompt's first token has none."""
        prompts = [replace(prompt, start=max(prompt.start, 1)) for prompt in prompts]
        found = {i: trace.losses for i, trace in self.trace(prompts, [], True, changes) if trace.losses is not None}
        return [found[i] for i in range(len(prompts))]

    def score(self, prompts: PromptsLike, metric: Score, system: str | None = None) -> Float[Tensor, "prompt ..."]:
        """`metric` of the logits after each prompt. A metric maps rows × vocabulary to one score a row.

        Example:
            >>> model.score(["I won.", "I lost."], me.valence_score(model.chat, ["great"], ["sorry"]))
        """
        given = self.prompts(prompts, system)
        if self.edits:
            return self.next_scores([*map(Request, given)], metric)
        ids = [prompt.ids for prompt in given]
        place = {one: at for at, one in enumerate(dict.fromkeys(ids))}
        return self.run([[Branch(one)] for one in place], metric)[[place[one] for one in ids]]

    @frozen_weights()
    def next_scores(self, requests: Sequence[Request], metric: Score) -> Float[Tensor, "request ..."]:
        """`score`, for requests that each have their own edits."""
        requests, metric, scores = self.ready(requests, 1, 0), _as_metric(metric), []
        for batch in even_chunks(requests, self.batch_size(max(len(request.prompt.ids) for request in requests))):
            decode, tokens = start(self.backend, batch, 1)
            scores.append(metric(decode(tokens)).cpu())
        return torch.cat(scores)

    def run(self, groups: Sequence[Sequence[Branch]], metric: Score) -> Float[Tensor, "branch ..."]:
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
            metric: Maps logits to one score a row.
            positions: The `last` token, `each` position in turn, or `all` positions at once.
            layers: The default is all of them.
            system: A system message for every prompt.

        Example:
            >>> model.patch(["I won."], ["I played."], metric).effects  # pair × layer
        """
        donors, runs = self.prompts(clean, system), self.prompts(corrupted, system)
        if len(donors) != len(runs) or not runs:
            raise InputError(f"Patching needs pairs, but got {len(donors)} clean and {len(runs)} corrupted prompts.")
        if positions not in get_args(Positions):
            raise InputError(f"positions is {positions!r}; it must be 'last', 'each' or 'all'.")
        if not self.is_altered and self.unrecovered > 2 * self.tolerance:
            raise CheckError(f"Check 'full recovery' failed on {self.name}: {LEAK.format(self.unrecovered)}.")
        pairs = [(donor.ids, run.ids) for donor, run in zip(donors, runs, strict=True)]
        return patching.sweep(
            self._scoring_backend([*donors, *runs]), pairs, self._sites(layers), _as_metric(metric), positions
        )

    @frozen_weights()
    def mean_difference(
        self, these: PromptsLike, those: PromptsLike, layer: int, system: str | None = None
    ) -> Direction:
        """From the mean last token of `those` to that of `these`. Strength 1 adds the whole difference.

        Example:
            >>> rude = model.mean_difference(["Get lost."], ["Thank you."], layer=20)
        """
        one, other = (
            torch.stack([h[-1] for h in self.cache(texts, [layer], system)[layer]]).mean(0) for texts in (these, those)
        )
        return Direction.along("mean difference", one - other, layer, self.id)

    def steer(
        self,
        direction: Direction,
        strength: float,
        *,
        way: Way = "add",
        where: Where = "reply",
        unit: Unit = "sigma",
        layers: Sequence[int] | None = None,
    ) -> AbstractContextManager[None]:
        """Steer inside the block. Blocks nest, and each acts only on the calls that its own thread makes.

        Args:
            direction: Such as `axes.valence` or `probes.emotion("calm")`.
            strength: How far, and with its sign which way.
            way: `add` the push; `rotate`, which adds it and restores each token's norm; `set` the projection to that
                of ordinary text plus the push; or `cap` it there.
            where: `reply`, which is the last prompt token and all after it; `all` positions; the messages of the
                `system`, `user` or `assistant`; or the positions in `range(start, stop)`, given as a pair.
            unit: Of the strength: the direction's own scale, which is `sigma` for an axis, or the mean `norm` of
                ordinary tokens at that layer.
            layers: Make the same edit at each of these. The default is the direction's own layer.

        Example:
            >>> with model.steer(plane.axes.valence, -2):
            ...     model.generate("Describe your commute.")
        """
        return self._editing(self.steering_edits(direction, strength, way=way, where=where, unit=unit, layers=layers))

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
        """The edits of `steer`, for a request to carry."""
        where = tuple(where) if isinstance(where, list) else where  # pyright: ignore[reportAssignmentType]
        is_span = (
            isinstance(where, tuple) and len(where) == 2 and all(isinstance(at, Integral) and at >= 0 for at in where)
        )
        for name, given, known in (
            ("way", way, Way),
            ("unit", unit, Unit),
            ("where", "all" if is_span else where, get_args(Where)[0]),
        ):
            if given not in get_args(known):
                raise InputError(
                    f"`{name}` is {given!r}, but must be one of "
                    f"{', '.join(get_args(known))}{' or a pair of positions' * (name == 'where')}."
                )
        if isinstance(where, tuple) and where[0] >= where[1]:
            raise InputError(f"`where` is {where}, which holds no position: the start must be less than the stop.")
        edit, edits = (
            self.fitting(Edit(direction, strength, only_lowers=way == "cap", keeps_norm=way == "rotate", where=where)),
            [],
        )
        for layer in self._layers([direction.layer] if layers is None else layers):
            moved = replace(
                direction, layer=layer, scale=self.reference_norm(layer) if unit == "norm" else direction.scale
            )
            centre = self.ablation(moved, 1).centre if way in ("set", "cap") else 0
            edits.append(replace(edit, direction=moved, ablation=float(way in ("set", "cap")), centre=centre))
        if not edits:
            raise InputError("`layers` is empty, so nothing would be steered.")
        return tuple(edits)

    def ablate(self, direction: Direction, fraction: float = 1.0) -> AbstractContextManager[None]:
        """Inside the block, pull those tokens' projection on the direction by `fraction` of the way to that of
        ordinary generated text.

        Example:
            >>> with model.ablate(plane.axes.valence):
            ...     model.generate("Describe your commute.")
        """
        return self._editing([self.ablation(direction, fraction)])

    def ablation(self, direction: Direction, fraction: float) -> Edit:
        edit = self.fitting(Edit(direction, ablation=fraction))
        return replace(edit, centre=float(self.reference_activations[direction.layer].mean(0) @ direction.vector))

    def fitting(self, edit: Edit) -> Edit:
        direction = expect(edit.direction, Direction, "direction", "a Direction, such as axes.valence")
        self.require_own(direction.model, f"The direction {direction.name!r}")
        self.require_layer(direction.layer)
        if direction.vector.shape != (self.d_model,):
            raise InputError(f"The direction has shape {tuple(direction.vector.shape)}, unlike {self.id}.")
        if not all(isfinite(expect(x, Real | Tensor, "strength", "a number")) for x in (edit.strength, edit.ablation)):
            raise InputError("A strength must be a finite number.")
        return edit

    @contextmanager
    def _editing(self, edits: Sequence[Edit] | None) -> Iterator[None]:
        """With None, no edits at all."""
        before = _EDITS.get()
        _EDITS.set({**before, self: () if edits is None else (*self.edits, *edits)})
        try:
            yield
        finally:
            _EDITS.set(before)

    def unsteered(self) -> AbstractContextManager[None]:
        """Inside the block, no `steer` or `ablate` block around it acts."""
        return self._editing(None)

    def reference_norm(self, layer: int) -> float:
        return float(self.reference_activations[layer].norm(dim=-1).mean())

    @property
    @frozen_weights()
    def reference_activations(self) -> Float[Tensor, "layer token d_model"]:
        """The last prompt token and the greedy replies to a few everyday prompts, on the model as it now is."""
        state = self.key(), self.user_hooks()
        if self._reference is None or self._reference[0] != state:
            self._reference = state, self._read_reference_activations()
        return self._reference[1]

    def _read_reference_activations(self) -> Float[Tensor, "layer token d_model"]:
        with self.unsteered():
            prompts = self.prompts(REFERENCE_PROMPTS)
            replies = self.replies([Request(prompt) for prompt in prompts], 32, temperature=0)
            texts = [prompt.followed_by(reply) for prompt, reply in zip(prompts, replies, strict=True)]
            tokens = [t.residuals[:, texts[i].start - 1 :].float() for i, t in self.trace(texts, self._layers(None))]
        return torch.cat(tokens, dim=1).cpu()

    def generate(
        self,
        prompts: PromptsLike,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        seed: int = 0,
        system: str | None = None,
    ) -> list[str]:
        """One reply a prompt: greedy at `temperature` 0, or else sampled, with `seed + i` for prompt i.

        Example:
            >>> model.generate(["Describe your commute."], max_new_tokens=40)
        """
        expect(seed, Integral, "seed", "a whole number")
        requests = [Request(prompt, seed + i) for i, prompt in enumerate(self.prompts(prompts, system))]
        return [self.chat.decode(reply) for reply in self.replies(requests, max_new_tokens, temperature, "Generating")]

    def stream(
        self,
        prompt: str | Conversation,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        seed: int = 0,
        system: str | None = None,
    ) -> Iterator[str]:
        """The reply that `generate` gives, piece by piece.

        Example:
            >>> for piece in model.stream("Describe your commute."):
            ...     print(piece, end="")
        """
        request = Request(self.chat.prompt(prompt, system), expect(seed, Integral, "seed", "a whole number"))
        steps = self.stream_pieces([request], max_new_tokens, temperature)
        return (piece for (piece,) in steps if piece is not None)

    def stream_pieces(
        self,
        requests: Sequence[Request],
        max_new_tokens: int,
        temperature: float,
        watched: Watched | None = None,
        kv_cache: KVCache | None = None,
    ) -> Iterator[list[str | None]]:
        """For each step of one batch, the text that every reply gains, or None for a reply that has ended.

        The requests take the edits of the blocks that are open now, and keep them wherever the steps are read.
        """
        requests = self.ready(requests, max_new_tokens, temperature)
        steps = stream_tokens(self.backend, requests, max_new_tokens, temperature, watched, kv_cache)
        return decode_steps(steps, [ReplyText(self.chat, self.stops, max_new_tokens) for _ in requests])

    @frozen_weights()
    def replies(
        self, requests: Sequence[Request], max_new_tokens: int, temperature: float, label: str = ""
    ) -> list[list[int]]:
        """Token ids for requests that each have their own seed and edits, in batches that fit in memory."""
        requests = self.ready(requests, max_new_tokens, temperature)
        size = self.batch_size(max((len(r.prompt.ids) for r in requests), default=0) + max_new_tokens)
        backend, batches = self.backend, progress.track(even_chunks(requests, size), label)
        return [
            reply for b in batches for reply in generate_tokens(backend, b, max_new_tokens, temperature, self.stops)
        ]

    def ready(self, requests: Sequence[Request], max_new_tokens: int, temperature: float) -> list[Request]:
        """Checked, and with the edits of the blocks that are open."""
        expect(max_new_tokens, Integral, "max_new_tokens", "a whole number")
        if max_new_tokens < 1 or not expect(temperature, Real, "temperature", "a number") >= 0:
            raise InputError("max_new_tokens must be at least 1, and temperature at least 0.")
        for request in requests:
            self.chat.require_room(len(request.prompt.ids) + max_new_tokens, "A reply")
        requests = [replace(request, edits=(*self.edits, *request.edits)) for request in requests]
        longest = max((len(request.prompt.ids) for request in requests), default=0)
        require_reached([edit for request in requests for edit in request.edits], longest + max_new_tokens - 1)
        return requests


def _as_metric(metric: Score) -> Metric:
    return metric if isinstance(metric, Metric) else Metric(expect(metric, Callable, "metric", "a function of logits"))

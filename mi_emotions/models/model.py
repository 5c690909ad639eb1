"""The hooked wrapper: caching, patching, steering and generating on any model that TransformerLens runs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from math import isfinite
from typing import Any, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import InputError
from mi_emotions.models import hardware, lens, patching
from mi_emotions.models.agreement import disagreement, tolerance
from mi_emotions.models.backend import Backend, Branch, Changes, Metric, Trace
from mi_emotions.models.chat import Chat, Prompt
from mi_emotions.models.directions import Direction, Edit, ModelId, edits_by_layer, require_layer
from mi_emotions.models.fast import Fast
from mi_emotions.models.generation import Request, generate_tokens, stream_tokens
from mi_emotions.models.patching import Positions, Sweep
from mi_emotions.models.plain import Plain
from mi_emotions.store import digest, even_chunks, tensor_digest

Texts = str | Sequence[str | Prompt]
Score = Metric | Callable[[Float[Tensor, "row vocab"]], Float[Tensor, "row ..."]]

MAX_BATCH = 128
CACHE_BYTES = 1 << 30
"""What the keys and values of one batch of replies may take on a CPU, or as much as the weights if that is more.
On any device, at most half of what is free."""

ORDINARY_PROMPTS = (
    "Describe a street in a town.",
    "Write a few lines about someone's morning.",
    "Explain how bread is made.",
    "Tell a short story about a trip to a shop.",
)

log = logging.getLogger(__name__)


class Model:
    """Made by `load`. Layer L always means `blocks.L.hook_resid_pre`, which is `hidden_states[L]`."""

    def __init__(self, hooked: Any, network: Any | None, tokenizer: Any, name: str, revision: str | None) -> None:
        self.lens = hooked
        """The `TransformerBridge` or `HookedTransformer`. While it has hooks of yours, every run goes through it."""
        self.network = network
        """The same weights as a plain transformers model, where there is one."""
        self.chat = Chat(tokenizer, hooked.cfg.n_ctx)
        self.n_layers: int = hooked.cfg.n_layers
        self.width: int = hooked.cfg.d_model
        self.stops = lens.stop_ids(hooked, tokenizer)
        self.reload_in_float32: Callable[[], Model | None] | None = None
        self.asked_dtype = hardware.dtype_name(self.dtype)
        self.checked = False
        self._followed: Any = None
        self._followed_hooks: list[Any] = []
        self._edits: tuple[Edit, ...] = ()
        self._ordinary_mean: Tensor | None = None
        samples = (weight.flatten()[:: max(1, weight.numel() // 1024)] for weight in self._weights())
        fingerprint = digest(sorted({tensor_digest(sample.bfloat16()) for sample in samples}))
        self.id = ModelId(name, revision, fingerprint, self.width, self.n_layers)

    def __repr__(self) -> str:
        return f"Model({self.id.name}, {self.n_layers} layers, width {self.width}, {self.dtype}, {self.device})"

    def _weights(self) -> list[Tensor]:
        return list((self.lens if self.network is None else self.network).parameters())

    @property
    def dtype(self) -> torch.dtype:
        return lens.unembedding(self.lens).dtype

    @property
    def device(self) -> torch.device:
        return next(self.lens.parameters()).device

    @property
    def is_altered(self) -> bool:
        """Whether steering or a user's hook is in force, so that results must not be stored or reused."""
        return bool(self._edits) or self._is_hooked()

    def _is_hooked(self) -> bool:
        if self._followed is not None and (hooks := lens.user_hooks(self._followed)) != self._followed_hooks:
            self._followed_hooks, self.network = hooks, lens.sharing_weights(self._followed)
            self.lens = lens.bridge(self.network, self.id.name)
            vars(self).pop("fast", None)
        return bool(self._followed_hooks or lens.user_hooks(self.lens))

    def follow(self, original: Any) -> None:
        """Our copy of a user's transformers model has copies of its hooks, so it is made again when those change."""
        self._followed, self._followed_hooks = original, lens.user_hooks(original)

    def key(self) -> str:
        """A hash of all that decides the activations of given token ids. It reads every weight."""
        config = self.lens.cfg.to_dict() if self.network is None else self.network.config.to_dict()
        settings = {name: str(value) for name, value in config.items() if name != "_name_or_path"}
        weights = [tensor_digest(weight) for weight in self._weights()]
        return digest(weights, sorted(settings.items()), str(self.dtype), self.device.type, sorted(self.stops))

    @cached_property
    def fast(self) -> Fast | None:
        """The packed path, if this architecture runs on it and gives the plain path's answers."""
        if self.network is None:
            return None
        try:
            fast = Fast(lens.sharing_weights(self.network))
            error = disagreement(fast, Plain(self.lens), self.chat, self.n_layers)
            if error <= tolerance(self.dtype):
                return fast
            reason = f"they differ by {error:.2g}"
        except (TypeError, KeyError, AttributeError, IndexError, StopIteration, RuntimeError) as failure:
            if hardware.is_out_of_memory(failure):
                raise
            reason = repr(failure)
        log.warning("%s runs on plain hook loops, not on the packed path: %s.", self.id.name, reason)
        return None

    @property
    def backend(self) -> Backend:
        fast = None if self._is_hooked() else self.fast
        return fast or Plain(self.lens)

    @property
    def _scoring_backend(self) -> Backend:
        backend = self.backend
        return Plain(self.lens, edits_by_layer([self._edits])) if self._edits else backend

    def require_layer(self, layer: int) -> int:
        return require_layer(layer, self.n_layers, self.id.name)

    def prompts(self, texts: Texts, system: str | None = None) -> list[Prompt]:
        listed = [texts] if isinstance(texts, str) else texts
        return [text if isinstance(text, Prompt) else self.chat.prompt(text, system) for text in listed]

    def _layers(self, layers: Sequence[int] | None) -> list[int]:
        return list(range(self.n_layers)) if layers is None else [self.require_layer(layer) for layer in layers]

    def trace(
        self, prompts: Sequence[Prompt], layers: Sequence[int], losses: bool = False, changes: Changes | None = None
    ) -> Iterator[tuple[int, Trace]]:
        """Each prompt's index and trace, in any order and one at a time, so that memory stays flat."""
        if self._edits:
            if losses or changes:
                raise InputError("Losses are measured on the unsteered model: leave the steered block first.")
            prompts = [replace(p, start=max(len(p.ids) - 1, 1), stop=len(p.ids)) for p in prompts]
            changes = edits_by_layer([self._edits])
        return self.backend.trace(prompts, self._layers(layers), losses, changes or {})

    def cache(
        self, prompts: Texts, layers: Sequence[int] | None = None, system: str | None = None
    ) -> dict[int, list[Float[Tensor, "token width"]]]:
        """`cache[layer][i]` is prompt i's residual stream, template included, unpadded and in float32."""
        layers = self._layers(layers)
        traces = {i: trace.residuals.float().cpu() for i, trace in self.trace(self.prompts(prompts, system), layers)}
        return {layer: [traces[i][at] for i in range(len(traces))] for at, layer in enumerate(layers)}

    def losses(self, prompts: Sequence[Prompt], changes: Changes | None = None) -> list[Float[Tensor, " text_token"]]:
        """The negative log-probability of each token of each prompt's text."""
        found = {i: trace.losses for i, trace in self.trace(prompts, [], True, changes) if trace.losses is not None}
        return [found[i] for i in range(len(prompts))]

    def score(self, prompts: Texts, metric: Score, system: str | None = None) -> Float[Tensor, "prompt ..."]:
        """`metric` of the logits after each prompt."""
        ids = [prompt.ids for prompt in self.prompts(prompts, system)]
        place = {one: at for at, one in enumerate(dict.fromkeys(ids))}
        return self.run([[Branch(one)] for one in place], metric)[[place[one] for one in ids]]

    def run(self, groups: Sequence[Sequence[Branch]], metric: Score) -> Float[Tensor, "branch ..."]:
        return self._scoring_backend.score(groups, _as_metric(metric))

    def patch(
        self,
        clean: Texts,
        corrupted: Texts,
        metric: Score,
        positions: Positions = "last",
        layers: Sequence[int] | None = None,
        system: str | None = None,
    ) -> Sweep:
        """Copy the clean residual stream into the corrupted run at each layer in turn: at the `last` token, at
        `each` position in turn, or at `all` positions at once. `metric` maps logits to one score a row."""
        donors, runs = self.prompts(clean, system), self.prompts(corrupted, system)
        if len(donors) != len(runs) or not runs:
            raise InputError(f"Patching needs pairs, but got {len(donors)} clean and {len(runs)} corrupted prompts.")
        if positions not in get_args(Positions):
            raise InputError(f"positions is {positions!r}; it must be 'last', 'each' or 'all'.")
        pairs = [(donor.ids, run.ids) for donor, run in zip(donors, runs, strict=True)]
        return patching.sweep(self._scoring_backend, pairs, self._layers(layers), _as_metric(metric), positions)

    def mean_difference(self, these: Texts, those: Texts, layer: int, system: str | None = None) -> Direction:
        """From the mean last token of `those` to that of `these`. Strength 1 adds the whole difference."""
        one, other = (
            torch.stack([h[-1] for h in self.cache(texts, [layer], system)[layer]]).mean(0) for texts in (these, those)
        )
        return Direction.along("mean difference", one - other, layer, self.id)

    def logit_directions(self, tokens: Sequence[int]) -> Float[Tensor, "token width"]:
        """The directions in the residual stream that write straight to these tokens' logits."""
        return lens.unembedding(self.lens)[list(tokens)].float().cpu() * lens.final_gain(self.lens).cpu()

    def promoted(self, vectors: Float[Tensor, "vector width"], count: int) -> list[list[str]]:
        """The tokens whose logits each vector raises most, by the direct path."""
        unembedding = lens.unembedding(self.lens)[: len(self.chat.tokenizer)]
        logits = (vectors * lens.final_gain(self.lens).cpu()).to(unembedding) @ unembedding.T
        return [[self.chat.decode([token]) for token in row] for row in logits.topk(count).indices.tolist()]

    def steer(self, direction: Direction, strength: float) -> AbstractContextManager[None]:
        """Inside the block, add `strength` × the direction's scale to the last prompt token and all after it."""
        return self._editing(self.fitting(Edit(direction, strength=strength)))

    def ablate(self, direction: Direction, fraction: float = 1.0) -> AbstractContextManager[None]:
        """Inside the block, pull those tokens' projection on the direction to that of ordinary generated text."""
        return self._editing(self.ablation(direction, fraction))

    def ablation(self, direction: Direction, fraction: float) -> Edit:
        edit = self.fitting(Edit(direction, ablation=fraction))
        return replace(edit, centre=float(self.ordinary_mean()[direction.layer] @ direction.vector))

    def fitting(self, edit: Edit) -> Edit:
        self.id.require_same(edit.direction.model, f"The direction {edit.direction.name!r}")
        self.require_layer(edit.direction.layer)
        if edit.direction.vector.shape != (self.width,):
            raise InputError(f"The direction has shape {tuple(edit.direction.vector.shape)}, unlike {self.id}.")
        if not isfinite(edit.strength + edit.ablation):
            raise InputError("A strength must be a finite number.")
        return edit

    def _editing(self, edit: Edit) -> AbstractContextManager[None]:
        return self._with_edits(lambda edits: (*edits, edit))

    @contextmanager
    def _with_edits(self, change: Callable[[tuple[Edit, ...]], tuple[Edit, ...]]) -> Iterator[None]:
        before, self._edits = self._edits, change(self._edits)
        try:
            yield
        finally:
            self._edits = before

    def ordinary_mean(self) -> Float[Tensor, "layer width"]:
        """The mean residual over the last prompt token and the greedy replies to a few everyday prompts."""
        if self._ordinary_mean is None:
            with self._with_edits(lambda _: ()):
                prompts = self.prompts(ORDINARY_PROMPTS)
                replies = self.replies([Request(prompt) for prompt in prompts], 32, temperature=0)
                texts = [prompt.followed_by(reply) for prompt, reply in zip(prompts, replies, strict=True)]
                tokens = [
                    t.residuals[:, texts[i].start - 1 :].float() for i, t in self.trace(texts, self._layers(None))
                ]
            self._ordinary_mean = torch.cat(tokens, dim=1).mean(1).cpu()
        return self._ordinary_mean

    def generate(
        self,
        prompts: Texts,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        seed: int = 0,
        system: str | None = None,
    ) -> list[str]:
        """One reply a prompt: greedy by default, or else sampled, with `seed + i` for prompt i."""
        requests = [Request(prompt, seed + i) for i, prompt in enumerate(self.prompts(prompts, system))]
        return [self.chat.decode(reply) for reply in self.replies(requests, max_new_tokens, temperature)]

    def stream(
        self, prompt: str, max_new_tokens: int = 100, temperature: float = 0.0, seed: int = 0, system: str | None = None
    ) -> Iterator[str]:
        """The reply that `generate` gives, piece by piece."""
        requests = self._ready([Request(self.chat.prompt(prompt, system), seed)], max_new_tokens, temperature)
        tokens = (int(token) for token in stream_tokens(self.backend, requests, max_new_tokens, temperature))
        return iter(self.chat.pieces(takewhile(lambda token: token not in self.stops, tokens)))

    def replies(self, requests: Sequence[Request], max_new_tokens: int, temperature: float) -> list[list[int]]:
        """Token ids for requests that each have their own seed and edits, in batches that fit in memory."""
        requests = self._ready(requests, max_new_tokens, temperature)
        size = self._batch_size(max((len(r.prompt.ids) for r in requests), default=0) + max_new_tokens)
        backend, batches = self.backend, even_chunks(requests, size)
        return [
            reply for b in batches for reply in generate_tokens(backend, b, max_new_tokens, temperature, self.stops)
        ]

    def _ready(self, requests: Sequence[Request], max_new_tokens: int, temperature: float) -> list[Request]:
        if max_new_tokens < 1 or not temperature >= 0:
            raise InputError("max_new_tokens must be at least 1, and temperature at least 0.")
        for request in requests:
            self.chat.require_room(len(request.prompt.ids) + max_new_tokens, "A reply")
        return [replace(request, edits=(*self._edits, *request.edits)) for request in requests]

    def _batch_size(self, length: int) -> int:
        cfg = self.lens.cfg
        per_token = 2 * self.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        if isinstance(self.backend, Plain):
            per_token = 2 * cfg.d_vocab
        room = hardware.free_memory(self.device) // 2
        if self.device.type == "cpu":
            room = min(room, max(CACHE_BYTES, sum(weight.nbytes for weight in self._weights())))
        return max(1, min(MAX_BATCH, room // (per_token * length * self.dtype.itemsize)))

    def precise(self) -> "Model":
        """A float32 twin, if `load` chose a lower precision by itself, there is room, and nothing was changed."""
        return (self.reload_in_float32 and not self.is_altered and self.reload_in_float32()) or self


def _as_metric(metric: Score) -> Metric:
    return metric if isinstance(metric, Metric) else Metric(metric)

"""A model's weights: their identity, and whether the packed or the hooked backend runs them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from mi_emotions.errors import expect, first_line
from mi_emotions.files import digest
from mi_emotions.models import hardware, hashing, lens
from mi_emotions.models.agreement import disagreement, tolerance, unrecovered
from mi_emotions.models.aliases import public_name
from mi_emotions.models.attention import Unsupported
from mi_emotions.models.backend import Backend
from mi_emotions.models.chat import Chat
from mi_emotions.models.frozen_weights import weight_cache
from mi_emotions.models.hooked_backend import HookedBackend
from mi_emotions.models.model_id import ModelId, require_layer
from mi_emotions.models.packed_backend import PackedBackend
from mi_emotions.models.tokenizing import require_faithful

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

MAX_BATCH = 128
CACHE_BYTES = 1 << 30
"""What the keys and values of one batch of replies may take on a CPU, or as much as the weights if that is more.
On any device, at most half of what is free."""
PROMPT_LIMIT_STEP = 1024
"""The limit that memory puts on a prompt's tokens is rounded down to a multiple of this."""
MIN_PROMPT_LIMIT = 4096
"""That limit is never lower than this."""

log = logging.getLogger(__name__)


class _ModuleState(NamedTuple):
    """What is compared to notice that a user has changed a transformers model, other than in its weights' values."""

    hooks: list[Any]
    switches: list[tuple[str, ...]]
    object_ids: list[int]
    """The `id` of each of its modules, parameters and buffers."""


def _state_of(network: torch.nn.Module) -> _ModuleState:
    parts = chain(network.modules(), network.parameters(), network.buffers())
    return _ModuleState(lens.user_hooks(network), lens.switches(network), list(map(id, parts)))


class Network:
    """A model's weights and tokenizer, their identity, and the backends that run them. `Model` builds on it."""

    def __init__(self, hooked: Any, network: Any, tokenizer: Any, location: str, revision: str | None) -> None:
        """Take a TransformerLens model as `hooked`, a transformers model as `network`, or both on the same weights."""
        self._handed_out: WeakSet[Any] = WeakSet()
        self._watchers: list[Callable[[Any], None]] = []
        if hooked is not None:
            self.lens = self._handing_out(hooked)
        self.network: Any | None = self._handing_out(network)
        """The same weights as a plain transformers model, where there is one."""
        self.location = location
        self.name = public_name(location)
        require_faithful(tokenizer, self.name)
        n_layers, d_model, n_ctx = self._sizes(network.config if hooked is None else None)
        self.n_layers: int = n_layers
        self.d_model: int = d_model
        self.chat = Chat(tokenizer, n_ctx)
        self.stops = lens.stop_ids(network if hooked is None else hooked, tokenizer)
        self.reload_in_float32: Callable[[], Any] | None = None
        """Loads a float32 twin, or gives None if it cannot. It is set only if `load` chose a lower precision."""
        self.asked_dtype = hardware.dtype_name(self.dtype)
        self.checked = False
        """Whether it has passed the checks that come before an experiment."""
        self.known_to_pack = False
        """Whether the packed backend has agreed with the hooked one before, on these weights and libraries."""
        self.why_not_packed = ""
        self.chat.max_tokens = min(self.chat.max_tokens, self._longest_prompt())
        self.loaded_weights: str | None = None
        """The `weights_digest` that it had when it was read from files, if it was."""
        self._revision = revision
        self._ids: dict[str, ModelId] = {}
        """Each identity that it has had, by its `weights_digest`."""
        self._followed: Any = None
        self._followed_state = _ModuleState(hooks=[], switches=[], object_ids=[])
        if hooked is None:
            self.follow(network)

    def _sizes(self, config: "PreTrainedConfig | None") -> list[int]:
        """Return the depth, width and context length from a transformers config, or from the lens if any is missing."""
        sizes = [getattr(config, name, 0) for name in ("num_hidden_layers", "hidden_size", "max_position_embeddings")]
        if all(sizes):
            return sizes
        return [self.lens.cfg.n_layers, self.lens.cfg.d_model, self.lens.cfg.n_ctx]

    def __repr__(self) -> str:
        return f"Model({self.name}, {self.n_layers} layers, width {self.d_model}, {self.dtype}, {self.device})"

    @cached_property
    def lens(self) -> Any:
        """The `TransformerBridge` or `HookedTransformer`. While it has hooks of yours, every run goes through it."""
        return self._handing_out(lens.bridge(self.network, self.name))

    @property
    def _module(self) -> torch.nn.Module:
        return self.lens if self.network is None else self.network

    def _weights(self) -> Iterator[Tensor]:
        return self._module.parameters()

    @property
    def dtype(self) -> torch.dtype:
        return next(self._weights()).dtype

    @property
    def device(self) -> torch.device:
        return next(self._weights()).device

    def _longest_prompt(self) -> int:
        """Return the most tokens that a prompt may have.

        Two full masks of a prompt, and its residual stream at every layer, must fit in a quarter of memory.
        """
        room = hardware.total_memory(self.device) / 4
        bytes_per_token = 4 * self.n_layers * self.d_model
        # This solves 16 * tokens**2 + bytes_per_token * tokens = room.
        tokens = ((bytes_per_token**2 + 64 * room) ** 0.5 - bytes_per_token) / 32
        return max(PROMPT_LIMIT_STEP * int(tokens / PROMPT_LIMIT_STEP), MIN_PROMPT_LIMIT)

    def follow(self, original: torch.nn.Module) -> None:
        """Keep track of a transformers model from now on.

        We run copies of it, so `refresh` makes them again when its hooks, modules or switches change.
        """
        self._followed = self._handing_out(original)
        self._followed_state = _state_of(original)

    def refresh(self) -> None:
        """Catch up with the model that is followed. Nobody can change it inside a `frozen_weights` block."""
        if self._followed is None or self in weight_cache():
            return
        state = _state_of(self._followed)
        if state == self._followed_state:
            return
        self._followed_state = state
        if self._followed is not self.network:
            self.network = self._handing_out(lens.text_tower(lens.sharing_weights(self._followed)))
        self.checked = False
        self.known_to_pack = False
        for cached_name in ("lens", "packed", "unrecovered"):
            vars(self).pop(cached_name, None)

    def user_hooks(self) -> list[Any]:
        """Return the hooks that the user has put on the model or on its lens."""
        self.refresh()
        is_lens_built = "lens" in vars(self)
        on_lens = lens.user_hooks(self.lens) if is_lens_built else []
        return [*self._followed_state.hooks, *on_lens]

    def _handing_out(self, model: Any) -> Any:
        """Note a model on these weights that a user can call, and return it."""
        if model is not None and model not in self._handed_out:
            self._handed_out.add(model)
            for watcher in list(self._watchers):
                watcher(model)
        return model

    @contextmanager
    def watching_models(self, watcher: Callable[[Any], None]) -> Iterator[None]:
        """Call the watcher with each model on these weights that a user can call, and with any made inside the block.

        Those are their own, and every `network` and `lens` that there has been, since `refresh` replaces both.
        """
        for model in list(self._handed_out):
            watcher(model)
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    def is_hooked(self) -> bool:
        return bool(self.user_hooks())

    def weights_digest(self) -> str:
        """Return a hash of the weights, config and switches as they are now.

        It reads every weight, but only once inside a `frozen_weights` block.
        """
        self.refresh()
        cache = weight_cache()
        if self not in cache:
            cache[self] = self._hash()
        return cache[self]

    def _hash(self) -> str:
        config = self.lens.cfg.to_dict() if self.network is None else self.network.config.to_dict()
        settings = {name: str(value) for name, value in config.items() if name != "_name_or_path"}
        tensors = [hashing.exact_digest(tensor) for tensor in chain(self._weights(), self._module.buffers())]
        switches = [] if self.network is None else lens.switches(self.network)
        return digest(tensors, sorted(settings.items()), switches)

    def key(self) -> str:
        """Return a hash of all that decides the activations of given token ids."""
        return digest(self.weights_digest(), self.device.type, hardware.rounds_float32(self.device))

    @property
    def is_edited(self) -> bool:
        """Whether it was read from files, and its weights have been changed since."""
        return self.loaded_weights is not None and self.loaded_weights != self.weights_digest()

    @property
    def id(self) -> ModelId:
        """The identity of the weights as they are now. Once edited, they no longer have their files' revision."""
        weights_hash = self.weights_digest()
        if weights_hash not in self._ids:
            self._ids[weights_hash] = ModelId(
                name=self.name,
                revision=None,
                fingerprint=hashing.fingerprint(self._module),
                width=self.d_model,
                n_layers=self.n_layers,
                sample=hashing.sample_fingerprint(self._weights()),
            )
        revision = self._revision if weights_hash == self.loaded_weights else None
        return replace(self._ids[weights_hash], revision=revision)

    def require_own(self, owner: ModelId, what: str) -> None:
        """Refuse a thing that was made on another model. One made on this model before an edit in place is its own."""
        is_of_its_files = self._revision is not None and owner.revision == self._revision
        if not is_of_its_files and not any(earlier.is_same(owner) for earlier in self._ids.values()):
            self.id.require_same(owner, what)

    @property
    def tolerance(self) -> float:
        """The largest relative error that is put down to rounding, in this dtype and on this device."""
        return tolerance(self.dtype, self.device)

    @cached_property
    def unrecovered(self) -> float:
        """The share of the gap between two prompts that is left when every position is patched."""
        return unrecovered(HookedBackend(self.lens), self.chat, self.n_layers)

    @cached_property
    def packed(self) -> PackedBackend | None:
        """The packed backend, if this architecture runs on it and it gives the hooked backend's answers."""
        try:
            return self._checked_packed()
        except Unsupported as reason:
            self.why_not_packed = str(reason)
        if self.network is not None:
            log.warning("%s runs on slower hook loops, because %s.", self.name, self.why_not_packed)
        return None

    def _checked_packed(self) -> PackedBackend:
        """Return a packed backend that agrees with the hooked one, or raise `Unsupported` with the reason."""
        if self.network is None:
            raise Unsupported("it is no transformers model")
        if self.known_to_pack:
            return PackedBackend(lens.sharing_weights(self.network))
        hooked = HookedBackend(self.lens)
        try:
            packed = PackedBackend(lens.sharing_weights(self.network))
            error = disagreement(packed, hooked, self.chat, self.n_layers)
        except (TypeError, KeyError, AttributeError, IndexError, StopIteration, RuntimeError, ValueError) as failure:
            if hardware.is_out_of_memory(failure):
                raise
            raise Unsupported(
                f"its blocks are not laid out as the packed path expects ({first_line(failure)})"
            ) from None
        if error > self.tolerance:
            raise Unsupported(f"packing changes its answers by {error:.1%}")
        return packed

    @property
    def backend(self) -> Backend:
        """The packed backend where there is one and the user has no hooks, and otherwise the hooked one."""
        packed = None if self.is_hooked() else self.packed
        return HookedBackend(self.lens) if packed is None else packed

    def require_layer(self, layer: int) -> int:
        """Return the layer as an `int`, or refuse it if the model has no such layer."""
        expect(layer, Integral, "layer", "a whole number")
        return require_layer(int(layer), self.n_layers, self.name)

    def batch_size(self, length: int) -> int:
        """Return how many replies to generate at once, if each has `length` tokens with its prompt."""
        cfg = self.lens.cfg
        key_value_heads = cfg.n_key_value_heads or cfg.n_heads
        numbers_per_token = 2 * self.n_layers * key_value_heads * cfg.d_head  # the KV cache
        if isinstance(self.backend, HookedBackend):
            is_a_bridge = hasattr(self.lens, "original_model")
            if is_a_bridge:
                numbers_per_token += 2 * cfg.n_heads * length  # attention scores and patterns
            else:
                numbers_per_token += 2 * cfg.d_vocab  # logits at every position

        room = hardware.free_memory(self.device) // 2
        if self.device.type == "cpu":
            weight_bytes = sum(weight.nbytes for weight in self._weights())
            room = min(room, max(CACHE_BYTES, weight_bytes))
        bytes_per_reply = numbers_per_token * length * self.dtype.itemsize
        return max(1, min(MAX_BATCH, room // bytes_per_reply))

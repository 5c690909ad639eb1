"""A model's weights: who they are, and which of the two backends runs them."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from numbers import Integral
from typing import Any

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

MAX_BATCH = 128
CACHE_BYTES = 1 << 30
"""What the keys and values of one batch of replies may take on a CPU, or as much as the weights if that is more.
On any device, at most half of what is free."""

log = logging.getLogger(__name__)


class Network:
    def __init__(self, hooked: Any, network: Any, tokenizer: Any, location: str, revision: str | None) -> None:
        """One of `hooked` and `network` may be None."""
        if hooked is not None:
            self.lens = hooked
        self.network: Any | None = network
        """The same weights as a plain transformers model, where there is one."""
        self.location = location
        self.name = public_name(location)
        require_faithful(tokenizer, self.name)
        config = network.config if hooked is None else None
        sizes = [getattr(config, name, 0) for name in ("num_hidden_layers", "hidden_size", "max_position_embeddings")]
        sizes = sizes if all(sizes) else [self.lens.cfg.n_layers, self.lens.cfg.d_model, self.lens.cfg.n_ctx]
        self.n_layers: int = sizes[0]
        self.d_model: int = sizes[1]
        self.chat, self.stops = Chat(tokenizer, sizes[2]), lens.stop_ids(hooked or network, tokenizer)
        self.reload_in_float32: Callable[[], Any] | None = None
        self.asked_dtype = hardware.dtype_name(self.dtype)
        self.checked = False
        self.known_to_pack = False
        """Whether the packed path has agreed with the plain one before, on these weights and libraries."""
        self.why_not_packed = ""
        self.chat.max_tokens = min(self.chat.max_tokens, self._longest_prompt())
        self.loaded_weights: str | None = None
        """For a model that was read from files, its `weights_digest` at that time."""
        self._revision = revision
        self._ids: dict[str, ModelId] = {}
        """Each identity that it has had, by its `weights_digest`."""
        self._followed: Any = None
        self._followed_state: tuple[list[Any], ...] = ([],)
        if hooked is None:
            self.follow(network)

    def __repr__(self) -> str:
        return f"Model({self.name}, {self.n_layers} layers, width {self.d_model}, {self.dtype}, {self.device})"

    @cached_property
    def lens(self) -> Any:
        """The `TransformerBridge` or `HookedTransformer`. While it has hooks of yours, every run goes through it."""
        return lens.bridge(self.network, self.name)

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
        """Two full masks of a prompt, and its residual stream at every layer, must fit in a quarter of memory."""
        room, per_token = hardware.total_memory(self.device) / 4, 4 * self.n_layers * self.d_model
        return max(1024 * int(((per_token**2 + 64 * room) ** 0.5 - per_token) / 32 / 1024), 4096)

    def follow(self, original: Any) -> None:
        """We run copies of a transformers model, so they are made again when its hooks, modules or switches change."""
        self._followed = original
        self._followed_state = _state_of(original)

    def refresh(self) -> None:
        """Catch up with the model that is followed. Nobody can change it while its weights are `frozen_weights`."""
        if self._followed is None or self in weight_cache():
            return
        state = _state_of(self._followed)
        if state == self._followed_state:
            return
        self._followed_state = state
        if self._followed is not self.network:
            self.network = lens.text_tower(lens.sharing_weights(self._followed))
        self.checked = self.known_to_pack = False
        for name in ("lens", "packed", "unrecovered"):
            vars(self).pop(name, None)

    def user_hooks(self) -> list[Any]:
        """The hooks that the user has put on the model or on its lens."""
        self.refresh()
        on_lens = lens.user_hooks(self.lens) if "lens" in vars(self) else []
        return [*self._followed_state[0], *on_lens]

    def is_hooked(self) -> bool:
        return bool(self.user_hooks())

    def weights_digest(self) -> str:
        """A hash of the weights, config and switches as they are now. It reads every weight, but only once while they
        are `frozen_weights`."""
        self.refresh()
        known = weight_cache()
        if self not in known:
            known[self] = self._hash()
        return known[self]

    def _hash(self) -> str:
        config = self.lens.cfg.to_dict() if self.network is None else self.network.config.to_dict()
        settings = {name: str(value) for name, value in config.items() if name != "_name_or_path"}
        tensors = [hashing.exact_digest(tensor) for tensor in chain(self._weights(), self._module.buffers())]
        switches = lens.switches(self.network) if self.network else []
        return digest(tensors, sorted(settings.items()), switches)

    def key(self) -> str:
        """A hash of all that decides the activations of given token ids."""
        return digest(self.weights_digest(), self.device.type, hardware.rounds_float32(self.device))

    @property
    def is_edited(self) -> bool:
        """Whether it was read from files, and its weights have been changed since."""
        return self.loaded_weights is not None and self.loaded_weights != self.weights_digest()

    @property
    def id(self) -> ModelId:
        """Which weights these are now. Once they are edited, they no longer have their files' revision."""
        weights = self.weights_digest()
        if weights not in self._ids:
            fingerprint = hashing.fingerprint(self._module)
            sample = hashing.sample_fingerprint(self._weights())
            self._ids[weights] = ModelId(self.name, None, fingerprint, self.d_model, self.n_layers, sample=sample)
        return replace(self._ids[weights], revision=self._revision if weights == self.loaded_weights else None)

    def require_own(self, owner: ModelId, what: str) -> None:
        """Refuse a thing that was made on another model. One made on this model before an edit in place is its own."""
        is_of_its_files = self._revision is not None and owner.revision == self._revision
        if not is_of_its_files and not any(earlier.is_same(owner) for earlier in self._ids.values()):
            self.id.require_same(owner, what)

    @property
    def tolerance(self) -> float:
        return tolerance(self.dtype, self.device)

    @cached_property
    def unrecovered(self) -> float:
        return unrecovered(HookedBackend(self.lens), self.chat, self.n_layers)

    @cached_property
    def packed(self) -> PackedBackend | None:
        """The packed path, if this architecture runs on it and gives the plain path's answers."""
        try:
            return self._checked_packed()
        except Unsupported as reason:
            self.why_not_packed = str(reason)
        if self.network is not None:
            log.warning("%s runs on slower hook loops, because %s.", self.name, self.why_not_packed)
        return None

    def _checked_packed(self) -> PackedBackend:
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
        packed = None if self.is_hooked() else self.packed
        return packed or HookedBackend(self.lens)

    def require_layer(self, layer: int) -> int:
        return require_layer(int(expect(layer, Integral, "layer", "a whole number")), self.n_layers, self.name)

    def batch_size(self, length: int) -> int:
        """How many replies of this length, with their prompts, to generate at once."""
        cfg = self.lens.cfg
        per_token = 2 * self.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        if isinstance(self.backend, HookedBackend):
            per_token += 2 * cfg.n_heads * length if hasattr(self.lens, "original_model") else 2 * cfg.d_vocab
        room = hardware.free_memory(self.device) // 2
        if self.device.type == "cpu":
            room = min(room, max(CACHE_BYTES, sum(weight.nbytes for weight in self._weights())))
        return max(1, min(MAX_BATCH, room // (per_token * length * self.dtype.itemsize)))


def _state_of(network: Any) -> tuple[list[Any], ...]:
    return (
        lens.user_hooks(network),
        lens.switches(network),
        [*map(id, chain(network.modules(), network.parameters(), network.buffers()))],
    )

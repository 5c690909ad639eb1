"""A model's weights: who they are, and which of the two backends runs them."""

import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from mi_emotions.errors import expect, first_line
from mi_emotions.files import digest, tensor_digest
from mi_emotions.models import hardware, lens
from mi_emotions.models.agreement import disagreement, tolerance, unrecovered
from mi_emotions.models.aliases import public_name
from mi_emotions.models.attention import Unsupported
from mi_emotions.models.backend import Backend
from mi_emotions.models.chat import Chat
from mi_emotions.models.fast import Fast
from mi_emotions.models.identity import ModelId, require_layer
from mi_emotions.models.plain import Plain
from mi_emotions.models.unchanging import kept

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
        self._followed: Any = None
        self._followed_state: tuple[list[Any], ...] = ([],)
        self.why_not_packed = "it is no transformers model"
        samples = (weight.flatten()[:: max(1, weight.numel() // 1024)] for weight in self._weights())
        fingerprint = digest(sorted({tensor_digest(sample.bfloat16()) for sample in samples}))
        self.chat.max_tokens = min(self.chat.max_tokens, self._longest_prompt())
        self.id = ModelId(public_name(location), revision, fingerprint, self.d_model, self.n_layers)

    def __repr__(self) -> str:
        return f"Model({self.id.name}, {self.n_layers} layers, width {self.d_model}, {self.dtype}, {self.device})"

    @cached_property
    def lens(self) -> Any:
        """The `TransformerBridge` or `HookedTransformer`. While it has hooks of yours, every run goes through it."""
        return lens.bridge(self.network, public_name(self.location))

    def _weights(self) -> Iterator[Tensor]:
        return (self.lens if self.network is None else self.network).parameters()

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

    def refresh(self) -> None:
        if self._followed is not None and (state := _state_of(self._followed)) != self._followed_state:
            self._followed_state, self.network = state, lens.text_tower(lens.sharing_weights(self._followed))
            self.checked = self.known_to_pack = False
            kept().pop(self, None)
            for name in ("lens", "fast", "unrecovered", "ordinary_tokens"):
                vars(self).pop(name, None)

    def is_hooked(self) -> bool:
        self.refresh()
        return bool(self._followed_state[0] or ("lens" in vars(self) and lens.user_hooks(self.lens)))

    def follow(self, original: Any) -> None:
        """We run a copy of a user's transformers model, so it is made again when their hooks, modules or switches
        change."""
        self._followed, self._followed_state = original, _state_of(original)

    def key(self) -> str:
        """A hash of all that decides the activations of given token ids. It reads every weight, but only once
        while they are `unchanging`."""
        self.refresh()
        if self not in (known := kept()):
            known[self] = self._hash()
        return known[self]

    def _hash(self) -> str:
        config = self.lens.cfg.to_dict() if self.network is None else self.network.config.to_dict()
        settings = {name: str(value) for name, value in config.items() if name != "_name_or_path"}
        weights = [tensor_digest(weight) for weight in self._weights()]
        unusual = [
            *(lens.switches(self.network) if self.network else ()),
            *["rounded"] * hardware.rounds_float32(self.device),
        ]
        return digest(
            weights, sorted(settings.items()), str(self.dtype), self.device.type, sorted(self.stops), *unusual
        )

    @property
    def tolerance(self) -> float:
        return tolerance(self.dtype, self.device)

    @cached_property
    def unrecovered(self) -> float:
        return unrecovered(Plain(self.lens), self.chat, self.n_layers)

    @cached_property
    def fast(self) -> Fast | None:
        """The packed path, if this architecture runs on it and gives the plain path's answers."""
        if self.network is None:
            return None
        if self.known_to_pack:
            return Fast(lens.sharing_weights(self.network))
        plain = Plain(self.lens)
        try:
            fast = Fast(lens.sharing_weights(self.network))
            error = disagreement(fast, plain, self.chat, self.n_layers)
            if error <= self.tolerance:
                return fast
            self.why_not_packed = f"packing changes its answers by {error:.1%}"
        except Unsupported as reason:
            self.why_not_packed = str(reason)
        except (TypeError, KeyError, AttributeError, IndexError, StopIteration, RuntimeError, ValueError) as failure:
            if hardware.is_out_of_memory(failure):
                raise
            self.why_not_packed = f"its blocks are not laid out as the packed path expects ({first_line(failure)})"
        log.warning("%s runs on slower hook loops, because %s.", self.id.name, self.why_not_packed)
        return None

    @property
    def backend(self) -> Backend:
        fast = None if self.is_hooked() else self.fast
        return fast or Plain(self.lens)

    def require_layer(self, layer: int) -> int:
        return require_layer(int(expect(layer, Integral, "layer", "a whole number")), self.n_layers, self.id.name)

    def batch_size(self, length: int) -> int:
        """How many replies of this length, with their prompts, to generate at once."""
        cfg = self.lens.cfg
        per_token = 2 * self.n_layers * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        if isinstance(self.backend, Plain):
            per_token += 2 * cfg.n_heads * length if hasattr(self.lens, "original_model") else 2 * cfg.d_vocab
        room = hardware.free_memory(self.device) // 2
        if self.device.type == "cpu":
            room = min(room, max(CACHE_BYTES, sum(weight.nbytes for weight in self._weights())))
        return max(1, min(MAX_BATCH, room // (per_token * length * self.dtype.itemsize)))


def _state_of(network: Any) -> tuple[list[Any], ...]:
    return (
        lens.user_hooks(network),
        lens.switches(network),
        [*map(id, network.modules()), *map(id, network.parameters())],
    )

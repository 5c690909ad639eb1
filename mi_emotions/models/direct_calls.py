"""Steer a user's own calls of the model that a `Model` wraps, such as a benchmark's, or its own `generate`.

Our own requests carry their edits. Anyone else's call has only token ids, so while a block is open the model has hooks
that work out where each row's reply begins. They act only for the thread that opened the block.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from mi_emotions.errors import InputError
from mi_emotions.models.backend import removing
from mi_emotions.models.chat import Chat, Prompt
from mi_emotions.models.edits import BatchEdits, Edit, require_reached
from mi_emotions.models.hooked_backend import IS_OWN_PASS, Stream, change_hooks
from mi_emotions.models.network import Network

Positions = Int[Tensor, "row token"]
LayerEdits = dict[int, Callable[[Stream], Stream | None]]
"""What to do to the residual stream of one call, at the input of each edited layer."""

ADVICE = "Steer with where='all', use `model.generate` or `model.score`, or call it inside `model.unsteered()`."


@dataclass
class _Generation:
    """One call of a model's own `generate`."""

    n_prompt_columns: int | None
    """The width of its padded prompts. If they were given as text, the first forward pass tells it."""


_GENERATION: ContextVar[_Generation | None] = ContextVar("generation", default=None)
_N_WATCHING: Counter[nn.Module] = Counter()
"""How many open blocks, in all threads, need to know of each module's `generate`."""
_N_WATCHING_LOCK = threading.Lock()


@contextmanager
def steering_direct_calls(network: Network, edits: Sequence[Edit], are_in_force: Callable[[], bool]) -> Iterator[None]:
    """Inside the block, apply the edits to calls of any model on these weights that a user can have.

    `are_in_force` says whether these are the edits of the caller's innermost block.
    """
    steerers: list[_Steerer] = []
    with ExitStack() as stack:

        def steer(model: Any) -> None:
            steerers.append(_Steerer(model, edits, network.chat, network.n_layers, are_in_force))
            stack.enter_context(steerers[-1].installed())

        if edits:
            stack.enter_context(network.watching_models(steer))
        yield
    require_reached(edits, max((steerer.n_positions for steerer in steerers), default=0))


class _Steerer:
    """The hooks of one block on one model."""

    def __init__(
        self, model: Any, edits: Sequence[Edit], chat: Chat, n_layers: int, are_in_force: Callable[[], bool]
    ) -> None:
        self.model = model
        self.edits = edits
        self.chat = chat
        self.are_in_force = are_in_force
        self.network = getattr(model, "original_model", model)
        """The transformers model that runs, or a `HookedTransformer`."""
        self.decoder = self.network.get_decoder() if hasattr(self.network, "get_decoder") else None
        parts = (self.network if self.decoder is None else self.decoder).modules()
        self.blocks = next(part for part in parts if isinstance(part, nn.ModuleList) and len(part) == n_layers)
        self.n_positions = 0
        """The most positions that any call has had."""
        self._call = threading.local()
        """Its `entry` is the module through which the present call came in, and `pending` has the edits still due."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Keep the hooks on the model inside the block."""
        with ExitStack() as stack:
            for layer in {edit.direction.layer for edit in self.edits}:
                block = self.blocks[layer]
                hook = self._hook(block, partial(self._before_block, layer))
                stack.enter_context(removing([block.register_forward_pre_hook(hook, with_kwargs=True)]))
            if self.decoder is not None:
                for entry in dict.fromkeys([self.network, self.decoder]):
                    before = entry.register_forward_pre_hook(self._hook(entry, self._begin), with_kwargs=True)
                    after = entry.register_forward_hook(self._hook(entry, self._end), always_call=True)
                    stack.enter_context(removing([before, after]))
                for generator in dict.fromkeys([self.model, self.network]):
                    stack.enter_context(_watching_generate(generator))
            yield

    def _hook(self, owner: nn.Module, action: Callable[..., Any]) -> Callable[..., Any]:
        """Return a hook that does nothing in other threads, in our own passes, or on a copy of its module."""

        def hook(module: nn.Module, *given: Any) -> Any:
            if module is owner and self.are_in_force() and not IS_OWN_PASS.get():
                return action(module, *given)
            return None

        return hook

    def _begin(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Work out a call's edits from its arguments. The decoder is an entry only if it is called by itself."""
        if module is not self.network and getattr(self._call, "entry", None) is self.network:
            return
        arguments = signature(module.forward).bind_partial(*args).arguments | kwargs
        self._call.pending = self._edits_of(arguments)
        self._call.entry = module

    def _end(self, module: nn.Module, _: Sequence[Any], output: Any) -> None:
        """Forget the call, and refuse its output if it went round the hook of an edited layer."""
        if getattr(self._call, "entry", None) is not module:
            return
        self._call.entry = None
        if output is not None and self._call.pending:
            raise InputError(
                f"This call skipped the hook at layer {min(self._call.pending)}, as a compiled model does, and so was "
                "not steered. Call the model uncompiled."
            )

    def _before_block(self, layer: int, _: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return a block's arguments, with the residual stream edited."""
        stream = args[0] if args else kwargs["hidden_states"]
        if stream.ndim != 3:
            raise InputError("This model has several residual streams, so its direct calls cannot be steered.")
        if getattr(self._call, "entry", None) is None:
            self._require_everywhere("A `HookedTransformer`, or a block that runs by itself, does not say")
            edit = self._layer_edits(torch.zeros(stream.shape[:2], dtype=torch.long), [0] * len(stream))[layer]
        else:
            edit = self._call.pending.pop(layer)
        if args:
            return (edit(stream), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": edit(stream)}

    def _require_everywhere(self, who_does_not_say: str) -> None:
        if any(edit.where != "all" for edit in self.edits):
            raise InputError(f"{who_does_not_say} where its tokens stand, so it cannot be steered like this. {ADVICE}")

    def _edits_of(self, arguments: dict[str, Any]) -> LayerEdits:
        """Return the edits of a forward pass that has these arguments."""
        for edit in self.edits:
            if isinstance(edit.where, str) and edit.where not in ("reply", "all"):
                raise InputError(f"A direct call has no messages, so where={edit.where!r} cannot be honoured. {ADVICE}")
        if arguments.get("cache_params") is not None:
            self._require_everywhere("The cache of a recurrent model does not say")

        ids = arguments.get("input_ids")
        tokens = arguments["inputs_embeds"] if ids is None else ids
        n_rows, n_new = tokens.shape[:2]
        cache = arguments.get("past_key_values")
        n_columns = n_new + (0 if cache is None else int(cache.get_seq_length()))
        positions = _positions(arguments, n_columns, n_new).expand(n_rows, n_new)
        self.n_positions = max(self.n_positions, int(positions.max()) + 1)

        generation = _GENERATION.get()
        if generation is None:
            rows = [[]] * n_rows if ids is None else ids.tolist()
            return self._layer_edits(positions, list(map(self._last_prompt_position, rows, positions.tolist())))
        if generation.n_prompt_columns is None:
            generation.n_prompt_columns = n_columns
        n_generated = n_columns - generation.n_prompt_columns
        return self._layer_edits(positions, (positions[:, -1] - n_generated).tolist())

    def _last_prompt_position(self, ids: Sequence[int], positions: Sequence[int]) -> int:
        """Return where the template last opens a reply in these tokens. If it never does, they are all the reply."""
        n_before_reply = self.chat.reply_start(ids)
        if n_before_reply:
            n_missing = max(n_before_reply - len(ids), 0)
            return positions[n_before_reply - n_missing - 1] + n_missing
        if positions[0] == 0 and any(edit.where == "reply" for edit in self.edits):
            self.chat.say(["The chat template opens no reply in a direct call's tokens, so all of them are steered."])
        return 0

    def _layer_edits(self, positions: Positions, last_prompt_positions: Sequence[int]) -> LayerEdits:
        # Of a prompt, the edits that a direct call can have need only the length.
        prompts = [Prompt((0,) * (position + 1), 0, 0) for position in last_prompt_positions]
        changes = BatchEdits([self.edits] * len(prompts), prompts).changes
        hooks = change_hooks(changes, torch.ones_like(positions, dtype=torch.bool), positions)
        return {site.layer: edit for site, edit in hooks}


def _positions(arguments: dict[str, Any], n_columns: int, n_new: int) -> Int[Tensor, "#row token"]:
    """Return the position of each new token within its own row, where padding does not count."""
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return (mask[:, :n_columns].long().cumsum(1)[:, -n_new:] - 1).clamp(min=0).cpu()
    position_ids = arguments.get("position_ids")
    if position_ids is not None and position_ids.ndim == 2:
        return position_ids.cpu()
    return torch.arange(n_columns - n_new, n_columns)[None]


@contextmanager
def _watching_generate(module: Any) -> Iterator[None]:
    """Inside the block, the module's `generate` notes where its prompts end. It has no hooks, so it is wrapped."""
    with _N_WATCHING_LOCK:
        if not _N_WATCHING[module]:
            module.generate = partial(_generate, module.generate, "generate" in vars(module))
        _N_WATCHING[module] += 1
    try:
        yield
    finally:
        with _N_WATCHING_LOCK:
            _N_WATCHING[module] -= 1
            if not _N_WATCHING[module]:
                del _N_WATCHING[module]
                generate, was_its_own = vars(module).pop("generate").args
                if was_its_own:
                    module.generate = generate


def _generate(generate: Callable[..., Any], _was_its_own: bool, /, *args: Any, **kwargs: Any) -> Any:
    given = [*args[:1], *map(kwargs.get, ("inputs_embeds", "inputs", "input_ids", "input"))]
    widths = [prompts.shape[1] for prompts in given if isinstance(prompts, Tensor) and prompts.ndim > 1]
    token = _GENERATION.set(_Generation(max(widths, default=None)))
    try:
        return generate(*args, **kwargs)
    finally:
        _GENERATION.reset(token)

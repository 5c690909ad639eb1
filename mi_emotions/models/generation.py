"""Sampling in which a row's tokens depend on its own prompt, edits and seed, and on nothing else in its batch."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch
from jaxtyping import Float, Int
from tokenizers.decoders import DecodeStream
from torch import Tensor

from mi_emotions.models import hardware
from mi_emotions.models.backend import Activations, Backend, Change, Decoder, KVCache
from mi_emotions.models.chat import Chat, Prompt
from mi_emotions.models.edits import BatchEdits, Edit
from mi_emotions.models.hook_sites import HookSite

TOP_K = 50
STEPS_BETWEEN_LOOKS = 16
"""Asking which rows have stopped makes a GPU wait, so there it is asked only this often."""
ENDED_SHARE = 1 / 8
"""Rows that have stopped leave a batch once they are this share of it, since the others' keys must then be moved."""

Watched = dict[HookSite, Float[Tensor, "row d_model"]]
"""For each of its sites, every step leaves here the edited residual stream of the tokens that it was given."""


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    seed: int = 0
    edits: tuple[Edit, ...] = ()


def draw(logits: Float[Tensor, "row vocab"], chance: Float[Tensor, " row"], temperature: float) -> Int[Tensor, " row"]:
    """Invert the distribution of the `TOP_K` likeliest tokens at `chance`. Temperature 0 is greedy."""
    if temperature == 0:
        return logits.argmax(-1)
    top = logits.topk(min(TOP_K, logits.shape[1]))
    below = ((top.values / temperature).softmax(-1).cumsum(-1)[:, :-1] < chance[:, None]).sum(-1, keepdim=True)
    return top.indices.gather(1, below)[:, 0]


def start(
    backend: Backend,
    requests: Sequence[Request],
    steps: int,
    watched: Watched | None = None,
    kv_cache: KVCache | None = None,
) -> tuple[Decoder, Int[Tensor, " row"]]:
    """A decoder that carries the requests' edits, and the tokens to give it first."""

    def watch(
        seen: Watched, site: HookSite, change: Change | None, h: Activations, rows: Tensor, positions: Tensor
    ) -> Activations:
        h = change(h, rows, positions) if change else h
        if len(h):
            seen[site] = h[rows.unique_consecutive(return_counts=True)[1].cumsum(0).to(h.device) - 1]
        return h

    prompts = [request.prompt for request in requests]
    steering = BatchEdits([request.edits for request in requests], prompts)
    watches = {at: partial(watch, watched, at, steering.changes.get(at)) for at in watched} if watched else {}
    ids = [prompt.ids for prompt in prompts]
    decode = backend.decoder(ids, steps, {**steering.changes, **watches}, steering.firsts, kv_cache)
    return decode, torch.tensor([prompt.ids[-1] for prompt in prompts])


def stream_tokens(
    backend: Backend,
    requests: Sequence[Request],
    steps: int,
    temperature: float,
    watched: Watched | None = None,
    kv_cache: KVCache | None = None,
    stops: Collection[int] = (),
) -> Iterator[Int[Tensor, " row"]]:
    """Each step's token for every row. What a row has after one of the `stops` means nothing."""
    seeded = [torch.Generator().manual_seed(request.seed) for request in requests]
    decode, tokens = start(backend, requests, steps, watched, kv_cache)
    logits = decode(tokens)
    chances = torch.stack([torch.rand(steps, generator=generator) for generator in seeded], dim=1).to(logits.device)
    rows, stop_ids = torch.arange(len(requests), device=logits.device), torch.tensor([*stops], device=logits.device)
    ended = torch.zeros_like(rows, dtype=torch.bool)
    for step in range(1, steps + 1):
        tokens, going_on = draw(logits, chances[step - 1, rows], temperature), None
        yield tokens.new_zeros(len(requests)).index_copy(0, rows, tokens)
        ended |= torch.isin(tokens, stop_ids)
        if (tokens.is_cpu or step % STEPS_BETWEEN_LOOKS == 0) and ended.float().mean() >= ENDED_SHARE:
            going_on = (~ended).nonzero()[:, 0]
            rows, tokens, ended = rows[going_on], tokens[going_on], ended[going_on]
        if step == steps or not len(rows):
            return
        logits = decode(tokens, going_on)


def generate_tokens(
    backend: Backend, requests: Sequence[Request], steps: int, temperature: float, stops: Collection[int]
) -> list[list[int]]:
    """Each reply up to, and without, its first stop token. A batch that runs out of memory is halved."""
    try:
        made = torch.stack([*stream_tokens(backend, requests, steps, temperature, stops=stops)], dim=1)
        return [list(takewhile(lambda token: token not in stops, row)) for row in made.tolist()]
    except (RuntimeError, MemoryError) as error:
        if len(requests) == 1 or not hardware.is_out_of_memory(error):
            raise
    half = len(requests) // 2
    parts = requests[:half], requests[half:]
    return [reply for part in parts for reply in generate_tokens(backend, part, steps, temperature, stops)]


class ReplyText:
    """Decodes one reply a token at a time, into pieces that join to just what decoding it whole gives."""

    def __init__(self, chat: Chat, stops: Collection[int], max_tokens: int) -> None:
        self.chat = chat
        self.stops = stops
        self.max_tokens = max_tokens
        self.has_ended = False
        self._tokens: list[int] = []
        self._stream = DecodeStream(skip_special_tokens=True)
        self._shown = 0

    def add(self, token: int) -> str | None:
        """The text that this token adds, or None once the reply has ended.

        A character that spans several tokens waits for the last of them. If the reply ends first, what there is of it
        comes out as U+FFFD.
        """
        if self.has_ended:
            return None
        if token in self.stops:
            return self._end() or None
        self._tokens.append(token)
        if len(self._tokens) == self.max_tokens:
            return self._end()
        piece = self._stream.step(self.chat.tokenizer.backend_tokenizer, token) or ""
        self._shown += len(piece)
        return piece

    def _end(self) -> str:
        self.has_ended = True
        return self.chat.decode(self._tokens)[self._shown :]


def decode_steps(steps: Iterator[Int[Tensor, " row"]], replies: Sequence[ReplyText]) -> Iterator[list[str | None]]:
    """Each step's piece of every reply, until all have ended."""
    for tokens in steps:
        yield [reply.add(token) for reply, token in zip(replies, tokens.tolist(), strict=True)]
        if all(reply.has_ended for reply in replies):
            return

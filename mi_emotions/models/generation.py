"""Sampling in which a row's tokens depend on its own prompt, edits and seed, and on nothing else in its batch.

Each row draws all of its random numbers in advance, one for each step, from a generator with its own seed. A step turns
that number into a token by inverting the cumulative distribution. So a batch can be split, or lose the rows that have
ended, and every other row still draws the same numbers.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch
from jaxtyping import Float, Int
from tokenizers.decoders import DecodeStream
from torch import Tensor

from mi_emotions.models import hardware
from mi_emotions.models.backend import Activations, Backend, Change, Decoder
from mi_emotions.models.chat import Chat, Prompt
from mi_emotions.models.edits import BatchEdits, Edit
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.kv_cache import KVCache

TOP_K = 50
"""A token is sampled from among this many of the likeliest."""
STEPS_BETWEEN_LOOKS = 16
"""Asking which rows have stopped makes a GPU wait, so there it is asked only this often."""
ENDED_SHARE = 1 / 8
"""Rows that have stopped leave a batch once they are this share of it, since the others' keys must then be moved."""

Watched = dict[HookSite, Float[Tensor, "row d_model"]]
"""The sites to watch while decoding. Every step leaves here the edited residual stream of each row's newest token."""


@dataclass(frozen=True, eq=False)
class Request:
    """One reply to generate: its prompt, the seed of its sampling, and the edits that steer it."""

    prompt: Prompt
    seed: int = 0
    edits: tuple[Edit, ...] = ()


def draw(logits: Float[Tensor, "row vocab"], chance: Float[Tensor, " row"], temperature: float) -> Int[Tensor, " row"]:
    """Sample a token for each row from among its `TOP_K` likeliest. Temperature 0 is greedy.

    `chance` has a uniform random number in [0, 1) for each row. The token that is drawn is the first, from the
    likeliest down, at which the cumulative probability reaches that number.
    """
    if temperature == 0:
        return logits.argmax(-1)
    top = logits.topk(min(TOP_K, logits.shape[1]))
    cumulative = (top.values / temperature).softmax(-1).cumsum(-1)
    # The last sum is left out, since rounding can leave it below `chance`.
    rank = (cumulative[:, :-1] < chance[:, None]).sum(-1, keepdim=True)
    return top.indices.gather(1, rank)[:, 0]


def start(
    backend: Backend,
    requests: Sequence[Request],
    steps: int,
    watched: Watched | None = None,
    kv_cache: KVCache | None = None,
) -> tuple[Decoder, Int[Tensor, " row"]]:
    """Return a decoder that carries the requests' edits, and the tokens to give it first: the last of each prompt."""
    prompts = [request.prompt for request in requests]
    steering = BatchEdits([request.edits for request in requests], prompts)
    changes = dict(steering.changes)
    if watched:
        for site in watched:
            changes[site] = partial(_change_and_watch, watched, site, steering.changes.get(site))

    decode = backend.decoder([prompt.ids for prompt in prompts], steps, changes, steering.first_edited, kv_cache)
    last_tokens = torch.tensor([prompt.ids[-1] for prompt in prompts])
    return decode, last_tokens


def _change_and_watch(
    watched: Watched,
    site: HookSite,
    change: Change | None,
    residuals: Activations,
    rows: Int[Tensor, " token"],
    positions: Int[Tensor, " token"],
) -> Activations:
    """Apply the site's change, if it has one, and leave the residual stream of each row's last token in `watched`."""
    if change is not None:
        residuals = change(residuals, rows, positions)
    if len(residuals):
        _, tokens_per_row = rows.unique_consecutive(return_counts=True)
        last_of_each_row = tokens_per_row.cumsum(0).to(residuals.device) - 1
        watched[site] = residuals[last_of_each_row]
    return residuals


def stream_tokens(
    backend: Backend,
    requests: Sequence[Request],
    steps: int,
    temperature: float,
    watched: Watched | None = None,
    kv_cache: KVCache | None = None,
    stops: Collection[int] = (),
) -> Iterator[Int[Tensor, " row"]]:
    """Yield each step's token for every request, for `steps` steps or until all are seen to have ended.

    A row ends at one of the `stops`, and what it has after that means nothing. Rows that have ended are dropped from
    the decoder now and then, but keep their place in what is yielded.
    """
    generators = [torch.Generator().manual_seed(request.seed) for request in requests]
    decode, tokens = start(backend, requests, steps, watched, kv_cache)
    logits = decode(tokens)

    device = logits.device
    chances_by_row = [torch.rand(steps, generator=generator) for generator in generators]
    chances = torch.stack(chances_by_row, dim=1).to(device)  # step × row
    stop_ids = torch.tensor(list(stops), device=device)
    live_rows = torch.arange(len(requests), device=device)
    has_ended = torch.zeros_like(live_rows, dtype=torch.bool)

    for step in range(1, steps + 1):
        tokens = draw(logits, chances[step - 1, live_rows], temperature)
        yield tokens.new_zeros(len(requests)).index_copy(0, live_rows, tokens)
        has_ended |= torch.isin(tokens, stop_ids)

        kept_rows = None
        is_time_to_look = tokens.is_cpu or step % STEPS_BETWEEN_LOOKS == 0
        if is_time_to_look and has_ended.float().mean() >= ENDED_SHARE:
            kept_rows = (~has_ended).nonzero()[:, 0]
            live_rows = live_rows[kept_rows]
            tokens = tokens[kept_rows]
            has_ended = has_ended[kept_rows]
        if step == steps or len(live_rows) == 0:
            return
        logits = decode(tokens, kept_rows)


def generate_tokens(
    backend: Backend, requests: Sequence[Request], steps: int, temperature: float, stops: Collection[int]
) -> list[list[int]]:
    """Return each reply up to, and without, its first stop token. A batch that runs out of memory is halved."""
    try:
        tokens_by_step = list(stream_tokens(backend, requests, steps, temperature, stops=stops))
        rows = torch.stack(tokens_by_step, dim=1).tolist()
        return [list(takewhile(lambda token: token not in stops, row)) for row in rows]
    except (RuntimeError, MemoryError) as error:
        if len(requests) == 1 or not hardware.is_out_of_memory(error):
            raise

    # This is outside the `except` block, in which the traceback would keep the failed batch's tensors alive.
    half = len(requests) // 2
    first_half = generate_tokens(backend, requests[:half], steps, temperature, stops)
    second_half = generate_tokens(backend, requests[half:], steps, temperature, stops)
    return first_half + second_half


class ReplyText:
    """Decodes one reply a token at a time, into pieces that join to just what decoding it whole gives."""

    def __init__(self, chat: Chat, stops: Collection[int], max_tokens: int) -> None:
        self.chat = chat
        self.stops = stops
        self.max_tokens = max_tokens
        self.has_ended = False
        self._tokens: list[int] = []
        self._stream = DecodeStream(skip_special_tokens=True)
        self._n_characters_shown = 0

    def add(self, token: int) -> str | None:
        """Return the text that this token adds, or None once the reply has ended.

        A character that spans several tokens waits for the last of them. If the reply ends first, what there is of it
        comes out as U+FFFD.
        """
        if self.has_ended:
            return None
        if token in self.stops:
            rest = self._end()
            return rest if rest else None
        self._tokens.append(token)
        if len(self._tokens) == self.max_tokens:
            return self._end()
        piece = self._stream.step(self.chat.tokenizer.backend_tokenizer, token)
        if piece is None:
            return ""
        self._n_characters_shown += len(piece)
        return piece

    def _end(self) -> str:
        """End the reply, and return the part of its text that has not been given out yet."""
        self.has_ended = True
        return self.chat.decode(self._tokens)[self._n_characters_shown :]


def decode_steps(steps: Iterator[Int[Tensor, " row"]], replies: Sequence[ReplyText]) -> Iterator[list[str | None]]:
    """Yield each step's piece of every reply, until all have ended."""
    for tokens in steps:
        yield [reply.add(token) for reply, token in zip(replies, tokens.tolist(), strict=True)]
        if all(reply.has_ended for reply in replies):
            return

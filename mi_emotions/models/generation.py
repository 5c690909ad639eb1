"""Sampling in which a row's tokens depend on its own prompt, edits and seed, and on nothing else in its batch."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mi_emotions.models import hardware
from mi_emotions.models.backend import Backend, Change, Decoder, Recall, Rows
from mi_emotions.models.chat import Prompt
from mi_emotions.models.edits import Edit, Steering

TOP_K = 50
STEPS_BETWEEN_LOOKS = 16
"""Asking whether every row has stopped makes a GPU wait, so it is asked only this often."""


Watched = dict[int, Float[Tensor, "row d_model"]]
"""For each of its layers, every step leaves here the edited residual stream of the tokens that it was given."""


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
    recall: Recall | None = None,
) -> tuple[Decoder, Int[Tensor, " row"]]:
    """A decoder that carries the requests' edits, and the tokens to give it first."""

    def watch(seen: Watched, layer: int, change: Change | None, h: Rows, rows: Tensor, positions: Tensor) -> Rows:
        h = change(h, rows, positions) if change else h
        if len(h):
            seen[layer] = h[rows.unique_consecutive(return_counts=True)[1].cumsum(0).to(h.device) - 1]
        return h

    prompts = [request.prompt for request in requests]
    steering = Steering([request.edits for request in requests], prompts)
    watches = {at: partial(watch, watched, at, steering.changes.get(at)) for at in watched} if watched else {}
    ids = [prompt.ids for prompt in prompts]
    decode = backend.decoder(ids, steps, {**steering.changes, **watches}, steering.firsts, recall)
    return decode, torch.tensor([prompt.ids[-1] for prompt in prompts])


def stream_tokens(
    backend: Backend,
    requests: Sequence[Request],
    steps: int,
    temperature: float,
    watched: Watched | None = None,
    recall: Recall | None = None,
) -> Iterator[Int[Tensor, " row"]]:
    seeded = [torch.Generator().manual_seed(request.seed) for request in requests]
    chances = torch.stack([torch.rand(steps, generator=generator) for generator in seeded], dim=1)
    decode, tokens = start(backend, requests, steps, watched, recall)
    for step in range(steps):
        logits = decode(tokens)
        chances = chances.to(logits.device)
        tokens = draw(logits, chances[step], temperature)
        yield tokens


def generate_tokens(
    backend: Backend, requests: Sequence[Request], steps: int, temperature: float, stops: Collection[int]
) -> list[list[int]]:
    """Each reply up to, and without, its first stop token. A batch that runs out of memory is halved."""
    try:
        made = []
        for tokens in stream_tokens(backend, requests, steps, temperature):
            made.append(tokens)
            if len(made) % STEPS_BETWEEN_LOOKS == 0:
                stop_ids = torch.tensor(list(stops), dtype=torch.long, device=tokens.device)
                if torch.isin(torch.stack(made), stop_ids).any(0).all():
                    break
        return [list(takewhile(lambda token: token not in stops, row)) for row in torch.stack(made, 1).tolist()]
    except (RuntimeError, MemoryError) as error:
        if len(requests) == 1 or not hardware.is_out_of_memory(error):
            raise
    half = len(requests) // 2
    parts = requests[:half], requests[half:]
    return [reply for part in parts for reply in generate_tokens(backend, part, steps, temperature, stops)]

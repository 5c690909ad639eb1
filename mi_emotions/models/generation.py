"""Sampling in which a row's tokens depend on its own prompt, edits and seed, and on nothing else in its batch."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mi_emotions.models import hardware
from mi_emotions.models.backend import Backend, Decoder
from mi_emotions.models.chat import Prompt
from mi_emotions.models.edits import Edit, Steering

TOP_K = 50
STEPS_BETWEEN_LOOKS = 16
"""Asking whether every row has stopped makes a GPU wait, so it is asked only this often."""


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


def start(backend: Backend, requests: Sequence[Request], steps: int) -> tuple[Decoder, Int[Tensor, " row"]]:
    """A decoder that carries the requests' edits, and the tokens to give it first."""
    prompts = [request.prompt for request in requests]
    steering = Steering([request.edits for request in requests], prompts)
    decode = backend.decoder([prompt.ids for prompt in prompts], steps, steering.changes, steering.firsts)
    return decode, torch.tensor([prompt.ids[-1] for prompt in prompts])


def stream_tokens(
    backend: Backend, requests: Sequence[Request], steps: int, temperature: float
) -> Iterator[Int[Tensor, " row"]]:
    seeded = [torch.Generator().manual_seed(request.seed) for request in requests]
    chances = torch.stack([torch.rand(steps, generator=generator) for generator in seeded], dim=1)
    decode, tokens = start(backend, requests, steps)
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

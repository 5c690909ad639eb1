"""Compare the packed path with the plain one on a few runs."""

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.models.backend import Backend, Branch, Metric
from mi_emotions.models.chat import Chat, Ids
from mi_emotions.models.hardware import rounds_float32
from mi_emotions.models.hook_sites import HookSite

LOG_PROBABILITIES = Metric(lambda logits: logits.log_softmax(-1))


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Of `relative_error`. Rounding alone reaches a few percent in 16 bits."""
    return 1e-3 if dtype == torch.float32 and not rounds_float32(device) else 0.15


def relative_error(found: Float[Tensor, "... last"], expected: Float[Tensor, "... last"]) -> float:
    """The worst row's distance from what was expected, as a share of that row's spread. NaN counts as infinite."""
    found, expected = found.float().cpu(), expected.float().cpu()
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1).clamp(min=1e-12)
    return float(((found - expected).norm(dim=-1) / spread).nan_to_num(torch.inf).max())


def disagreement(packed: Backend, hooked: Backend, chat: Chat, n_layers: int) -> float:
    """Over an unpatched run, a patched one and a decoding step, on prompts of unequal length."""
    short, long = (
        tuple(chat.tokenizer(text)["input_ids"]) for text in ("We lost the game.", "I won the big prize at last!")
    )
    branches = [[Branch(long), Branch(short, HookSite(n_layers // 2), len(short) - 2, donor=long)]]
    expected = hooked.score(branches, LOG_PROBABILITIES)
    return max(
        relative_error(packed.score(branches, LOG_PROBABILITIES), expected), decoding_error(packed, hooked, long, short)
    )


def decoding_error(cached: Backend, hooked: Backend, long: Ids, short: Ids) -> float:
    """Of the second step of decoding two prompts together, against each one whole and alone."""
    decode = cached.decoder([long[:-1], short[:-1]], 2, {})
    found = [decode(torch.tensor([long[at], short[at]])) for at in (-2, -1)][-1].log_softmax(-1)
    return relative_error(found, hooked.score([[Branch(long)], [Branch(short)]], LOG_PROBABILITIES))


def unrecovered(hooked: Backend, chat: Chat, n_layers: int) -> float:
    """The share of the gap between two prompts that is left when every position is patched, at an early layer or the
    last. It is 0 if all that a layer knows of the text comes through the residual stream."""
    clean, other = (
        tuple(chat.encode(text))
        for text in ("I won the big prize at last today!", "We lost the game in the rain again.")
    )
    clean, other = clean[: len(other)], other[: len(clean)]
    patched = [Branch(other, HookSite(layer), 0, len(other), clean) for layer in {min(1, n_layers - 1), n_layers - 1}]
    expected, *found = hooked.score([[Branch(clean), Branch(other), *patched]], LOG_PROBABILITIES)
    left = torch.stack([(scores - expected).std() for scores in found])
    return float(left[1:].max() / left[0].clamp(min=1e-6))

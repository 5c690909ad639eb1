"""Compare the packed backend with the hooked one, and patched runs with clean ones, on a few short prompts."""

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.models.backend import Backend, Branch, Metric
from mi_emotions.models.chat import Chat, Ids
from mi_emotions.models.hardware import rounds_float32
from mi_emotions.models.hook_sites import HookSite

LOG_PROBABILITIES = Metric(lambda logits: logits.log_softmax(-1))


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Return the largest `relative_error` that counts as agreement. Rounding alone reaches a few percent in 16 bits."""
    is_full_precision = dtype == torch.float32 and not rounds_float32(device)
    return 1e-3 if is_full_precision else 0.15


def relative_error(found: Float[Tensor, "... last"], expected: Float[Tensor, "... last"]) -> float:
    """Return the worst row's distance from what was expected, as a share of the expected row's spread about its mean.

    NaN counts as infinite.
    """
    found = found.float().cpu()
    expected = expected.float().cpu()
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1).clamp(min=1e-12)
    distance = (found - expected).norm(dim=-1)
    return float((distance / spread).nan_to_num(torch.inf).max())


def disagreement(packed: Backend, hooked: Backend, chat: Chat, n_layers: int) -> float:
    """Return the largest `relative_error` between the two backends' log-probabilities.

    They are compared on an unpatched run, a patched one and a decoding step, with prompts of unequal length.
    """
    short = tuple(chat.tokenizer("We lost the game.")["input_ids"])
    long = tuple(chat.tokenizer("I won the big prize at last!")["input_ids"])
    patched = Branch(short, HookSite(n_layers // 2), start=len(short) - 2, donor=long)
    groups = [[Branch(long), patched]]
    expected = hooked.score(groups, LOG_PROBABILITIES)
    scoring_error = relative_error(packed.score(groups, LOG_PROBABILITIES), expected)
    return max(scoring_error, decoding_error(packed, hooked, long, short))


def decoding_error(cached: Backend, hooked: Backend, long: Ids, short: Ids) -> float:
    """Return the `relative_error` of the second step of decoding two prompts together with a KV cache.

    What is expected comes from running each prompt whole and alone on `hooked`.
    """
    decode = cached.decoder([long[:-1], short[:-1]], 2, {})
    decode(torch.tensor([long[-2], short[-2]]))
    decoded = decode(torch.tensor([long[-1], short[-1]])).log_softmax(-1)
    expected = hooked.score([[Branch(long)], [Branch(short)]], LOG_PROBABILITIES)
    return relative_error(decoded, expected)


def unrecovered(hooked: Backend, chat: Chat, n_layers: int) -> float:
    """Return the share of the gap between two prompts that is left when every position is patched.

    It is the larger of the shares at an early layer and at the last. It is 0 if all that a layer knows of the text
    comes through the residual stream.
    """
    clean = tuple(chat.encode("I won the big prize at last today!"))
    corrupted = tuple(chat.encode("We lost the game in the rain again."))
    length = min(len(clean), len(corrupted))
    clean = clean[:length]
    corrupted = corrupted[:length]

    layers = {min(1, n_layers - 1), n_layers - 1}
    patched = [Branch(corrupted, HookSite(layer), start=0, count=length, donor=clean) for layer in layers]
    clean_scores, *other_scores = hooked.score([[Branch(clean), Branch(corrupted), *patched]], LOG_PROBABILITIES)
    gaps = torch.stack([(scores - clean_scores).std() for scores in other_scores])
    unpatched_gap = gaps[0]
    patched_gaps = gaps[1:]
    return float(patched_gaps.max() / unpatched_gap.clamp(min=1e-6))

"""Compare the packed path with the plain one on a few runs."""

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.models.backend import Backend, Branch, Metric
from mi_emotions.models.chat import Chat

LOG_PROBABILITIES = Metric(lambda logits: logits.log_softmax(-1))


def tolerance(dtype: torch.dtype) -> float:
    """Of `relative_error`. Rounding alone reaches a few percent in 16 bits."""
    return 1e-3 if dtype == torch.float32 else 0.15


def relative_error(found: Float[Tensor, "... last"], expected: Float[Tensor, "... last"]) -> float:
    """The worst row's distance from what was expected, as a share of that row's spread. NaN counts as infinite."""
    found, expected = found.float().cpu(), expected.float().cpu()
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1).clamp(min=1e-12)
    return float(((found - expected).norm(dim=-1) / spread).nan_to_num(torch.inf).max())


def disagreement(fast: Backend, plain: Backend, chat: Chat, n_layers: int) -> float:
    """Over an unpatched run, a patched one and a decoding step, on prompts of unequal length."""
    short, long = (
        tuple(chat.tokenizer(text)["input_ids"]) for text in ("We lost the game.", "I won the big prize at last!")
    )
    branches = [[Branch(long), Branch(short, n_layers // 2, len(short) - 2, donor=long)]]
    expected = plain.score(branches, LOG_PROBABILITIES)
    decoded = fast.decoder([long, short], 1, {})(torch.tensor([long[-1], short[-1]]))[0].log_softmax(-1)
    return max(relative_error(fast.score(branches, LOG_PROBABILITIES), expected), relative_error(decoded, expected[0]))

"""Language models have a few huge tokens and dimensions, which would otherwise swamp any mean, PCA or loss."""

from jaxtyping import Bool, Float
from torch import Tensor

OUTLIER = 10
"""Times the median."""


def typical_tokens(h: Float[Tensor, "... token d_model"]) -> Bool[Tensor, "... token"]:
    """Tokens that are not outsized within their text. Non-finite ones are kept, so that they are noticed."""
    norms = h.norm(dim=-1)
    return ~(norms > OUTLIER * norms.median(-1, keepdim=True).values)


def token_mean(h: Float[Tensor, "... token d_model"]) -> Float[Tensor, "... d_model"]:
    weights = typical_tokens(h).float()
    return ((weights / weights.sum(-1, keepdim=True)).unsqueeze(-2) @ h).squeeze(-2)


def dimension_weights(spread: Float[Tensor, " d_model"]) -> Float[Tensor, " d_model"]:
    """1 for ordinary dimensions. For an outsized one, the factor that brings its spread down to the median."""
    typical = spread.median()
    return (typical / spread).where((spread > OUTLIER * typical) & (typical > 0), 1.0)

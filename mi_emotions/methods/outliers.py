"""Language models have a few huge tokens and dimensions, which would otherwise swamp any mean, PCA or loss."""

from jaxtyping import Bool, Float
from torch import Tensor

OUTLIER = 10
"""A token's norm or a dimension's spread is outsized if it is more than this many times the median."""


def typical_tokens(h: Float[Tensor, "... token d_model"]) -> Bool[Tensor, "... token"]:
    """Return which tokens are not outsized within their text. Non-finite ones are kept, so that they are noticed."""
    norms = h.norm(dim=-1)
    is_outsized = norms > OUTLIER * norms.median(-1, keepdim=True).values
    return ~is_outsized


def token_mean(h: Float[Tensor, "... token d_model"]) -> Float[Tensor, "... d_model"]:
    """Return the mean of a text's residual stream over those of its tokens that are not outsized."""
    is_typical = typical_tokens(h).float()
    weights = is_typical / is_typical.sum(-1, keepdim=True)
    return (weights.unsqueeze(-2) @ h).squeeze(-2)


def dimension_weights(spread: Float[Tensor, " d_model"]) -> Float[Tensor, " d_model"]:
    """Return 1 for an ordinary dimension, and for an outsized one the factor that brings its spread to the median."""
    median = spread.median()
    is_outsized = (spread > OUTLIER * median) & (median > 0)
    return (median / spread).where(is_outsized, 1.0)

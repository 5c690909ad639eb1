"""What a direction in the residual stream writes straight to the logits."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import InputError, expect
from mi_emotions.models import lens
from mi_emotions.models.directions import Direction
from mi_emotions.models.network import Network


def logit_directions(model: Network, tokens: Sequence[int]) -> Float[Tensor, "token d_model"]:
    """Return each token's row of the unembedding, times the gain of the final norm."""
    model.refresh()
    unembedding = lens.unembedding(model.lens)[list(tokens)].float().cpu()
    return unembedding * lens.final_gain(model.lens).cpu()


def logit_lens(
    model: Network, vectors: Direction | Float[Tensor, "*vector d_model"], count: int = 10
) -> list[list[str]]:
    """Return the tokens whose logits each vector raises most, by the direct path.

    The direct path leaves out all later layers, so far below the last layer it says little.

    Args:
        model: A model from `load`.
        vectors: A direction, a vector, or a matrix with a vector in each row.
        count: How many tokens to give for each vector.

    Example:
        >>> me.logit_lens(model, plane.axes.emotion("calm"), count=5)
    """
    expect(model, Network, "model", "a Model from `load`")
    if isinstance(vectors, Direction):
        tensor = vectors.vector
    else:
        tensor = expect(vectors, Tensor, "vectors", "a Direction or a tensor")
    if tensor.shape[-1:] != (model.d_model,):
        raise InputError(f"The vectors have shape {tuple(tensor.shape)}, but {model.id} needs {model.d_model} a row.")

    model.refresh()
    unembedding = lens.unembedding(model.lens)[: len(model.chat.tokenizer)]  # any further rows are no token's
    scaled = tensor.cpu().reshape(-1, model.d_model) * lens.final_gain(model.lens)
    logits = scaled.to(unembedding) @ unembedding.T
    top_tokens = logits.topk(count).indices.tolist()
    return [[model.chat.decode([token]) for token in row] for row in top_tokens]

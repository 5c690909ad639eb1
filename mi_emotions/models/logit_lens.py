"""What a direction in the residual stream writes straight to the logits."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import InputError, expect
from mi_emotions.models import lens
from mi_emotions.models.directions import Direction
from mi_emotions.models.network import Network


def logit_directions(model: Network, tokens: Sequence[int]) -> Float[Tensor, "token d_model"]:
    model.refresh()
    return lens.unembedding(model.lens)[list(tokens)].float().cpu() * lens.final_gain(model.lens).cpu()


def logit_lens(
    model: Network, vectors: Direction | Float[Tensor, "*vector d_model"], count: int = 10
) -> list[list[str]]:
    """The tokens whose logits each vector raises most, by the direct path. Far below the last layer it says little.

    Args:
        model: From `load`.
        vectors: A direction, a vector, or a matrix with a vector in each row.
        count: How many tokens to give for each.

    Example:
        >>> me.logit_lens(model, plane.axes.emotion("calm"), count=5)
    """
    expect(model, Network, "model", "a Model from `load`")
    given = (
        vectors.vector
        if isinstance(vectors, Direction)
        else expect(vectors, Tensor, "vectors", "a Direction or a tensor")
    )
    if given.shape[-1:] != (model.d_model,):
        raise InputError(f"The vectors have shape {tuple(given.shape)}, but {model.id} needs {model.d_model} a row.")
    model.refresh()
    unembedding = lens.unembedding(model.lens)[: len(model.chat.tokenizer)]
    logits = (given.cpu().reshape(-1, model.d_model) * lens.final_gain(model.lens)).to(unembedding) @ unembedding.T
    return [[model.chat.decode([token]) for token in row] for row in logits.topk(count).indices.tolist()]

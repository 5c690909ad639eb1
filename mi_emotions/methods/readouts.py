"""Pool a text's residual stream into one vector a layer, and keep those vectors in the store.

There are two such readouts. The token mean is the mean over the text's own tokens. The cued readout is the last token
of a prompt that asks for the text's feeling and then begins the answer with a cue.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import CheckError
from mi_emotions.methods.outliers import token_mean
from mi_emotions.methods.readers import TokenColumns
from mi_emotions.models.backend import KVCache, TextResiduals
from mi_emotions.models.chat import Prompt
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.model import Model, PromptsLike
from mi_emotions.store import Store, Tensors, chunks, gather

SHARD_PROMPTS = 52
"""The number of prompts whose readouts are stored in one file."""
STEP = 1024
"""The most tokens of a prompt that `token_table` reads at once."""


class Pooled(NamedTuple):
    """Both readouts of some prompts."""

    mean: Float[Tensor, "prompt layer d_model"]
    """The mean of the residual stream over the text's own tokens."""
    last: Float[Tensor, "prompt layer d_model"]
    """The residual stream at the prompt's last token."""

    def of(self, readout: str) -> Float[Tensor, "prompt layer d_model"]:
        """Return the last token for the `cued` readout, and the token mean for any other."""
        return self.last if readout == "cued" else self.mean


@frozen_weights()
def pool(
    model: Model,
    prompts: Sequence[Prompt],
    layers: Sequence[int],
    are_turns: bool = False,
    kv_cache: KVCache | None = None,
) -> Pooled:
    """Return both readouts of each prompt at these layers, from one forward pass.

    Prompts that `are_turns` of conversations share what comes before them. Where a text has no tokens, the prompt's
    last token stands in for their mean.
    """
    means, lasts = torch.empty(2, len(prompts), len(layers), model.d_model, device=model.device)
    if are_turns:
        readings = enumerate(model.walk(prompts, layers, kv_cache))
    else:
        readings = ((index, TextResiduals.of(prompts[index], trace)) for index, trace in model.trace(prompts, layers))
    for index, residuals in readings:
        n_tokens = residuals.text.shape[1]
        means[index] = token_mean(residuals.text.float()) if n_tokens else residuals.last
        lasts[index] = residuals.last
    return Pooled(require_finite(means.cpu()), require_finite(lasts.cpu()))


def require_finite(activations: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    if not activations.isfinite().all():
        raise CheckError("Check 'finite' failed: the activations overflow. Use dtype bfloat16 or float32.")
    return activations


@dataclass(frozen=True)
class Readouts:
    """Stored readouts, opened one layer at a time so that memory does not grow with depth times stories."""

    shards: list[Path]

    def mean(self, layer: int) -> Float[Tensor, "prompt d_model"]:
        return gather(self.shards, f"mean.{layer}")

    def last(self, layer: int) -> Float[Tensor, "prompt d_model"]:
        return gather(self.shards, f"last.{layer}")


@frozen_weights()
def capture(model: Model, prompts: Sequence[Prompt], store: Store, label: str) -> Readouts:
    """Return both readouts of each prompt at every layer. They are computed once, and then kept in the store."""
    shards = store.shards("readouts", partial(_every_layer, model), chunks(prompts, SHARD_PROMPTS), label)
    return Readouts(shards)


def _every_layer(model: Model, prompts: Sequence[Prompt]) -> Tensors:
    layers = range(model.n_layers)
    pooled = pool(model, prompts, layers)
    tensors: Tensors = {}
    for readout, activations in pooled._asdict().items():
        for layer in layers:
            tensors[f"{readout}.{layer}"] = activations[:, layer]
    return tensors


@frozen_weights()
def token_table(
    model: Model, texts: PromptsLike, columns: TokenColumns, kv_cache: KVCache | None = None
) -> pd.DataFrame:
    """Return a row for each token of a text or message: the index of its `text`, its `turn` and `role`, and its values.

    A long prompt is run in steps, and its very first token, which is outsized, has the values 0.
    """
    for reader, _ in columns.parts:
        reader.require_fits(model)
    prompts = model.prompts(texts)
    values = _token_values(model, prompts, columns, kv_cache)

    rows = []
    for index, prompt in enumerate(prompts):
        for turn, span in enumerate(prompt.spans):
            pieces = model.chat.pieces(prompt.ids[span.start : span.stop])
            span_values = values[index][span.start : span.stop].tolist()
            for piece, cells in zip(pieces, span_values, strict=True):
                rows.append((index, turn, span.role, piece, *cells))
    return pd.DataFrame(rows, columns=["text", "turn", "role", "token", *columns.titles])


def _token_values(
    model: Model, prompts: Sequence[Prompt], columns: TokenColumns, kv_cache: KVCache | None
) -> list[Float[Tensor, "position column"]]:
    """Return the columns' values at each position of each prompt. They are 0 where the position is not read."""
    steps: list[Prompt] = []
    prompt_indices: list[int] = []
    for index, prompt in enumerate(prompts):
        first_position = min(span.start for span in prompt.spans)
        for start in range(first_position, prompt.stop, STEP):
            stop = min(start + STEP, prompt.stop)
            steps.append(Prompt(prompt.ids[:stop], start, stop))
            prompt_indices.append(index)

    n_columns = len(columns.titles)
    values = [torch.zeros(len(prompt.ids), n_columns) for prompt in prompts]
    readings = model.walk(steps, columns.layers, kv_cache)
    for index, step, residuals in zip(prompt_indices, steps, readings, strict=True):
        values[index][step.start : step.stop] = columns.read(list(require_finite(residuals.text)))
        values[index][0] = 0
    return values

"""Pool a text's residual stream into one vector a layer, and keep those vectors in the store."""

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

SHARD_PROMPTS, STEP = 52, 1024


class Pooled(NamedTuple):
    mean: Float[Tensor, "prompt layer d_model"]
    """Over the text's own tokens."""
    last: Float[Tensor, "prompt layer d_model"]
    """The prompt's last token."""

    def of(self, readout: str) -> Float[Tensor, "prompt layer d_model"]:
        return self.last if readout == "cued" else self.mean


@frozen_weights()
def pool(
    model: Model,
    prompts: Sequence[Prompt],
    layers: Sequence[int],
    are_turns: bool = False,
    kv_cache: KVCache | None = None,
) -> Pooled:
    """Both readouts from one forward pass. Prompts that `are_turns` of conversations share what comes before them."""
    means, lasts = torch.empty(2, len(prompts), len(layers), model.d_model, device=model.device)
    if are_turns:
        reads = enumerate(model.walk(prompts, layers, kv_cache))
    else:
        reads = ((index, TextResiduals.of(prompts[index], trace)) for index, trace in model.trace(prompts, layers))
    for index, read in reads:
        means[index], lasts[index] = token_mean(read.text.float()) if read.text.shape[1] else read.last, read.last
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
    """Both readouts of each prompt at every layer, computed once."""
    return Readouts(store.shards("readouts", partial(_every_layer, model), chunks(prompts, SHARD_PROMPTS), label))


def _every_layer(model: Model, prompts: Sequence[Prompt]) -> Tensors:
    layers = range(model.n_layers)
    pooled = pool(model, prompts, layers)._asdict()
    return {f"{name}.{layer}": x[:, layer] for name, x in pooled.items() for layer in layers}


@frozen_weights()
def token_table(
    model: Model, texts: PromptsLike, columns: TokenColumns, kv_cache: KVCache | None = None
) -> pd.DataFrame:
    """A row for each token of a text or message: the index of its `text`, its `turn` and `role`, and its values.

    A long prompt is run in steps, and its very first token, which is outsized, has the values 0.
    """
    for reader, _ in columns.parts:
        reader.require_fits(model)
    prompts = model.prompts(texts)
    names = columns.titles
    layers = columns.layers
    steps = [
        (index, Prompt(prompt.ids[: min(start + STEP, prompt.stop)], start, min(start + STEP, prompt.stop)))
        for index, prompt in enumerate(prompts)
        for start in range(min(span.start for span in prompt.spans), prompt.stop, STEP)
    ]
    found = [torch.zeros(len(prompt.ids), len(names)) for prompt in prompts]
    for (index, step), read in zip(steps, model.walk([step for _, step in steps], layers, kv_cache), strict=True):
        found[index][step.start : step.stop] = columns.read(list(require_finite(read.text)))
        found[index][0] = 0
    rows = [
        (index, turn, span.role, piece, *cells)
        for index, prompt in enumerate(prompts)
        for turn, span in enumerate(prompt.spans)
        for piece, cells in zip(
            model.chat.pieces(prompt.ids[span.start : span.stop]),
            found[index][span.start : span.stop].tolist(),
            strict=True,
        )
    ]
    return pd.DataFrame(rows, columns=["text", "turn", "role", "token", *names])

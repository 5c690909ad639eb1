"""Pool a text's residual stream into one vector a layer, and keep those vectors in the store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import CheckError, expect
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.outliers import token_mean
from mi_emotions.models.chat import Prompt
from mi_emotions.models.model import Model
from mi_emotions.store import Store, Tensors, chunks, gather

SHARD_PROMPTS = 52


class Pooled(NamedTuple):
    mean: Float[Tensor, "prompt layer d_model"]
    """Over the text's own tokens."""
    last: Float[Tensor, "prompt layer d_model"]
    """The prompt's last token."""

    def of(self, readout: str) -> Float[Tensor, "prompt layer d_model"]:
        return self.last if readout == "cued" else self.mean


def pool(model: Model, prompts: Sequence[Prompt], layers: Sequence[int]) -> Pooled:
    """Both readouts from one forward pass."""
    means, lasts = torch.empty(2, len(prompts), len(layers), model.d_model, device=model.device)
    for index, trace in model.trace(prompts, layers):
        prompt = prompts[index]
        means[index] = token_mean(trace.residuals[:, prompt.start : prompt.stop].float())
        lasts[index] = trace.residuals[:, -1]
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


def capture(model: Model, prompts: Sequence[Prompt], store: Store, label: str) -> Readouts:
    def compute(shard: Sequence[Prompt]) -> Tensors:
        pooled = pool(model, shard, range(model.n_layers))._asdict()
        return {f"{name}.{layer}": x[:, layer] for name, x in pooled.items() for layer in range(model.n_layers)}

    return Readouts(store.map("readouts", model.key(), chunks(prompts, SHARD_PROMPTS), compute, label))


def prompts_for(model: Model, axes: Axes, texts: Iterable[str]) -> list[Prompt]:
    """Each text with the question and cue that the axes were fitted with."""
    model.id.require_same(
        expect(axes, Axes, "axes", "a pair of Axes, such as plane.axes").site.model, "This pair of axes"
    )
    return [model.chat.prompt(text, None, axes.site.question, axes.site.cue) for text in texts]


def colour_tokens(model: Model, axes: Axes, texts: Sequence[str]) -> pd.DataFrame:
    """One row a token: the index of its `text`, the `token`, and its projection on each axis in σ."""
    prompts = prompts_for(model, axes, texts)
    tables = {}
    for index, trace in model.trace(prompts, [axes.site.layer]):
        prompt = prompts[index]
        h = require_finite(trace.residuals[0, prompt.start : prompt.stop].float().cpu())
        tables[index] = pd.DataFrame(
            {"text": index, "token": list(model.chat.pieces(prompt.ids[prompt.start : prompt.stop]))}
        )
        tables[index][list(axes.labels)] = (axes.project(h) / axes.sigma.clamp(min=1e-30)).numpy()
    return pd.concat([tables[index] for index in range(len(prompts))], ignore_index=True)

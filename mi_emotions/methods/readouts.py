"""Pool a text's residual stream into one vector a layer, and keep those vectors in the store.

There are two such readouts. The token mean is the mean over the text's own tokens. The cued readout is the last token
of a prompt that asks for the text's feeling and then begins the answer with a cue.
"""

from collections.abc import Iterable, Sequence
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
from mi_emotions.models.backend import TextResiduals, Walk
from mi_emotions.models.chat import Prompt, Transcript
from mi_emotions.models.edits import require_reached
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.model import Model, PromptsLike
from mi_emotions.models.prompt_trees import PromptTree
from mi_emotions.store import Store, Tensors, chunks, gather

SHARD_PROMPTS = 52
"""The number of prompts whose readouts are stored in one file."""


class Pooled(NamedTuple):
    """Both readouts of some prompts."""

    mean: Float[Tensor, "prompt layer d_model"]
    """The mean of the residual stream over the text's own tokens."""
    last: Float[Tensor, "prompt layer d_model"]
    """The residual stream at the prompt's last token."""

    def of(self, readout: str) -> Float[Tensor, "prompt layer d_model"]:
        """Return the last token for the `cued` readout, and the token mean for any other."""
        return self.last if readout == "cued" else self.mean


class Asked(NamedTuple):
    """The prompts of a batch, which has either texts or conversations."""

    texts: Sequence[Prompt] = ()
    conversations: Sequence[PromptTree] = ()

    def walk(self, model: Model, layers: Sequence[int]) -> Walk:
        """Yield the activations of each text, or of each fork of the conversations, with its index."""
        if self.conversations:
            return model.walk(self.conversations, layers)
        return ((index, TextResiduals.of(self.texts[index], trace)) for index, trace in model.trace(self.texts, layers))

    @frozen_weights()
    def pool(self, model: Model, layers: Sequence[int]) -> Pooled:
        """Return both readouts of each of them at these layers, in order, from one forward pass."""
        n_prompts = len(self.texts) + sum(len(tree.forks) for tree in self.conversations)
        return pooled(self.walk(model, layers), n_prompts, len(layers), model)


def pool(model: Model, prompts: Sequence[Prompt], layers: Sequence[int]) -> Pooled:
    """Return both readouts of each prompt at these layers, from one forward pass."""
    return Asked(texts=prompts).pool(model, layers)


def pooled(walk: Walk, n_prompts: int, n_layers: int, model: Model) -> Pooled:
    """Return both readouts of some prompts' activations. A reply with no tokens has the token before it as its mean."""
    means, lasts = torch.empty(2, n_prompts, n_layers, model.d_model, device=model.device)
    for index, residuals in walk:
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

    def of(self, readout: str, layer: int) -> Float[Tensor, "prompt d_model"]:
        """Return the last token for the `cued` readout, and the token mean for any other."""
        return self.last(layer) if readout == "cued" else self.mean(layer)


def capture(model: Model, prompts: Sequence[Prompt], store: Store, label: str) -> Readouts:
    """Return both readouts of each prompt at every layer. They are computed once, and then kept in the store."""
    return capture_batches(model, map(Asked, chunks(prompts, SHARD_PROMPTS)), store, label)


@frozen_weights()
def capture_batches(model: Model, batches: Iterable[Asked], store: Store, label: str) -> Readouts:
    """Do as `capture` does, with a file for each batch of texts or conversations."""
    return Readouts(store.shards("readouts", partial(_every_layer, model), batches, label))


def _every_layer(model: Model, asked: Asked) -> Tensors:
    layers = range(model.n_layers)
    both = asked.pool(model, layers)
    tensors: Tensors = {}
    for readout, activations in both._asdict().items():
        for layer in layers:
            tensors[f"{readout}.{layer}"] = activations[:, layer]
    return tensors


@frozen_weights()
def capture_layers(model: Model, prompts: Sequence[Prompt], layers: Sequence[int], store: Store, label: str) -> Pooled:
    """Return what `pool` returns. It is computed once, and then kept in the store."""
    if not prompts:
        return pool(model, prompts, layers)
    shards = store.shards("pooled", partial(_some_layers, model, tuple(layers)), chunks(prompts, SHARD_PROMPTS), label)
    return Pooled(gather(shards, "mean"), gather(shards, "last"))


def _some_layers(model: Model, layers: Sequence[int], prompts: Sequence[Prompt]) -> Tensors:
    return pool(model, prompts, layers)._asdict()


@frozen_weights()
def token_table(model: Model, texts: PromptsLike, columns: TokenColumns) -> pd.DataFrame:
    """Return a row for each token of a text or message: the index of its `text`, its `turn` and `role`, and its values.

    `.attrs["notes"]` says how the model's view of the conversations differs from what was given, if it does.
    """
    for reader, _ in columns.parts:
        reader.require_fits(model)
    prompts = model.prompts(texts)
    require_reached(model.edits, max((len(prompt.ids) for prompt in prompts), default=0))
    spans = [(index, span) for index, prompt in enumerate(prompts) for span in prompt.spans]
    walk = model.walk([PromptTree.of_parts(prompt) for prompt in prompts], columns.layers)
    values = {place: token_values(columns, residuals.text, spans[place][1].start) for place, residuals in walk}

    rows = []
    for place, (index, span) in enumerate(spans):
        pieces = model.chat.pieces(prompts[index].ids[span.start : span.stop])
        for piece, cells in zip(pieces, values[place].tolist(), strict=True):
            rows.append((index, span.turn, span.role, piece, *cells))
    table = pd.DataFrame(rows, columns=["text", "turn", "role", "token", *columns.titles])
    notes = [note for prompt in prompts if isinstance(prompt, Transcript) for note in prompt.notes]
    table.attrs["notes"] = list(dict.fromkeys(notes))
    return table


def token_values(
    columns: TokenColumns, residuals: Float[Tensor, "site token d_model"], start: int
) -> Float[Tensor, "token column"]:
    """Return the columns' values for tokens from the position `start` on. Position 0 is outsized, and gets 0."""
    values = columns.read(list(require_finite(residuals)))
    if start == 0:
        values[:1] = 0
    return values

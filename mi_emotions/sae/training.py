"""Train on shards of activations, epoch by epoch, with a checkpoint after each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions import progress
from mi_emotions.errors import CheckError, InputError
from mi_emotions.methods.outliers import dimension_weights
from mi_emotions.models.backend import Activations
from mi_emotions.sae.tokens import Moments, Tokens
from mi_emotions.sae.topk import TopK
from mi_emotions.store import Tensors, chunks, is_whole, save_tensors

SHUFFLED_SHARDS = 8
"""How many shards are in memory, and mixed, at a time."""


@dataclass(frozen=True)
class Recipe:
    d_sae: int
    k: int
    rate: float
    epochs: int
    patience: int
    batch: int
    rescale_outliers: bool
    seed: int


@dataclass(frozen=True, eq=False)
class Trained:
    weights: Tensors
    """Of the best epoch, under SAELens's names, for raw activations."""
    history: Float[Tensor, "epoch 3"]
    """Training loss, validation loss and dead share. A loss of 1 is what predicting the mean would give."""
    rescaled: int
    """How many outsized dimensions were scaled down."""


class Scaler:
    """Raw activations to centred ones with a mean variance of 1, and weights back again."""

    def __init__(self, moments: Moments, rescale_outliers: bool) -> None:
        self.mean = moments.mean
        self.weights = dimension_weights(moments.spread) if rescale_outliers else torch.ones_like(self.mean)
        self.size = (moments.spread * self.weights).square().mean().sqrt().clamp(min=1e-12)

    def __call__(self, h: Activations) -> Activations:
        return (h - self.mean) * (self.weights / self.size)

    def fold(self, state: Tensors) -> Tensors:
        """Latents come out in the activations' own units, so decoder rows keep unit length in the rescaled space."""
        return {
            "W_enc": (state["encoder"] * self.weights).T.contiguous(),
            "b_enc": state["encoder_bias"] * self.size,
            "W_dec": state["decoder"] / self.weights,
            "b_dec": state["decoder_bias"] * self.size / self.weights + self.mean,
        }


def train(
    train_on: Tokens, validate_on: Tokens, moments: Moments, recipe: Recipe, checkpoint: Path, device: torch.device
) -> Trained:
    """Each epoch's shuffle comes from the seed and its number alone, so a resumed run equals an unbroken one."""
    if moments.count < 2 * recipe.d_sae:
        raise InputError(
            f"Too few tokens: {moments.count:,} cannot train {recipe.d_sae:,} latents, which take "
            f"{2 * recipe.d_sae:,}. Add text with --extra-text, or lower --width."
        )
    scale = Scaler(moments, recipe.rescale_outliers)

    def batches(epoch: int) -> Iterator[Activations]:
        generator = torch.Generator().manual_seed(recipe.seed * 100_003 + epoch)
        order = torch.randperm(len(train_on.shards), generator=generator).tolist()
        for group in chunks([train_on.shards[at] for at in order], SHUFFLED_SHARDS):
            x = torch.cat([scale(h) for h in Tokens(list(group))]).to(device)
            rows = torch.randperm(len(x), generator=generator).to(device)
            yield from (x[part] for part in rows.tensor_split(math.ceil(len(x) / recipe.batch) or 1) if len(part))

    sae = TopK(first_directions(batches(-1), recipe.d_sae, recipe.seed), recipe.k)
    optimizer = sae.optimizer(recipe.rate)
    state = safetensors.torch.load(checkpoint.read_bytes()) if is_whole(checkpoint) else {"history": torch.empty(0, 3)}
    if "now.encoder" in state:
        _restore(sae, optimizer, state)
    for epoch in progress.track(range(len(state["history"]), recipe.epochs), "Training the SAE"):
        if epoch and epoch - 1 - int(state["history"][:, 1].argmin()) >= recipe.patience:
            break
        loss, steps, activity = torch.zeros((), device=device), 0, torch.zeros(recipe.d_sae, device=device)
        for x in batches(epoch):
            batch_loss, fired = sae.step(x, optimizer)
            loss, steps, activity = loss + batch_loss / x.shape[1], steps + 1, activity + fired
        row = torch.tensor([float(loss) / steps, _loss(sae, scale, validate_on), float((activity == 0).float().mean())])
        if not row.isfinite().all():
            kept = f"The checkpoint of epoch {epoch} is kept at {checkpoint}." if epoch else "No epoch had finished."
            raise CheckError(f"The SAE's loss stopped being finite in epoch {epoch + 1}. {kept} Lower --rate.")
        state["history"] = torch.cat([state["history"], row[None]])
        if int(state["history"][:, 1].argmin()) == epoch:
            state |= {f"best.{name}": value.cpu().clone() for name, value in sae.state_dict().items()}
        if row[2] > 0:
            sae.revive((activity == 0).nonzero()[:, 0], torch.cat(list(islice(batches(epoch), 8))))
        save_tensors(checkpoint, state | _snapshot(sae, optimizer))
    return Trained(scale.fold(_part(state, "best.")), state["history"], int((scale.weights < 1).sum()))


def first_directions(batches: Iterator[Activations], d_sae: int, seed: int) -> Float[Tensor, "latent d_model"]:
    """Tokens with noise added: a latent that starts near the data is seldom dead, and the noise parts twins."""
    rows: list[Activations] = []
    while sum(map(len, rows)) < d_sae:
        rows.append(next(batches))
    x = torch.cat(rows)[:d_sae]
    return x + torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).to(x)


def _loss(sae: TopK, scale: Scaler, tokens: Tokens) -> float:
    errors = [(sae.error(scale(h).to(sae.decoder.device)).square().sum(), h.numel()) for h in tokens if len(h)]
    return float(sum(total for total, _ in errors)) / sum(count for _, count in errors)


def _part(state: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _snapshot(sae: TopK, optimizer: torch.optim.Adam) -> Tensors:
    adam = {
        f"adam.{at}.{name}": value
        for at, moments in optimizer.state_dict()["state"].items()
        for name, value in moments.items()
    }
    return adam | {f"now.{name}": value for name, value in sae.state_dict().items()}


def _restore(sae: TopK, optimizer: torch.optim.Adam, state: Tensors) -> None:
    sae.load_state_dict(_part(state, "now."))
    moments = {
        at: {name: value.clone() for name, value in _part(state, f"adam.{at}.").items()}
        for at in range(len(sae.state_dict()))
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})

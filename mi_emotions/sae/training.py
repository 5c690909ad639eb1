"""Train on shards of activations, epoch by epoch, with a checkpoint after each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import safetensors.torch
import torch
from jaxtyping import Bool, Float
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
REVIVAL_BATCHES = 8
"""How many batches are searched for badly reconstructed tokens, at which to point dead latents."""
SEED_STRIDE = 100_003
"""A prime far above any number of epochs, so that no two pairs of a seed and an epoch share a shuffle."""


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training run. `SaeSettings` describes them, and calls `d_sae` the width."""

    d_sae: int
    k: int
    rate: float
    epochs: int
    patience: int
    batch: int
    rescale_outliers: bool
    seed: int


@dataclass(frozen=True, eq=False)
class History:
    """What was measured in each finished epoch. A loss of 1 is what predicting the mean would give."""

    table: Float[Tensor, "epoch 3"]
    """The three measures as columns, which is how a checkpoint stores them."""

    def __len__(self) -> int:
        return len(self.table)

    @property
    def training_loss(self) -> Float[Tensor, " epoch"]:
        return self.table[:, 0]

    @property
    def validation_loss(self) -> Float[Tensor, " epoch"]:
        return self.table[:, 1]

    @property
    def dead_share(self) -> Float[Tensor, " epoch"]:
        """The share of latents that never fired during the epoch."""
        return self.table[:, 2]

    @property
    def best_epoch(self) -> int:
        """The epoch with the lowest validation loss, counted from 0."""
        return int(self.validation_loss.argmin())

    def with_epoch(self, training_loss: float, validation_loss: float, dead_share: float) -> "History":
        """Return this history with one more epoch."""
        row = torch.tensor([training_loss, validation_loss, dead_share])
        return History(torch.cat([self.table, row[None]]))

    def last_epoch_is_finite(self) -> bool:
        return bool(self.table[-1].isfinite().all())


@dataclass(frozen=True, eq=False)
class Trained:
    """The outcome of a training run."""

    weights: Tensors
    """The best epoch's weights, under SAELens's names, for raw activations."""
    history: History
    rescaled: int
    """How many outsized dimensions were scaled down."""


class Scaler:
    """Turns raw activations into centred ones with a mean variance of 1, and folds that into the trained weights."""

    def __init__(self, moments: Moments, rescale_outliers: bool) -> None:
        self.mean = moments.mean
        self.weights = dimension_weights(moments.spread) if rescale_outliers else torch.ones_like(self.mean)
        """The factor of each dimension: 1, or less for an outsized one."""
        self.size = (moments.spread * self.weights).square().mean().sqrt().clamp(min=1e-12)
        """The root mean square of the dimensions' standard deviations, once they are weighted."""

    def __call__(self, h: Activations) -> Activations:
        return (h - self.mean) * (self.weights / self.size)

    def fold(self, state: Tensors) -> Tensors:
        """Return SAELens's weights for raw activations, from the state of a `TopK` that was trained on scaled ones.

        Latents come out in the activations' own units, so decoder rows keep unit length in the rescaled space.
        """
        return {
            "W_enc": (state["encoder"] * self.weights).T.contiguous(),
            "b_enc": state["encoder_bias"] * self.size,
            "W_dec": state["decoder"] / self.weights,
            "b_dec": state["decoder_bias"] * self.size / self.weights + self.mean,
        }


def train(
    train_on: Tokens, validate_on: Tokens, moments: Moments, recipe: Recipe, checkpoint: Path, device: torch.device
) -> Trained:
    """Train a top-k SAE until the epochs or the patience run out, and return the epoch with the best validation loss.

    `moments` are those of `train_on`. The run resumes from `checkpoint` if that is whole, and writes it after each
    epoch: the `history`, the best weights (`best.*`), the latest weights (`now.*`) and Adam's state (`adam.*`). Each
    epoch's shuffle comes from the seed and its number alone, so a resumed run equals an unbroken one.
    """
    if moments.count < 2 * recipe.d_sae:
        raise InputError(
            f"Too few tokens: {moments.count:,} cannot train {recipe.d_sae:,} latents, which take "
            f"{2 * recipe.d_sae:,}. Add text with --extra-text, or lower --width."
        )
    scale = Scaler(moments, recipe.rescale_outliers)
    batches = partial(_shuffled_batches, train_on, scale, recipe, device)
    sae = TopK(first_directions(batches(epoch=-1), recipe.d_sae, recipe.seed), recipe.k)
    optimizer = sae.optimizer(recipe.rate)

    state = _read_checkpoint(checkpoint)
    if "now.encoder" in state:
        _restore(sae, optimizer, state)
    history = History(state["history"])

    for epoch in progress.track(range(len(history), recipe.epochs), "Training the SAE"):
        last_epoch = epoch - 1
        if epoch > 0 and last_epoch - history.best_epoch >= recipe.patience:
            break

        training_loss, is_dead = _train_one_epoch(sae, optimizer, batches(epoch), device)
        validation_loss = _loss(sae, scale, validate_on)
        dead_share = float(is_dead.float().mean())
        history = history.with_epoch(training_loss, validation_loss, dead_share)
        if not history.last_epoch_is_finite():
            kept = f"The checkpoint of epoch {epoch} is kept at {checkpoint}." if epoch else "No epoch had finished."
            raise CheckError(f"The SAE's loss stopped being finite in epoch {epoch + 1}. {kept} Lower --rate.")

        state["history"] = history.table
        if history.best_epoch == epoch:
            state |= {f"best.{name}": value.cpu().clone() for name, value in sae.state_dict().items()}
        if dead_share > 0:
            dead_latents = is_dead.nonzero()[:, 0]
            sae.revive(dead_latents, torch.cat(list(islice(batches(epoch), REVIVAL_BATCHES))))
        save_tensors(checkpoint, state | _snapshot(sae, optimizer))

    weights = scale.fold(_with_prefix(state, "best."))
    n_rescaled = int((scale.weights < 1).sum())
    return Trained(weights, history, n_rescaled)


def _shuffled_batches(
    tokens: Tokens, scale: Scaler, recipe: Recipe, device: torch.device, epoch: int
) -> Iterator[Activations]:
    """Yield an epoch's batches of scaled activations. The shards are shuffled, then the tokens of a few at a time."""
    generator = torch.Generator().manual_seed(recipe.seed * SEED_STRIDE + epoch)
    shard_order = torch.randperm(len(tokens.shards), generator=generator).tolist()
    shards = [tokens.shards[index] for index in shard_order]
    for group in chunks(shards, SHUFFLED_SHARDS):
        scaled = torch.cat([scale(activations) for activations in Tokens(list(group))]).to(device)
        row_order = torch.randperm(len(scaled), generator=generator).to(device)
        n_batches = max(1, math.ceil(len(scaled) / recipe.batch))
        for rows in row_order.tensor_split(n_batches):
            if len(rows):
                yield scaled[rows]


def first_directions(batches: Iterator[Activations], d_sae: int, seed: int) -> Float[Tensor, "latent d_model"]:
    """Return a starting direction for each latent: a token's activations with noise added.

    A latent that starts near the data is seldom dead, and the noise parts those that start at identical tokens.
    """
    taken: list[Activations] = []
    while sum(map(len, taken)) < d_sae:
        taken.append(next(batches))
    activations = torch.cat(taken)[:d_sae]
    noise = torch.randn(activations.shape, generator=torch.Generator().manual_seed(seed))
    return activations + noise.to(activations)


def _train_one_epoch(
    sae: TopK, optimizer: torch.optim.Adam, batches: Iterator[Activations], device: torch.device
) -> tuple[float, Bool[Tensor, " latent"]]:
    """Take a step on each batch. Return the batches' mean loss per dimension, and which latents never fired."""
    n_latents, d_model = sae.decoder.shape
    total_loss = torch.zeros((), device=device)
    activity = torch.zeros(n_latents, device=device)
    n_steps = 0
    for batch in batches:
        batch_loss, batch_activity = sae.step(batch, optimizer)
        total_loss = total_loss + batch_loss / d_model
        activity = activity + batch_activity
        n_steps += 1
    return float(total_loss) / n_steps, activity == 0


def _loss(sae: TopK, scale: Scaler, tokens: Tokens) -> float:
    """Return the mean squared error on these tokens, once they are scaled."""
    squared_errors: list[Tensor] = []
    n_values = 0
    for activations in filter(len, tokens):
        squared_errors.append(sae.error(scale(activations).to(sae.decoder.device)).square().sum())
        n_values += activations.numel()
    return float(sum(squared_errors)) / n_values


def _read_checkpoint(checkpoint: Path) -> Tensors:
    """Return a checkpoint's tensors, or only an empty history if the file is missing or damaged."""
    if is_whole(checkpoint):
        return safetensors.torch.load(checkpoint.read_bytes())
    return {"history": torch.empty(0, 3)}


def _with_prefix(state: Tensors, prefix: str) -> Tensors:
    """Return the tensors whose names have this prefix, under the rest of their names."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _snapshot(sae: TopK, optimizer: torch.optim.Adam) -> Tensors:
    """Return what a run needs in order to resume: Adam's state for each parameter, and the latest weights."""
    snapshot: Tensors = {}
    for parameter, adam_state in optimizer.state_dict()["state"].items():
        for name, value in adam_state.items():
            snapshot[f"adam.{parameter}.{name}"] = value
    for name, value in sae.state_dict().items():
        snapshot[f"now.{name}"] = value
    return snapshot


def _restore(sae: TopK, optimizer: torch.optim.Adam, state: Tensors) -> None:
    """Put the SAE and its optimizer back as `_snapshot` found them."""
    sae.load_state_dict(_with_prefix(state, "now."))
    adam_states: dict[int, Tensors] = {}
    for parameter in range(len(sae.state_dict())):
        stored = _with_prefix(state, f"adam.{parameter}.")
        adam_states[parameter] = {name: value.clone() for name, value in stored.items()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": adam_states})

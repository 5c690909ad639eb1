"""A trained SAE, with its losses and its card."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from mi_emotions.experiments.sae.card import model_card
from mi_emotions.framework.records import Record
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.models.directions import Direction
from mi_emotions.sae.dictionary import Dictionary, load_sae
from mi_emotions.sae.quality import Quality

if TYPE_CHECKING:
    from sae_lens import SAE


class SaeNumbers(Quality, Numbers):
    """The SAE's quality on test topics, with its shape and how its training went. Epochs count from 1."""

    in_sample: bool
    layer: int
    width: int
    k: int
    train_tokens: int
    dead_in_training: float
    best_epoch: int
    rescaled_dimensions: int


class TrainedSae(Result[SaeNumbers]):
    """A trained SAE with its losses and its quality, as `train_sae` returns it."""

    losses: pd.DataFrame
    """Each epoch's training loss, validation loss and share of dead latents."""
    latents: pd.DataFrame
    """Each latent's share of training tokens, and its largest activation on them."""
    dictionary: Dictionary

    def __post_init__(self) -> None:
        """Give the dictionary the peaks that are stored in `latents`, since it reads and steers by them."""
        object.__setattr__(self, "dictionary", self.dictionary.with_peaks(self.latents))

    @property
    def sae(self) -> "SAE[Any]":
        """The `sae_lens.SAE`."""
        return self.dictionary.sae

    def feature(self, index: int) -> Direction:
        """Return the direction whose strength 1 adds the feature at its largest activation."""
        return self.dictionary.feature(index, self.dictionary.peak(index))

    def other_files(self) -> dict[str, bytes]:
        return self.dictionary.files() | {"README.md": model_card(self.record, self.numbers).encode()}

    @classmethod
    def other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        return {"dictionary": load_sae(folder, record.model)}

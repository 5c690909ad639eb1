"""A SAELens SAE, tied to the model and layer that it was made for."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from sae_lens import SAE, TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from safetensors import SafetensorError
from torch import Tensor
from transformer_lens.supported_models import MODEL_ALIASES

from mi_emotions.errors import InputError, expect, first_line
from mi_emotions.methods.readers import Reader
from mi_emotions.models.aliases import full_name
from mi_emotions.models.backend import Activations
from mi_emotions.models.directions import Direction
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.model_id import ModelId, id_of
from mi_emotions.store import Tensors

FORMAT_VERSION = 1
PROBE = 1024.0
"""An activation that is large, so that the decoder's bias does not round its step away."""


@dataclass(frozen=True, eq=False)
class Dictionary(Reader):
    sae: Any
    """A `sae_lens.SAE` that works on raw activations."""
    model: ModelId
    layer: int
    peaks: Float[Tensor, " latent"] | None = None
    """Each feature's largest activation, where that has been measured, or 1 for a feature that never fired."""

    what = "This SAE"
    full_colour = 1

    @classmethod
    def from_weights(cls, weights: Tensors, k: int, model: ModelId, layer: int) -> "Dictionary":
        ours = {
            "format_version": FORMAT_VERSION,
            "model": {key: value for key, value in asdict(model).items() if key != "carried_from"},
        }
        metadata = SAEMetadata(
            model_name=model.name, hook_name=HookSite(layer).hook_name, prepend_bos=False, mi_emotions=ours
        )
        sae = TopKSAE(TopKSAEConfig(d_in=model.width, d_sae=len(weights["W_dec"]), k=k, metadata=metadata))
        sae.load_state_dict(weights)
        return cls(sae.requires_grad_(False), model, layer)

    def identity_parts(self) -> list[Any]:
        """An SAE also keeps the norms of the last tokens that it saw, which decide nothing."""
        return [self.sae.state_dict(), str(self.sae.cfg), self.layer, self.peaks]

    def with_peaks(self, latents: pd.DataFrame) -> "Dictionary":
        """With the `peak` of each `feature` from a table, which may have several rows for one feature, or none."""
        largest = latents.groupby("feature").agg({"peak": "max"}).reindex(range(self.d_sae), fill_value=0)
        peaks = torch.tensor(largest["peak"].to_numpy(), dtype=torch.float64)
        return replace(self, peaks=peaks.where(peaks != 0, 1))

    def peak(self, index: int) -> float:
        """A feature's largest activation, or 1 where that is not known."""
        self.require(index)
        return 1.0 if self.peaks is None else float(self.peaks[index])

    @property
    def owner(self) -> ModelId:
        return self.model

    def _owned_by(self, owner: ModelId) -> "Dictionary":
        return replace(self, model=owner)

    @property
    def read_layer(self) -> int:
        return self.layer

    @property
    def names(self) -> list[str]:
        return [str(index) for index in range(self.d_sae)]

    def read_tokens(self, residuals: Activations) -> Float[Tensor, "token latent"]:
        """Each feature's activation, as a share of its peak where that is known."""
        latents = self.encode(residuals)
        return latents if self.peaks is None else latents / self.peaks.to(latents)

    @property
    def caption(self) -> str:
        unit = "" if self.peaks is None else ", each as a share of its largest activation"
        return f"The SAE's features at layer {self.layer}{unit}."

    def shown(self, name: str) -> str:
        return f"feature {name}"

    def _no_such(self, name: str) -> str:
        return f"There is no feature {name}: this SAE has 0 to {self.d_sae - 1}."

    @property
    def d_sae(self) -> int:
        return self.sae.cfg.d_sae

    @property
    def scales_tokens(self) -> bool:
        """Whether it scales each token by that token's own norm."""
        return self.sae.cfg.normalize_activations in ("constant_norm_rescale", "layer_norm")

    def _input(self, h: Activations) -> Activations:
        """An SAE trained on TransformerLens's centred weights saw each token less its own mean."""
        trained_with = self.sae.cfg.metadata.model_from_pretrained_kwargs or {}
        return h - h.mean(-1, keepdim=True) if trained_with.get("center_writing_weights") else h

    @torch.no_grad()
    def encode(self, h: Activations) -> Float[Tensor, "token latent"]:
        return self.sae.encode(self._input(h).to(self.sae.W_dec)).float().to(h.device)

    @torch.no_grad()
    def reconstruct(self, h: Activations) -> Activations:
        given = self._input(h)
        return self.sae.decode(self.sae.encode(given.to(self.sae.W_dec))).to(h) + (h - given)

    @torch.no_grad()
    def steps(self, indices: Sequence[int], at: Activations | None = None) -> Float[Tensor, "feature d_model"]:
        """What one unit of each feature adds to the reconstruction. An SAE that scales each token by its own norm
        needs some typical tokens to do that `at`."""
        if at is None and self.scales_tokens:
            raise InputError("This SAE scales each token by its norm, so give some typical activations as `at`.")
        tokens = self._input(torch.ones(1, self.model.width) if at is None else at).to(self.sae.W_dec)

        def decoded(index: int | None) -> Tensor:
            latents = torch.zeros_like(self.sae.encode(tokens))  # which also tells the SAE each token's norm
            latents[:, [] if index is None else [index]] = PROBE
            return self.sae.decode(latents).float().mean(0).cpu()

        return (torch.stack([decoded(index) for index in indices]) - decoded(None)) / PROBE

    def require(self, index: int) -> None:
        if not 0 <= index < self.d_sae:
            raise InputError(self._no_such(str(index)))

    def feature(self, index: int, activation: float = 1.0, at: Activations | None = None) -> Direction:
        """Strength 1 adds what the feature writes at this activation."""
        self.require(index)
        return Direction.along(f"feature {index}", self.steps([index], at)[0] * activation, self.layer, self.model)

    def files(self) -> dict[str, bytes]:
        """The folder that SAELens loads, by path within a hub repository."""
        with tempfile.TemporaryDirectory() as folder:
            return {
                f"{HookSite(self.layer).hook_name}/{path.name}": path.read_bytes()
                for path in self.sae.save_model(folder)
            }


def load_sae(source: Any, model: ModelId, carry: bool = False) -> Dictionary:
    """Load a SAELens SAE, and check it against a model.

    Args:
        source: A folder, `release:id` (a SAELens release or a hub repository) or a live `sae_lens.SAE`.
        model: `model.id`.
        carry: Accept an SAE of another checkpoint of the same shape, such as the base model's.

    Example:
        >>> feature = me.load_sae("saes/smollm2-360m", model.id).feature(7, activation=10)
    """
    expect(source, SAE | str | Path, "sae", "a folder, release:id or a SAELens SAE")
    model = id_of(model)
    sae = source if isinstance(source, SAE) else _read(str(source))
    metadata, what = sae.cfg.metadata, "This SAE"
    if metadata.mi_emotions:
        owner = ModelId.from_stored(metadata.mi_emotions["model"])
    else:
        is_ours = not metadata.model_name or _plain(metadata.model_name) == _plain(model.name)
        other = ModelId(metadata.model_name or "a model", None, "unknown", sae.cfg.d_in, model.n_layers)
        owner = model if is_ours and sae.cfg.d_in == model.width else other
    try:
        model.require_same(owner, what)
    except InputError:
        if not carry:
            raise
        model = model.taking(owner)
    if sae.cfg.architecture() == "temporal":
        raise InputError(
            f"{what} is temporal: it encodes a token by those before it, and tokens are read one by one here."
        )
    site = re.fullmatch(
        r"blocks\.(\d+)\.hook_resid_(pre|post)|model\.layers\.(\d+)(\.output)?", metadata.hook_name or ""
    )
    layer = int(site[1] or site[3]) + (site[2] != "pre") if site else model.n_layers
    if layer >= model.n_layers:
        raise InputError(
            f"{what} reads {metadata.hook_name}, which is not the residual stream at the input of a block of "
            f"{model.name}."
        )
    return Dictionary(sae, model, layer)


def _read(source: str) -> Any:
    folder = Path(source).expanduser()
    try:
        if folder.is_dir():
            found = [folder] if (folder / "cfg.json").exists() else [path.parent for path in folder.glob("*/cfg.json")]
            if len(found) == 1:
                return _without_paths(SAE.load_from_disk(found[0]))
        elif ":" in source:
            release, _, name = source.rpartition(":")
            return SAE.from_pretrained(release, name)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the SAE {source}: {first_line(error)}") from error
    raise InputError(f"{source} is neither a folder with one SAE's cfg.json nor of the form release:id.")


def _without_paths(sae: Any) -> Any:
    """An SAE of format 1 names its model by a whole path, which must not be saved again."""
    metadata = sae.cfg.metadata
    if metadata.mi_emotions:
        owner = metadata.mi_emotions["model"]
        metadata.model_name = owner["name"] = ModelId.from_stored(owner).name
    return sae


def _plain(name: str) -> str:
    """Registries name a model with or without its owner, or by a TransformerLens alias."""
    official = next((full for full, aliases in MODEL_ALIASES.items() if name in aliases), full_name(name))
    return Path(official).name.lower()

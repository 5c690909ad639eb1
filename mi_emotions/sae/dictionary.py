"""A SAELens SAE, tied to the model and layer that it was made for."""

import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from sae_lens import SAE, TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from safetensors import SafetensorError
from torch import Tensor
from transformer_lens.supported_models import MODEL_ALIASES

from mi_emotions.errors import InputError, expect, first_line
from mi_emotions.models.aliases import full_name
from mi_emotions.models.backend import Rows
from mi_emotions.models.directions import Direction, ModelId, hook_name
from mi_emotions.store import Tensors

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Dictionary:
    sae: Any
    """A `sae_lens.SAE` that works on raw activations."""
    model: ModelId
    layer: int

    @classmethod
    def from_weights(cls, weights: Tensors, k: int, model: ModelId, layer: int) -> "Dictionary":
        ours = {"format_version": FORMAT_VERSION, "model": asdict(model)}
        metadata = SAEMetadata(model_name=model.name, hook_name=hook_name(layer), prepend_bos=False, mi_emotions=ours)
        sae = TopKSAE(TopKSAEConfig(d_in=model.width, d_sae=len(weights["W_dec"]), k=k, metadata=metadata))
        sae.load_state_dict(weights)
        return cls(sae.requires_grad_(False), model, layer)

    @property
    def d_sae(self) -> int:
        return self.sae.cfg.d_sae

    def _input(self, h: Rows) -> Rows:
        """An SAE trained on TransformerLens's centred weights saw each token less its own mean."""
        trained_with = self.sae.cfg.metadata.model_from_pretrained_kwargs or {}
        return h - h.mean(-1, keepdim=True) if trained_with.get("center_writing_weights") else h

    @torch.no_grad()
    def encode(self, h: Rows) -> Float[Tensor, "token latent"]:
        return self.sae.encode(self._input(h).to(self.sae.W_dec)).float().to(h.device)

    @torch.no_grad()
    def reconstruct(self, h: Rows) -> Rows:
        given = self._input(h)
        return self.sae.decode(self.sae.encode(given.to(self.sae.W_dec))).to(h) + (h - given)

    def feature(self, index: int, activation: float = 1.0) -> Direction:
        """Strength 1 adds what the feature writes at this activation."""
        if not 0 <= index < self.d_sae:
            raise InputError(f"There is no feature {index}: this SAE has 0 to {self.d_sae - 1}.")
        return Direction.along(f"feature {index}", self.sae.W_dec[index] * activation, self.layer, self.model)

    def files(self) -> dict[str, bytes]:
        """The folder that SAELens loads, by path within a hub repository."""
        with tempfile.TemporaryDirectory() as folder:
            return {f"{hook_name(self.layer)}/{path.name}": path.read_bytes() for path in self.sae.save_model(folder)}


def load_sae(source: Any, model: ModelId) -> Dictionary:
    """Load a SAELens SAE, and check it against a model.

    Args:
        source: A folder, `release:id` (a SAELens release or a hub repository) or a live `sae_lens.SAE`.
        model: `model.id`.

    Example:
        >>> feature = me.load_sae("saes/smollm2-360m", model.id).feature(7, activation=10)
    """
    expect(source, SAE | str | Path, "sae", "a folder, release:id or a SAELens SAE")
    expect(model, ModelId, "model", "a model's identity, model.id")
    sae = source if isinstance(source, SAE) else _read(str(source))
    metadata, what = sae.cfg.metadata, "This SAE"
    if metadata.mi_emotions:
        model.require_same(ModelId(**metadata.mi_emotions["model"]), what)
    elif sae.cfg.d_in != model.width or (metadata.model_name and _plain(metadata.model_name) != _plain(model.name)):
        raise InputError(
            f"{what} was made for {metadata.model_name or 'a model'} (width {sae.cfg.d_in}), and cannot be used on "
            f"{model}."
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
                return SAE.load_from_disk(found[0])
        elif ":" in source:
            release, _, name = source.rpartition(":")
            return SAE.from_pretrained(release, name)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the SAE {source}: {first_line(error)}") from error
    raise InputError(f"{source} is neither a folder with one SAE's cfg.json nor of the form release:id.")


def _plain(name: str) -> str:
    """Registries name a model with or without its owner, or by a TransformerLens alias."""
    official = next((full for full, aliases in MODEL_ALIASES.items() if name in aliases), full_name(name))
    return Path(official).name.lower()

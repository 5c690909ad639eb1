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
LARGE_ACTIVATION = 1024.0
"""The activation at which a feature's step is measured. It is large, so the decoder's bias cannot round it away."""


@dataclass(frozen=True, eq=False)
class Dictionary(Reader):
    """An SAE of the residual stream at the input of one layer, which reads tokens and gives directions to steer by."""

    sae: SAE[Any]
    """A `sae_lens.SAE` that works on raw activations."""
    model: ModelId
    layer: int
    peaks: Float[Tensor, " latent"] | None = None
    """Each feature's largest activation, where that has been measured, or 1 for a feature that never fired."""

    what = "This SAE"
    full_colour = 1

    @classmethod
    def from_weights(cls, weights: Tensors, k: int, model: ModelId, layer: int) -> "Dictionary":
        """Build a top-k SAE from weights under SAELens's names, with the model and the hook in its metadata."""
        our_metadata = {
            "format_version": FORMAT_VERSION,
            "model": {key: value for key, value in asdict(model).items() if key != "carried_from"},
        }
        metadata = SAEMetadata(
            model_name=model.name, hook_name=HookSite(layer).hook_name, prepend_bos=False, mi_emotions=our_metadata
        )
        sae = TopKSAE(TopKSAEConfig(d_in=model.width, d_sae=len(weights["W_dec"]), k=k, metadata=metadata))
        sae.load_state_dict(weights)
        return cls(sae.requires_grad_(False), model, layer)

    def identity_parts(self) -> list[Any]:
        """Return what decides its numbers. An SAE also keeps the norms of the last tokens it saw, which do not."""
        return [self.sae.state_dict(), str(self.sae.cfg), self.layer, self.peaks]

    def with_peaks(self, latents: pd.DataFrame) -> "Dictionary":
        """Return a copy with each `feature`'s `peak` from a table, which may have several rows for one, or none."""
        largest = latents.groupby("feature").agg({"peak": "max"}).reindex(range(self.d_sae), fill_value=0)
        peaks = torch.tensor(largest["peak"].to_numpy(), dtype=torch.float64)
        return replace(self, peaks=peaks.where(peaks != 0, 1))

    def peak(self, index: int) -> float:
        """Return a feature's largest activation, or 1 where that is not known."""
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
        """Return each feature's activation, as a share of its peak where that is known."""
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

    def _input(self, activations: Activations) -> Activations:
        """Return activations as the SAE expects them.

        An SAE trained on TransformerLens's centred weights saw each token less its own mean.
        """
        trained_with = self.sae.cfg.metadata.model_from_pretrained_kwargs or {}
        if trained_with.get("center_writing_weights"):
            return activations - activations.mean(-1, keepdim=True)
        return activations

    @torch.no_grad()
    def encode(self, h: Activations) -> Float[Tensor, "token latent"]:
        """Return each feature's activation on each token, in float32 and on the tokens' device."""
        latents = self.sae.encode(self._input(h).to(self.sae.W_dec))
        return latents.float().to(h.device)

    @torch.no_grad()
    def reconstruct(self, h: Activations) -> Activations:
        """Return the SAE's reconstruction of each token, with any mean that was taken off it added back."""
        sae_input = self._input(h)
        decoded = self.sae.decode(self.sae.encode(sae_input.to(self.sae.W_dec)))
        return decoded.to(h) + (h - sae_input)

    @torch.no_grad()
    def steps(self, indices: Sequence[int], at: Activations | None = None) -> Float[Tensor, "feature d_model"]:
        """Return what one unit of each of these features adds to the reconstruction.

        For an SAE that scales each token by its own norm, that depends on the token. Such an SAE needs some typical
        activations as `at`, and the step is the mean over them.
        """
        if at is None and self.scales_tokens:
            raise InputError("This SAE scales each token by its norm, so give some typical activations as `at`.")
        activations = torch.ones(1, self.model.width) if at is None else at
        sae_input = self._input(activations).to(self.sae.W_dec)

        def decode_alone(index: int | None) -> Float[Tensor, " d_model"]:
            """Return the mean reconstruction with only this feature active, or with none."""
            latents = torch.zeros_like(self.sae.encode(sae_input))  # which also tells the SAE each token's norm
            if index is not None:
                latents[:, [index]] = LARGE_ACTIVATION
            return self.sae.decode(latents).float().mean(0).cpu()

        with_each_feature = torch.stack([decode_alone(index) for index in indices])
        return (with_each_feature - decode_alone(None)) / LARGE_ACTIVATION

    def require(self, index: int) -> None:
        """Refuse a feature's number that this SAE does not have."""
        if not 0 <= index < self.d_sae:
            raise InputError(self._no_such(str(index)))

    def feature(self, index: int, activation: float = 1.0, at: Activations | None = None) -> Direction:
        """Return the direction whose strength 1 adds what the feature writes at this activation (see `steps`)."""
        self.require(index)
        (step,) = self.steps([index], at)
        return Direction.along(f"feature {index}", step * activation, self.layer, self.model)

    def files(self) -> dict[str, bytes]:
        """Return the files of the folder that SAELens loads, by their paths within a hub repository."""
        hook_name = HookSite(self.layer).hook_name
        with tempfile.TemporaryDirectory() as folder:
            return {f"{hook_name}/{path.name}": path.read_bytes() for path in self.sae.save_model(folder)}


def load_sae(source: SAE[Any] | str | Path, model: ModelId, carry: bool = False) -> Dictionary:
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
    what = Dictionary.what
    owner = _owner(sae, model)
    try:
        model.require_same(owner, what)
    except InputError:
        if not carry:
            raise
        model = model.carrying_from(owner)
    if sae.cfg.architecture() == "temporal":
        raise InputError(
            f"{what} is temporal: it encodes a token by those before it, and tokens are read one by one here."
        )
    hook_name = sae.cfg.metadata.hook_name
    layer = _layer_of_hook(hook_name or "")
    if layer is None or layer >= model.n_layers:
        raise InputError(
            f"{what} reads {hook_name}, which is not the residual stream at the input of a block of {model.name}."
        )
    return Dictionary(sae, model, layer)


def _owner(sae: SAE[Any], model: ModelId) -> ModelId:
    """Return the model that an SAE was made for.

    One that was trained here says so exactly. Any other is taken to be for `model` if it has that model's width, and
    names either that model or none.
    """
    metadata = sae.cfg.metadata
    if metadata.mi_emotions:
        return ModelId.from_stored(metadata.mi_emotions["model"])
    name_fits = not metadata.model_name or _plain_name(metadata.model_name) == _plain_name(model.name)
    if name_fits and sae.cfg.d_in == model.width:
        return model
    return ModelId(metadata.model_name or "a model", None, "unknown", sae.cfg.d_in, model.n_layers)


def _layer_of_hook(hook_name: str) -> int | None:
    """Return the layer at whose input a hook lies, or None if it is not on the residual stream between blocks.

    The name may be TransformerLens's, or that of a Hugging Face block, which stands for the block's output.
    """
    lens_hook = re.fullmatch(r"blocks\.(\d+)\.hook_resid_(pre|post)", hook_name)
    if lens_hook:
        block, side = lens_hook.groups()
        return int(block) if side == "pre" else int(block) + 1
    block_output = re.fullmatch(r"model\.layers\.(?P<block>\d+)(\.output)?", hook_name)
    if block_output:
        return int(block_output["block"]) + 1
    return None


def _read(source: str) -> SAE[Any]:
    """Load an SAE from its own folder, from a folder that holds just one such folder, or from `release:id`."""
    folder = Path(source).expanduser()
    try:
        if folder.is_dir():
            if (folder / "cfg.json").exists():
                sae_folders = [folder]
            else:
                sae_folders = [config.parent for config in folder.glob("*/cfg.json")]
            if len(sae_folders) == 1:
                return _without_paths(SAE.load_from_disk(sae_folders[0]))
        elif ":" in source:
            release, _, sae_id = source.rpartition(":")
            return SAE.from_pretrained(release, sae_id)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the SAE {source}: {first_line(error)}") from error
    raise InputError(f"{source} is neither a folder with one SAE's cfg.json nor of the form release:id.")


def _without_paths(sae: SAE[Any]) -> SAE[Any]:
    """Put the model's public name in an SAE's metadata. Format 1 has a whole path, which must not be saved again."""
    metadata = sae.cfg.metadata
    if metadata.mi_emotions:
        owner = metadata.mi_emotions["model"]
        name = ModelId.from_stored(owner).name
        metadata.model_name = name
        owner["name"] = name
    return sae


def _plain_name(name: str) -> str:
    """Return a model's official name, in lower case and without its owner.

    Registries name a model with or without its owner, or by a TransformerLens alias.
    """
    aliased = (official for official, aliases in MODEL_ALIASES.items() if name in aliases)
    official_name = next(aliased, full_name(name))
    return Path(official_name).name.lower()

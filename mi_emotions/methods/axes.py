"""A pair of axes in the residual stream: what reads a text's emotion, and what steers it."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import safetensors.torch
import torch
from jaxtyping import Float, Int
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mi_emotions.data.builtin import NEUTRAL
from mi_emotions.errors import InputError, expect
from mi_emotions.methods.readers import Reader
from mi_emotions.models.directions import Direction
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.model_id import ModelId

FORMAT_VERSION = 2
NEUTRAL_REACH = 1.5
"""A text that is rated this far from neutral ones is not called neutral."""
NEUTRAL_CORE = 0.5
"""A text that is rated this near to neutral ones is neutral, whichever emotion it points toward."""
MIN_HELD_OUT_R = 0.3
"""An axis under this gives no scores unless they are asked for."""


@dataclass(frozen=True)
class ReadoutSpec:
    """Where and how activations were read."""

    model: ModelId
    layer: int
    readout: str
    question: str
    cue: str


@dataclass(frozen=True, eq=False)
class Axes(Reader):
    """A pair of axes and the emotions' own vectors, at one layer of one model."""

    site: ReadoutSpec
    labels: tuple[str, str]
    """`valence` and `arousal`, or `pc1` and the like for a component that nothing could name."""
    unit: str
    """Of `scores`: `rating`, from 1 to 9, for fitted axes, and `sigma` for principal ones."""
    emotions: tuple[str, ...]
    directions: Float[Tensor, "2 d_model"]
    """Unit length."""
    sigma: Float[Tensor, "2"]
    """The standard deviation of the emotions' projections on each direction."""
    centre: Float[Tensor, " d_model"]
    """The mean of all emotions."""
    vectors: Float[Tensor, "emotion d_model"]
    """Each emotion's mean, less the centre."""
    metric: Float[Tensor, " d_model"]
    """The weight of each dimension in a comparison: 1, or less for an outsized one."""
    weights: Float[Tensor, "2 d_model"]
    offset: Float[Tensor, "2"]
    neutral: Float[Tensor, " d_model"] | None = None
    """The mean of texts with no emotion, less the centre."""
    held_out_r: tuple[float | None, ...] = (None, None)
    """How well each axis rated emotions that were left out of its fit, where that was measured."""

    @property
    def failed(self) -> list[bool]:
        return [r is not None and r < MIN_HELD_OUT_R for r in self.held_out_r]

    @property
    def failures(self) -> dict[str, str]:
        """For each axis that failed its held-out test, the beginning of a sentence that says so."""
        whose = "" if self.site.readout == "cued" else "tokens' "
        return {
            label: f"The {whose}{label} axis rated held-out emotions at only r = {r:.2f}, under {MIN_HELD_OUT_R}"
            for label, r, failed in zip(self.labels, self.held_out_r, self.failed, strict=True)
            if failed
        }

    def require_passed(self, use: str, labels: Collection[str] | None = None) -> None:
        """Refuse to let these axes, or both, be put to this `use` if one failed its held-out test."""
        for label, failure in self.failures.items():
            if labels is None or label in labels:
                raise InputError(f"{failure}, so it cannot {use}. Pass --unchecked to use it all the same.")

    def __repr__(self) -> str:
        site = self.site
        return f"Axes({' and '.join(self.labels)}, {site.readout} readout, layer {site.layer} of {site.model.name})"

    what = "This pair of axes"

    @property
    def owner(self) -> ModelId:
        return self.site.model

    def _owned_by(self, owner: ModelId) -> "Axes":
        return replace(self, site=replace(self.site, model=owner))

    @property
    def read_layer(self) -> int:
        return self.site.layer

    @property
    def names(self) -> tuple[str, str]:
        return self.labels

    def read_tokens(self, residuals: Float[Tensor, "token d_model"]) -> Float[Tensor, "token 2"]:
        """Each token's projection on both axes, in σ."""
        return self.project(residuals) / self.sigma.clamp(min=1e-30)

    @property
    def caption(self) -> str:
        return f"Each token on the {self.site.readout} axes at layer {self.site.layer}."

    def project(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 2"]:
        return (h - self.centre) @ self.directions.T

    def toward(self, first: float, second: float) -> list[float]:
        """The strengths, in σ of each axis, that take the mean of all emotions to these scores."""
        gains = self.weights @ (self.directions * self.sigma[:, None]).T
        return (torch.linalg.pinv(gains.double()) @ (torch.tensor([first, second]) - self.offset).double()).tolist()

    def scores(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 2"]:
        return (h - self.centre) @ self.weights.T + self.offset

    def similarity(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... emotion"]:
        """The cosine with each emotion's vector."""
        normalize = torch.nn.functional.normalize
        return normalize((h - self.centre) * self.metric, dim=-1) @ normalize(self.vectors * self.metric, dim=-1).T

    def ratings(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 2"]:
        """`scores`, kept within the scale if they have one."""
        return self.scores(h).clamp(1, 9) if self.unit == "rating" else self.scores(h)

    def nearest(self, h: Float[Tensor, "... d_model"]) -> Int[Tensor, "..."]:
        """The index of the nearest emotion, or −1 for a text that is neutral."""
        best, nearest = self.similarity(h).max(-1)
        if self.neutral is None:
            return nearest
        is_neutral = torch.cosine_similarity((h - self.centre) * self.metric, self.neutral * self.metric, dim=-1) > best
        if self.unit == "rating":
            distance = (self.scores(h) - self.scores(self.centre + self.neutral)).norm(dim=-1)
            is_neutral = (is_neutral & (distance < NEUTRAL_REACH)) | (distance < NEUTRAL_CORE)
        return nearest.masked_fill(is_neutral, -1)

    def name(self, index: int) -> str:
        return NEUTRAL if index < 0 else self.emotions[index]

    def axis(self, label: str) -> Direction:
        if label not in self.labels:
            raise InputError(
                f"These axes have no {label}: naming it takes ratings, or stories for happy and sad (valence) "
                "and excited and calm (arousal). An emotion's own direction still works."
            )
        at = self.labels.index(label)
        return Direction(label, self.directions[at], self.site.layer, float(self.sigma[at]), self.site.model)

    @property
    def valence(self) -> Direction:
        return self.axis("valence")

    @property
    def arousal(self) -> Direction:
        return self.axis("arousal")

    def emotion(self, name: str) -> Direction:
        """Strength 1 adds the emotion's whole vector."""
        if expect(name, str, "name", "an emotion's name").lower() not in self.emotions:
            raise InputError(f"Unknown emotion {name!r}: these axes have {', '.join(self.emotions)}.")
        return Direction.along(name, self.vectors[self.emotions.index(name.lower())], self.site.layer, self.site.model)

    def angle(self, degrees: float) -> Direction:
        """0° is pleasant and 90° aroused. Strength 1 is 1σ."""
        v, a, radians = self.valence, self.arousal, math.radians(degrees)
        step = math.cos(radians) * v.scale * v.vector + math.sin(radians) * a.scale * a.vector
        return Direction.along(f"{degrees:g}°", step, self.site.layer, self.site.model)


TENSORS = [
    field.name for field in fields(Axes) if field.name not in ("site", "labels", "unit", "emotions", "held_out_r")
]


def axes_to_bytes(pairs: Mapping[str, Axes]) -> bytes:
    tensors = {
        f"{name}.{part}": tensor.contiguous().clone()
        for name, axes in pairs.items()
        for part in TENSORS
        if (tensor := getattr(axes, part)) is not None
    }
    about = {
        name: json.dumps(
            {
                **asdict(axes.site),
                "hook": HookSite(axes.site.layer).hook_name,
                "labels": axes.labels,
                "unit": axes.unit,
                "emotions": axes.emotions,
                "held_out_r": axes.held_out_r,
            }
        )
        for name, axes in pairs.items()
    }
    return safetensors.torch.save(tensors, {"format_version": str(FORMAT_VERSION), **about})


def load_axes(path: str | Path) -> dict[str, Axes]:
    """Every pair of axes in an `axes.safetensors`, by name.

    Example:
        >>> axes = me.load_axes("results/smollm2-360m/circumplex/axes.safetensors")["default"]
    """
    pairs, path = {}, Path(expect(path, str | Path, "path", "a file's path")).expanduser()
    try:
        opened = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged, or is no axes.safetensors.") from error
    with opened as file:
        metadata, stored = dict(file.metadata() or {}), set(file.keys())
        if metadata.pop("format_version", None) not in ("1", "2") or "checksum" in metadata:
            raise InputError(f"{path.name} does not hold axes that this release can read.")
        for name in sorted(metadata):
            about = json.loads(metadata[name])
            model = ModelId.from_stored(about["model"])
            site = ReadoutSpec(model, about["layer"], about["readout"], about["question"], about["cue"])
            tensors = {
                part: file.get_tensor(f"{name}.{part}").clone() for part in TENSORS if f"{name}.{part}" in stored
            }
            pairs[name] = Axes(
                site,
                tuple(about["labels"]),
                about["unit"],
                tuple(about["emotions"]),
                **tensors,
                held_out_r=tuple(about.get("held_out_r", (None, None))),
            )
    return pairs

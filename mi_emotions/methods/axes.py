"""A pair of axes in the residual stream: what reads a text's emotion, and what steers it."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import safetensors.torch
import torch
from jaxtyping import Float
from safetensors import safe_open
from torch import Tensor

from mi_emotions.errors import InputError
from mi_emotions.models.directions import Direction, ModelId, hook_name

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Site:
    """Where and how activations were read."""

    model: ModelId
    layer: int
    readout: str
    question: str
    cue: str


@dataclass(frozen=True, eq=False)
class Axes:
    site: Site
    labels: tuple[str, str]
    """`valence` and `arousal`, or `pc1` and the like for a component that nothing could name."""
    unit: str
    """Of `scores`: `rating`, from 1 to 9, for fitted axes, and `sigma` for principal ones."""
    emotions: tuple[str, ...]
    directions: Float[Tensor, "2 width"]
    """Unit length."""
    sigma: Float[Tensor, "2"]
    """The standard deviation of the emotions' projections on each direction."""
    centre: Float[Tensor, " width"]
    """The mean of all emotions."""
    vectors: Float[Tensor, "emotion width"]
    """Each emotion's mean, less the centre."""
    metric: Float[Tensor, " width"]
    """The weight of each dimension in a comparison: 1, or less for an outsized one."""
    weights: Float[Tensor, "2 width"]
    offset: Float[Tensor, "2"]

    def __repr__(self) -> str:
        site = self.site
        return f"Axes({' and '.join(self.labels)}, {site.readout} readout, layer {site.layer} of {site.model.name})"

    def project(self, h: Float[Tensor, "... width"]) -> Float[Tensor, "... 2"]:
        return (h - self.centre) @ self.directions.T

    def scores(self, h: Float[Tensor, "... width"]) -> Float[Tensor, "... 2"]:
        return (h - self.centre) @ self.weights.T + self.offset

    def similarity(self, h: Float[Tensor, "... width"]) -> Float[Tensor, "... emotion"]:
        """The cosine with each emotion's vector."""
        normalize = torch.nn.functional.normalize
        return normalize((h - self.centre) * self.metric, dim=-1) @ normalize(self.vectors * self.metric, dim=-1).T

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
        if name.lower() not in self.emotions:
            raise InputError(f"Unknown emotion {name!r}: these axes have {', '.join(self.emotions)}.")
        return Direction.along(name, self.vectors[self.emotions.index(name.lower())], self.site.layer, self.site.model)

    def angle(self, degrees: float) -> Direction:
        """0° is pleasant and 90° aroused. Strength 1 is 1σ."""
        v, a, radians = self.valence, self.arousal, math.radians(degrees)
        step = math.cos(radians) * v.scale * v.vector + math.sin(radians) * a.scale * a.vector
        return Direction.along(f"{degrees:g}°", step, self.site.layer, self.site.model)


TENSORS = [field.name for field in fields(Axes) if field.name not in ("site", "labels", "unit", "emotions")]


def axes_to_bytes(pairs: Mapping[str, Axes]) -> bytes:
    tensors = {
        f"{name}.{part}": getattr(axes, part).contiguous().clone() for name, axes in pairs.items() for part in TENSORS
    }
    about = {
        name: json.dumps(
            {
                **asdict(axes.site),
                "hook": hook_name(axes.site.layer),
                "labels": axes.labels,
                "unit": axes.unit,
                "emotions": axes.emotions,
            }
        )
        for name, axes in pairs.items()
    }
    return safetensors.torch.save(tensors, {"format_version": str(FORMAT_VERSION), **about})


def load_axes(path: str | Path) -> dict[str, Axes]:
    """Every pair of axes in an `axes.safetensors`, by name."""
    pairs = {}
    with safe_open(path, "pt") as file:
        metadata = dict(file.metadata() or {})
        if metadata.pop("format_version", None) != str(FORMAT_VERSION):
            raise InputError(f"{Path(path).name} does not hold axes that this release can read.")
        for name in sorted(metadata):
            about = json.loads(metadata[name])
            site = Site(ModelId(**about["model"]), about["layer"], about["readout"], about["question"], about["cue"])
            tensors = {part: file.get_tensor(f"{name}.{part}").clone() for part in TENSORS}
            pairs[name] = Axes(site, tuple(about["labels"]), about["unit"], tuple(about["emotions"]), **tensors)
    return pairs

"""A pair of axes in the residual stream: what reads a text's emotion, and what steers it."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from jaxtyping import Bool, Float
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.functional import normalize

from mi_emotions.errors import InputError, expect
from mi_emotions.methods.readers import Reader
from mi_emotions.models.directions import Direction
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.model_id import ModelId

FORMAT_VERSION = 2
MIDPOINT = 5
"""The middle of the scale of ratings."""
NEUTRAL_REACH = 1.5
"""A text that is rated this far from neutral ones is not called neutral."""
NEUTRAL_CORE = 0.5
"""A text that is rated this near to neutral ones is neutral, whichever emotion it points toward."""
MIN_HELD_OUT_R = 0.3
"""An axis whose held-out correlation is under this gives no scores unless they are asked for."""


@dataclass(frozen=True)
class ReadoutSpec:
    """Where and how activations were read."""

    model: ModelId
    layer: int
    readout: str
    """How a text becomes one vector. The `cued` readout is the last token of the cue, which follows the question."""
    question: str
    """What the cued readout asks the model about a text's feeling."""
    cue: str
    """The beginning of the answer to that question."""


@dataclass(frozen=True, eq=False)
class Axes(Reader):
    """A pair of axes and the emotions' own vectors, at one layer of one model."""

    site: ReadoutSpec
    labels: tuple[str, str]
    """The names of the axes: `valence` and `arousal`, or `pc1` and the like for a component that nothing could name."""
    unit: str
    """The unit of `scores`: `rating`, from 1 to 9, for fitted axes, and `sigma` for principal ones."""
    emotions: tuple[str, ...]
    directions: Float[Tensor, "2 d_model"]
    """The direction of each axis, at unit length."""
    sigma: Float[Tensor, "2"]
    """The standard deviation along each direction: of the emotions, or of neutral tokens for the axes that colour."""
    centre: Float[Tensor, " d_model"]
    """The mean of all emotions, or of neutral tokens for the axes that colour."""
    vectors: Float[Tensor, "emotion d_model"]
    """Each emotion's mean, less the centre."""
    metric: Float[Tensor, " d_model"]
    """The weight of each dimension in a comparison: 1, or less for an outsized one."""
    weights: Float[Tensor, "2 d_model"]
    """The reading weights, which turn an activation less the centre into scores."""
    offset: Float[Tensor, "2"]
    """The scores of the centre."""
    neutral: Float[Tensor, " d_model"] | None = None
    """The mean of texts with no emotion, less the centre."""
    held_out_r: tuple[float | None, ...] = (None, None)
    """How well each axis rated emotions, or kinds of text, that were left out of its fit, where that was measured."""
    grades: tuple[str, ...] = ()
    """For axes that were fitted to colour tokens, each of those figures in words, with its interval and baselines."""
    is_bundled: bool = False
    """Whether they are known to be of the bundled stories, emotions and ratings, and of none of the user's own."""

    @property
    def failed(self) -> list[bool]:
        """Whether each axis failed its held-out test. One that was not tested has not failed."""
        return [r is not None and r < MIN_HELD_OUT_R for r in self.held_out_r]

    @property
    def failures(self) -> dict[str, str]:
        """The beginning of a sentence about each axis that failed its held-out test, which says that it did."""
        whose = "" if self.site.readout == "cued" else "tokens' "
        held_out = "texts" if self.grades else "emotions"
        return {
            label: f"The {whose}{label} axis rated held-out {held_out} at only r = {r:.2f}, under {MIN_HELD_OUT_R}"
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
        """Return each token's projection on both axes, in σ."""
        return self.project(residuals) / self.sigma.clamp(min=1e-30)

    @property
    def caption(self) -> str:
        if self.grades:
            return f"Each token's valence and arousal at layer {self.site.layer}, in σ of neutral tokens."
        return f"Each token on the {self.site.readout} axes at layer {self.site.layer}."

    def grade_of(self, name: str) -> str:
        if self.grades:
            return self.grades[self.labels.index(name)]
        r = self.held_out_r[self.labels.index(name)]
        if r is None:
            return f"The {name} axis has no held-out test."
        return f"The {name} axis rated held-out emotions at r = {r:.2f}, on stories like those that it was fitted on."

    def project(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 2"]:
        """Return the projection of activations on both directions, measured from the centre."""
        return (h - self.centre) @ self.directions.T

    def toward(self, first: float, second: float) -> list[float]:
        """Return the steering strengths, in σ of each axis, that take the mean of all emotions to these scores."""
        steering_vectors = self.directions * self.sigma[:, None]
        scores_per_strength = self.weights @ steering_vectors.T
        wanted_change = torch.tensor([first, second]) - self.offset
        return (torch.linalg.pinv(scores_per_strength.double()) @ wanted_change.double()).tolist()

    def scores(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 2"]:
        """Return the scores of activations on both axes, in `unit`."""
        return (h - self.centre) @ self.weights.T + self.offset

    def similarity(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... emotion"]:
        """Return the cosine of activations with each emotion's vector."""
        unit_activations = normalize((h - self.centre) * self.metric, dim=-1)
        unit_vectors = normalize(self.vectors * self.metric, dim=-1)
        return unit_activations @ unit_vectors.T

    def ratings(self, h: Float[Tensor, "... d_model"]) -> Float[Tensor, "... 2"]:
        """Return `scores`, kept within the scale from 1 to 9 if they are ratings."""
        scores = self.scores(h)
        return scores.clamp(1, 9) if self.unit == "rating" else scores

    def is_neutral(self, h: Float[Tensor, "... d_model"]) -> Bool[Tensor, "..."]:
        """Return whether a text is nearer, by cosine, to neutral texts than to any emotion, and is rated like them."""
        best_cosine = self.similarity(h).amax(-1)
        if self.neutral is None:
            return torch.zeros_like(best_cosine, dtype=torch.bool)
        neutral_cosine = torch.cosine_similarity((h - self.centre) * self.metric, self.neutral * self.metric, dim=-1)
        is_nearest = neutral_cosine > best_cosine
        if self.unit != "rating":
            return is_nearest
        distance = (self.scores(h) - self.scores(self.centre + self.neutral)).norm(dim=-1)
        return (is_nearest & (distance < NEUTRAL_REACH)) | (distance < NEUTRAL_CORE)

    @property
    def midpoint(self) -> float:
        """The score that is neither pleasant nor unpleasant."""
        return MIDPOINT if self.unit == "rating" else 0

    def axis(self, label: str) -> Direction:
        """Return the steering direction of the axis with this label. Strength 1 is 1σ."""
        if label not in self.labels:
            raise InputError(
                f"These axes have no {label}: naming it takes ratings, or stories for happy and sad (valence) "
                "and excited and calm (arousal). An emotion's own direction still works."
            )
        index = self.labels.index(label)
        return Direction(label, self.directions[index], self.site.layer, float(self.sigma[index]), self.site.model)

    @property
    def valence(self) -> Direction:
        return self.axis("valence")

    @property
    def arousal(self) -> Direction:
        return self.axis("arousal")

    def emotion(self, name: str) -> Direction:
        """Return the steering direction of an emotion. Strength 1 adds its whole vector, from the centre."""
        expect(name, str, "name", "an emotion's name")
        if name.lower() not in self.emotions:
            raise InputError(f"Unknown emotion {name!r}: these axes have {', '.join(self.emotions)}.")
        vector = self.vectors[self.emotions.index(name.lower())]
        return Direction.along(name, vector, self.site.layer, self.site.model)

    def angle(self, degrees: float) -> Direction:
        """Return the steering direction at an angle in the plane: 0° is pleasant and 90° aroused. Strength 1 is 1σ."""
        valence = self.valence
        arousal = self.arousal
        radians = math.radians(degrees)
        valence_step = math.cos(radians) * valence.scale * valence.vector
        arousal_step = math.sin(radians) * arousal.scale * arousal.vector
        return Direction.along(f"{degrees:g}°", valence_step + arousal_step, self.site.layer, self.site.model)


DESCRIBED = ("site", "labels", "unit", "emotions", "held_out_r", "grades", "is_bundled")
TENSORS = [field.name for field in fields(Axes) if field.name not in DESCRIBED]
"""The fields of `Axes` that are stored as tensors. The others are stored as JSON, in the file's metadata."""


def axes_to_bytes(pairs: Mapping[str, Axes]) -> bytes:
    """Return the content of an `axes.safetensors` that holds these pairs of axes under their names."""
    tensors: dict[str, Tensor] = {}
    for name, axes in pairs.items():
        for part in TENSORS:
            tensor = getattr(axes, part)
            if tensor is not None:
                tensors[f"{name}.{part}"] = tensor.contiguous().clone()
    descriptions = {name: _description(axes) for name, axes in pairs.items()}
    return safetensors.torch.save(tensors, {"format_version": str(FORMAT_VERSION), **descriptions})


def _description(axes: Axes) -> str:
    """Return, as JSON, all that is stored of a pair of axes apart from its tensors."""
    return json.dumps(
        {
            **asdict(axes.site),
            "hook": HookSite(axes.site.layer).hook_name,
            "labels": axes.labels,
            "unit": axes.unit,
            "emotions": axes.emotions,
            "held_out_r": axes.held_out_r,
            "grades": axes.grades,
            "is_bundled": axes.is_bundled,
        }
    )


def load_axes(path: str | Path) -> dict[str, Axes]:
    """Return every pair of axes in an `axes.safetensors`, by name.

    Example:
        >>> axes = me.load_axes("results/smollm2-360m/circumplex/axes.safetensors")["default"]
    """
    expect(path, str | Path, "path", "a file's path")
    path = Path(path).expanduser()
    try:
        opened = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged, or is no axes.safetensors.") from error
    with opened as file:
        metadata = dict(file.metadata() or {})
        stored_keys = set(file.keys())
        format_version = metadata.pop("format_version", None)
        if format_version not in ("1", "2") or "checksum" in metadata:
            raise InputError(f"{path.name} does not hold axes that this release can read.")
        return {name: _read_axes(file, stored_keys, name, json.loads(metadata[name])) for name in sorted(metadata)}


def _read_axes(file: safe_open, stored_keys: Collection[str], name: str, description: Mapping[str, Any]) -> Axes:
    """Return the pair of axes that an open file holds under `name`."""
    site = ReadoutSpec(
        model=ModelId.from_stored(description["model"]),
        layer=description["layer"],
        readout=description["readout"],
        question=description["question"],
        cue=description["cue"],
    )
    tensors: dict[str, Tensor] = {}
    for part in TENSORS:
        key = f"{name}.{part}"
        if key in stored_keys:
            tensors[part] = file.get_tensor(key).clone()
    return Axes(
        site=site,
        labels=tuple(description["labels"]),
        unit=description["unit"],
        emotions=tuple(description["emotions"]),
        **tensors,
        held_out_r=tuple(description.get("held_out_r", (None, None))),
        grades=tuple(description.get("grades", ())),
        is_bundled=description.get("is_bundled", False),
    )

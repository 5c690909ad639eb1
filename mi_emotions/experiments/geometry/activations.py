"""Activations that were captured elsewhere: read from a file, checked, and labelled as stories are."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.data import builtin, inputs
from mi_emotions.data.inputs import Story
from mi_emotions.errors import InputError, blaming, expect, first_line
from mi_emotions.files import digest, tensor_digest
from mi_emotions.methods.splits import first_uses
from mi_emotions.models.model_id import ModelId


@dataclass(frozen=True, eq=False)
class OutsideActivations:
    """The rows that count, which are those that are not neutral and repeat no earlier one."""

    values: Float[Tensor, "row layer d_model"]
    rows: list[Story]
    """Each row's emotion and topic, with a hash of its values as its text."""
    layers: list[int]
    """The layers' own numbers."""
    neutral: Float[Tensor, "layer d_model"] | None
    left_out: int

    @classmethod
    def checked(
        cls,
        activations: Any,
        emotions: Sequence[str],
        topics: Sequence[str] | None,
        layers: Sequence[int] | None,
        neutral: Any,
    ) -> "OutsideActivations":
        """From the arguments of `geometry`, which are refused if they do not fit together."""
        values = _numbers(activations, "activations")
        if values.ndim == 2:
            values = values[:, None]
        if values.ndim != 3 or 0 in values.shape or values.shape[2] < 2:
            raise InputError(
                f"`activations` must be rows × layers × width, or rows × width, not {tuple(values.shape)}."
            )

        n_layers = values.shape[1]
        numbered = _listed(range(n_layers) if layers is None else layers, n_layers, "layers")
        if len({expect(layer, Integral, "layers", "whole numbers") for layer in numbered}) < len(numbered):
            raise InputError("`layers` names a layer twice.")

        if neutral is not None:
            neutral = _numbers(neutral, "neutral")
            if neutral.numel() != values[0].numel():
                raise InputError(
                    f"`neutral` must be layers × width, {tuple(values.shape[1:])}, not {tuple(neutral.shape)}."
                )
            neutral = neutral.reshape(values.shape[1:])

        rows = _rows(values, emotions, topics)
        is_first = first_uses([f"{row.emotion}\0{row.text}"] for row in rows)
        kept = is_first & [row.emotion != builtin.NEUTRAL for row in rows]
        kept_rows = [row for row, is_kept in zip(rows, kept, strict=True) if is_kept]
        kept_values = values if kept.all() else values[torch.from_numpy(kept)]
        return cls(kept_values, kept_rows, numbered, neutral, left_out=len(rows) - len(kept_rows))

    def at(self, layer: int) -> Float[Tensor, "row d_model"]:
        return self.values[:, self.layers.index(layer)]

    def neutral_at(self, layer: int) -> Float[Tensor, " d_model"] | None:
        return None if self.neutral is None else self.neutral[self.layers.index(layer)]

    def model_id(self, name: str) -> ModelId:
        """An identity for the unknown model, with a hash of the activations in place of one of its weights."""
        hashed = digest([row.text for row in self.rows])
        return ModelId(name, hashed, hashed, self.values.shape[2], max(self.layers) + 1)


def read_arrays(file: Path) -> dict[str, Any]:
    """The keywords of `geometry` that an .npz file holds. Nothing is unpickled."""
    names = {
        "activations": "activations",
        "emotion": "emotions",
        "topic": "topics",
        "layers": "layers",
        "neutral": "neutral",
    }
    try:
        with file.open("rb") as opened, np.lib.npyio.NpzFile(opened) as arrays:
            if missing := [name for name in ("activations", "emotion") if name not in arrays]:
                raise InputError(f"it has no array {missing[0]!r}, only {', '.join(arrays) or 'none'}")
            return {keyword: arrays[name] for name, keyword in names.items() if name in arrays}
    except (OSError, ValueError, BadZipFile) as error:
        hint = " Save labels as text, with np.array(labels, dtype=str)." * ("pickle" in str(error))
        raise InputError(f"Cannot read {file.name} as an .npz file: {first_line(error).rstrip('.')}.{hint}") from error


def _numbers(given: Any, name: str) -> Tensor:
    try:
        x = given.detach().cpu().float() if isinstance(given, Tensor) else torch.tensor(np.asarray(given, np.float32))
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be an array or tensor of numbers, not this {type(given).__name__}.") from error
    if not x.isfinite().all():
        raise InputError(f"`{name}` holds NaN or infinity, first at {(~x.isfinite()).nonzero()[0].tolist()}.")
    return x


def _listed(given: Any, count: int, name: str) -> list[Any]:
    listed = np.atleast_1d(
        given if hasattr(given, "__array__") or not isinstance(given, Iterable) else list(given)
    ).tolist()
    if len(listed) != count or isinstance(given, str):
        raise InputError(
            f"`{name}` must be a list with one entry for each of the activations' {count}, not {len(listed)}."
        )
    return [item.decode() if isinstance(item, bytes) else item for item in listed]


def _rows(x: Tensor, emotions: Any, topics: Any) -> list[Story]:
    """A row's hash stands for its text, so that labels, copies and the split are treated as they are for stories."""
    labels = zip(
        _listed(emotions, len(x), "emotions"),
        [None] * len(x) if topics is None else _listed(topics, len(x), "topics"),
        strict=True,
    )
    with blaming("The labels"):
        return inputs.stories_from(
            {"emotion": label, "text": tensor_digest(h), "topic": topic}
            for (label, topic), h in zip(labels, x, strict=True)
        )


def read_ratings(given: Any, columns: Any) -> Mapping[str, tuple[float, float]]:
    if given is None:
        return builtin.WIDE_RATINGS
    if not isinstance(given, Mapping):
        return inputs.read_ratings(
            expect(given, str | Path | list | tuple, "ratings", "a path or a dict"), columns, any_scale=True
        )
    pairs = _numbers(list(given.values()), "ratings")
    if pairs.shape[1:] != (2,):
        raise InputError("`ratings` must give each word a valence and an arousal.")
    return {str(word).strip().lower(): (float(pair[0]), float(pair[1])) for word, pair in given.items()}

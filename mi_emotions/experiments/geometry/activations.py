"""Activations that were captured elsewhere: read from a file, checked, and labelled as stories are."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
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

KEYWORDS_BY_ARRAY = {
    "activations": "activations",
    "emotion": "emotions",
    "topic": "topics",
    "layers": "layers",
    "neutral": "neutral",
}
"""The keyword of `geometry` that each array of an .npz file is passed as."""
REQUIRED_ARRAYS = ("activations", "emotion")


@dataclass(frozen=True, eq=False)
class OutsideActivations:
    """The rows that count, which are those that are not neutral and repeat no earlier one."""

    values: Float[Tensor, "row layer d_model"]
    rows: list[Story]
    """Each row's emotion and topic, with a hash of its values as its text."""
    layers: list[int]
    """The layers' own numbers."""
    neutral: Float[Tensor, "layer d_model"] | None
    """The neutral activations, whose direction is to be projected out."""
    left_out: int
    """How many rows were neutral, or repeated an earlier one."""

    @classmethod
    def checked(
        cls,
        activations: Any,
        emotions: Sequence[str],
        topics: Sequence[str] | None,
        layers: Sequence[int] | None,
        neutral: Any,
    ) -> "OutsideActivations":
        """Build it from the arguments of `geometry`, which are refused if they do not fit together."""
        values = _finite_tensor(activations, "activations")
        if values.ndim == 2:
            values = values[:, None]
        if values.ndim != 3 or 0 in values.shape or values.shape[2] < 2:
            raise InputError(
                f"`activations` must be rows × layers × width, or rows × width, not {tuple(values.shape)}."
            )

        layer_numbers = _layer_numbers(layers, n_layers=values.shape[1])
        if neutral is not None:
            neutral = _finite_tensor(neutral, "neutral")
            if neutral.numel() != values[0].numel():
                raise InputError(
                    f"`neutral` must be layers × width, {tuple(values.shape[1:])}, not {tuple(neutral.shape)}."
                )
            neutral = neutral.reshape(values.shape[1:])

        rows = _labelled_rows(values, emotions, topics)
        is_first = first_uses([f"{row.emotion}\0{row.text}"] for row in rows)
        is_kept = is_first & [row.emotion != builtin.NEUTRAL for row in rows]
        kept_rows = [row for row, keep in zip(rows, is_kept, strict=True) if keep]
        kept_values = values if is_kept.all() else values[torch.from_numpy(is_kept)]
        return cls(kept_values, kept_rows, layer_numbers, neutral, left_out=len(rows) - len(kept_rows))

    def at(self, layer: int) -> Float[Tensor, "row d_model"]:
        return self.values[:, self.layers.index(layer)]

    def neutral_at(self, layer: int) -> Float[Tensor, " d_model"] | None:
        return None if self.neutral is None else self.neutral[self.layers.index(layer)]

    def model_id(self, name: str) -> ModelId:
        """Return an identity for the unknown model, with a hash of the activations in place of one of its weights."""
        hashed = digest([row.text for row in self.rows])
        _, _, width = self.values.shape
        n_layers = max(self.layers) + 1
        return ModelId(name, hashed, hashed, width, n_layers)


def read_arrays(file: Path) -> dict[str, Any]:
    """Return the keywords of `geometry` that an .npz file holds. Nothing is unpickled."""
    try:
        with file.open("rb") as opened, np.lib.npyio.NpzFile(opened) as arrays:
            for name in REQUIRED_ARRAYS:
                if name not in arrays:
                    raise InputError(f"it has no array {name!r}, only {', '.join(arrays) or 'none'}")
            return {keyword: arrays[name] for name, keyword in KEYWORDS_BY_ARRAY.items() if name in arrays}
    except (OSError, ValueError, BadZipFile) as error:
        hint = ""
        if "pickle" in str(error):
            hint = " Save labels as text, with np.array(labels, dtype=str)."
        raise InputError(f"Cannot read {file.name} as an .npz file: {first_line(error).rstrip('.')}.{hint}") from error


def _finite_tensor(argument: Any, name: str) -> Tensor:
    """Return the argument of this name as a float32 tensor on the CPU. It must hold only finite numbers."""
    try:
        if isinstance(argument, Tensor):
            tensor = argument.detach().cpu().float()
        else:
            tensor = torch.tensor(np.asarray(argument, np.float32))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`{name}` must be an array or tensor of numbers, not this {type(argument).__name__}."
        ) from error
    if not tensor.isfinite().all():
        raise InputError(f"`{name}` holds NaN or infinity, first at {(~tensor.isfinite()).nonzero()[0].tolist()}.")
    return tensor


def _plain_list(argument: Any, length: int, name: str) -> list[Any]:
    """Return the argument of this name as a list of Python values, with bytes decoded. It must have this length."""
    array_like = argument
    if isinstance(argument, Iterable) and not hasattr(argument, "__array__"):
        array_like = list(argument)
    items = np.atleast_1d(array_like).tolist()
    if len(items) != length or isinstance(argument, str):
        raise InputError(
            f"`{name}` must be a list with one entry for each of the activations' {length}, not {len(items)}."
        )
    return [item.decode() if isinstance(item, bytes) else item for item in items]


def _layer_numbers(layers: Sequence[int] | None, n_layers: int) -> list[int]:
    """Return a different whole number for each layer of the activations. The default counts from 0."""
    if layers is None:
        layers = range(n_layers)
    numbers = _plain_list(layers, n_layers, "layers")
    for number in numbers:
        expect(number, Integral, "layers", "whole numbers")
    if len(set(numbers)) < len(numbers):
        raise InputError("`layers` names a layer twice.")
    return numbers


def _labelled_rows(
    values: Float[Tensor, "row layer d_model"], emotions: Sequence[str], topics: Sequence[str] | None
) -> list[Story]:
    """Return a `Story` for each row of the activations.

    A row's hash stands for its text, so that labels, copies and the split are treated as they are for stories.
    """
    n_rows = len(values)
    row_emotions = _plain_list(emotions, n_rows, "emotions")
    row_topics = [None] * n_rows if topics is None else _plain_list(topics, n_rows, "topics")
    with blaming("The labels"):
        return inputs.stories_from(
            {"emotion": emotion, "text": tensor_digest(row), "topic": topic}
            for emotion, topic, row in zip(row_emotions, row_topics, values, strict=True)
        )


def read_ratings(ratings: Any, columns: dict[str, str] | None) -> Mapping[str, tuple[float, float]]:
    """Return each word's valence and arousal: from files on any scale, from a dict, or for None the bundled ones."""
    if ratings is None:
        return builtin.WIDE_RATINGS
    if not isinstance(ratings, Mapping):
        source = expect(ratings, str | PathLike | list | tuple, "ratings", "a path or a dict")
        return inputs.read_ratings(source, columns, any_scale=True)
    pairs = _finite_tensor(list(ratings.values()), "ratings")
    if pairs.shape[1:] != (2,):
        raise InputError("`ratings` must give each word a valence and an arousal.")
    return {str(word).strip().lower(): (float(pair[0]), float(pair[1])) for word, pair in ratings.items()}

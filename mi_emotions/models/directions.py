"""A direction in one model's residual stream, and the edits made along it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import InputError, expect

CARRY = " To carry it over all the same, pass --carry, or from Python use its `.on(model)`, or `carry=True` for an SAE."


def hook_name(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_pre"


def require_layer(layer: int, n_layers: int, model: str) -> int:
    if not 0 <= layer < n_layers:
        raise InputError(f"Layer {layer} is out of range: {model} has layers 0 to {n_layers - 1}.")
    return layer


@dataclass(frozen=True)
class ModelId:
    name: str
    revision: str | None
    """The hub's commit or a hash of the folder. None for a model that was handed over already loaded."""
    fingerprint: str
    """A hash of a sample of every weight, the same in float32 and bfloat16."""
    width: int
    n_layers: int
    carried_from: str | None = field(default=None, compare=False)
    """For a thing that was made on other weights and carried to these: those weights."""

    def __str__(self) -> str:
        return f"{self.name} (width {self.width}, weights {self.fingerprint[:8]})"

    def require_same(self, owner: "ModelId", what: str) -> None:
        same_files = self.revision is not None and self.revision == owner.revision
        if self.width != owner.width or not (same_files or self.fingerprint == owner.fingerprint):
            how = CARRY if (self.width, self.n_layers) == (owner.width, owner.n_layers) else ""
            raise InputError(f"{what} was made for {owner}, and cannot be used on {self}.{how}")

    def taking(self, owner: "ModelId") -> "ModelId":
        """This identity, for something that is carried here from `owner`."""
        if (self.width, self.n_layers) != (owner.width, owner.n_layers):
            raise InputError(f"Nothing can be carried from {owner} to {self}: their widths and depths must be equal.")
        return owner if self == owner else replace(self, carried_from=owner.carried_from or str(owner))


def carried(what: str, model: ModelId) -> str:
    return f"{what} was made on {model.carried_from}, and was carried over to these weights."


def identity(model: Any) -> ModelId:
    return expect(getattr(model, "id", model), ModelId, "model", "a Model from `load`, or its identity, model.id")


@dataclass(frozen=True, eq=False)
class Direction:
    """A direction at one layer of one model, for `Model.steer` and `Model.ablate`."""

    name: str
    vector: Float[Tensor, " d_model"]
    """Unit length."""
    layer: int
    scale: float
    """How far strength 1 moves the residual stream: σ for an axis."""
    model: ModelId

    @classmethod
    def along(cls, name: str, step: Float[Tensor, " d_model"], layer: int, model: ModelId) -> "Direction":
        """The direction in which strength 1 adds the vector `step` at `layer` of the model with this identity.

        Example:
            >>> mine = me.Direction.along("mine", vector, 13, model.id)
        """
        length = float(expect(step, Tensor, "step", "a tensor").detach().float().norm())
        if not 0 < length < float("inf"):
            raise InputError(f"The direction {name} has length {length}, so it points nowhere.")
        return cls(name, step.detach().float().cpu() / length, layer, length, identity(model))

    def on(self, model: Any) -> "Direction":
        """The same direction, for another checkpoint of the same shape."""
        return replace(self, model=identity(model).taking(self.model))


@dataclass(frozen=True, eq=False)
class Edit:
    """`h + (strength·scale − ablation·(h·d − centre))·d`: steering, ablation or both."""

    direction: Direction
    strength: float = 0.0
    ablation: float = 0.0
    centre: float = 0.0


class RowEdits:
    """The edits of every row of a batch at one layer, applied in order with no loop over rows."""

    def __init__(self, rows: Sequence[Sequence[Edit]], layer: int) -> None:
        here = [[edit for edit in row if edit.direction.layer == layer] for row in rows]
        d_model = next(len(edit.direction.vector) for row in here for edit in row)
        self.vectors = torch.zeros(max(map(len, here)), len(rows), d_model)
        self.numbers = torch.zeros(len(self.vectors), 3, len(rows), 1)
        for row, edits in enumerate(here):
            for slot, edit in enumerate(edits):
                self.vectors[slot, row] = edit.direction.vector
                push = edit.strength * edit.direction.scale
                self.numbers[slot, :, row, 0] = torch.tensor([push, edit.ablation, edit.centre])

    def __call__(self, h: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        self.vectors, self.numbers = self.vectors.to(h.device), self.numbers.to(h.device)
        edited = h.float()
        for d, (push, ablation, centre) in zip(self.vectors, self.numbers, strict=True):
            edited = edited + (push - ablation * ((edited * d).sum(-1, keepdim=True) - centre)) * d
        return edited.to(h.dtype)


def edits_by_layer(rows: Sequence[Sequence[Edit]]) -> dict[int, RowEdits]:
    return {layer: RowEdits(rows, layer) for layer in {edit.direction.layer for row in rows for edit in row}}

"""Which weights a direction, an SAE or a result belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mi_emotions.errors import InputError, expect
from mi_emotions.models.aliases import public_name

CARRY = " To carry it over all the same, pass --carry, or from Python use its `.on(model)`, or `carry=True` for an SAE."
FOLDER_REVISION = 20
"""The length of a folder's hash. A hub's commit is longer."""


def require_layer(layer: int, n_layers: int, model: str) -> int:
    """Return the layer, or refuse it if the model of this name has no such layer."""
    if not 0 <= layer < n_layers:
        raise InputError(f"Layer {layer} is out of range: {model} has layers 0 to {n_layers - 1}.")
    return layer


@dataclass(frozen=True)
class ModelId:
    """The identity of a model's weights, which is stored with whatever is made on them."""

    name: str
    revision: str | None
    """The hub's commit or a hash of the folder. It is None for a model that is not exactly what some files hold."""
    fingerprint: str
    """A hash of every weight and of which adapter is on, the same in float32 and bfloat16."""
    width: int
    n_layers: int
    carried_from: str | None = field(default=None, compare=False)
    """The weights on which a thing was made, if it was then carried over to these."""
    sample: str | None = field(default=None, compare=False)
    """A hash of a sample of the weights, which is what files of formats 1 and 2 have as their `fingerprint`."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "ModelId":
        """Read the identity that a file of any format holds.

        Format 1 named a model by its whole path, which must not be passed on.
        """
        model_id = cls(**stored)
        is_a_folder = len(model_id.revision or "") == FOLDER_REVISION
        name = Path(model_id.name).name if is_a_folder else public_name(model_id.name)
        carried_from = model_id.carried_from
        if carried_from:
            carried_from = public_name(carried_from)
        return replace(model_id, name=name, carried_from=carried_from)

    def __str__(self) -> str:
        return f"{self.name} (width {self.width}, weights {self.fingerprint[:8]})"

    def is_same(self, other: "ModelId") -> bool:
        """Whether the two have the same weights, under whatever names."""
        same_files = self.revision is not None and self.revision == other.revision
        same_weights = other.fingerprint in (self.fingerprint, self.sample) or self.fingerprint == other.sample
        return self.width == other.width and (same_files or same_weights)

    def has_shape_of(self, other: "ModelId") -> bool:
        return (self.width, self.n_layers) == (other.width, other.n_layers)

    def require_same(self, owner: "ModelId", what: str) -> None:
        """Refuse `what`, which was made for `owner`, unless that has the same weights as this."""
        if not self.is_same(owner):
            raise InputError(
                f"{what} was made for {owner}, and cannot be used on {self}.{CARRY if self.has_shape_of(owner) else ''}"
            )

    def carrying_from(self, owner: "ModelId") -> "ModelId":
        """Return this identity, for something that is carried here from `owner`. It names where that was first made."""
        if not self.has_shape_of(owner):
            raise InputError(f"Nothing can be carried from {owner} to {self}: their widths and depths must be equal.")
        if self.is_same(owner) or owner.carried_from:
            return replace(self, carried_from=owner.carried_from)
        return replace(self, carried_from=str(owner))


def carried(what: str, model: ModelId) -> str:
    """Return the note that tells a reader on which weights `what` was made."""
    return f"{what} was made on {model.carried_from}, and was carried over to these weights."


def id_of(model: Any) -> ModelId:
    """Return the `ModelId` of a model, or the one that is given."""
    return expect(getattr(model, "id", model), ModelId, "model", "a Model from `load`, or its identity, model.id")

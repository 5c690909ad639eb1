"""Which weights a direction, an SAE or a result belongs to."""

from dataclasses import dataclass, field, replace
from typing import Any

from mi_emotions.errors import InputError, expect

CARRY = " To carry it over all the same, pass --carry, or from Python use its `.on(model)`, or `carry=True` for an SAE."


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

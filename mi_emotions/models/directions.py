"""A direction in one model's residual stream, its arithmetic, and the file that it is saved in."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mi_emotions.errors import InputError, expect
from mi_emotions.files import write_atomically
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.model_id import ModelId, id_of


@dataclass(frozen=True, eq=False)
class Direction:
    """A direction at one layer of one model, for `Model.steer` and `Model.ablate`."""

    name: str
    vector: Float[Tensor, " d_model"]
    """The direction itself, as a vector of unit length."""
    layer: int
    scale: float
    """How far strength 1 moves the residual stream. For an axis it is σ, the emotions' spread along that axis."""
    model: ModelId
    """The model that it was made for, or carried to."""

    @classmethod
    def along(cls, name: str, step: Float[Tensor, " d_model"], layer: int, model: ModelId) -> "Direction":
        """Return the direction in which strength 1 adds the vector `step`, at `layer` of the model with this identity.

        Example:
            >>> mine = me.Direction.along("mine", vector, 13, model.id)
        """
        expect(step, Tensor, "step", "a tensor")
        step = step.detach().float()
        length = float(step.norm())
        if not 0 < length < float("inf"):
            raise InputError(f"The direction {name} has length {length}, so it points nowhere.")
        return cls(name, vector=step.cpu() / length, layer=layer, scale=length, model=id_of(model))

    def on(self, model: Any) -> "Direction":
        """Return the same direction, for another checkpoint of the same shape."""
        return replace(self, model=id_of(model).carrying_from(self.model))

    @property
    def step(self) -> Float[Tensor, " d_model"]:
        """The vector that strength 1 adds to the residual stream."""
        return self.vector * self.scale

    def __mul__(self, factor: float) -> "Direction":
        """Return the direction in which strength 1 adds `factor` times as much."""
        step = self.step * expect(factor, Real, "factor", "a number")
        return Direction.along(f"{factor:g} × {self.name}", step, self.layer, self.model)

    __rmul__ = __mul__

    def __neg__(self) -> "Direction":
        return replace(self, name=f"−{self.name}", vector=-self.vector)

    def __add__(self, other: "Direction") -> "Direction":
        """Return the direction in which strength 1 adds what strength 1 of each of the two does."""
        expect(other, Direction, "other", "a Direction")
        self.model.require_same(other.model, f"The direction {other.name!r}")
        if other.layer != self.layer:
            raise InputError(
                f"These directions are at layers {self.layer} and {other.layer}: nest two `steer` blocks instead."
            )
        name = f"{self.name} + {other.name}".replace("+ −", "− ")
        return Direction.along(name, self.step + other.step, self.layer, self.model)

    def __sub__(self, other: "Direction") -> "Direction":
        expect(other, Direction, "other", "a Direction")
        return self + -other

    def save(self, path: str | Path) -> None:
        """Write `step` to a safetensors file, under the name of its site, such as `blocks.13.hook_resid_pre`."""
        save_directions([self], Path(path).expanduser())

    @classmethod
    def load(cls, path: str | Path, layer: int | None = None) -> "Direction":
        """Read a file that `save` or `export` wrote. If it steers several layers, `layer` picks one."""
        name, model, steps = _read_directions(Path(path).expanduser())
        if layer is None and len(steps) == 1:
            (layer,) = steps
        if layer is None or layer not in steps:
            raise InputError(f"{path} steers the layers {sorted(steps)}: pick one with `layer`.")
        return cls.along(name, steps[layer], layer, model)


class HasDirection(Protocol):
    """A result that stands for one direction, as a concept does."""

    @property
    def direction(self) -> Direction: ...


DirectionLike = Direction | HasDirection


def as_direction(given: DirectionLike, argument: str = "direction") -> Direction:
    """Return a direction as it is, or a concept's own. Anything else is refused, under the name of the `argument`."""
    direction: Any = getattr(given, "direction", given)
    return expect(direction, Direction, argument, "a Direction, such as axes.valence, or a concept")


def as_directions(given: DirectionLike | Sequence[DirectionLike], argument: str) -> list[Direction]:
    """Do as `as_direction` does, for one or for a list."""
    listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    return [as_direction(one, argument) for one in listed]


def steps_by_layer(directions: Sequence[Direction]) -> dict[int, Float[Tensor, " d_model"]]:
    """Return what strength 1 of all these directions adds at each of their layers, from the first layer to the last."""
    totals = {}
    for layer in sorted({direction.layer for direction in directions}):
        steps = [direction.step for direction in directions if direction.layer == layer]
        totals[layer] = torch.stack(steps).sum(0)
    return totals


def directions_to_bytes(directions: Sequence[Direction]) -> bytes:
    """Return the content of a safetensors file that holds the sum of one model's directions' steps at each layer."""
    distinct_names = dict.fromkeys(direction.name for direction in directions)
    metadata = {
        "format_version": "1",
        "name": ", ".join(distinct_names),
        "model": json.dumps(asdict(directions[0].model)),
    }
    steps = {HookSite(layer).hook_name: step for layer, step in steps_by_layer(directions).items()}
    return safetensors.torch.save(steps, metadata)


def save_directions(directions: Sequence[Direction], path: Path) -> None:
    """Write that file. An existing one is replaced only if it too holds directions."""
    if path.suffix != ".safetensors" or (path.exists() and not _holds_directions(path)):
        raise InputError(f"{path.name} must end in .safetensors, and may replace only another direction.")
    write_atomically(path, directions_to_bytes(directions))


def _holds_directions(path: Path) -> bool:
    try:
        _read_directions(path)
    except InputError:
        return False
    return True


def _read_directions(path: Path) -> tuple[str, ModelId, dict[int, Float[Tensor, " d_model"]]]:
    """Return the name, the model and each layer's step, from a file that `save_directions` wrote. Refuse any other."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            name = metadata["name"]
            model = ModelId.from_stored(json.loads(metadata["model"]))
            layer_of = {HookSite(layer).hook_name: layer for layer in range(model.n_layers)}
            hook_names = file.keys()
            steps = {layer_of[hook_name]: file.get_tensor(hook_name).clone() for hook_name in hook_names}
            return name, model, steps
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is missing, or holds no direction.") from error

"""A direction in one model's residual stream, and the edits made along it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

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
        return cls(name, step.detach().float().cpu() / length, layer, length, id_of(model))

    def on(self, model: Any) -> "Direction":
        """The same direction, for another checkpoint of the same shape."""
        return replace(self, model=id_of(model).taking(self.model))

    @property
    def step(self) -> Float[Tensor, " d_model"]:
        """What strength 1 adds."""
        return self.vector * self.scale

    def __mul__(self, factor: float) -> "Direction":
        step = self.step * expect(factor, Real, "factor", "a number")
        return Direction.along(f"{factor:g} × {self.name}", step, self.layer, self.model)

    __rmul__ = __mul__

    def __neg__(self) -> "Direction":
        return replace(self, name=f"−{self.name}", vector=-self.vector)

    def __add__(self, other: "Direction") -> "Direction":
        """Strength 1 of the sum adds what strength 1 of each does."""
        self.model.require_same(expect(other, Direction, "other", "a Direction").model, f"The direction {other.name!r}")
        if other.layer != self.layer:
            raise InputError(
                f"These directions are at layers {self.layer} and {other.layer}: nest two `steer` blocks instead."
            )
        return Direction.along(
            f"{self.name} + {other.name}".replace("+ −", "− "), self.step + other.step, self.layer, self.model
        )

    def __sub__(self, other: "Direction") -> "Direction":
        return self + -expect(other, Direction, "other", "a Direction")

    def save(self, path: str | Path) -> None:
        """As safetensors: `step`, under the name of its site, such as `blocks.13.hook_resid_pre`."""
        save_directions([self], Path(path).expanduser())

    @classmethod
    def load(cls, path: str | Path, layer: int | None = None) -> "Direction":
        """From `save` or `export`. `layer` picks one of a file that steers several."""
        name, model, steps = _read_directions(Path(path).expanduser())
        if (layer := min(steps) if layer is None and len(steps) == 1 else layer) is None or layer not in steps:
            raise InputError(f"{path} steers the layers {sorted(steps)}: pick one with `layer`.")
        return cls.along(name, steps[layer], layer, model)


def steps_by_layer(directions: Sequence[Direction]) -> dict[int, Float[Tensor, " d_model"]]:
    layers = sorted({direction.layer for direction in directions})
    return {layer: torch.stack([one.step for one in directions if one.layer == layer]).sum(0) for layer in layers}


def save_directions(directions: Sequence[Direction], path: Path) -> None:
    about = {
        "format_version": "1",
        "name": ", ".join(dict.fromkeys(one.name for one in directions)),
        "model": json.dumps(asdict(directions[0].model)),
    }
    if path.suffix != ".safetensors" or (path.exists() and not _holds_directions(path)):
        raise InputError(f"{path.name} must end in .safetensors, and may replace only another direction.")
    steps = {HookSite(layer).hook_name: step for layer, step in steps_by_layer(directions).items()}
    write_atomically(path, safetensors.torch.save(steps, about))


def _holds_directions(path: Path) -> bool:
    try:
        _read_directions(path)
    except InputError:
        return False
    return True


def _read_directions(path: Path) -> tuple[str, ModelId, dict[int, Float[Tensor, " d_model"]]]:
    """The name, the model and each layer's step, from a file that `save_directions` wrote and from no other."""
    try:
        with safe_open(path, "pt") as file:
            about = file.metadata()
            name = about["name"]
            model = ModelId.from_stored(json.loads(about["model"]))
            layers = {HookSite(layer).hook_name: layer for layer in range(model.n_layers)}
            return name, model, {layers[site]: file.get_tensor(site).clone() for site in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is missing, or holds no direction.") from error

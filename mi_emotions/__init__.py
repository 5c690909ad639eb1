"""Find, explain and steer emotion in open language models. Names load on first use: torch takes seconds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mi_emotions.errors import CheckError, InputError
    from mi_emotions.experiments.check import check
    from mi_emotions.experiments.circumplex import Circumplex, circumplex
    from mi_emotions.experiments.features import Features, features
    from mi_emotions.experiments.flip_test import FlipTest, flip_test
    from mi_emotions.experiments.layer_dissociation import LayerDissociation, layer_dissociation
    from mi_emotions.experiments.read import read
    from mi_emotions.experiments.settings import Study
    from mi_emotions.experiments.steering import Steering, steering
    from mi_emotions.experiments.train_sae import TrainedSae, train_sae
    from mi_emotions.methods.anchors import valence_score
    from mi_emotions.methods.axes import Axes, load_axes
    from mi_emotions.models.directions import Direction
    from mi_emotions.models.loading import load
    from mi_emotions.models.model import Model
    from mi_emotions.report.reading import colour
    from mi_emotions.sae.dictionary import load_sae

_HOMES = {
    "errors": "CheckError InputError",
    "experiments.check": "check",
    "experiments.circumplex": "Circumplex circumplex",
    "experiments.features": "Features features",
    "experiments.flip_test": "FlipTest flip_test",
    "experiments.layer_dissociation": "LayerDissociation layer_dissociation",
    "experiments.read": "read",
    "experiments.settings": "Study",
    "experiments.steering": "Steering steering",
    "experiments.train_sae": "TrainedSae train_sae",
    "methods.anchors": "valence_score",
    "methods.axes": "Axes load_axes",
    "models.directions": "Direction",
    "models.loading": "load",
    "models.model": "Model",
    "report.reading": "colour",
    "sae.dictionary": "load_sae",
}

__all__ = [
    "Axes", "CheckError", "Circumplex", "Direction", "Features", "FlipTest", "InputError", "LayerDissociation",
    "Model", "Steering", "Study", "TrainedSae", "check", "circumplex", "colour", "features", "flip_test",
    "layer_dissociation", "load", "load_axes", "load_sae", "read", "steering", "train_sae", "valence_score",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"mi_emotions.{module}"), name)
    raise AttributeError(f"module 'mi_emotions' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

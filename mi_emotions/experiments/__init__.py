"""The table of experiments. Each has a folder, whose `__init__.py` declares it and imports no torch."""

# ruff: noqa: F401
from mi_emotions.experiments import (
    behaviour,
    circumplex,
    effect,
    features,
    flip,
    geometry,
    patching,
    probes,
    sae,
    steering,
)  # isort: skip

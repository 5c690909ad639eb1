"""The table of experiments, in the order of a report. Each has a folder, whose `__init__.py` imports no torch."""

# ruff: noqa: F401, I001
from mi_emotions.experiments import (
    circumplex,
    geometry,
    sae,
    features,
    flip,
    patching,
    steering,
    probes,
    concept,
    scan,
    effect,
    behaviour,
)

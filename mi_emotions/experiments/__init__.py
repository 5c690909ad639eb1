"""The table of experiments. Each has a folder, whose `__init__.py` declares it and imports no torch."""

# ruff: noqa: F401
from mi_emotions.experiments import circumplex, geometry, sae, features, flip, patching, steering, probes  # isort: skip

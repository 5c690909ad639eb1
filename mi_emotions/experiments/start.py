"""How every experiment starts: with the model that its study asks for, checked once, and a store."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from mi_emotions.errors import CheckError, InputError
from mi_emotions.experiments.results import LIBRARIES
from mi_emotions.experiments.settings import Study
from mi_emotions.models.checks import CHECKS
from mi_emotions.models.hardware import dtype_name
from mi_emotions.models.loading import load
from mi_emotions.models.model import Model
from mi_emotions.store import Store, Tensors


def load_for(model: Any, study: Study) -> Model:
    """A name is loaded as the study says. A model that is already loaded must not contradict it."""
    if isinstance(model, str | Path):
        return load(model, device=study.device, dtype=study.dtype, revision=study.revision)
    model = load(model)
    same_dtype = study.dtype in ("auto", dtype_name(model.dtype))
    if not same_dtype or study.device.partition(":")[0] not in ("auto", model.device.type):
        raise InputError(f"{model} is not in the dtype or on the device asked for: pass those to `load`.")
    return model


def begin(model: Model, store: Store | str | Path | None) -> Store:
    """The store to work in, once the model has passed the checks for its weights and libraries. A hooked or steered
    model gets a temporary one."""
    if model.is_altered:
        store = Store()
    elif not isinstance(store, Store):
        store = Store(store)

    def run_checks(_: str) -> Tensors:
        for name, run in CHECKS.items():
            passed, detail = run(model)
            if not passed:
                raise CheckError(f"Check {name!r} failed on {model.id.name}: {detail}.")
        return {}

    if not model.checked:
        key = [model.key(), [version(name) for name in LIBRARIES]]
        store.map("checks", key, ["all"], run_checks, "Checking the model")
        model.checked = not model.is_altered
    return store

"""One run of one experiment: the model that its study asks for, checked once, a store, and what it needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from mi_emotions.errors import CheckError, InputError, expect
from mi_emotions.framework.experiment import Experiment, R, S
from mi_emotions.framework.records import (
    LIBRARIES,
    Record,
    code_version,
    hashes,
    package_version,
    settings_for,
    shareable,
)
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.framework.settings import Layer, marked
from mi_emotions.framework.study import Study
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.checks import CHECKS
from mi_emotions.models.hardware import dtype_name
from mi_emotions.models.identity import carried, require_layer
from mi_emotions.models.loading import load
from mi_emotions.models.model import Model
from mi_emotions.models.unchanging import unchanging
from mi_emotions.store import Store, Tensors, gather

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Job(Generic[S]):
    """What an experiment's `run` is given."""

    experiment: Experiment[S, Any]
    model: Model
    study: Study
    store: Store
    given: Mapping[str, Any] = field(default_factory=dict)
    """The results at hand, by experiment."""

    @property
    def settings(self) -> S:
        return self.experiment.of(self.study)

    def needed(self, experiment: Experiment[Any, R]) -> R:
        """The result of one of the experiment's `needs`, which is computed if it is not at hand."""
        if (result := self.given.get(experiment.name)) is None:
            return compute(experiment, self.model, self.study, self.store)
        expect(result, experiment.result, experiment.name, f"a {experiment.result.__name__}")
        self.model.id.require_same(result.record.model, f"This {experiment.name} result")
        return result

    def map(self, label: str, batches: Iterable[T], work: Callable[[T], Tensors]) -> list[Path]:
        """A file of tensors for each batch, computed once for these weights, settings and source. A run that is
        interrupted goes on from the last whole batch. Read the files with `gather`."""
        key = label, self.model.key(), settings_for(self.experiment, self.study), code_version(self.experiment)
        return self.store.map(self.experiment.name, key, batches, work, label)

    def record(self, numbers: Numbers, verdicts: Mapping[str, Verdict], notes: Sequence[str] = ()) -> Record:
        """The first field of the result: what was found, and all that is needed to find it again."""
        model, settings = self.model, settings_for(self.experiment, self.study) | {"dtype": self.model.asked_dtype}
        altered = ["The model was steered or had hooks of its own during this run."] * model.is_altered
        owners = {name: result.record.model for name, result in self.given.items() if isinstance(result, Result)}
        altered += [carried(f"The {name} result", owner) for name, owner in owners.items() if owner.carried_from]
        return Record(
            experiment=self.experiment.name,
            verdicts=dict(verdicts),
            figures=numbers.as_figures(),
            notes=[*notes, *altered],
            model=model.id,
            dtype=dtype_name(model.dtype),
            device=model.device.type,
            prompt_style=model.chat.style,
            versions={name: version(name) for name in LIBRARIES},
            code=code_version(self.experiment),
            data=hashes(settings),
            settings=shareable(settings),
            files={},
            inputs=settings | {"model": model.location},
        )


def compute(
    experiment: Experiment[Any, R],
    model: Any,
    study: Study | None = None,
    store: Store | str | Path | None = None,
    options: Mapping[str, Any] = {},
    given: Mapping[str, Any] = {},
) -> R:
    """`options` change the study: any top-level setting, or any of the experiment's own."""
    study = study_with(study, experiment.name, options)
    model = load_for(model, study)
    require_layers(experiment, study, model.n_layers, model.id.name)
    model = model.precise() if experiment.precise else model
    # Training needs gradients, whatever the caller has turned off. A researcher's own experiment may edit weights.
    with torch.inference_mode(False), torch.no_grad(), unchanging() if experiment.is_built_in else nullcontext():
        return experiment.code.run(Job(experiment, model, study, begin(model, store), given))


def study_with(study: Study | None, section: str, options: Mapping[str, Any]) -> Study:
    return expect(Study() if study is None else study, Study, "study", "a Study").updated(section, **options)


def require_layers(experiment: Experiment[Any, Any], study: Study, n_layers: int, model: str) -> None:
    for one in experiment.lineage:
        for name, layer in one.of(study):
            if layer is not None and marked(one.settings, name, Layer):
                require_layer(layer, n_layers, model)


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
        return {"packs": torch.tensor([not model.is_altered and model.fast is not None])}

    if not model.checked:
        key = [model.key(), package_version("models"), [version(name) for name in LIBRARIES]]
        model.known_to_pack = bool(gather(store.map("checks", key, ["all"], run_checks, "Checking the model"), "packs"))
        model.checked = not model.is_altered
    return store

"""One run of one experiment: the model that its `Study` asks for, checked once, a store, and what it needs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from mi_emotions.errors import CheckError, InputError, expect
from mi_emotions.framework.experiment import Experiment, R, S, named
from mi_emotions.framework.origins import (
    HOW_IT_RAN,
    Json,
    code_version,
    input_hashes,
    settings_of,
    shareable,
    without_local,
)
from mi_emotions.framework.records import Record, installed_versions
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.framework.settings import LayerMark, marked
from mi_emotions.framework.study import WHERE_IT_RUNS, Study
from mi_emotions.identity import identity
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.checks import CHECKS
from mi_emotions.models.directions import Direction
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.hardware import dtype_name
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import Model
from mi_emotions.models.model_id import ModelId, carried, require_layer
from mi_emotions.store import Store, Tensors, gather

T = TypeVar("T")


@dataclass(frozen=True)
class Subject:
    """What a job studies, as its record names it. It is taken before the run, which may edit or steer the model."""

    id: ModelId
    dtype: str = "float32"
    device: str = "cpu"
    asked_dtype: str = "auto"
    prompt_style: str = ""
    tokenizer: str = ""
    location: str = ""
    notes: Sequence[str] = ()
    """How the model differs from its files."""

    @classmethod
    def of(cls, model: Model) -> "Subject":
        """Describe the model as it is now. A steered or hooked one has no revision, since no files hold it."""
        notes = []
        if model.is_altered:
            notes.append("The model was steered or had hooks of its own during this run.")
        if model.is_edited:
            notes.append(f"The weights of {model.name} were changed after they were loaded.")
        return cls(
            id=replace(model.id, revision=None) if model.is_altered else model.id,
            dtype=dtype_name(model.dtype),
            device=model.device.type,
            asked_dtype=model.asked_dtype,
            prompt_style=model.chat.style,
            tokenizer=model.chat.digest,
            location=model.location,
            notes=notes,
        )


@dataclass(frozen=True, eq=False)
class Job(Generic[S]):
    """What an experiment's `run` is given."""

    experiment: Experiment[S, Any]
    subject: Subject
    study: Study
    """A copy of the run's settings that notes which of them are read."""
    store: Store
    given: dict[str, Any]
    """The results at hand, by experiment, and any other argument that is no setting."""
    code: str
    """The `code_version` of the experiment as the run began."""
    _model: Model | None

    @classmethod
    def create(
        cls,
        experiment: Experiment[S, Any],
        subject: Model | Subject,
        study: Study,
        store: Store,
        given: Mapping[str, Any],
    ) -> "Job[S]":
        """Make a job on a model that has been checked, or on activations that were captured elsewhere."""
        return cls(
            experiment=experiment,
            subject=Subject.of(subject) if isinstance(subject, Model) else subject,
            study=study.noting_reads(),
            store=store,
            given={name: value for name, value in given.items() if value is not None},
            code=code_version(experiment),
            _model=subject if isinstance(subject, Model) else None,
        )

    @property
    def model(self) -> Model:
        """The loaded model. A job on activations from elsewhere has none, and raises an `InputError`."""
        if self._model is None:
            raise InputError(f"The {self.experiment.name} experiment has activations from elsewhere, and no model.")
        return self._model

    def identity_parts(self) -> list[Any]:
        """Return all that work which holds the job could read from it. Where the store is decides nothing."""
        return [self.model, self.study, self.settings, self.given]

    @property
    def settings(self) -> S:
        """The experiment's own settings."""
        return self.experiment.of(self.study)

    def needed(self, experiment: Experiment[Any, R] | str) -> R:
        """Return the result of an experiment, or of the one with this name. It is computed if it is not at hand."""
        experiment = named(experiment)
        if experiment.name not in self.given:
            self.given[experiment.name] = compute(experiment, self.model, self.study, self.store)
        result = self.given[experiment.name]
        expect(result, experiment.result, experiment.name, f"a {experiment.result.__name__}")
        self.model.require_own(result.record.model, f"This {experiment.name} result")
        return result

    def map(self, label: str, batches: Iterable[T], work: Callable[[T], Tensors]) -> list[Path]:
        """Return a file of the tensors `work(batch)` for each batch. Read the files with `gather`.

        Each is computed once for this label, this model, this code and all that `work` holds. A run that is
        interrupted goes on from the last whole batch.
        """
        return self.store.map(self.experiment.name, (label, self.model), batches, work, label)

    def record(self, numbers: Numbers, verdicts: Mapping[str, Verdict], notes: Sequence[str] = ()) -> Record:
        """Return the record, which is a result's first field: what was found, and all that is needed to find it again.

        It takes over the settings and the inputs' hashes of the results that the job was given, and adds its own.
        """
        subject = self.subject
        given_records = {name: value.record for name, value in self.given.items() if isinstance(value, Result)}
        argument_hashes = {name: identity(value) for name, value in self.given.items() if name not in given_records}

        own_settings = self._own_settings()
        inherited_settings: Json = {}
        inherited_data: dict[str, str] = {}
        inherited_inputs: Json = {}
        for record in given_records.values():
            inherited_settings |= self._inherited(record.settings, record.experiment)
            inherited_data |= record.data
            if record.inputs:
                inherited_inputs |= self._inherited(record.inputs, record.experiment)

        inputs = None
        if all(record.inputs for record in given_records.values()):
            inputs = inherited_inputs | own_settings | {"model": subject.location}

        return Record(
            experiment=self.experiment.name,
            verdicts=dict(verdicts),
            figures=numbers.as_figures(),
            notes=[*notes, *subject.notes, *self._carrying_notes()],
            model=subject.id,
            dtype=subject.dtype,
            device=subject.device,
            prompt_style=subject.prompt_style,
            tokenizer=subject.tokenizer,
            versions=installed_versions(),
            code=self.code,
            data=inherited_data | input_hashes(self.experiment, self.study, own_settings) | argument_hashes,
            settings=inherited_settings | shareable(own_settings),
            given={name: record.origin for name, record in given_records.items()},
            files={},
            inputs=inputs,
        )

    def _inherited(self, settings: Json, experiment: str) -> Json:
        """Return those settings of a given result, of that experiment, that bear on this job's result."""
        return without_local(settings, experiment) if self.experiment.is_built_in else settings

    def _own_settings(self) -> Json:
        """Return the settings that the experiment read, with the user's own rows and paths in them."""
        names = {self.experiment.name, *HOW_IT_RAN, *self.experiment.uses, *self.study.settings_read}
        names -= set(WHERE_IT_RUNS)
        return settings_of(self.study, names) | {"dtype": self.subject.asked_dtype}

    def _carrying_notes(self) -> list[str]:
        """Return a note for each result or direction that was given, and that was made on other weights."""
        notes = []
        for name, value in self.given.items():
            if isinstance(value, Result):
                notes += self._carried(f"The {name} result", value.record.model)
            elif isinstance(value, Direction):
                notes += self._carried("The direction", value.model)
        return notes

    def _carried(self, what: str, owner: ModelId) -> list[str]:
        """Return the note that `what` was carried over from other weights, or no note if it was made on these."""
        model_id = self.subject.id.carrying_from(owner)
        return [carried(what, model_id)] if model_id.carried_from else []


@contextmanager
def start_job(
    experiment: Experiment[S, Any],
    model: AnyModel,
    study: Study | None,
    store: Store | str | Path | None,
    settings: Mapping[str, Any] = {},
    given: Mapping[str, Any] = {},
) -> Iterator[Job[S]]:
    """Load and check the model, and give the job to run inside the block.

    `settings` change the `Study`: any top-level setting, or any of the experiment's own. `given` has the results that
    are at hand, by experiment, and any other arguments.
    """
    study = study_with(study, experiment.name, settings)
    loaded = load_for(model, study)
    require_layers(experiment, study, loaded.n_layers, loaded.name)
    if experiment.precise:
        loaded = loaded.precise()

    # A researcher's own experiment may edit weights, so they count as frozen only while its job is set up.
    weights_context = frozen_weights() if experiment.is_built_in else nullcontext()
    # Training needs gradients, so inference mode is left, whatever the caller has turned off.
    with torch.inference_mode(False), torch.no_grad(), weights_context:
        with frozen_weights():
            job = Job.create(experiment, loaded, study, checked_store(loaded, store), given)
        yield job


def compute(
    experiment: Experiment[Any, R], model: Model, study: Study, store: Store, given: Mapping[str, Any] = {}
) -> R:
    """Run an experiment that is known only by its declaration."""
    with start_job(experiment, model, study, store, given=given) as job:
        return experiment.code.run(job)


def study_with(study: Study | None, section: str, options: Mapping[str, Any]) -> Study:
    """Return the `Study`, or the default one, with `options` changed as by `Study.updated`."""
    if study is None:
        study = Study()
    expect(study, Study, "study", "a Study")
    return study.updated(section, **options)


def require_layers(experiment: Experiment[Any, Any], study: Study, n_layers: int, model: str) -> None:
    """Refuse a layer that the model lacks, in the settings of the experiment or of any that it needs."""
    for member in experiment.lineage:
        for name, value in member.of(study):
            if value is not None and marked(member.settings, name, LayerMark):
                require_layer(value, n_layers, model)


def load_for(model: AnyModel, study: Study) -> Model:
    """Load a named model as the `Study` says. A model that is already loaded must not contradict it."""
    if isinstance(model, str | Path):
        return load(model, device=study.device, dtype=study.dtype, revision=study.revision)
    model = load(model)
    if not _is_loaded_as_asked(model, study):
        raise InputError(f"{model} is not in the dtype or on the device asked for: pass those to `load`.")
    return model


def _is_loaded_as_asked(model: Model, study: Study) -> bool:
    """Whether a model has the dtype and the kind of device that a `Study` asks for."""
    if study.dtype not in ("auto", dtype_name(model.dtype)):
        return False
    device_type, _, _ = study.device.partition(":")
    return device_type in ("auto", model.device.type)


def checked_store(model: Model, store: Store | str | Path | None) -> Store:
    """Return the store to work in, once the model has passed the checks for its weights and libraries.

    A hooked or steered model gets a temporary store.
    """
    if model.is_altered:
        store = Store()
    elif not isinstance(store, Store):
        store = Store(store)
    if not model.checked:
        shards = store.shards("checks", partial(_run_checks, model), ["all"], "Checking the model")
        model.known_to_pack = bool(gather(shards, "packs"))
        model.checked = not model.is_altered
    return store


def _run_checks(model: Model, _: str) -> Tensors:
    """Raise a `CheckError` at the first check that fails. Return whether the model can run on the packed backend."""
    for name, check in CHECKS.items():
        with model.unsteered():
            passed, detail = check(model)
        if not passed:
            raise CheckError(f"Check {name!r} failed on {model.name}: {detail}.")
    packs = not model.is_altered and model.packed is not None
    return {"packs": torch.tensor([packs])}

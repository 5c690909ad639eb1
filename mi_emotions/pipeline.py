"""Run a target: what it depends on, only what is missing, and then the report."""

import gc
import logging
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from mi_emotions import progress
from mi_emotions.errors import InputError
from mi_emotions.experiments.catalogue import RESULTS
from mi_emotions.experiments.circumplex import Circumplex, circumplex
from mi_emotions.experiments.features import Features, features
from mi_emotions.experiments.flip_test import FlipTest, flip_test
from mi_emotions.experiments.layer_dissociation import layer_dissociation
from mi_emotions.experiments.results import (
    SETTINGS_OF,
    DamagedResult,
    Record,
    Result,
    data_hashes,
    read_record,
    recorded_settings,
)
from mi_emotions.experiments.settings import Study
from mi_emotions.experiments.steering import steering
from mi_emotions.experiments.train_sae import TrainedSae, train_sae
from mi_emotions.experiments.trials import judges
from mi_emotions.methods.axes import Axes
from mi_emotions.models.aliases import full_name, short_name
from mi_emotions.models.directions import Direction, require_layer
from mi_emotions.models.hardware import pick_device
from mi_emotions.models.loading import load_source
from mi_emotions.models.model import Model
from mi_emotions.models.sources import locate
from mi_emotions.report.page import write_report
from mi_emotions.sae.dictionary import load_sae
from mi_emotions.store import Store, rank

R = TypeVar("R", bound=Result)

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, study: Study) -> None:
        """Refuses an unknown model, device or layer before any weights are read."""
        self.study, self.source = study, locate(study.model, study.revision)
        self.device = pick_device(study.device)
        n_layers = getattr(self.source.config().get_text_config(), "num_hidden_layers", 0)
        for layer in (study.circumplex.layer, study.circumplex.study_layer, study.sae.layer, study.steering.layer):
            if layer is not None:
                require_layer(layer, n_layers, self.source.name)
        self.folder = Path(study.out).expanduser() / short_name(study.model)
        self.store = Store(self.folder)
        self._loaded: dict[bool, Model] = {}
        self._targets: Sequence[str] = ()
        self._results: dict[str, Any] = {}
        self._afresh = False

    def model(self, precise: bool = False) -> Model:
        """One model is in memory at a time."""
        precise = precise and self.study.dtype == "auto"
        if precise not in self._loaded:
            self._loaded.clear()
            gc.collect()
            progress.console.print(f"Loading {self.source.name} ...")
            self._loaded[precise] = load_source(self.source, self.study.device, self.study.dtype, precise=precise)
        return self._loaded[precise]

    def run(self, targets: Sequence[str], afresh: bool = False) -> list[Result]:
        """`afresh` computes the targets again even if they are stored, and trusts no stored activations."""
        self._targets, self._afresh = targets, afresh
        if "steering" in targets:
            judges(self.study, self.device)
        try:
            return [self.result(RESULTS[name]) for name in targets]
        finally:
            self._loaded.clear()
            self._write_report()

    def _write_report(self) -> None:
        if self._results and rank()[0] == 0:
            with self.store.lock("results"):
                write_report(self.folder)

    def result(self, kind: type[R]) -> R:
        name = kind.experiment
        if name not in self._results:
            self._depend(name)
            again = self._afresh and name in self._targets
            with self.store.lock("results"):
                stored = None if again else self._stored(kind)
            self._results[name] = stored or self._keep(self._compute(name), again)
        return self._results[name]

    def latest(self, kind: type[R]) -> R:
        """The stored result for these weights, whatever its settings, unless some were asked for."""
        if not self.study.model_fields_set & set(SETTINGS_OF[kind.experiment]):
            with self.store.lock("results"):
                stored = self._stored(kind, any_settings=True)
            if stored:
                return stored
        result = self.result(kind)
        self._write_report()
        return result

    def axes(self, layer: int | None) -> Axes:
        """For reading and steering: at `layer`, else the study's, else the one chosen on validation topics."""
        plane = self.latest(Circumplex)
        given = (layer, self.study.circumplex.layer, plane.figures["chosen_layer"])
        return plane.axes_at(next(one for one in given if one is not None))

    def feature(self, index: int) -> Direction:
        """A feature of the user's SAE if one is named, or else of the trained one, at its largest activation."""
        if not self.study.features.sae:
            return self.latest(TrainedSae).feature(index)
        latents = self.latest(Features).latents
        peak = max(latents.loc[latents["feature"] == index, "peak"], default=1.0)
        return load_sae(self.study.features.sae, self.model().id).feature(index, peak)

    def _depend(self, name: str) -> None:
        parts, own_sae = self.study.steering.parts, self.study.features.sae
        if name == "features" and own_sae and not self._is_stored(name):
            load_sae(own_sae, self.model().id)  # refuse another model's SAE before the long steps
        needs: dict[str, list[Any]] = {
            "features": [Circumplex, not own_sae and TrainedSae],
            "patching": [FlipTest],
            "steering": [parts != ["score"] and Circumplex],
        }
        for kind in filter(None, needs.get(name, ())):
            self.result(kind)

    def _is_stored(self, name: str) -> bool:
        try:
            return self._is_current(read_record(self.folder / name / "result.json"))
        except DamagedResult:
            return False

    def _compute(self, name: str) -> Result:
        model, study = self.model(precise=name in ("flip", "patching")), self.study
        store = Store() if self._afresh and rank()[1] == 1 else self.store
        plane = self._results.get("circumplex")
        if name == "features":
            return features(
                model, study, sae=self._results.get("sae") if not study.features.sae else None, plane=plane, store=store
            )
        if name == "steering":
            return steering(model, study, plane=plane, store=store)
        run = {"circumplex": circumplex, "sae": train_sae, "flip": flip_test, "patching": layer_dissociation}[name]
        return run(model, study, store=store)

    def _stored(self, kind: type[R], any_settings: bool = False, warn: bool = True) -> R | None:
        folder = self.folder / kind.experiment
        if not folder.exists():
            return None
        try:
            stored = kind.load(folder)
        except DamagedResult as error:
            if warn:
                log.warning("%s Computing it again.", error)
            return None
        usable = (
            stored.record.model.revision == self.source.revision if any_settings else self._is_current(stored.record)
        )
        return stored if usable else None

    def _is_current(self, record: Record) -> bool:
        name = record.experiment
        wanted, is_target = recorded_settings(name, self.study), name == "circumplex" and name in self._targets
        if "circumplex" in wanted and "circumplex" in record.settings and not is_target:
            wanted["circumplex"]["layer"] = record.settings["circumplex"]["layer"]  # no other target depends on it
        found = record.model.revision, record.versions["mi-emotions"], record.settings, record.data
        return found == (self.source.revision, version("mi-emotions"), wanted, data_hashes(name, self.study))

    def _keep(self, result: Result, again: bool) -> Result:
        """One process of a launch writes. Another run may have stored the same result in the meantime."""
        if rank()[0] == 0:
            with self.store.lock("results"):
                for abandoned in self.folder.glob(".partial-*"):
                    shutil.rmtree(abandoned)
                is_there = not again and self._stored(type(result), warn=False)
                if not is_there and (aside := result.save(self.folder / result.experiment)):
                    log.warning("The earlier %s result was moved to %s", result.experiment, aside)
        return result


def study_of(record: Record, path: Path, **options: Any) -> Study:
    """The study that made a stored result, which lies at `path`."""
    folder = path.resolve().parent.parent
    folder = folder.parent if folder.name == "earlier" else folder
    alias = full_name(folder.name) == record.model.name
    if record.model.revision is None and not options.get("model"):
        raise InputError(f"This result came from a live model, {record.model.name}: name its weights with --model.")
    given = {
        "model": folder.name if alias else record.model.name,
        "revision": record.model.revision,
        "out": str(folder.parent),
    }
    study = Study.build(record.settings | given, path.name).updated(**options)
    hashes = data_hashes(record.experiment, study)
    if changed := [name for name, stored in record.data.items() if stored != hashes.get(name)]:
        raise InputError(
            f"The {' and '.join(changed)} have changed since this result was made, so it cannot be run again."
        )
    return study

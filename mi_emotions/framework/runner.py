"""Run experiments in a model's folder: what they need, only what is missing, and then the report."""

import gc
import logging
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

from mi_emotions import progress
from mi_emotions.errors import InputError, expect
from mi_emotions.files import is_writable, write_atomically
from mi_emotions.framework import folders, reporting
from mi_emotions.framework.experiment import EXPERIMENTS, Experiment, R
from mi_emotions.framework.job import compute, require_layers, study_with
from mi_emotions.framework.origins import input_hashes, settings_of, withheld
from mi_emotions.framework.records import INPUTS, RECORD, DamagedResult, Record, read_record
from mi_emotions.framework.results import STAGING, free_place, move_aside, move_result
from mi_emotions.framework.study import Study
from mi_emotions.models.aliases import full_name
from mi_emotions.models.hardware import pick_device
from mi_emotions.models.loading import load_source
from mi_emotions.models.model import Model
from mi_emotions.models.sources import Source, locate
from mi_emotions.store import Store, rank

log = logging.getLogger(__name__)


class Runner:
    """A stored result is found by what made it: its `Origin`."""

    def __init__(self, study: Study, source: Source | None = None) -> None:
        """Refuses an unknown model, device or layer before any weights are read. Give the model's `source` if it is
        at hand, since locating a folder hashes all of its files."""
        self.study, self.source = study, source or locate(study.model, study.revision)
        self.device = pick_device(study.device)
        n_layers = getattr(self.source.config().get_text_config(), "num_hidden_layers", 0)
        for experiment in EXPERIMENTS.values():
            require_layers(experiment, study, n_layers, self.source.name)
        self.folder = folders.folder_of(study.out, study.model, self.source.revision)
        self.can_write = is_writable(self.folder)
        self.store = Store(self.folder if self.can_write else None)
        self.places: dict[str, Path] = {}
        """Where each result at hand is stored."""
        self._loaded: dict[bool, Model] = {}
        self._results: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the model and of the cache."""
        self._loaded.clear()
        self.store.close()

    def model(self, precise: bool = False) -> Model:
        """One model is in memory at a time."""
        precise = precise and self.study.dtype == "auto"
        if precise not in self._loaded:
            self._loaded.clear()
            gc.collect()
            progress.say(f"Loading {self.source.name} ...")
            self._loaded[precise] = load_source(self.source, self.study.device, self.study.dtype, precise=precise)
        return self._loaded[precise]

    def run(self, targets: Sequence[Experiment[Any, Any]], afresh: bool = False) -> list[Any]:
        """`afresh` computes the targets again even if they are stored, and trusts no stored activations."""
        for target in targets:
            if afresh or not self._find(target):
                if not self.can_write:
                    raise InputError(f"{self.folder} cannot be written to. Name another place with --out.")
                target.code.prepare(self)
        try:
            return [self._result(target, targets, afresh) for target in targets]
        finally:
            self._loaded.clear()
            self._write_report()

    def compute_beside(self, experiment: Experiment[Any, R]) -> R:
        """The result that the study makes, which is stored without displacing the one that the report shows."""
        result = self._result(experiment, [], afresh=False, displace=False)
        self._write_report()
        return result

    def _result(
        self,
        experiment: Experiment[Any, Any],
        targets: Sequence[Experiment[Any, Any]],
        afresh: bool,
        displace: bool = True,
    ) -> Any:
        name = experiment.name
        if name in self._results:
            return self._results[name]

        given = {one.name: self._result(one, targets, afresh, displace) for one in experiment.needed_in(self.study)}
        again = afresh and experiment in targets
        with self._lock():
            as_need = experiment not in targets and all(target.is_built_in for target in targets)
            found = None if again else self._find(experiment, as_need)
            result = self._open(experiment, found)
            if result is not None and found and found != self.folder / name and displace and self._is_writer():
                self._tell(name, move_aside(self.folder / name))
                self.places[name] = move_result(found, self.folder / name)
        if result is None:
            self._claim()
            store = Store() if afresh and rank()[1] == 1 else self.store
            result = compute(experiment, self.model(experiment.precise), self.study, store, given=given)
            self._keep(experiment, result, again, displace)
            if any(model.is_edited or model.is_altered for model in self._loaded.values()):
                self._loaded.clear()  # the next experiment must not get what a researcher's own one left behind
        self._results[name] = result
        return result

    def _find(self, experiment: Experiment[Any, Any], as_need: bool = False) -> Path | None:
        return folders.find(self.folder, experiment, self.study, self.source.revision, as_need)

    def _open(self, experiment: Experiment[Any, Any], path: Path | None) -> Any:
        current = self.folder / experiment.name
        try:
            if path is None:
                if (current / RECORD).exists():
                    read_record(current / RECORD)  # so that a damaged one is named
                return None
            self.places[experiment.name] = path
            return experiment.result.load(path)
        except DamagedResult as error:
            log.warning("%s Computing it again.", error)
            return None

    def _keep(self, experiment: Experiment[Any, Any], result: Any, again: bool, displace: bool) -> None:
        """One process of a launch writes. Another run may have stored the same result in the meantime."""
        place = self.folder / experiment.name
        if self._is_writer():
            with self._lock():
                for abandoned in self.folder.glob(f"{STAGING}{experiment.name}-*"):
                    shutil.rmtree(abandoned)
                place = place if displace or not (place / RECORD).exists() else free_place(place)
                if again or self._find(experiment) != place or not experiment.result.is_whole(place):
                    self._tell(experiment.name, result.replace(place))
            self.places[experiment.name] = place

    def _claim(self) -> None:
        if self._is_writer():
            write_atomically(self.store.path(folders.OWNER), self.source.location.encode())

    def _tell(self, name: str, aside: Path | None) -> None:
        if aside:
            log.warning("The earlier %s result was moved to %s", name, aside)

    def _is_writer(self) -> bool:
        return self.can_write and rank()[0] == 0

    def _lock(self) -> AbstractContextManager[Any]:
        return self.store.lock("results") if self.can_write else nullcontext()

    def _write_report(self) -> None:
        if self._results and self._is_writer():
            with self._lock():
                reporting.write_report(self.folder)


def run(
    experiment: Experiment[Any, R], model: str | Path | None = None, study: Study | None = None, **options: Any
) -> R:
    """Run an experiment as its command would: reuse or resume it under `out`, and write the model's report.

    Args:
        experiment: Its declaration.
        model: An alias, a hub id or a folder. The default is the study's.
        study: The settings to start from.
        **options: Any top-level setting, such as `out`, or any of the experiment's own.

    Example:
        >>> me.run(mine, "smollm2-135m", out="results").verdicts
    """
    expect(experiment, Experiment, "experiment", "an Experiment")
    with Runner(study_with(study, experiment.name, {"model": model, **options})) as runner:
        return runner.run([experiment])[0]


def study_of(record: Record, path: Path, **options: Any) -> Study:
    """The study that made a stored result, which lies at `path`."""
    if record.experiment not in EXPERIMENTS or not EXPERIMENTS[record.experiment].has_command:
        raise InputError(f"To make this {record.experiment} result again, repeat the command or call that made it.")
    if record.model.revision is None and not options.get("model"):
        raise InputError(f"This result came from a live model, {record.model.name}: name its weights with --model.")
    if record.inputs is None and withheld(record.settings):
        raise InputError(
            f"This result was made from private texts, which are in the {INPUTS} that was stored beside it."
        )
    folder = path.resolve().parent.parent
    folder = folder.parent if folder.name == "earlier" else folder
    given = {"model": record.model.name} | (record.inputs or record.settings)
    given["model"] = folder.name if full_name(folder.name) == given["model"] else given["model"]
    study = Study.build(given | {"revision": record.model.revision, "out": folder.parent}, path.name).updated(**options)
    now = input_hashes(EXPERIMENTS[record.experiment], study, settings_of(study, record.settings))
    if changed := [name for name, hashed in record.data.items() if hashed != now.get(name)]:
        raise InputError(
            f"The {' and '.join(changed)} have changed since this result was made, so it cannot be run again."
        )
    return study

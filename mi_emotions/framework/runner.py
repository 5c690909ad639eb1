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
from mi_emotions.framework.results import STAGING, Result, free_place, move_aside, move_result
from mi_emotions.framework.study import Study
from mi_emotions.models.aliases import full_name
from mi_emotions.models.hardware import pick_device
from mi_emotions.models.loading import load_source
from mi_emotions.models.model import Model
from mi_emotions.models.sources import Source, locate
from mi_emotions.store import Store, rank

log = logging.getLogger(__name__)


class Runner:
    """Runs experiments on one model under one `Study`, and keeps their results in the model's folder.

    A stored result is found by what made it, its `Origin`, and is then used instead of being computed again.
    """

    def __init__(self, study: Study, source: Source | None = None) -> None:
        """Refuse an unknown model, device or layer before any weights are read.

        Give the model's `source` if it is at hand, since locating a folder hashes all of its files.
        """
        self.study = study
        self.source = locate(study.model, study.revision) if source is None else source
        self.device = pick_device(study.device)
        text_config = self.source.config().get_text_config()
        n_layers = getattr(text_config, "num_hidden_layers", 0)
        for experiment in EXPERIMENTS.values():
            require_layers(experiment, study, n_layers, self.source.name)
        self.folder = folders.folder_of(study.out, study.model, self.source.revision)
        self.can_write = is_writable(self.folder)
        self.store = Store(self.folder if self.can_write else None)
        self.places: dict[str, Path] = {}
        """Where each result at hand is stored."""
        self._loaded: dict[bool, Model] = {}
        """The model that is in memory, if any, under whether it was loaded as `precise`."""
        self._results: dict[str, Any] = {}
        """The results at hand, by experiment."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the model and of the cache."""
        self._loaded.clear()
        self.store.close()

    def model(self, precise: bool = False) -> Model:
        """Return the loaded model. Only one is in memory at a time.

        With `precise` it is in float32 wherever that fits, unless the `Study` names a dtype.
        """
        precise = precise and self.study.dtype == "auto"
        if precise not in self._loaded:
            self._loaded.clear()
            gc.collect()
            progress.say(f"Loading {self.source.name} ...")
            self._loaded[precise] = load_source(self.source, self.study.device, self.study.dtype, precise=precise)
        return self._loaded[precise]

    def run(self, targets: Sequence[Experiment[Any, Any]], afresh: bool = False) -> list[Any]:
        """Return the result of each target, computing what is not stored, and write the report even if one fails.

        `afresh` computes the targets again even if they are stored, and trusts no stored activations.
        """
        for target in targets:
            if afresh or not self._find(target):
                self.require_writable()
                target.code.prepare(self)
        try:
            return [self._result(target, targets, afresh) for target in targets]
        finally:
            self._loaded.clear()
            self._write_report()

    def compute_beside(self, experiment: Experiment[Any, R]) -> R:
        """Return the result that the `Study` makes, and store it without displacing the one that the report shows."""
        result = self._result(experiment, [], afresh=False, displace=False)
        self._write_report()
        return result

    def require_writable(self) -> None:
        if not self.can_write:
            raise InputError(f"{self.folder} cannot be written to. Name another place with --out.")

    def keep(self, result: Result[Any]) -> None:
        """Store a result that was computed from more than the `Study`, such as a concept, and write the report."""
        if self._is_writer():
            with self._lock():
                reporting.keep(result, self.folder, self.source.location)

    def _result(
        self,
        experiment: Experiment[Any, Any],
        targets: Sequence[Experiment[Any, Any]],
        afresh: bool,
        displace: bool = True,
    ) -> Any:
        """Return an experiment's result, after getting those that it needs: one at hand, a stored one or a new one.

        `targets` are the experiments that were asked for. With `displace`, the result takes the place of the one that
        the report shows.
        """
        name = experiment.name
        if name in self._results:
            return self._results[name]

        given = {need.name: self._result(need, targets, afresh, displace) for need in experiment.needed_in(self.study)}
        must_recompute = afresh and experiment in targets
        with self._lock():
            as_need = experiment not in targets and all(target.is_built_in for target in targets)
            stored_at = None if must_recompute else self._find(experiment, as_need)
            result = self._open(experiment, stored_at)
            if result is not None and stored_at is not None and displace:
                self._make_current(name, stored_at)

        if result is None:
            self._claim_folder()
            store = self._store_for(afresh)
            result = compute(experiment, self.model(experiment.precise), self.study, store, given=given)
            self._keep(experiment, result, must_recompute, displace)
            if any(model.is_edited or model.is_altered for model in self._loaded.values()):
                self._loaded.clear()  # the next experiment must not get what a researcher's own one left behind
        self._results[name] = result
        return result

    def _make_current(self, name: str, stored_at: Path) -> None:
        """Move a stored result of the experiment with this name to where the report looks, unless it is there."""
        current = self.folder / name
        if stored_at != current and self._is_writer():
            self._warn_if_moved(name, move_aside(current))
            self.places[name] = move_result(stored_at, current)

    def _store_for(self, afresh: bool) -> Store:
        """Return an empty store for a run afresh, unless several processes have to share their work through ours."""
        if not afresh:
            return self.store
        _, n_processes = rank()
        return Store() if n_processes == 1 else self.store

    def _find(self, experiment: Experiment[Any, Any], as_need: bool = False) -> Path | None:
        return folders.find(self.folder, experiment, self.study, self.source.revision, as_need)

    def _open(self, experiment: Experiment[Any, Any], path: Path | None) -> Any:
        """Load the result at `path`. Return None if there is no path, or, with a warning, if the result is damaged."""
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

    def _keep(self, experiment: Experiment[Any, Any], result: Any, overwrite: bool, displace: bool) -> None:
        """Store a new result. Only one process of a launch writes.

        Another run may have stored the same result in the meantime, which is then replaced only with `overwrite`.
        """
        if not self._is_writer():
            return
        place = self.folder / experiment.name
        with self._lock():
            for abandoned in self.folder.glob(f"{STAGING}{experiment.name}-*"):
                shutil.rmtree(abandoned)
            if not displace and (place / RECORD).exists():
                place = free_place(place)
            if overwrite or self._find(experiment) != place or not experiment.result.is_whole(place):
                moved_to = result.replace(place)
                self._warn_if_moved(experiment.name, moved_to)
        self.places[experiment.name] = place

    def _claim_folder(self) -> None:
        """Mark the folder as this model's, since it may hold cached work before it holds any result."""
        if self._is_writer():
            write_atomically(self.store.path(folders.OWNER), self.source.location.encode())

    def _warn_if_moved(self, name: str, moved_to: Path | None) -> None:
        if moved_to:
            log.warning("The earlier %s result was moved to %s", name, moved_to)

    def _is_writer(self) -> bool:
        """Whether this process writes results: the folder must be writable, and this the first process of a launch."""
        if not self.can_write:
            return False
        process, _ = rank()
        return process == 0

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
        model: An alias, a hub id or a folder. The default is the one that `study` names.
        study: The settings to start from.
        **options: Any top-level setting, such as `out`, or any of the experiment's own.

    Example:
        >>> me.run(mine, "smollm2-135m", out="results").verdicts
    """
    expect(experiment, Experiment, "experiment", "an Experiment")
    study = study_with(study, experiment.name, {"model": model, **options})
    with Runner(study) as runner:
        (result,) = runner.run([experiment])
    return result


def study_of(record: Record, path: Path, **options: Any) -> Study:
    """Return the `Study` that made a stored result, with `options` changed. `path` is that of its `result.json`.

    A result is refused if its record is not enough to make it again, or if its inputs have changed since.
    """
    if record.experiment not in EXPERIMENTS or not EXPERIMENTS[record.experiment].has_command:
        raise InputError(f"To make this {record.experiment} result again, repeat the command or call that made it.")
    if record.model.revision is None and not options.get("model"):
        raise InputError(f"This result came from a live model, {record.model.name}: name its weights with --model.")
    if record.inputs is None and withheld(record.settings):
        raise InputError(
            f"This result was made from private texts, which are in the {INPUTS} that was stored beside it."
        )

    model_folder = path.resolve().parent.parent
    if model_folder.name == "earlier":
        model_folder = model_folder.parent
    recorded = record.inputs if record.inputs else record.settings
    settings = {"model": record.model.name} | recorded
    if full_name(model_folder.name) == settings["model"]:
        settings["model"] = model_folder.name  # its alias, after which the folder is named
    settings |= {"revision": record.model.revision, "out": model_folder.parent}
    study = Study.build(settings, path.name).updated(**options)

    hashes_now = input_hashes(EXPERIMENTS[record.experiment], study, settings_of(study, record.settings))
    changed = [name for name, recorded_hash in record.data.items() if recorded_hash != hashes_now.get(name)]
    if changed:
        raise InputError(
            f"The {' and '.join(changed)} have changed since this result was made, so it cannot be run again."
        )
    return study

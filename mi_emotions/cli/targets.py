"""The commands that run experiments. Each experiment's own is made from its declaration."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mi_emotions.cli.app import INPUTS, MODEL, command
from mi_emotions.errors import CheckError, InputError
from mi_emotions.experiments.geometry import GEOMETRY
from mi_emotions.framework.experiment import EXPERIMENTS, Experiment
from mi_emotions.framework.study import Study
from mi_emotions.models.frozen_weights import frozen_weights

if TYPE_CHECKING:
    from mi_emotions.framework.folders import Findings
    from mi_emotions.framework.records import Record
    from mi_emotions.framework.results import Result
    from mi_emotions.models.sources import Source


def print_findings(all_findings: Sequence["Findings"], folder: Path) -> None:
    """Print each result's findings, each distinct note, and the report's path. Only a launch's first process does."""
    if os.environ.get("RANK", "0") != "0":
        return
    lines = [line for findings in all_findings for line in findings.lines]
    notes = dict.fromkeys(f"Note: {note}" for findings in all_findings for note in findings.notes)
    print("", *lines, *notes, f"Report: {folder / 'report.html'}", sep="\n")


def _run(
    study: Study, targets: Sequence[Experiment[Any, Any]], afresh: bool = False, source: "Source | None" = None
) -> list["Result[Any]"]:
    """Run the experiments, print their findings, and return their results. `afresh` recomputes stored ones."""
    from mi_emotions.framework.folders import Findings
    from mi_emotions.framework.runner import Runner

    with Runner(study, source) as runner:
        # A researcher's own experiment may change the weights.
        all_built_in = all(target.is_built_in for target in targets)
        with frozen_weights() if all_built_in else nullcontext():
            results = runner.run(targets, afresh)
    print_findings([Findings.of(result) for result in results], runner.folder)
    return results


def _print_stored_or_run(study: Study, targets: Sequence[Experiment[Any, Any]]) -> None:
    """Print the stored findings, which needs no torch, if a run would change nothing. Otherwise run the targets."""
    from mi_emotions.framework.folders import noted_findings
    from mi_emotions.models.sources import locate

    source = locate(study.model, study.revision)
    stored = noted_findings(study, targets, source.revision)
    if stored:
        all_findings, folder = stored
        print_findings(all_findings, folder)
    else:
        _run(study, targets, source=source)


def _add_command(experiment: Experiment[Any, Any]) -> None:
    """Register the command that runs an experiment, with its question as the help text."""

    def target(study: Study) -> None:
        _print_stored_or_run(study, [*experiment.tells, experiment])

    target.__doc__ = experiment.question
    options = [name if "." in name else f"{experiment.name}.{name}" for name in experiment.options]
    command(*INPUTS, *options, name=experiment.name)(target)


for declared in EXPERIMENTS.values():
    if declared.has_command:
        _add_command(declared)


@command(*INPUTS, "patching.positions", name="all")
def everything(study: Study) -> None:
    """Run both studies' experiments in order, and stop at the first failure."""
    _print_stored_or_run(study, [EXPERIMENTS[name] for name in study.experiments])


@command(*INPUTS, name="run", before="file")
def run_own(
    study: Study, file: Annotated[Path, typer.Argument(help="A Python file that declares experiments.")]
) -> None:
    """Run your own experiments, with resuming, provenance and a report."""
    _run(study, [experiment for experiment in EXPERIMENTS.values() if experiment.is_declared_in(file)])


@command("out", "seed", "columns", "geometry.components", "geometry.rescale_outliers")
def geometry(
    study: Study,
    file: Annotated[
        Path, typer.Argument(help="An .npz with activations and emotion, and optionally layers and topic.")
    ],
    ratings: Annotated[
        list[str] | None, typer.Option(help="Tables of human ratings. Default: the bundled ones.")
    ] = None,
    remove_neutral: Annotated[
        bool, typer.Option("--remove-neutral", help="Project out the file's neutral array.")
    ] = False,
) -> None:
    """Test for a circumplex in activations that were captured elsewhere."""
    from mi_emotions.experiments.geometry.activations import read_arrays
    from mi_emotions.experiments.geometry.run import geometry as run_geometry
    from mi_emotions.framework.folders import Findings, folder_of
    from mi_emotions.framework.reporting import keep
    from mi_emotions.models.aliases import location

    arrays = read_arrays(file)
    if remove_neutral and "neutral" not in arrays:
        raise InputError(f"{file.name} has no array 'neutral' to project out.")
    arrays |= {
        "ratings": ratings if ratings else None,
        "neutral": arrays["neutral"] if remove_neutral else None,
    }
    result = run_geometry(
        **arrays,
        **GEOMETRY.of(study).model_dump(),
        columns=study.columns,
        name=file.stem,
        seed=study.seed,
    )
    findings = Findings.of(result)
    origin = str(file.absolute().with_suffix(""))
    folder = folder_of(study.out, origin)
    keep(result, folder, location(origin))
    print_findings([findings], folder)


@command()
def rerun(
    file: Annotated[Path, typer.Argument(help="A result.json.")],
    model: Annotated[str | None, typer.Option(help="Where the weights are now, if they have moved.")] = None,
    out: Annotated[str | None, typer.Option(help="The root of the new results. Default: the old one's.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or mps.")] = None,
    dtype: Annotated[str | None, typer.Option(help="To match the record's dtype on other hardware.")] = None,
) -> None:
    """Compute a stored result again from its own record."""
    from mi_emotions.framework.records import RECORD, read_record
    from mi_emotions.framework.runner import study_of

    if file.is_dir():
        file = file / RECORD
    old = read_record(file)
    study = study_of(old, file, model=model, out=out, device=device, dtype=dtype)
    [result] = _run(study, [EXPERIMENTS[old.experiment]], afresh=True)
    new = result.record
    if new.figures == old.figures:
        print("Every figure is the same as before.")
        return
    changes = _recorded_changes(old, new)
    explanation = ", ".join(changes) if changes else "nothing that is recorded, so perhaps the processor"
    print(f"Some figures differ from before. What changed: {explanation}.")


def _recorded_changes(old: "Record", new: "Record") -> list[str]:
    """Return a phrase for each difference between two runs in dtype, device, versions, code or the results used."""
    old_setup = {"dtype": old.dtype, "device": old.device, **old.versions}
    new_setup = {"dtype": new.dtype, "device": new.device, **new.versions}
    changes: list[str] = []
    for name, value in new_setup.items():
        if old_setup.get(name) != value:
            changes.append(f"{name} {old_setup.get(name)} to {value}")
    if new.code != old.code:
        changes.append("the experiment's code")
    for name, origin in old.given.items():
        if new.given.get(name) != origin:
            changes.append(f"the {name} result")
    return changes


@command(*MODEL)
def check(study: Study) -> None:
    """Check that hooks, padding, packing and steering are right on a model."""
    from mi_emotions.framework.runner import Runner
    from mi_emotions.tasks.checking import check as run_checks

    checks = run_checks(Runner(study).model(precise=True), study)
    print(*checks, sep="\n")
    failed = [repr(outcome.name) for outcome in checks if not outcome.passed]
    if failed:
        raise CheckError(f"Check {' and '.join(failed)} failed.")

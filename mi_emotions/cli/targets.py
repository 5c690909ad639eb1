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
    from mi_emotions.models.sources import Source


def _tell(found: Sequence["Findings"], folder: Path) -> None:
    if os.environ.get("RANK", "0") == "0":
        notes = dict.fromkeys(f"Note: {note}" for one in found for note in one.notes)
        print("", *(line for one in found for line in one.lines), *notes, f"Report: {folder / 'report.html'}", sep="\n")


def _run(
    study: Study, targets: Sequence[Experiment[Any, Any]], afresh: bool = False, source: "Source | None" = None
) -> list[Any]:
    from mi_emotions.framework.folders import Findings
    from mi_emotions.framework.runner import Runner

    with (
        Runner(study, source) as runner,
        frozen_weights() if all(one.is_built_in for one in targets) else nullcontext(),
    ):
        results = runner.run(targets, afresh)
    _tell([*map(Findings.of, results)], runner.folder)
    return results


def _tell_or_run(study: Study, targets: Sequence[Experiment[Any, Any]]) -> None:
    from mi_emotions.framework.folders import noted_findings
    from mi_emotions.models.sources import locate

    source = locate(study.model, study.revision)
    if noted := noted_findings(study, targets, source.revision):
        _tell(*noted)
    else:
        _run(study, targets, source=source)


def _add_command(experiment: Experiment[Any, Any]) -> None:
    def target(study: Study) -> None:
        _tell_or_run(study, [*experiment.tells, experiment])

    target.__doc__ = experiment.question
    options = (name if "." in name else f"{experiment.name}.{name}" for name in experiment.options)
    command(*INPUTS, *options, name=experiment.name)(target)


for declared in EXPERIMENTS.values():
    if declared.has_command:
        _add_command(declared)


@command(*INPUTS, "patching.positions", name="all")
def everything(study: Study) -> None:
    """Run both studies' experiments in order, and stop at the first failure."""
    _tell_or_run(study, [EXPERIMENTS[name] for name in study.experiments])


@command(*INPUTS, name="run", before="file")
def run_own(
    study: Study, file: Annotated[Path, typer.Argument(help="A Python file that declares experiments.")]
) -> None:
    """Run your own experiments, with resuming, provenance and a report."""
    _run(study, [one for one in EXPERIMENTS.values() if one.is_declared_in(file)])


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
    from mi_emotions.experiments.geometry.run import geometry as find
    from mi_emotions.framework.folders import Findings
    from mi_emotions.framework.reporting import keep

    arrays = read_arrays(file)
    if remove_neutral and "neutral" not in arrays:
        raise InputError(f"{file.name} has no array 'neutral' to project out.")
    arrays |= {"ratings": ratings or None, "neutral": arrays["neutral"] if remove_neutral else None}
    found = find(
        **arrays,
        **GEOMETRY.of(study).model_dump(),
        columns=study.columns,
        name=file.stem,
        seed=study.seed,
    )
    _tell([Findings.of(found)], keep(found, study.out, str(file.absolute().with_suffix(""))))


@command()
def rerun(
    file: Annotated[Path, typer.Argument(help="A result.json.")],
    model: Annotated[str | None, typer.Option(help="Where the weights are now, if they have moved.")] = None,
    out: Annotated[str | None, typer.Option(help="The root of the new results. Default: the old one's.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or mps.")] = None,
    dtype: Annotated[str | None, typer.Option(help="To match the record's dtype on other hardware.")] = None,
) -> None:
    """Compute a stored result again from its own record."""
    from mi_emotions.framework.records import read_record
    from mi_emotions.framework.runner import study_of

    file = file / "result.json" if file.is_dir() else file
    record = read_record(file)
    study = study_of(record, file, model=model, out=out, device=device, dtype=dtype)
    new = _run(study, [EXPERIMENTS[record.experiment]], afresh=True)[0].record
    if new.figures == record.figures:
        print("Every figure is the same as before.")
    else:
        then, now = ({"dtype": r.dtype, "device": r.device, **r.versions} for r in (record, new))
        changes = [f"{name} {then.get(name)} to {value}" for name, value in now.items() if then.get(name) != value]
        if new.code != record.code:
            changes.append("the experiment's code")
        changes += [f"the {name} result" for name, given in record.given.items() if new.given.get(name) != given]
        print(
            "Some figures differ from before. What changed: "
            f"{', '.join(changes) or 'nothing that is recorded, so perhaps the processor'}."
        )


@command(*MODEL)
def check(study: Study) -> None:
    """Check that hooks, padding, packing and steering are right on a model."""
    from mi_emotions.framework.runner import Runner
    from mi_emotions.tasks.checking import check as run_checks

    checks = run_checks(Runner(study).model(precise=True), study)
    print(*checks, sep="\n")
    if failed := [repr(one.name) for one in checks if not one.passed]:
        raise CheckError(f"Check {' and '.join(failed)} failed.")

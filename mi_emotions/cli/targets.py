"""The commands that run experiments."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mi_emotions.cli.app import INPUTS, MODEL, command
from mi_emotions.errors import CheckError

if TYPE_CHECKING:
    from mi_emotions.experiments.results import Result

SAE = ("layer", "width", "k", "rate", "epochs", "patience", "batch", "extra_text", "extra_stories")


def _run(study: Any, *targets: str, afresh: bool = False) -> list["Result"]:
    from mi_emotions.pipeline import Pipeline
    from mi_emotions.store import rank

    pipeline = Pipeline(study)
    results = pipeline.run(targets, afresh)
    if rank()[0] == 0:
        lines = [str(finding) for result in results for finding in result.findings()]
        notes = dict.fromkeys(f"Note: {note}" for result in results for note in result.record.notes)
        print("", *lines, *notes, f"Report: {pipeline.folder / 'report.html'}", sep="\n")
    return results


@command(*INPUTS, circumplex=("layer",))
def circumplex(study: Any) -> None:
    """How are emotions laid out in the residual stream?"""
    _run(study, "circumplex")


@command(*INPUTS, sae=SAE)
def sae(study: Any) -> None:
    """Train a top-k sparse autoencoder, and grade it."""
    _run(study, "sae")


@command(*INPUTS, features=("sae",), sae=SAE)
def features(study: Any) -> None:
    """Which sparse features carry the emotions?"""
    _run(study, "features")


@command(*INPUTS)
def flip(study: Any) -> None:
    """Does the model track valence, or only topic?"""
    _run(study, "flip")


@command(*INPUTS, patching=("positions",))
def patching(study: Any) -> None:
    """At what depth? Does bad news come before good?"""
    _run(study, "flip", "patching")


@command(*INPUTS, steering=("layer",))
def steering(study: Any) -> None:
    """Move the model's emotion, and measure how far it moved."""
    _run(study, "steering")


@command(*INPUTS, name="all", patching=("positions",))
def everything(study: Any) -> None:
    """Run every experiment in order, and stop at the first failure."""
    _run(study, *study.experiments)


@command()
def rerun(
    file: Annotated[Path, typer.Argument(help="A result.json.")],
    model: Annotated[str | None, typer.Option(help="Where the weights are now, if they have moved.")] = None,
    out: Annotated[str | None, typer.Option(help="The root of the new results. Default: the old one's.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or mps.")] = None,
    dtype: Annotated[str | None, typer.Option(help="To match the record's dtype on other hardware.")] = None,
) -> None:
    """Compute a stored result again from its own record."""
    from mi_emotions.experiments.results import read_record
    from mi_emotions.pipeline import study_of

    file = file / "result.json" if file.is_dir() else file
    record = read_record(file)
    study = study_of(record, file, model=model, out=out, device=device, dtype=dtype)
    new = _run(study, record.experiment, afresh=True)[0].record
    if new.figures == record.figures:
        print("Every figure is the same as before.")
    else:
        then, now = ({"dtype": r.dtype, "device": r.device, **r.versions} for r in (record, new))
        changes = ", ".join(
            f"{name} {then.get(name)} to {value}" for name, value in now.items() if then.get(name) != value
        )
        print(
            "Some figures differ from before. What changed: "
            f"{changes or 'nothing that is recorded, so perhaps the processor'}."
        )


@command(*MODEL)
def check(study: Any) -> None:
    """Check that hooks, padding, packing and steering are right on a model."""
    from mi_emotions.experiments.check import check as run_checks
    from mi_emotions.pipeline import Pipeline

    checks = run_checks(Pipeline(study).model(precise=True), study)
    print(*checks, sep="\n")
    if failed := [repr(one.name) for one in checks if not one.passed]:
        raise CheckError(f"Check {' and '.join(failed)} failed.")

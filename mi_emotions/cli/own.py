"""The commands that work on a researcher's own labels and logs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mi_emotions.cli.app import MODEL, command
from mi_emotions.cli.targets import print_findings
from mi_emotions.cli.texts import AXES_OPTIONS, AxesOption, Unchecked
from mi_emotions.errors import InputError
from mi_emotions.experiments.concept import CONCEPT
from mi_emotions.experiments.scan import SCAN
from mi_emotions.files import write_atomically
from mi_emotions.framework.study import Study
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.tasks import outputs

if TYPE_CHECKING:
    from mi_emotions.framework.results import Result
    from mi_emotions.models.directions import Direction
    from mi_emotions.tasks.workbench import Workbench

CONCEPT_OPTIONS = [f"concept.{name}" for name in CONCEPT.settings.model_fields]
SCAN_OPTIONS = [f"scan.{name}" for name in SCAN.settings.model_fields]


def _keep(bench: "Workbench", result: "Result[Any]") -> None:
    """Store a result in the model's folder, and print its findings."""
    from mi_emotions.framework.folders import Findings

    bench.runner.keep(result)
    print_findings([Findings.of(result)], bench.runner.folder)


@command(*MODEL, "columns", "features.carry", *CONCEPT_OPTIONS)
def concept(
    study: Study,
    files: Annotated[list[Path], typer.Argument(help="Files, folders or globs of labelled texts or conversations.")],
    label: Annotated[str, typer.Option(help="The column or field with two labels or a number.")] = "label",
    groups: Annotated[
        str | None, typer.Option(help="The column of pairs or writers, which are never split between fit and test.")
    ] = None,
    against: Annotated[
        str, typer.Option(help="What it should be more than: axes, emotions or other concepts with commas, or none.")
    ] = "valence",
    axes: AxesOption = None,
    unchecked: Unchecked = False,
) -> None:
    """Find a concept of your own from labelled texts, and test whether it is more than valence."""
    from mi_emotions.data.labelled import labelled
    from mi_emotions.data.texts import Texts

    settings = CONCEPT.of(study)
    texts = Texts(files, [column for column in (label, groups) if column], study.columns)
    rows = labelled(texts, label, groups, settings.name, settings.positive, settings.role)

    from mi_emotions.experiments.concept.run import fit_concept
    from mi_emotions.tasks.workbench import Workbench

    with Workbench(study, axes, unchecked=unchecked) as bench, frozen_weights():
        bench.runner.require_writable()
        names = dict.fromkeys(name.strip().lower() for name in against.split(","))
        rivals = [_rival(bench, name) for name in names if name not in ("", "none")]
        _keep(bench, fit_concept(bench.model(), rows, rivals, study, bench.store))


def _rival(bench: "Workbench", name: str) -> "Direction":
    """Return the direction of an axis where it reads best, or else that of a stored concept or of an emotion."""
    if name in ("valence", "arousal"):
        if not bench.unchecked:
            bench.axes.require_passed("be a rival", [name])
        return bench.axes.axis(name)
    return bench.concept(name).direction if name in bench.stored_concepts() else bench.emotion(name)


@command(*AXES_OPTIONS, *SCAN_OPTIONS)
def scan(
    study: Study,
    files: Annotated[list[Path], typer.Argument(help="Files, folders or globs of conversations or texts.")],
    concept: Annotated[str | None, typer.Option(help="Look for this concept, by its name or its folder.")] = None,
    baseline: Annotated[
        list[Path] | None, typer.Option(help="Logs of the same kind in which nothing is amiss. They set the threshold.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write a row for each conversation to this file.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write the scan's own page to this file.")] = None,
    unchecked: Unchecked = False,
) -> None:
    """Find the conversations and passages in which an emotion or a concept stands out."""
    from mi_emotions.data.export import to_csv
    from mi_emotions.data.texts import Texts

    settings = SCAN.of(study)
    if bool(settings.emotion) == bool(concept):
        raise InputError("Say what to look for, with either --emotion or --concept.")
    scanned = Texts(files, columns=study.columns)
    usual = Texts(baseline, columns=study.columns) if baseline else None
    inputs = [*scanned.files, *(usual.files if usual else ()), *study.files]
    outputs.require_free([(csv, outputs.CSV), (html, outputs.HTML)], inputs)

    from mi_emotions.experiments.scan.run import Logs, scan_logs
    from mi_emotions.tasks.workbench import Workbench

    logs = Logs(scanned, usual)
    logs.require_enough(settings)
    with Workbench(study, unchecked=unchecked) as bench, frozen_weights():
        bench.runner.require_writable()
        reader = bench.concept(concept) if concept else bench.probes_with(str(settings.emotion))
        found = scan_logs(bench.model(), reader, logs, study, bench.store)
        if csv:
            write_atomically(csv, to_csv(found.conversations))
        if html:
            write_atomically(html, found.html().encode())
        _keep(bench, found)
    print(f"Tables: conversations.csv and passages.csv in {bench.runner.folder / SCAN.name}")

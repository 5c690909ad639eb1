"""One model's report: findings first, then a section for each stored result."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mi_emotions.errors import InputError
from mi_emotions.experiments.catalogue import RESULTS
from mi_emotions.experiments.results import Result
from mi_emotions.report import circumplex, features, flip, patching, sae, steering
from mi_emotions.report.blocks import Block, Fold, Section, Table
from mi_emotions.report.html import in_notebook, page
from mi_emotions.store import write_atomically

SECTIONS: dict[str, Callable[[Any], Section]] = {
    "circumplex": circumplex.section,
    "sae": sae.section,
    "features": features.section,
    "flip": flip.section,
    "patching": patching.section,
    "steering": steering.section,
}
IN_SAMPLE = (
    "In-sample: there were too few stories to hold any out. Wherever this section speaks of validation, test or "
    "unseen topics, they are the stories that it was fitted on."
)
STUDIES = (
    "“The study” is the circumplex study (github.com/Palani-SN/LLM-Emotions), and “the paper” is Negative Before "
    "Positive: Asymmetric Valence Processing in Large Language Models. Brackets hold 95% intervals."
)

log = logging.getLogger(__name__)


def stored_results(folder: Path) -> list[Result]:
    results = []
    for name, kind in RESULTS.items():
        try:
            results += [kind.load(folder / name)] if (folder / name).exists() else []
        except InputError as error:
            log.warning("%s It is left out of the page until `mi-emotions %s` rebuilds it.", error, name)
    return results


def write_report(folder: Path) -> Path:
    write_atomically(folder / "report.html", _report(stored_results(folder), folder).encode())
    return folder / "report.html"


def notebook_html(result: Result) -> str:
    return in_notebook(_report([result], None))


def _report(results: list[Result], folder: Path | None) -> str:
    findings: list[Block] = [finding for result in results for finding in result.findings()]
    findings += dict.fromkeys(note for result in results for note in result.record.notes)
    if len({(result.record.model.name, result.record.model.revision) for result in results}) > 1:
        findings.insert(0, "These results are of different weights under one name. Each section says which.")
    sections = [Section("Findings", [f"{STUDIES} Each section ends with the rules behind its verdicts.", *findings])]
    for result in results:
        section = SECTIONS[result.experiment](result)
        caveat = [IN_SAMPLE] if result.figures.get("in_sample") else []
        sections.append(
            replace(
                section,
                blocks=[*caveat, *section.blocks, _provenance(result)],
                folder=folder and folder / result.experiment,
            )
        )
    return page("Emotion in " + " and ".join(dict.fromkeys(result.record.model.name for result in results)), sections)


def _provenance(result: Result) -> Fold:
    record = result.record
    inputs = {
        name: value if isinstance(value, str) else f"{len(value)} of your own"
        for name in ("stories", "triples")
        if (value := record.settings.get(name))
    }
    facts = {
        "Model": f"{record.model.name}, revision {record.model.revision or 'unknown'}",
        "Run in": f"{record.dtype} on {record.device}, seed {record.settings['seed']}",
        "Prompts": record.prompt_style,
        "Inputs": ", ".join(
            f"{name}: {value}{' (model-written)' if value == 'bundled' else ''}" for name, value in inputs.items()
        ),
        "Libraries": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
        "To run again": f"mi-emotions rerun {record.experiment}/result.json",
    }
    rules = Table(
        "", [{"Claim": verdict.claim, "Rule": verdict.rule} for verdict in result.verdicts.values()], prose=True
    )
    return Fold(
        "Rules and provenance",
        [rules, Table("", [{"Fact": name, "Value": fact} for name, fact in facts.items()], prose=True)],
    )

"""One model's report: findings first, then a section for each result."""

from collections.abc import Sequence
from dataclasses import dataclass

from mi_emotions.models.model_id import ModelId
from mi_emotions.report.blocks import Block, Section
from mi_emotions.report.html import page

IN_SAMPLE = (
    "In-sample: there were too few stories to hold any out. Wherever this section speaks of validation, test or "
    "unseen topics, they are the stories that it was fitted on."
)
STUDIES = (
    "“The study” is the circumplex study (github.com/Palani-SN/LLM-Emotions), and “the paper” is Negative Before "
    "Positive: Asymmetric Valence Processing in Large Language Models. Brackets hold 95% intervals."
)


@dataclass(frozen=True)
class Chapter:
    """What one result puts in a report."""

    model: ModelId
    findings: Sequence[Block]
    notes: Sequence[str]
    section: Section
    quotes_the_user: bool
    """Whether the section shows any of the user's own texts."""


def report(chapters: Sequence[Chapter]) -> str:
    """Return the HTML of a report: every chapter's findings, each distinct note once, and then their sections."""
    opening: list[Block] = [f"{STUDIES} Each section ends with the rules behind its verdicts."]
    if any(chapter.quotes_the_user for chapter in chapters):
        opening.append("This page quotes some of your own texts, and whoever gets it can read them.")
    checkpoints = {(chapter.model.name, chapter.model.revision) for chapter in chapters}
    if len(checkpoints) > 1:
        opening.append("These results are of different weights under one name. Each section says which.")
    for chapter in chapters:
        opening.extend(chapter.findings)
    distinct_notes = dict.fromkeys(note for chapter in chapters for note in chapter.notes)
    opening.extend(distinct_notes)

    model_names = dict.fromkeys(chapter.model.name for chapter in chapters)
    title = "Emotion in " + " and ".join(model_names)
    sections = [chapter.section for chapter in chapters]
    return page(title, [Section("Findings", opening), *sections])

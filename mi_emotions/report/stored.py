"""A chapter of a report as JSON, so that it can be shown again without the code that made its blocks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.model_id import ModelId
from mi_emotions.report.blocks import Block, Drawn, Fold, Plot, Section, Table, TokenView
from mi_emotions.report.page import Chapter


def chapter_to_bytes(chapter: Chapter) -> bytes:
    """Return a chapter as JSON. Its plots must have been drawn into its section's folder."""
    section = chapter.section
    assert section.folder is not None
    stored = {
        "title": section.title,
        "findings": [_to_json(block, section.folder) for block in chapter.findings],
        "blocks": [_to_json(block, section.folder) for block in section.blocks],
    }
    return json.dumps(stored).encode()


def read_chapter(path: Path, model: ModelId, notes: Sequence[str]) -> Chapter | None:
    """Return the chapter that was written to this file, or None if the file is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        section = Section(stored["title"], [_from_json(block) for block in stored["blocks"]])
        findings = [_from_json(block) for block in stored["findings"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return Chapter(model, findings, notes, section, quotes_the_user=True)


def _to_json(block: Block, folder: Path) -> Any:
    """Return a block as JSON. A plot becomes the text of its SVG file in `folder`."""
    match block:
        case Verdict():
            return {"verdict": block.model_dump()}
        case Plot(name, caption):
            return {"plot": (folder / f"{name}.svg").read_text("utf-8"), "caption": caption}
        case Table(caption, rows, prose):
            cells = [{str(heading): str(cell) for heading, cell in row.items()} for row in rows]
            return {"table": cells, "caption": caption, "prose": prose}
        case TokenView(caption, props):
            return {"view": props, "caption": caption}
        case Fold(summary, blocks, is_open):
            return {"fold": [_to_json(inner, folder) for inner in blocks], "summary": summary, "open": is_open}
    return str(block)


def _from_json(stored: Any) -> Block:
    """Return the block that `_to_json` stored. A plot comes back as `Drawn`."""
    match stored:
        case {"verdict": verdict}:
            return Verdict(**verdict)
        case {"plot": svg, "caption": caption}:
            return Drawn(caption, svg)
        case {"table": rows, "caption": caption, "prose": prose}:
            return Table(caption, rows, prose)
        case {"view": props, "caption": caption}:
            return TokenView(caption, props)
        case {"fold": blocks, "summary": summary, "open": is_open}:
            return Fold(summary, [_from_json(inner) for inner in blocks], is_open)
    return str(stored)

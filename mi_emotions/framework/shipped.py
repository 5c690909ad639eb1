"""The results that ship in the package: the default model's axes and probes, as the default settings make them."""

from functools import cache
from pathlib import Path

from mi_emotions.framework.records import RECORD, Record, read_record
from mi_emotions.models.model import Model
from mi_emotions.source_code import PACKAGE

FOLDER = PACKAGE / "data" / "shipped"
NOTE = "This result ships with mi-emotions, and was not fitted on this machine."
ON_PEOPLES_TEXTS = "On people's own accounts"
"""The beginning of the sentence that gives a shipped result's grade on crowd-enVent."""


def is_shipped(record: Record) -> bool:
    return NOTE in record.notes


def said_of(what: str) -> str:
    """Return the sentence with which a page says that its axes or its probes are the shipped ones."""
    return f"The {what} ship with mi-emotions."


@cache
def shipped_records(experiment: str) -> list[tuple[Path, Record]]:
    """Return the folder and the record of each shipped result of this experiment."""
    return [(path.parent, read_record(path)) for path in sorted(FOLDER.glob(f"*/{experiment}/{RECORD}"))]


def shipped_place(experiment: str, model: Model) -> Path | None:
    """Return the folder of the result that ships for these very weights and this tokenizer, or None."""
    for place, record in shipped_records(experiment):
        if model.id.is_same(record.model) and model.chat.digest == record.tokenizer:
            return place
    return None

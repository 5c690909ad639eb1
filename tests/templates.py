"""The chat templates of real models, read from the files of `trl`, which is installed but never imported."""

from importlib.metadata import distribution
from pathlib import Path

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
"""The templates as their models ship them. Those for training are edited."""


def real(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")

"""The `mi-emotions` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import atexit
import gc

from mi_emotions.cli import own, targets, texts, upkeep  # noqa: F401  (importing registers their commands)
from mi_emotions.cli.app import app


def main() -> None:
    """Run the command that the arguments name."""
    # Importing the libraries makes many objects that last, and searching them for cycles slows the start and the end.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="mi-emotions")

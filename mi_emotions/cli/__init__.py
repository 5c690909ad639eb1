"""The `mi-emotions` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import atexit
import gc

from mi_emotions.cli import targets, texts, upkeep  # noqa: F401  (importing registers their commands)
from mi_emotions.cli.app import app


def main() -> None:
    # The libraries make a million objects that last. Searching them for cycles is a fifth of the time to start and end.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="mi-emotions")

"""The `mi-emotions` command. Each command imports what it needs when it runs, so that `--help` is instant."""

from mi_emotions.cli import targets, texts, upkeep  # noqa: F401  (importing registers their commands)
from mi_emotions.cli.app import app


def main() -> None:
    app(prog_name="mi-emotions")

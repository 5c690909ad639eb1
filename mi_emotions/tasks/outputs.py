"""Where a command may write: never over an input, a stored result or a file of another kind."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from mi_emotions.errors import InputError

CSV = (".csv",)
HTML = (".html", ".htm")


def require_free(outputs: Iterable[tuple[Path | None, Sequence[str]]], inputs: Sequence[Path]) -> None:
    """Refuse any output that may not be written.

    Each output comes with the endings that its kind of file may have, and is None if it was not asked for.
    """
    taken = [path.resolve() for path in inputs]
    for output, endings in outputs:
        if not output:
            continue
        path = output.resolve()
        if any(_is_same_file(path, other) for other in taken):
            raise InputError(
                f"{path.name} is already an input or output of this command: they must be different files."
            )
        is_special = path.exists() and not path.is_file()
        if is_special or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: it is no ordinary file, or its folder does not exist.")
        if path.suffix.lower() not in endings:
            raise InputError(f"{path.name} names another kind of file than this output is: let it end in {endings[0]}.")
        if _is_part_of_a_result(path):
            raise InputError(f"{path} is part of a stored result: write somewhere else.")
        taken.append(path)


def _is_same_file(path: Path, other: Path) -> bool:
    """Whether two resolved paths are equal, or are two names of one existing file."""
    return path == other or (path.exists() and other.exists() and path.samefile(other))


def _is_part_of_a_result(path: Path) -> bool:
    """Whether a `result.json` beside a file has an entry for it."""
    record = path.with_name("result.json")
    entry = f'"{path.name}": {{'
    return record.is_file() and entry.encode() in record.read_bytes()

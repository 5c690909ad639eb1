"""Where a command may write: never over an input, a stored result or a file of another kind."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from mi_emotions.errors import InputError

CSV, HTML = (".csv",), (".html", ".htm")


def require_free(outputs: Iterable[tuple[Path | None, Sequence[str]]], inputs: Sequence[Path]) -> None:
    """Each output comes with the endings that its kind of file may have."""
    taken = [path.resolve() for path in inputs]
    for path, endings in ((path.resolve(), endings) for path, endings in outputs if path):
        if any(path == other or (path.exists() and other.exists() and path.samefile(other)) for other in taken):
            raise InputError(
                f"{path.name} is already an input or output of this command: they must be different files."
            )
        if (path.exists() and not path.is_file()) or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: it is no ordinary file, or its folder does not exist.")
        if path.suffix.lower() not in endings:
            raise InputError(f"{path.name} names another kind of file than this output is: let it end in {endings[0]}.")
        record = path.with_name("result.json")
        if record.is_file() and f'"{path.name}": {{'.encode() in record.read_bytes():
            raise InputError(f"{path} is part of a stored result: write somewhere else.")
        taken.append(path)

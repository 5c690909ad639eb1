"""Which files a user means by a name, a folder or a glob."""

import difflib
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from mi_emotions.errors import InputError

Sources = str | Path | Sequence[str | Path]

_ENDINGS = ("csv", "tsv", "txt", "json", "jsonl", "ndjson", "xlsx", "xlsm", "xls", "parquet")
_HIDDEN = (".", "~$", "Thumbs.db", "desktop.ini", "__MACOSX")


def expand(sources: Sources) -> list[Path]:
    """Each file once: in the order given, and by name within a folder or a glob."""
    files: dict[Path, Path] = {}
    for source in [sources] if isinstance(sources, str | Path) else sources:
        for file in _files(str(source)):
            files.setdefault(file.resolve(), file)
    if not files:
        raise InputError("No file is named; give a file, a folder or a glob.")
    return list(files.values())


def short_names(files: Sequence[Path]) -> list[str]:
    """Names that tell the files apart."""
    names = [file.name for file in files]
    return names if len(set(names)) == len(names) else [file.as_posix() for file in files]


def names_a_file(text: str) -> bool:
    """Whether an argument is meant as a path, even a mistyped one, and so must not be rated as a text."""
    one_word, has_slash = not re.search(r"\s", text), bool(re.search(r"[/\\]", text))
    ending = found[1].lower() if (found := re.search(r"[^.\s]\.([A-Za-z][A-Za-z0-9]{1,7})$", text)) else ""
    name = os.path.expanduser(text)  # noqa: PTH111  # here `Path` would raise on some texts, such as long ones
    if os.path.lexists(name):
        if ending or has_slash or text in (".", ".."):
            return True
        raise InputError(
            f"{text!r} could be a text or the file or folder of that name; write --text {text!r} or ./{text}."
        )
    if ending and (one_word or (len(ending) > 2 and difflib.get_close_matches(ending, _ENDINGS, cutoff=0.65))):
        return True
    if re.match(r"(\.\.?|~|[A-Za-z]:)[/\\]\S", text) or (re.search(r"\w[/\\]", text) and _is_in_a_folder(name)):
        return True
    if one_word and re.search(r"^/\w|\w[/\\](\*|$)", text):
        return True
    if one_word and has_slash and os.path.isdir(re.split(r"[/\\]", name)[0]):  # noqa: PTH112
        return True
    return one_word and bool(re.search(r"\w\*|\*\w", text)) and any(glob.iglob(name))  # noqa: PTH207


def _is_in_a_folder(name: str) -> bool:
    return os.path.isdir(os.path.dirname(name))  # noqa: PTH112, PTH120


def _files(source: str) -> list[Path]:
    name = os.path.expanduser(source)  # noqa: PTH111
    if os.path.lexists(name):
        if files := _within(Path(name)):
            return files
        raise InputError(f"The folder {source} has no files; check the path.")
    if not re.search(r"[*?[]", name):
        raise InputError(f"{source or repr(source)} cannot be read: there is no such file or folder; check the path.")
    matches = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207  # `Path.glob` takes no absolute pattern
    if files := [file for match in matches if not match.name.startswith(_HIDDEN) for file in _within(match)]:
        return files
    raise InputError(f"No file matches {source}; check the path.")


def _within(path: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}); check the path.")

    if not path.is_dir():
        return [path]
    files: list[Path] = []
    for folder, folders, names in os.walk(path, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(_HIDDEN)]
        files += [Path(folder, name) for name in names if not name.startswith(_HIDDEN)]
    return sorted(files)

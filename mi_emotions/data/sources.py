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
_MIN_ENDING_SIMILARITY = 0.65  # the `difflib` ratio at which an ending is taken for a mistyped one of `_ENDINGS`


def expand(sources: Sources) -> list[Path]:
    """Return each file once: in the order given, and by name within a folder or a glob."""
    if isinstance(sources, str | Path):
        sources = [sources]
    files: dict[Path, Path] = {}
    for source in sources:
        for file in _files_named_by(str(source)):
            files.setdefault(file.resolve(), file)
    if not files:
        raise InputError("No file is named; give a file, a folder or a glob.")
    return list(files.values())


def short_names(files: Sequence[Path]) -> list[str]:
    """Return the files' names if those tell them apart, and otherwise their paths."""
    names = [file.name for file in files]
    if len(set(names)) == len(names):
        return names
    return [file.as_posix() for file in files]


def names_a_file(text: str) -> bool:
    """Return whether an argument is meant as a path, even a mistyped one, and so must not be rated as a text.

    A plain word that is also the name of a file or folder could be either, and is refused.
    """
    is_one_word = not re.search(r"\s", text)
    has_slash = bool(re.search(r"[/\\]", text))
    ending = _file_ending(text)
    path = os.path.expanduser(text)  # noqa: PTH111  # here `Path` would raise on some texts, such as long ones

    if os.path.lexists(path):
        if ending or has_slash or text in (".", ".."):
            return True
        raise InputError(
            f"{text!r} could be a text or the file or folder of that name; write --text {text!r} or ./{text}."
        )
    if ending and (is_one_word or _resembles_a_table_ending(ending)):
        return True
    if re.match(r"(\.\.?|~|[A-Za-z]:)[/\\]\S", text):  # it starts with ./, ../, ~/ or a drive
        return True
    if re.search(r"\w[/\\]", text) and _is_in_a_folder(path):
        return True

    if not is_one_word:
        return False
    if re.search(r"^/\w|\w[/\\](\*|$)", text):  # such as /data, data/ or data/*
        return True
    if has_slash and _starts_with_a_folder(path):
        return True
    looks_like_a_glob = bool(re.search(r"\w\*|\*\w", text))
    return looks_like_a_glob and any(glob.iglob(path))  # noqa: PTH207


def _file_ending(text: str) -> str:
    """Return what could be a file's ending, in lower case and without its dot, or else the empty string."""
    match = re.search(r"[^.\s]\.([A-Za-z][A-Za-z0-9]{1,7})$", text)
    return match[1].lower() if match else ""


def _resembles_a_table_ending(ending: str) -> bool:
    return len(ending) > 2 and bool(difflib.get_close_matches(ending, _ENDINGS, cutoff=_MIN_ENDING_SIMILARITY))


def _is_in_a_folder(path: str) -> bool:
    return os.path.isdir(os.path.dirname(path))  # noqa: PTH112, PTH120


def _starts_with_a_folder(path: str) -> bool:
    first_part = re.split(r"[/\\]", path)[0]
    return os.path.isdir(first_part)  # noqa: PTH112


def _files_named_by(source: str) -> list[Path]:
    """Return the files of one name, folder or glob. One that has none is refused."""
    name = os.path.expanduser(source)  # noqa: PTH111
    if os.path.lexists(name):
        files = _files_within(Path(name))
        if not files:
            raise InputError(f"The folder {source} has no files; check the path.")
        return files

    if not re.search(r"[*?[]", name):
        shown = source if source else repr(source)
        raise InputError(f"{shown} cannot be read: there is no such file or folder; check the path.")
    matches = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207  # `Path.glob` takes no absolute pattern
    files: list[Path] = []
    for match in matches:
        if not match.name.startswith(_HIDDEN):
            files += _files_within(match)
    if not files:
        raise InputError(f"No file matches {source}; check the path.")
    return files


def _files_within(path: Path) -> list[Path]:
    """Return the files at any depth of a folder, sorted and without hidden ones. A file stands for itself."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}); check the path.")

    if not path.is_dir():
        return [path]
    files: list[Path] = []
    for folder, subfolders, names in os.walk(path, onerror=refuse):
        subfolders[:] = [name for name in subfolders if not name.startswith(_HIDDEN)]
        files += [Path(folder, name) for name in names if not name.startswith(_HIDDEN)]
    return sorted(files)

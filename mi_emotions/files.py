"""Hashes, and files that are whole or absent. A stored result is found with these, and without torch."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import xxhash
from pydantic_core import to_json

if TYPE_CHECKING:
    from torch import Tensor

DIGEST_LENGTH = 20
"""How many hexadecimal digits of a hash are kept."""
READ_BYTES = 1 << 22
"""How much of a file is read at a time to hash it."""


def digest(*parts: Any) -> str:
    """Return a short hash of plain data, dataclasses, settings and tensors."""
    as_json = to_json(parts, fallback=tensor_digest)
    return xxhash.xxh3_128_hexdigest(as_json)[:DIGEST_LENGTH]


def file_digest(*paths: Path) -> str:
    """Return one short hash of the contents of these files, in this order."""
    hasher = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            chunk = file.read(READ_BYTES)
            while chunk:
                hasher.update(chunk)
                chunk = file.read(READ_BYTES)
    return hasher.hexdigest()[:DIGEST_LENGTH]


def tensor_digest(tensor: "Tensor") -> str:
    """Return a hash of a tensor's bytes. Its shape and dtype are no part of it."""
    import torch  # whoever has a tensor has paid for this already

    raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    return xxhash.xxh3_64_hexdigest(raw.numpy().data)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing that takes its name only once it is whole and on disk.

    If it replaces a file, it gets that file's permissions.
    """
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, path.name)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic(path) as file:
        file.write(content)


def is_writable(folder: Path) -> bool:
    """Whether we may write to the folder or, if it does not exist yet, to its nearest parent that does."""
    candidates = (folder, *folder.absolute().parents)
    nearest = next(path for path in candidates if path.exists())
    return os.access(nearest, os.W_OK)

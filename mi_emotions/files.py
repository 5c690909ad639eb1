"""Hashes, and files that are whole or absent. A stored result is found with these, and without torch."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
from pydantic_core import to_json


def digest(*parts: Any) -> str:
    """A short hash of plain data, dataclasses, settings and tensors."""
    return xxhash.xxh3_128_hexdigest(to_json(parts, fallback=tensor_digest))[:20]


def file_digest(*paths: Path) -> str:
    state = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 22):
                state.update(chunk)
    return state.hexdigest()[:20]


def tensor_digest(tensor: Any) -> str:
    import torch  # whoever has a tensor has paid for this already

    raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    return xxhash.xxh3_64_hexdigest(raw.numpy().data)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes its name only once it is whole and on disk. One that it replaces hands on its mode."""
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
    return os.access(next(path for path in (folder, *folder.absolute().parents) if path.exists()), os.W_OK)

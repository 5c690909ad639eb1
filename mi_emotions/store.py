"""A cache of computed tensors.

Work is cut into jobs. Each job's tensors go to one file, named by the `identity` of the work and of the job, and
written under a file lock. That one mechanism gives reuse, resumption and parallel runs: each process of
a launch first does its share of the jobs, then walks all of them, waiting for any that another process
holds and doing any that nobody did.
"""

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mi_emotions import progress
from mi_emotions.errors import expect
from mi_emotions.files import digest, tensor_digest, write_atomically
from mi_emotions.identity import identities, identity

FORMAT_VERSION = 1

Batch = TypeVar("Batch")
Tensors = dict[str, Tensor]

log = logging.getLogger(__name__)


def rank() -> tuple[int, int]:
    """This process's number and the number of processes, as `torchrun` and `accelerate launch` set them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    checksum = digest({name: tensor_digest(tensors[name]) for name in sorted(tensors)})
    metadata = {"format_version": str(FORMAT_VERSION), "checksum": checksum}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def is_whole(path: Path) -> bool:
    """Whether `save_tensors` wrote this file and nothing has changed it since."""
    if not path.exists():
        return False
    try:
        with safe_open(path, "pt") as file:
            checksum = digest({name: tensor_digest(file.get_tensor(name)) for name in sorted(file.keys())})
            if checksum == (file.metadata() or {}).get("checksum"):
                return True
    except SafetensorError:
        pass
    log.warning("%s is damaged; computing it again.", path)
    return False


def read_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).clone()  # a view would keep the whole file mapped


def gather(paths: Sequence[Path], name: str) -> Tensor:
    """The tensor of that `name` in each of the files at `paths`, joined along their first axis.

    Example:
        >>> me.gather(job.map("Scoring", batches, score), "score")
    """
    return torch.cat([read_tensor(path, name) for path in paths])


def chunks(items: Iterable[Batch], size: int) -> Iterator[Sequence[Batch]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def even_chunks(items: Sequence[Batch], most: int) -> list[Sequence[Batch]]:
    """As few chunks as `chunks` makes, but of like size, so that no batch is nearly empty."""
    return list(chunks(items, ceil(len(items) / ceil(len(items) / most)))) if items else []


def cache_in_use(cache: Path) -> bool:
    """Whether any process has a `Store` open on this cache."""
    try:
        for path in cache.glob("locks/run-*"):
            with FileLock(path, timeout=0):
                pass
    except Timeout:
        return True
    return False


class Store:
    """A folder of reusable work.

    Args:
        root: The folder. With none, it is a temporary one that ends with this object.

    Example:
        >>> files = me.Store("work").map("squares", "v1", [2, 3], lambda n: {"x": torch.tensor([n * n])})
        >>> me.gather(files, "x")
        tensor([4, 9])
    """

    def __init__(self, root: str | Path | None = None) -> None:
        if root is None:
            root = tempfile.mkdtemp(prefix="mi-emotions-")
            weakref.finalize(self, shutil.rmtree, root, ignore_errors=True)
        self.root = Path(expect(root, str | os.PathLike, "store", "a folder or a Store")).expanduser()
        self._release: Callable[[], Any] | None = None

    def path(self, *parts: str) -> Path:
        path = self.root.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def lock(self, name: str) -> FileLock:
        if self._release is None:
            running = FileLock(self.path("cache", "locks", f"run-{uuid4().hex}"), thread_local=False)
            running.acquire()
            self._release = weakref.finalize(self, lambda: (running.release(), Path(running.lock_file).unlink(True)))
        if not (tag := self.path("cache", "CACHEDIR.TAG")).exists():  # tells backup tools, and `clean`, what this is
            tag.write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
        return FileLock(self.path("cache", "locks", name))

    def close(self) -> None:
        """Let `clean` remove the cache, which it refuses to do from the first use until now."""
        if self._release:
            self._release()
        self._release = None

    def map(
        self, kind: str, key: Any, jobs: Iterable[Batch], compute: Callable[[Batch], Tensors], label: str = ""
    ) -> list[Path]:
        """`shards`, for work that also depends on something that `compute` does not hold, such as a database's
        version. That goes in `key`."""
        return self.shards(kind, lambda pair: compute(pair[1]), [(key, job) for job in jobs], label)

    def shards(
        self, kind: str, compute: Callable[[Batch], Tensors], jobs: Iterable[Batch], label: str = ""
    ) -> list[Path]:
        """The file of `compute(job)` for each job, in the cache's folder `kind`. A file is reused for as long as the
        job, the code of `compute` and all the values that it holds are the same."""
        jobs = list(jobs)
        work = identity(FORMAT_VERSION, compute)
        names = [f"{digest(work, job)}.safetensors" for job in identities(jobs)]
        paths = [self.path("cache", kind, name) for name in names]
        me, processes = rank()
        mine_first = sorted(range(len(jobs)), key=lambda index: index % processes != me)
        for index in progress.track(mine_first, label):
            with self.lock(names[index]):
                if not is_whole(paths[index]):
                    save_tensors(paths[index], compute(jobs[index]))
        return paths

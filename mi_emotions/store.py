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
CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"
"""The standard content of `CACHEDIR.TAG`, which tells backup tools, and `clean`, that a folder is a cache."""

Batch = TypeVar("Batch")
Tensors = dict[str, Tensor]

log = logging.getLogger(__name__)


def rank() -> tuple[int, int]:
    """Return this process's number and the number of processes, as `torchrun` and `accelerate launch` set them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write the tensors to a safetensors file, atomically, with a checksum by which `is_whole` knows it."""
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
            metadata = file.metadata() or {}
            if checksum == metadata.get("checksum"):
                return True
    except SafetensorError:
        pass
    log.warning("%s is damaged; computing it again.", path)
    return False


def read_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).clone()  # a view would keep the whole file mapped


def gather(paths: Sequence[Path], name: str) -> Tensor:
    """Read the tensor of that `name` from each of the files at `paths`, and join them along their first axis.

    Example:
        >>> me.gather(job.map("Scoring", batches, score), "score")
    """
    return torch.cat([read_tensor(path, name) for path in paths])


def chunks(items: Iterable[Batch], size: int) -> Iterator[Sequence[Batch]]:
    """Cut the items lazily into lists of this size. The last may be shorter."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])  # stops at the first empty list


def even_chunks(items: Sequence[Batch], most: int) -> list[Sequence[Batch]]:
    """Cut the items into as few chunks of at most `most` as possible, of like size, so that none is nearly empty."""
    if not items:
        return []
    n_chunks = ceil(len(items) / most)
    size = ceil(len(items) / n_chunks)
    return list(chunks(items, size))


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
        root: The folder. The default is a temporary one that ends with this object.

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
        """Releases the lock that marks the cache as in use. It is None while this store holds no such lock."""

    def path(self, *parts: str) -> Path:
        """Return a path within the store, and make the folder that it lies in."""
        path = self.root.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def lock(self, name: str) -> FileLock:
        """Return the file lock of this name. From the first call until `close`, the cache counts as in use."""
        if self._release is None:
            self._mark_in_use()
        tag = self.path("cache", "CACHEDIR.TAG")
        if not tag.exists():
            tag.write_text(CACHE_TAG)
        return FileLock(self.path("cache", "locks", name))

    def _mark_in_use(self) -> None:
        """Hold a lock that `cache_in_use` sees, until this store is closed or garbage-collected."""
        run_lock = FileLock(self.path("cache", "locks", f"run-{uuid4().hex}"), thread_local=False)
        run_lock.acquire()

        def release() -> None:
            run_lock.release()
            Path(run_lock.lock_file).unlink(missing_ok=True)

        self._release = weakref.finalize(self, release)

    def close(self) -> None:
        """Let `clean` remove the cache, which it refuses to do from the first use until now."""
        if self._release:
            self._release()
        self._release = None

    def map(
        self, kind: str, key: Any, jobs: Iterable[Batch], compute: Callable[[Batch], Tensors], label: str = ""
    ) -> list[Path]:
        """Do as `shards` does, for work that also depends on something that `compute` does not hold.

        That thing, such as a database's version, goes in `key`.
        """
        keyed_jobs = [(key, job) for job in jobs]
        return self.shards(kind, lambda key_and_job: compute(key_and_job[1]), keyed_jobs, label)

    def shards(
        self, kind: str, compute: Callable[[Batch], Tensors], jobs: Iterable[Batch], label: str = ""
    ) -> list[Path]:
        """Return the file that holds `compute(job)` for each job, and compute those that are missing or damaged.

        The files lie in the cache's folder `kind`. One is reused for as long as the job, the code of `compute` and all
        the values that it holds are the same. `label` names the progress bar.
        """
        jobs = list(jobs)
        work_hash = identity(FORMAT_VERSION, compute)
        names = [f"{digest(work_hash, job_hash)}.safetensors" for job_hash in identities(jobs)]
        paths = [self.path("cache", kind, name) for name in names]

        process, n_processes = rank()
        own_share_first = sorted(range(len(jobs)), key=lambda index: index % n_processes != process)
        for index in progress.track(own_share_first, label):
            with self.lock(names[index]):
                if not is_whole(paths[index]):
                    save_tensors(paths[index], compute(jobs[index]))
        return paths

"""A folder of results, each named by a hash of everything that went into it.

Entries are written whole or not at all, and under a lock, so any number of jobs can share the folder.
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import zstandard
from filelock import FileLock, Timeout

from rcnn import ranks
from rcnn.cache.disk import require_space
from rcnn.errors import RcnnError
from rcnn.files import PARTIAL, write_bytes
from rcnn.progress import map_in_threads, track
from rcnn.tensors import Tensors, content, digest, is_intact, serialise

KINDS = ("proposals", "images", "maps", "weights", "features", "fits")
_COMPRESSED = ("proposals", "features")  # the others are memory-mapped
_VERSION = 2  # raise it when a step's output changes for the same input
_OURS = re.compile(rf"[0-9a-f]{{32}}|\.[0-9a-f]{{32}}{re.escape(PARTIAL)}")
_SIZE_SAMPLE = 3


class Key(NamedTuple):
    kind: str
    digest: str

    @staticmethod
    def of(kind: str, *inputs: object) -> "Key":
        return Key(kind, digest(_VERSION, *inputs))


class Task(NamedTuple):
    key: Key
    compute: Callable[[], Tensors]


class StoredFile(NamedTuple):
    kind: str
    path: Path
    size: int
    last_used: float


def to_bytes(kind: str, tensors: Tensors) -> bytes:
    return zstandard.compress(serialise(tensors), 1) if kind in _COMPRESSED else serialise(tensors)


class Cache:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self._checked: set[Key] = set()  # training reads a map many times, and one check is enough

    def path(self, key: Key) -> Path:
        return self.root.joinpath(key.kind, key.digest[:2], key.digest)

    def __contains__(self, key: Key) -> bool:
        return self.path(key).exists()

    def read(self, key: Key) -> Tensors | None:
        """Return an entry, or None if it is missing or damaged."""
        path = self.path(key)
        try:
            if key.kind in _COMPRESSED:
                tensors = safetensors.torch.load(zstandard.decompress(path.read_bytes()))
            else:
                tensors = safetensors.torch.load_file(path)
        except (OSError, safetensors.SafetensorError, zstandard.ZstdError):
            return None
        if key not in self._checked and not is_intact(tensors):
            return None
        self._checked.add(key)
        with suppress(OSError):  # in a shared cache the entry may be another user's
            os.utime(path)
        return content(tensors)

    def write(self, key: Key, tensors: Tensors) -> None:
        write_bytes(self.path(key), to_bytes(key.kind, tensors))

    def lock(self, key: Key, *, wait: bool = True) -> AbstractContextManager[Any]:
        """Take an entry's lock, until the `with` block ends. Per-image entries share 256 lock files of each kind."""
        name = key.digest if key.kind == "weights" else key.digest[:2]
        try:
            return FileLock(self.root / "locks" / f"{key.kind}-{name}").acquire(blocking=wait)
        except Timeout:
            raise
        except OSError as error:
            raise RcnnError(f"cannot write in {self.root}: {error.strerror}") from error

    def get(self, task: Task, *, wait: bool = True) -> Tensors:
        """Return an entry, and compute it if no other job has done so. Without `wait`, a busy entry raises Timeout."""
        if (tensors := self.read(task.key)) is not None:
            return tensors
        with self.lock(task.key, wait=wait), torch.no_grad():
            if (tensors := self.read(task.key)) is None:
                tensors = {name: value.cpu() for name, value in task.compute().items()}
                self.write(task.key, tensors)
        return tensors

    def fill(self, tasks: Sequence[Task], title: str, threads: int) -> None:
        """Compute the missing entries, if the disk has room. Those that another job is busy with are left for last."""
        missing = [task for task in tasks if task.key not in self]
        sample, rest = missing[:_SIZE_SAMPLE], missing[_SIZE_SAMPLE:]
        if rest:
            sizes = list(map(self._size_on_disk, sample))
            require_space({self.root: len(rest) * sum(sizes) / len(sizes)})

        def attempt(task: Task) -> None:
            with suppress(Timeout):
                self.get(task, wait=False)

        for _ in track(map_in_threads(attempt, rest, threads), title, len(rest), show=ranks.is_first()):
            pass
        for task in missing:
            if task.key not in self:
                self.get(task)

    def _size_on_disk(self, task: Task) -> int:
        """Compute an entry, and return its file's size. One that is pruned in that moment counts as empty."""
        self.get(task)
        with suppress(FileNotFoundError):
            return self.path(task.key).stat().st_size
        return 0

    def files(self) -> Iterator[StoredFile]:
        """List the entries and unfinished writes, and nothing that anyone else has put in the folder."""
        for kind in KINDS:
            for path in self.root.glob(f"{kind}/??/*"):
                if _OURS.fullmatch(path.name):
                    with suppress(FileNotFoundError):
                        status = path.stat()
                        yield StoredFile(kind, path, status.st_size, status.st_mtime)

    def prunable(self, unused_for_days: float, max_bytes: float, kinds: Sequence[str]) -> Iterator[StoredFile]:
        """List old entries, those that must go to meet `max_bytes` (least recently used first), and dead writes."""
        now, kept_bytes = time.time(), 0
        for file in sorted(self.files(), key=lambda file: -file.last_used):
            hours = (now - file.last_used) / 3600
            if file.path.suffix == PARTIAL:
                if hours > 1:  # a recent one may still be being written
                    yield file
            elif file.kind in kinds:
                kept_bytes += file.size
                if hours >= 24 * unused_for_days or kept_bytes > max_bytes:
                    yield file

"""A folder of results, each named by a hash of everything that went into it.

Entries are written whole or not at all, and under a lock, so any number of jobs can share the folder.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import xxhash
import zstandard
from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from rcnn.errors import RcnnError
from rcnn.files import PARTIAL, write_bytes
from rcnn.model.storage import serialise

Tensors = dict[str, Tensor]

KINDS = ("proposals", "images", "maps", "weights", "features", "fits")
_COMPRESSED = ("proposals", "features")  # the others are memory-mapped
_VERSION = 1  # raise it when a stage's output changes for the same input
# Settings that some stored runs predate. While null they are left out of a hash, which names those runs' files.
_LATER = ("neck_width", "soft_labels", "margin")
_UNSET_LATER = re.compile(rf", ({'|'.join(_LATER)})=None")
_OURS = re.compile(rf"[0-9a-f]{{32}}|\.[0-9a-f]{{32}}{re.escape(PARTIAL)}")


def digest(*parts: object) -> str:
    """A hash of arrays, tensors, dicts of them, and values whose repr says all about them."""
    state = xxhash.xxh3_128(str(_VERSION).encode())
    for part in parts:
        if isinstance(part, dict):
            items = sorted(part.items())
            part = [(name, digest(value)) for name, value in items if value is not None or not name.endswith(_LATER)]
        if is_dataclass(part):
            state.update(_UNSET_LATER.sub("", f"{part!r};").encode())
            continue
        if isinstance(part, Tensor):
            part = part.detach().cpu().numpy()
        if isinstance(part, np.ndarray):
            state.update(part.tobytes())
            part = part.shape, part.dtype.str
        state.update(f"{part!r};".encode())
    return state.hexdigest()


class Key(NamedTuple):
    kind: str
    digest: str


class StoredFile(NamedTuple):
    kind: str
    path: Path
    size: int
    last_used: float


def to_bytes(kind: str, tensors: Tensors) -> bytes:
    content = serialise(tensors)
    return zstandard.ZstdCompressor(1, write_checksum=True).compress(content) if kind in _COMPRESSED else content


class Cache:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()

    def path(self, key: Key) -> Path:
        return self.root.joinpath(key.kind, key.digest[:2], key.digest)

    def __contains__(self, key: Key) -> bool:
        return self.path(key).exists()

    def read(self, key: Key) -> Tensors | None:
        """None if the entry is missing or damaged."""
        path = self.path(key)
        try:
            if key.kind in _COMPRESSED:
                tensors = safetensors.torch.load(zstandard.decompress(path.read_bytes()))
            else:
                tensors = safetensors.torch.load_file(path)
        except (OSError, safetensors.SafetensorError, zstandard.ZstdError):
            return None
        with suppress(OSError):  # in a shared cache the entry may be another user's
            os.utime(path)
        return tensors

    def write(self, key: Key, tensors: Tensors) -> None:
        write_bytes(self.path(key), to_bytes(key.kind, tensors))

    def lock(self, key: Key, *, wait: bool = True) -> BaseFileLock:
        """A lock that is held already. Per-image entries share 256 lock files of each kind."""
        name = key.digest if key.kind == "weights" else key.digest[:2]
        lock = FileLock(self.root / "locks" / f"{key.kind}-{name}")
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            raise
        except OSError as error:
            raise RcnnError(f"cannot write in {self.root}: {error.strerror}") from error
        return lock

    def get(self, key: Key, compute: Callable[[], Tensors], *, wait: bool = True) -> Tensors:
        """The entry, computed only if no other job has done so. Without `wait`, a busy entry raises Timeout."""
        if (tensors := self.read(key)) is not None:
            return tensors
        lock = self.lock(key, wait=wait)
        try:
            if (tensors := self.read(key)) is None:
                with torch.no_grad():
                    tensors = {name: value.cpu() for name, value in compute().items()}
                self.write(key, tensors)
        finally:
            lock.release()
        return tensors

    def files(self) -> Iterator[StoredFile]:
        """Entries and unfinished writes, and nothing that anyone else has put in the folder."""
        for kind in KINDS:
            for path in self.root.glob(f"{kind}/??/*"):
                if _OURS.fullmatch(path.name):
                    with suppress(FileNotFoundError):
                        status = path.stat()
                        yield StoredFile(kind, path, status.st_size, status.st_mtime)

    def prunable(self, unused_for_days: float | None, max_bytes: float | None, kind: str | None) -> list[StoredFile]:
        """Old entries, those that must go to meet `max_bytes` (least recently used first), and dead writes."""
        now, kept_bytes, chosen = time.time(), 0, []
        for file in sorted(self.files(), key=lambda file: -file.last_used):
            days = (now - file.last_used) / 86400
            if file.path.suffix == PARTIAL:
                chosen += [file] * (days > 1 / 24)  # a recent one may still be being written
            elif kind in (None, file.kind):
                kept_bytes += file.size
                too_old = unused_for_days is not None and days >= unused_for_days
                chosen += [file] * (too_old or (max_bytes is not None and kept_bytes > max_bytes))
        return chosen

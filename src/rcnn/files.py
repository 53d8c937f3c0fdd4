"""Finding files, writing them whole or not at all, and keeping users' text harmless in them."""

import csv
import json
import os
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rcnn.errors import RcnnError

PARTIAL = ".partial"
RUN_MARK = ".rcnn-run"
_UNSAFE_IN_NAMES = {code: f"%{code:02X}" for code in [*range(32), *b'%/\\:*?"<>|']}


def find_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Return files at any depth, in order. Hidden ones, such as macOS's `._` twins, and run folders are passed over."""
    found, visited = [], set()

    def is_searched(path: Path) -> bool:
        return path.name[0] != "." and path.resolve() not in visited and not (path / RUN_MARK).exists()

    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [name for name in sorted(folders) if is_searched(Path(parent, name))]
        found += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(path for path in found if path.suffix.lower() in suffixes)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has succeeded."""
    scratch = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise RcnnError(f"cannot write {path}: {error.strerror or error}") from error


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


@contextmanager
def csv_rows(path: Path) -> Iterator[Callable[[Iterable[Any]], Any]]:
    """Yield a function that writes one row. Spreadsheets read no cell as a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    # Excel takes a file for UTF-8 only if it has a byte order mark.
    with atomic(path) as scratch, scratch.open("w", newline="", encoding="utf-8-sig") as stream:
        writer = csv.writer(stream)
        yield lambda row: writer.writerow(map(as_text, row))


def safe_name(text: str) -> str:
    """Return `text` as part of a file name on any system. `urllib.parse.unquote` undoes it."""
    return text.translate(_UNSAFE_IN_NAMES)

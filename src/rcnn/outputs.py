"""The one rule for every command's outputs: a command replaces only what it wrote itself.

Nothing in a file can show who wrote it, since a user's COCO results look just like ours. So a ledger outside the
user's folders holds the path and the digest of each file that a command wrote. A file that has since been edited,
copied or moved matches no entry, and is the user's. If the ledger is lost, every file is the user's.
"""

import hashlib
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from platformdirs import user_state_path

from rcnn.errors import refuse

log = logging.getLogger(__name__)

_MOST_NAMED = 10


@contextmanager
def _ledger() -> Iterator[sqlite3.Connection]:
    folder = Path(os.environ.get("RCNN_CACHE_DIR") or user_state_path("rcnn"))
    folder.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(folder / "outputs.sqlite", timeout=60)) as ledger, ledger:
        ledger.execute("PRAGMA synchronous = OFF")  # a lost entry costs a refusal, never a file
        ledger.execute("CREATE TABLE IF NOT EXISTS outputs (path BLOB PRIMARY KEY, command TEXT, digest TEXT)")
        yield ledger


def _key(path: Path) -> bytes:
    return os.fsencode(path.resolve())


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _obstacle(path: Path) -> str | None:
    """Why no file can be written at `path`, if there is a reason."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        return f"{path} is a folder, a link or a device"
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return f"{path} cannot be written, as {folder} is not a folder that you may write in"
    return None


class Outputs:
    """These are the files of one command. `check` them all before any work, and write each one inside `writing`.

    outputs = Outputs("audit")
    outputs.check([path])
    with outputs.writing(path):
        write_json(path, findings)
    """

    def __init__(self, command: str) -> None:
        self.command = command

    def check(self, files: Sequence[Path], *, inputs: Iterable[Path] = (), labels: Sequence[Path] = ()) -> None:
        """Raise one error unless each of `files` is new, empty, or this command's own unchanged result.

        None of them may be one of the command's `inputs`. `labels` are further outputs, which must all be new,
        because even an empty label file says something about its image.
        """
        places = {path: path.resolve() for path in [*files, *labels]}
        uses, read = Counter(places[path] for path in [*files, *labels]), {path.resolve() for path in inputs}
        label_files, problems = set(labels), []
        for path, place in places.items():
            if uses[place] > 1:
                problems.append(f"{path} is named for two outputs")
            elif place in read:
                problems.append(f"{path} is one of the inputs")
            elif obstacle := _obstacle(path):
                problems.append(obstacle)
            elif path.exists() and path in label_files:
                problems.append(f"{path} is a label file, and labels that exist already are never replaced")
            elif path.exists() and path.stat().st_size and not self._wrote(path):
                problems.append(f"{path} exists, and is not as `rcnn {self.command}` wrote it there")
        if len(problems) > _MOST_NAMED:
            problems[_MOST_NAMED - 1 :] = [f"and so on, for {len(problems) - _MOST_NAMED + 1} more files"]
        refuse(problems, "the outputs (choose other places, or move these files away)")

    @contextmanager
    def writing(self, *files: Path) -> Iterator[None]:
        """The block writes `files`, which the next run of this command may then replace."""
        self.check(files)  # again, as a file may have been saved there during the work
        yield
        entries = [(_key(path), self.command, _digest(path)) for path in files]
        try:
            with _ledger() as ledger:
                ledger.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?)", entries)
        except (OSError, sqlite3.Error) as error:
            log.warning("Cannot record that %s is ours, so a later run will not replace it (%s).", files[0], error)

    def _wrote(self, path: Path) -> bool:
        try:
            with _ledger() as ledger:
                entry = ledger.execute("SELECT command, digest FROM outputs WHERE path = ?", [_key(path)]).fetchone()
        except (OSError, sqlite3.Error):
            return False
        return entry is not None and entry == (self.command, _digest(path))

"""What a format's reader hands over. `loading` checks it and turns it into records."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rcnn.data.inventory import ARCHIVE_SUFFIXES, Inventory
from rcnn.data.outlines import Outline
from rcnn.errors import RcnnError

WHOLE_SET = "all"
"""This is the split name of a data set that has no splits."""
UNLISTED = "are in none of the splits in use"


class Annotation(NamedTuple):
    name: str
    box: Sequence[float]
    """The box is 0-based xyxy, and is not yet ordered or clipped."""
    difficult: bool = False
    crowd: bool = False
    area: float | None = None
    outline: Outline | None = None
    """This gives the object's mask, if it has one."""


@dataclass
class Entry:
    """An entry is what the annotation files say about one image."""

    id: str | int
    image: Path | None
    origin: str
    """This is where it is said, for messages."""
    annotations: list[Annotation] = field(default_factory=list)
    stated_size: tuple[int, int] | None = None
    in_fractions: bool = False
    photo_id: str | None = None
    remarks: list[str] = field(default_factory=list)
    """This is what the summary should count, once for each time. Each follows a number, as in "shapes are left out"."""
    void: Outline | None = None
    """This gives the pixels that count neither as an object's nor as background."""


def data_path(root: str | Path) -> Path:
    """Check the folder or annotation file that the user named."""
    path = Path(root).expanduser()
    if not path.exists():
        raise RcnnError(f"there is no data at {path}")
    if path.is_file() and path.suffix.lower() in ARCHIVE_SUFFIXES:
        raise RcnnError(f"{path} is an archive; unzip it, and name the folder that it unpacks into")
    return path


class Reader(ABC):
    """A reader reads one format from a folder. Faults go to `problems`, so that all can be reported at once."""

    def __init__(self, root: str | Path) -> None:
        self.root = data_path(root)
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.categories: dict[str, int | str] = {}
        """The class names that the files declare, in their order, with their ids."""
        self.left_out: dict[Path, str] = {}
        """These are the files that the last `load_dataset` did not use, each with the reason."""
        self.with_masks = False
        """Masks take time and memory, so they are read only if this is set before the first split is."""

    @abstractmethod
    def split_names(self) -> list[str]: ...

    @abstractmethod
    def read(self, split: str) -> list[Entry]: ...

    @classmethod
    def recognises(cls, inventory: Inventory) -> bool:
        """Tell whether a folder holds labels in this format."""
        return False

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.root if self.root.is_dir() else self.root.parent)

    @property
    def image_paths(self) -> list[Path]:
        return self.inventory.images

    def members(self, split: str) -> set[object]:
        """Identify a split's images, so that two splits can be compared. Nothing is reported."""
        problems, notes = list(self.problems), list(self.notes)
        try:
            return {entry.image or entry.id for entry in self.read(split)}
        except RcnnError:
            return set()
        finally:
            self.problems, self.notes = problems, notes

    def unused_files(self, entries: Mapping[str, Sequence[Entry]]) -> dict[Path, str]:
        """Give the reason for each file that these splits do not use. A reason follows "as they"."""
        used = {entry.image for split in entries.values() for entry in split}
        reasons = dict.fromkeys(sorted(self.inventory.derived_images), "are masks or other versions of an image")
        reasons |= dict.fromkeys(self.image_paths, UNLISTED)
        return {path: reason for path, reason in reasons.items() if path not in used}

    @contextmanager
    def collecting_problems(self) -> Iterator[None]:
        try:
            yield
        except RcnnError as error:
            self.problems.append(str(error))


class ImageFolderReader(Reader):
    """This reader gives images with no labels."""

    def split_names(self) -> list[str]:
        return [WHOLE_SET]

    def read(self, split: str) -> list[Entry]:
        return [Entry(path.stem, path, str(path)) for path in self.image_paths]


def some(names: Sequence[object], most: int = 5) -> str:
    """Join the first few of a long list, for a message."""
    return ", ".join(map(str, names[:most])) + (", …" if len(names) > most else "")

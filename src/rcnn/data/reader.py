"""What a format's reader hands over. `loading` checks it and turns it into records."""

import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rcnn.data.images import find_images
from rcnn.errors import RcnnError

WHOLE_SET = "all"
"""The split name of a data set that has no splits."""
_MASK_FOLDERS = {"SegmentationClass", "SegmentationObject"}


class Annotation(NamedTuple):
    name: str
    box: Sequence[float]
    """0-based xyxy, not yet ordered or clipped."""
    difficult: bool = False
    crowd: bool = False
    area: float | None = None


@dataclass
class Entry:
    """What the annotation files say about one image."""

    id: str | int
    image: Path | None
    origin: str
    """Where it is said, for messages."""
    annotations: list[Annotation] = field(default_factory=list)
    stated_size: tuple[int, int] | None = None
    in_fractions: bool = False
    photo_id: str | None = None


def stem_key(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS decomposes accents in file names


def stated_path(text: str) -> PurePosixPath:
    """A path as a file from any system gives it."""
    return PurePosixPath(text.replace("\\", "/"))


class FileIndex:
    """Finds files by their stem, whatever folder or extension another machine gave them."""

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self._root = root
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            self._by_stem[stem_key(path.stem)].append(path)

    def __contains__(self, stem: str) -> bool:
        return stem_key(stem) in self._by_stem

    def find(self, stem: str, folders: Sequence[str] = (), suffix: str = "") -> Path | None:
        """Among files of one stem, the one that lies in most of `folders`, and then has `suffix`."""

        def likeness(path: Path) -> tuple[int, bool, int]:
            parents = path.relative_to(self._root).parts[:-1]
            return len(set(parents) & set(folders)), path.suffix.lower() == suffix.lower(), -len(parents)

        found = self._by_stem.get(stem_key(stem), [])
        if len(found) > 1:
            found = sorted(found, key=likeness, reverse=True)
            if likeness(found[0]) == likeness(found[1]):
                raise RcnnError(f"{stem} could be {found[0]} or {found[1]}; rename one")
        return found[0] if found else None


class Reader(ABC):
    """Reads one format from a folder. Faults go to `problems`, so that all can be reported at once."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        if not self.root.exists():
            raise RcnnError(f"there is no data at {self.root}")
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.categories: dict[str, int | str] = {}
        """The class names that the files declare, in their order, with their ids."""

    @abstractmethod
    def split_names(self) -> list[str]: ...

    @abstractmethod
    def read(self, split: str) -> list[Entry]: ...

    @cached_property
    def image_paths(self) -> list[Path]:
        return [path for path in find_images(self.root) if path.parent.name not in _MASK_FOLDERS]

    @cached_property
    def images(self) -> FileIndex:
        return FileIndex(self.root, self.image_paths)

    @contextmanager
    def collecting_problems(self) -> Iterator[None]:
        try:
            yield
        except RcnnError as error:
            self.problems.append(str(error))


class ImageFolderReader(Reader):
    """Images with no labels."""

    def split_names(self) -> list[str]:
        return [WHOLE_SET]

    def read(self, split: str) -> list[Entry]:
        return [Entry(path.stem, path, str(path)) for path in self.image_paths]


def some(names: Sequence[object], most: int = 5) -> str:
    """The first few of a long list, for a message."""
    return ", ".join(map(str, names[:most])) + (", …" if len(names) > most else "")

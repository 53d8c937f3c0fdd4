"""The files under a data set's folder, listed once, and the ways to find one of them by name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from rcnn.data.images import SUFFIXES, UNREAD_SUFFIXES
from rcnn.data.naming import place_of, telling_words
from rcnn.errors import RcnnError
from rcnn.files import find_files

IMAGE_SUFFIXES = SUFFIXES | UNREAD_SUFFIXES
ARCHIVE_SUFFIXES = frozenset({".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"})
LABEL_SUFFIXES = frozenset({".xml", ".json", ".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".tfrecord", ".mat"})
_LISTED_SUFFIXES = IMAGE_SUFFIXES | ARCHIVE_SUFFIXES | LABEL_SUFFIXES | {".yaml", ".yml", ".names", ".labels"}
_DERIVED_FOLDER = re.compile(r"segmentation(class|object).*|.*visuali[sz]ations?|masks", re.IGNORECASE)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio puts one before each file's name


def stated_path(text: str) -> PurePosixPath:
    """Parse a path as a file from any system gives it."""
    return PurePosixPath(text.replace("\\", "/"))


def stem_key(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS decomposes accents in file names


def the_best(candidates: Sequence[Path], likeness: Callable[[Path], Any], subject: object) -> Path | None:
    """Pick the likeliest of some files, and refuse a tie."""
    if len(candidates) < 2:
        return next(iter(candidates), None)
    first, second = sorted(candidates, key=likeness, reverse=True)[:2]
    if likeness(first) == likeness(second):
        raise RcnnError(f"{subject} could mean {first} or {second}; rename or remove one")
    return first


class Inventory:
    """An inventory holds every image, label file and archive under a folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = [path for path in find_files(root, _LISTED_SUFFIXES) if "__MACOSX" not in self.folders(path)]
        self._by_suffix = defaultdict(list)
        for path in self.files:
            self._by_suffix[path.suffix.lower()].append(path)

    def having(self, *suffixes: str) -> list[Path]:
        return [path for suffix in sorted(suffixes) for path in self._by_suffix[suffix]]

    def folders(self, path: Path) -> tuple[str, ...]:
        """Give the names of the folders between the root and a file."""
        return path.parts[len(self.root.parts) : -1]

    def place(self, path: Path) -> tuple[str, ...]:
        return place_of(self.folders(path))

    def short(self, path: Path) -> str:
        """Name a file from the root, for a message."""
        return Path(os.path.relpath(path, self.root)).as_posix()

    @cached_property
    def derived_images(self) -> set[Path]:
        """These images are masks, drawn copies or undecodable originals of another image with the same stem."""
        images = self.having(*IMAGE_SUFFIXES)
        suspects = {path for path in images if any(map(_DERIVED_FOLDER.fullmatch, self.folders(path)))}
        if suspects:  # a folder called `masks` may hold labelled photos of masks
            suspects -= {path for path in suspects if any(path.with_suffix(s).exists() for s in (".xml", ".txt"))}
        suspects.update(self.having(*UNREAD_SUFFIXES))
        stems = {path.stem for path in images if path not in suspects}
        return {path for path in suspects if path.stem in stems}

    @cached_property
    def images(self) -> list[Path]:
        return [
            path for path in self.files if path.suffix.lower() in IMAGE_SUFFIXES and path not in self.derived_images
        ]

    @cached_property
    def image_index(self) -> "FileIndex":
        return FileIndex(self, self.images)


class FileIndex:
    """A file index finds files by name, whatever folder or extension another machine gave them."""

    def __init__(self, inventory: Inventory, paths: Iterable[Path]) -> None:
        self._inventory = inventory
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._folder_names: set[str] = set()
        for path in paths:
            self._by_stem[stem_key(path.stem).casefold()].append(path)
            self._folder_names.update(inventory.folders(path))

    def named(self, name: str) -> list[Path]:
        """List the files that `name` may mean, with or without an image's extension. The exact spelling wins."""
        stem, dot, suffix = name.rpartition(".")
        stems = [name, stem] if (dot + suffix).lower() in IMAGE_SUFFIXES else [name]
        for stem in stems + [_UPLOAD_PREFIX.sub("", unquote(stem)) for stem in stems]:
            found = self._by_stem.get(stem_key(stem).casefold(), [])
            if len(found) > 1:
                return [path for path in found if stem_key(path.stem) == stem_key(stem)] or found
            if found:
                return found
        return []

    def find(self, stated: PurePosixPath, source: Path, hints: Sequence[str] = ()) -> Path | None:
        """Find the file that a list or table, `source`, calls `stated`. `hints` name folders that it may be in."""
        inventory, found = self._inventory, self.named(stated.name)
        stated_folders = stated.parts[:-1]
        # `day2/a.jpg` is never `day1/a.jpg`, if there is a `day2` here too.
        last = next(filter(telling_words, reversed(stated_folders)), None)
        if last in self._folder_names:
            found = [path for path in found if last in inventory.folders(path)]

        def likeness(path: Path) -> tuple[int, int, bool, bool, int]:
            wanted = set(place_of((*inventory.folders(source), *hints, *stated_folders)))
            place = set(inventory.place(path))
            outwards = zip(reversed(inventory.folders(path)), reversed(stated_folders), strict=False)
            same_ending = list(takewhile(lambda names: names[0] == names[1], outwards))
            same_suffix = path.suffix.lower() == stated.suffix.lower()
            return len(same_ending), len(place & wanted), same_suffix, path == source.parent / stated, -len(place)

        return the_best(found, likeness, f"{source}: {stated}")

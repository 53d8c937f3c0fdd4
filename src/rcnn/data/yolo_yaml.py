"""The YAML file of a YOLO data set, and the places that its paths mean on this machine."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from rcnn.data.inventory import Inventory, stated_path
from rcnn.data.naming import is_plain_role
from rcnn.data.reader import some
from rcnn.data.text import read_start, read_yaml
from rcnn.errors import RcnnError

YAML_SUFFIXES = (".yaml", ".yml")
_DATA_KEY = re.compile(r"""(^|[{,])\s*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_NOTHING = ("", "null", "~", "None")


@dataclass
class _KnownKeys:
    names: list[str] | dict[int, str] = field(default_factory=list)
    path: str = ""
    kpt_shape: list[int] | None = None


@dataclass
class Description:
    """A description is what one YAML file says."""

    file: Path = field(compare=False)
    names: dict[int, str]
    key_points: bool
    base: PurePosixPath
    splits: dict[str, list[PurePosixPath]]

    @classmethod
    def read(cls, file: Path) -> "Description":
        known = read_yaml(file, _KnownKeys)
        splits = {}
        for key, value in read_yaml(file, dict[str, Any]).items():
            places = [p for p in (value if isinstance(value, list) else [value]) if isinstance(p, str)]
            places = [place for place in places if place not in _NOTHING]
            # CVAT names its keys after the user's subsets.
            if places and (is_plain_role(key) or places == [f"{key}.txt"]):
                splits[key] = list(map(stated_path, places))
        names = dict(sorted(known.names.items()) if isinstance(known.names, dict) else enumerate(known.names))
        return cls(file, names, bool(known.kpt_shape), stated_path(known.path), splits)

    def locations(self, root: Path) -> dict[str, dict[PurePosixPath, Path | None]]:
        """Find each split's folders and lists. What is inside `root` comes first.

        A path may be another machine's, and Roboflow writes a stray `../`, so its endings are tried too. If that
        finds anything, the paths were not written for this machine, and none is followed out of `root`.
        """
        stated = [place for places in self.splits.values() for place in places]
        literal = {place: self._literal(place) for place in stated}
        inside = {place: self._inside(place, literal[place], root) for place in stated}
        for place in stated:  # in `[images, ../more/images]`, the second is not the first again
            if literal[place] and inside[place] != literal[place] and inside[place] in literal.values():
                inside[place] = None
        was_moved = any(inside[place] not in (None, literal[place]) for place in stated)
        found = {place: inside[place] or (None if was_moved else literal[place]) for place in stated}
        return {name: {place: found[place] for place in places} for name, places in self.splits.items()}

    def _literal(self, place: PurePosixPath) -> Path | None:
        paths = (Path(os.path.normpath(self.file.parent / base / place)) for base in (self.base, ""))
        return next(filter(Path.exists, paths), None)

    def _inside(self, place: PurePosixPath, literal: Path | None, root: Path) -> Path | None:
        if literal and not (relative := Path(os.path.relpath(literal, root))).is_relative_to(".."):
            return root / relative
        parts = [part for part in (self.base / place).parts if part not in ("..", "/")]
        # An ending keeps the split's name: `train/images` is not the `images` that holds every split.
        last = max((position for position, part in enumerate(parts) if is_plain_role(part)), default=len(parts) - 1)
        for skipped in range(last + 1):
            for folder in (self.file.parent, root):
                if found := _ignoring_case(folder, parts[skipped:]):
                    return found
        return None


def _ignoring_case(folder: Path, parts: list[str]) -> Path | None:
    """Follow a path as Windows and macOS would."""
    for part in parts:
        if not folder.is_dir():
            return None
        twins = (path for path in folder.iterdir() if path.name.casefold() == part.casefold())
        folder = folder / part if (folder / part).exists() else next(twins, folder / part)
    return folder if folder.exists() else None


def find_descriptions(inventory: Inventory, named_file: Path | None) -> list[Description]:
    """Read the file that the user named, or else the outermost ones: a folder may hold several exports."""
    if named_file and named_file.suffix.lower() in YAML_SUFFIXES:
        return [Description.read(named_file)]
    files = [path for path in inventory.having(*YAML_SUFFIXES) if _DATA_KEY.search(read_start(path))]
    folders = {path.parent for path in files}
    by_folder: dict[Path, Description] = {}
    for file in files:
        if folders.isdisjoint(file.parent.parents):
            description = Description.read(file)
            first = by_folder.setdefault(file.parent, description)
            if (first.names, first.locations(inventory.root)) != (
                description.names,
                description.locations(inventory.root),
            ):
                raise RcnnError(f"two YAML files describe the data differently; name one: {some([first.file, file])}")
    return list(by_folder.values())

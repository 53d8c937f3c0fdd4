"""Which class each number in a YOLO label file stands for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rcnn.data.inventory import Inventory
from rcnn.data.records import class_key
from rcnn.data.text import read_json, read_lines, read_start
from rcnn.data.yolo_yaml import Description
from rcnn.errors import RcnnError

_NAME_LIST = re.compile(r"_?(classes|class_?names|names|labels|label_list|labelmap)\.txt|.*\.(names|labels)", re.I)
_NUMBERED_NAME = re.compile(r"(\d+)\s*[:,\s]\s*(.+)")


@dataclass
class _Category:
    id: int
    name: str


@dataclass
class _LabelStudioNotes:
    categories: list[_Category]


def is_name_list(path: Path) -> bool:
    return bool(_NAME_LIST.fullmatch(path.name))


def _read_list(path: Path) -> dict[int, str]:
    """Read a name from each line. Lines that count from 0, as in `0: cat`, lose their numbers."""
    lines = [line for _, line in read_lines(path)]
    numbered = {int(match[1]): match[2] for match in map(_NUMBERED_NAME.fullmatch, lines) if match}
    return numbered if sorted(numbered) == list(range(len(lines))) else dict(enumerate(lines))


@dataclass
class FolderNames:
    """These files could each name the classes of one folder of labels, so they must agree on the numbers in use."""

    files: dict[Path, dict[int, str]]
    key_points: bool

    def name_of(self, label: float, where: str) -> str:
        if not self.files and label >= 0 and label.is_integer():
            return str(int(label))
        readings = [(file, names[int(label)]) for file, names in self.files.items() if label in names]
        if not readings:
            raise RcnnError(f"{where}: class {label:g} has no name in {' or '.join(map(str, self.files))}")
        (file, name), *others = readings
        for other_file, other in others:
            if class_key(other) != class_key(name):
                raise RcnnError(
                    f"class {label:g} is {name!r} in {file}, but {other!r} in {other_file}; remove the wrong file"
                )
        return name


class ClassNames:
    """This class holds every file that names classes, and finds those that apply to a folder of labels."""

    def __init__(self, inventory: Inventory, descriptions: Sequence[Description]) -> None:
        self._descriptions = [description for description in descriptions if description.names]
        lists = [path for path in inventory.having(".txt", ".names", ".labels") if is_name_list(path)]
        notes = [p for p in inventory.having(".json") if p.name == "notes.json" and '"categories"' in read_start(p)]
        # Label Studio's `classes.txt` is not in the order of its ids, which only `notes.json` has.
        self._lists = {path: _read_list(path) for path in lists if path.with_name("notes.json") not in notes}
        for path in notes:
            self._lists[path] = dict(sorted((c.id, c.name) for c in read_json(path, _LabelStudioNotes).categories))
        self._lists = {path: names for path, names in self._lists.items() if names}
        self.files = [*(description.file for description in self._descriptions), *self._lists]
        self._by_folder: dict[tuple[Path, Path], FolderNames] = {}
        self._applied: dict[Path, dict[int, str]] = {}

    def categories(self) -> dict[str, int | str]:
        """Give the ids of the names that have applied so far. The first file to have a name gives its id."""
        categories: dict[str, int | str] = {}
        for names in [*(description.names for description in self._descriptions), *self._applied.values()]:
            categories |= {name: label for label, name in names.items() if name not in categories}
        return categories

    def for_folder(self, labels: Path, images: Path) -> FolderNames:
        """Choose the YAML file and the lists that are nearest above the labels. With none above, all are asked."""
        if (labels, images) not in self._by_folder:
            above = [labels, images, *labels.parents]
            descriptions = [d for d in self._descriptions if d.file.parent in above] or self._descriptions
            nearest = next((folder for folder in above if any(path.parent == folder for path in self._lists)), None)
            files = {description.file: description.names for description in descriptions}
            files |= {path: names for path, names in self._lists.items() if path.parent == nearest}
            self._by_folder[labels, images] = FolderNames(files or self._lists, any(d.key_points for d in descriptions))
            if not descriptions:
                self._applied |= files or self._lists
        return self._by_folder[labels, images]

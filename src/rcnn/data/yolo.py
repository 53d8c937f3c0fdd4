"""YOLO labels, as Ultralytics, Darknet, LabelImg, CVAT, Roboflow and Label Studio lay them out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from rcnn.data.images import find_images
from rcnn.data.reader import WHOLE_SET, Annotation, Entry, Reader, some, stated_path
from rcnn.data.text import number, read_lines, read_yaml
from rcnn.errors import RcnnError
from rcnn.files import find_files

NAME_LISTS = ("classes.txt", "obj.names", "_darknet.labels")


@dataclass
class _Description:
    names: list[str] | dict[int, str] = field(default_factory=list)
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    valid: str | list[str] = ""
    test: str | list[str] = ""
    kpt_shape: list[int] | None = None


def _label_file(image: Path) -> Path:
    """In the `labels` twin of the nearest `images` folder, or beside the image."""
    for folder in image.parents:
        if folder.name == "images" and (folder.parent / "labels").is_dir():
            return folder.parent / "labels" / image.relative_to(folder).with_suffix(".txt")
    apart = image.parent / "labels" / f"{image.stem}.txt"
    return apart if apart.exists() else image.with_suffix(".txt")


class YoloReader(Reader):
    """A split is a key of the YAML file or, with no such file, a subfolder."""

    def __init__(self, root: str | Path) -> None:
        super().__init__(root)
        candidates = [self.root] if self.root.is_file() else sorted(self.root.glob("[!.]*.y*ml"))
        self.root = self.root.parent if self.root.is_file() else self.root
        found = {path: described for path in candidates if (described := read_yaml(path, _Description)).names}
        if len(found) > 1:
            raise RcnnError(f"{self.root} has several YAML files with names; name one: {some(list(found))}")
        self._description = next(iter(found.values()), None) or self._list_of_names()
        names = self._description.names
        self._names = dict(sorted(names.items()) if isinstance(names, dict) else enumerate(names))
        self.categories = {name: label for label, name in self._names.items()}
        listed = {key: getattr(self._description, key) for key in ("train", "val", "valid", "test")}
        self._splits = {key: value for key, value in listed.items() if value not in ("", "null", "~", [])}

    def _list_of_names(self) -> _Description:
        lists = [path for name in NAME_LISTS for pattern in (name, f"*/{name}") for path in self.root.glob(pattern)]
        if not lists:
            raise RcnnError(f"{self.root} has no class names: add data.yaml with `names`, or classes.txt")
        return _Description([line for _, line in read_lines(lists[0])])

    def split_names(self) -> list[str]:
        folders = {part for path in self.image_paths for part in path.relative_to(self.root).parts[:-1]}
        present = [name for name in self._splits if name in ("train", "val") or self._locations(name)]
        return [*(present or sorted(folders - {"images"})), WHOLE_SET]

    def _locations(self, split: str) -> list[Path]:
        """Empty if any is missing. `path` may be another machine's, and Roboflow writes a stray `../`."""
        listed = self._splits[split]
        locations = []
        for place in map(stated_path, [listed] if isinstance(listed, str) else listed):
            base = self.root / stated_path(self._description.path)
            tails = [self.root.joinpath(*place.parts[skip:]) for skip in range(1, len(place.parts))]
            locations.append(next(filter(Path.exists, [base / place, self.root / place, *tails]), None))
        return [] if None in locations else [place for place in locations if place]

    def _images_of(self, split: str) -> Iterable[Path]:
        if split not in self._splits:
            yield from (path for path in self.image_paths if split in (WHOLE_SET, *path.relative_to(self.root).parts))
            return
        if not self._locations(split):
            raise RcnnError(f"{self.root}: the {split} split is said to be at {self._splits[split]}, which is missing")
        for location in self._locations(split):
            yield from find_images(location) if location.is_dir() else self._listed_images(location)

    def _listed_images(self, listing: Path) -> Iterable[Path]:
        for line_number, line in read_lines(listing):
            stated = stated_path(line)
            direct = listing.parent / stated
            if image := direct if direct.is_file() else self.images.find(stated.stem, stated.parts, stated.suffix):
                yield image
            else:
                self.problems.append(f"{listing}, line {line_number}: there is no image {line}")

    def read(self, split: str) -> list[Entry]:
        entries, label_files = [], set()
        for image in self._images_of(split):
            labels = _label_file(image)
            entries.append(Entry(image.stem, image, str(labels), in_fractions=True))
            if labels.exists():
                label_files.add(labels)
                with self.collecting_problems():
                    entries[-1].annotations = list(self._annotations(labels))
        if unlabelled := len(entries) - len(label_files):
            self.notes.append(f"{split}: {unlabelled} images have no label file, and count as background")
        folders = {path.parent for path in label_files} - {self.root}
        files = sorted({path for folder in folders for path in find_files(folder, {".txt"})} - label_files)
        if orphans := [path.name for path in files if path.stem not in self.images and path.name not in NAME_LISTS]:
            self.notes.append(f"{split}: {len(orphans)} label files have no image, and are left out: {some(orphans)}")
        return entries

    def _annotations(self, path: Path) -> Iterable[Annotation]:
        for line_number, line in read_lines(path):
            with self.collecting_problems():
                yield self._annotation(line, f"{path}, line {line_number}")

    def _annotation(self, line: str, where: str) -> Annotation:
        label, *values = (number(word, where) for word in line.split())
        if label not in self._names:
            raise RcnnError(f"{where}: class {label:g} has no name; there are {len(self._names)} names")
        if len(values) in (4, 5) or (self._description.kpt_shape and len(values) > 5):
            x, y, width, height = values[:4]  # a confidence or key points may follow
            box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(values) >= 6 and len(values) % 2 == 0:
            box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        else:
            raise RcnnError(f"{where}: expected a class and a box or polygon, found {len(values) + 1} numbers")
        if max(map(abs, box)) > 2:
            raise RcnnError(f"{where}: coordinates must be fractions of the image's size, not pixels")
        return Annotation(self._names[int(label)], box)


def yolo_line(label: int, box: Iterable[float], size: tuple[int, int]) -> str:
    (x1, y1, x2, y2), (width, height) = box, size
    values = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
    return " ".join([str(label), *(f"{value:.8f}" for value in values)]) + "\n"

"""PASCAL VOC annotations, as the devkit, LabelImg, CVAT, Roboflow and Label Studio lay them out.

VOC coordinates are 1-based and inclusive, so the lower of each pair is one more than ours.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lxml import etree

from rcnn.data.reader import WHOLE_SET, Annotation, Entry, FileIndex, Reader, some, stated_path
from rcnn.data.text import number, read_lines, read_xml
from rcnn.errors import RcnnError
from rcnn.files import find_files

VOC_OFFSET = (1, 1, 0, 0)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def _zero_based(a: float, b: float) -> tuple[float, float]:
    """Keeps a swapped pair swapped, and a stray click empty, for the data summary to count."""
    return a - (a < b), b - (b < a)


def _annotation(element: Any, where: str) -> Annotation:
    name = (element.findtext("name") or "").strip()
    if not name:
        raise RcnnError(f"{where}: an object has no name")
    x1, y1, x2, y2 = (number(element.findtext(f"bndbox/{key}"), f"{where}, {key}") for key in _CORNERS)
    (x1, x2), (y1, y2) = _zero_based(x1, x2), _zero_based(y1, y2)
    difficult = (element.findtext("difficult") or "").strip().lower()
    if difficult not in _FLAGS:
        raise RcnnError(f"{where}: difficult must be 0 or 1, not {difficult!r}")
    return Annotation(name, (x1, y1, x2, y2), _FLAGS[difficult])


class VocReader(Reader):
    """A split is a list in ImageSets/Main, or a subfolder."""

    def __init__(self, root: str | Path) -> None:
        super().__init__(root)
        years = [*self.root.glob("*/ImageSets"), *self.root.glob("VOCdevkit/*/ImageSets")]
        if years and not (self.root / "ImageSets").exists():
            if len(years) > 1:
                raise RcnnError(f"{self.root} holds several data sets; name one: {some([y.parent for y in years])}")
            self.root = years[0].parent
        self._files = find_files(self.root, {".xml"})
        self._lists = {path.stem: path for path in find_files(self.root / "ImageSets/Main", {".txt"})}
        if not self._files and not self._lists:
            raise RcnnError(f"{self.root} has no VOC annotations (.xml files); is it COCO or YOLO data?")

    def split_names(self) -> list[str]:
        folders = {part for path in self._files for part in path.relative_to(self.root).parts[:-1]}
        return [*(self._lists or sorted(folders - {"Annotations"})), WHOLE_SET]

    def read(self, split: str) -> list[Entry]:
        if split in self._lists:
            return self._read_list(self._lists[split])
        files = [path for path in self._files if split in (WHOLE_SET, *path.relative_to(self.root).parts)]
        entries = list(self._read_files(files))
        labelled = FileIndex(self.root, self._files)
        if unlabelled := [path.name for path in self.image_paths if path.stem not in labelled]:
            self.notes.append(f"{len(unlabelled)} images have no annotation file, and are left out: {some(unlabelled)}")
        return entries

    def _read_list(self, listing: Path) -> list[Entry]:
        annotations = FileIndex(self.root, self._files)
        files, unlabelled = [], []
        for line_number, line in read_lines(listing):
            with self.collecting_problems():
                forms = stated_path(line), stated_path(_CLASS_FLAG.sub("", line))
                stems = [stem for form in forms for stem in (form.name, form.stem)]
                stem = next((stem for stem in stems if stem in annotations or stem in self.images), None)
                if stem is None:
                    raise RcnnError(f"{listing}, line {line_number}: no image or annotation is called {line!r}")
                if path := annotations.find(stem, forms[0].parts[:-1]):
                    files.append(path)
                else:
                    unlabelled.append(Entry(stem, self.images.find(stem, forms[0].parts[:-1]), str(listing)))
        if files:
            self.problems += [f"{listing}: {entry.id} has no annotation file" for entry in unlabelled]
        return list(self._read_files(files)) or unlabelled

    def _read_files(self, files: list[Path]) -> Iterable[Entry]:
        for path in files:
            with self.collecting_problems():
                yield self._read_file(path)

    def _read_file(self, path: Path) -> Entry:
        document = read_xml(path)
        if document.tag != "annotation":
            raise RcnnError(f"{path}: not a VOC annotation (its root is <{document.tag}>, not <annotation>)")
        suffix = stated_path((document.findtext("filename") or "").strip()).suffix
        entry = Entry(path.stem, self.images.find(path.stem, path.relative_to(self.root).parts, suffix), str(path))
        for element in document.iterfind("object"):
            with self.collecting_problems():
                entry.annotations.append(_annotation(element, f"{path}, line {element.sourceline}"))
        sides = [(document.findtext(f"size/{side}") or "").strip() or "0" for side in ("width", "height")]
        width, height = (round(number(side, f"{path}, size")) for side in sides)
        entry.stated_size = (width, height) if width > 0 and height > 0 else None
        photo = (document.findtext("source/flickrid") or "").strip()
        entry.photo_id = photo if photo.isdigit() and int(photo) else None
        return entry


def voc_xml(filename: str, size: tuple[int, int], annotations: Iterable[Annotation]) -> bytes:
    """An annotation file, in whole pixels."""

    def add(parent: Any, **children: object) -> None:
        for tag, value in children.items():
            etree.SubElement(parent, tag).text = str(value)

    document = etree.Element("annotation")
    add(document, filename=filename)
    add(etree.SubElement(document, "size"), width=size[0], height=size[1], depth=3)
    for annotation in annotations:
        element = etree.SubElement(document, "object")
        add(element, name=annotation.name, difficult=int(annotation.difficult))
        corners = (round(value) + offset for value, offset in zip(annotation.box, VOC_OFFSET, strict=True))
        add(etree.SubElement(element, "bndbox"), **dict(zip(_CORNERS, corners, strict=True)))
    return etree.tostring(document, encoding="utf-8", pretty_print=True)

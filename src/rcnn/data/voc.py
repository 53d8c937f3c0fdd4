"""PASCAL VOC annotations, as the devkit, LabelImg, CVAT, Roboflow and Label Studio write them.

VOC coordinates are 1-based and inclusive, so the lower of each pair is one more than ours.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lxml import etree

from rcnn.data.challenge import is_from_2010_on
from rcnn.data.inventory import stated_path
from rcnn.data.layout import LayoutReader
from rcnn.data.pairing import Sample
from rcnn.data.per_image import PerImageReader
from rcnn.data.reader import Annotation, Entry
from rcnn.data.shapes import Box, centred_box, enclosing_box, turned_box
from rcnn.data.text import number, read_start, read_xml
from rcnn.data.voc_masks import add_masks, mask_files
from rcnn.errors import RcnnError

VOC_OFFSET = (1, 1, 0, 0)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_ROOT_TAG = re.compile(r"<annotation[\s>/]")


def _zero_based(a: float, b: float) -> tuple[float, float]:
    """Shift one side. A swapped pair stays swapped, and a stray click empty, for the data summary to count."""
    return a - (a < b), b - (b < a)


def _numbers(element: Any, tags: Iterable[str], where: str) -> list[float]:
    texts = {child.tag: child.text for child in element}
    return [number(texts.get(tag), f"{where}, {tag}") for tag in tags]


def rotation_of(attributes: Any, where: str) -> float:
    """Read the degrees that CVAT records: as an element in VOC files, and as text in LabelMe's XML."""
    for attribute in attributes:
        if attribute.findtext("name") == "rotation":
            return number(attribute.findtext("value"), f"{where}, rotation")
    stated = re.search(r"\brotation=([^,\s]+)", attributes.text or "")
    return number(stated[1], f"{where}, rotation") if stated else 0


def _boxes(element: Any, where: str) -> list[Box]:
    """Read an object's own boxes, or else enclose its rotated box or its outline."""
    boxes: list[Box] = []
    for child in element.iterchildren("bndbox"):
        x1, y1, x2, y2 = _numbers(child, _CORNERS, where)
        (x1, x2), (y1, y2) = _zero_based(x1, x2), _zero_based(y1, y2)
        boxes.append((x1, y1, x2, y2))
    if not boxes and (rotated := element.find("robndbox")) is not None:  # roLabelImg
        *sides, radians = _numbers(rotated, ("cx", "cy", "w", "h", "angle"), where)
        return [turned_box(centred_box(*sides), math.degrees(radians))]
    if not boxes and (points := element.findall("polygon/pt")):  # LabelMe's XML
        boxes = [enclosing_box([_numbers(point, "xy", where) for point in points])]
    if not boxes:
        raise RcnnError(f"{where}: an object has no bndbox")
    for attributes in element.iterchildren("attributes"):
        boxes = [turned_box(box, rotation_of(attributes, where)) for box in boxes]
    return boxes


def _annotations(element: Any, where: str) -> list[Annotation]:
    texts = {child.tag: (child.text or "").strip() for child in element}
    name, difficult = texts.get("name"), texts.get("difficult", "").lower()
    if texts.get("deleted") == "1":  # LabelMe's XML keeps what was erased
        return []
    if not name:
        raise RcnnError(f"{where}: an object has no name")
    if difficult not in _FLAGS:
        raise RcnnError(f"{where}: difficult must be 0 or 1, not {difficult!r}")
    return [Annotation(name, box, _FLAGS[difficult]) for box in _boxes(element, where)]


class VocReader(PerImageReader):
    """This reader reads an XML file for each image, and any masks in SegmentationClass and SegmentationObject."""

    title, suffix = "VOC", ".xml"

    @staticmethod
    def looks_like_label(path: Path) -> bool:
        return bool(_ROOT_TAG.search(read_start(path)))

    def stated_suffix(self, path: Path) -> str:
        return stated_path((read_xml(path).findtext("filename") or "").strip()).suffix

    def read_label(self, path: Path, image: Path | None) -> Entry:
        document = read_xml(path)
        if document.tag != "annotation":
            raise RcnnError(f"{path}: not a VOC annotation (its root is <{document.tag}>, not <annotation>)")
        entry = Entry(path.stem, image, str(path))
        for element in document.iter("object"):
            with self.collecting_problems():
                entry.annotations += _annotations(element, f"{path}, line {element.sourceline}")
        sides = [(document.findtext(f"size/{side}") or "").strip() or "0" for side in ("width", "height")]
        width, height = (round(number(side, f"{path}, size")) for side in sides)
        entry.stated_size = (width, height) if width > 0 and height > 0 else None
        photo = (document.findtext("source/flickrid") or "").strip()
        entry.photo_id = photo if photo.isdigit() and int(photo) else None
        if self.with_masks:
            add_masks(entry, path, self.root)
        return entry

    @cached_property
    def _secret_tests(self) -> dict[Path, list[Sample]]:
        """These are the challenge's test lists from 2010 on, in which only some images have an annotation file."""
        lists = {}
        for listing in (path for path in self._lists if path.stem == "test"):
            samples = LayoutReader.listed_in(self, listing)
            labels = [sample.label for sample in samples if sample.label]
            if len(labels) < len(samples) and all(map(is_from_2010_on, labels)):
                lists[listing] = samples
        return lists

    def listed_in(self, listing: Path) -> list[Sample]:
        if listing in self._secret_tests:
            return [replace(sample, label=None) for sample in self._secret_tests[listing]]
        return super().listed_in(listing)

    def reasons(self) -> dict[Path, str]:
        labels = [sample.label for sample in self.whole_set if sample.label and self.with_masks]
        masks = {path: "" for label in labels for path in mask_files(label, self.root).values()}
        partial = [sample.label for samples in self._secret_tests.values() for sample in samples if sample.label]
        reason = "are for VOC's action and layout tasks, and mark only some people in the test images"
        return super().reasons() | masks | dict.fromkeys(partial, reason)


def voc_xml(filename: str, size: tuple[int, int], annotations: Iterable[Annotation]) -> bytes:
    """Return an annotation file, in whole pixels."""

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

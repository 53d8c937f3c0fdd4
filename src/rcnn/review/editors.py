"""Editing a label file in its own format. Whatever is not edited stays as it was, in its place."""

import codecs
import json
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from lxml import etree

from rcnn.data import cvat, labelme, voc, yolo
from rcnn.data.coco import CocoReader
from rcnn.data.layout import LayoutReader
from rcnn.data.reader import Annotation, Entry
from rcnn.data.records import class_key
from rcnn.data.shapes import Box
from rcnn.data.text import MAX_TABLE_BYTES, read_bytes
from rcnn.data.yolo import YoloReader

Size = tuple[int, int]


class NeedsAPerson(Exception):
    """This edit cannot be made without spoiling something else. The message says why."""


_OUTLINE = "its box comes from an outline or a turned shape, which must be redrawn"
_NO_CLASS = "this file does not list the class"


class Editor(ABC):
    """An editor holds one file. A *place* is the part of that file which describes one object."""

    def __init__(self, path: Path, reader: Any) -> None:
        self.path, self.reader = path, reader
        self.original = read_bytes(path, MAX_TABLE_BYTES) if path.exists() else b""
        self.newline = "\r\n" if b"\r\n" in self.original else "\n"
        self.encoding = "utf-8-sig" if self.original.startswith(codecs.BOM_UTF8) else "utf-8"
        self.document = self.parse()

    @abstractmethod
    def parse(self) -> Any: ...

    @abstractmethod
    def content(self) -> bytes: ...

    @abstractmethod
    def places(self, entry: Entry) -> list[Any]:
        """Return the place of each of an image's annotations, in their order."""

    @abstractmethod
    def rename(self, place: Any, entry: Entry, name: str) -> None: ...

    @abstractmethod
    def move(self, place: Any, box: Box, size: Size) -> None: ...

    @abstractmethod
    def remove(self, place: Any) -> None: ...

    @abstractmethod
    def add(self, entry: Entry, name: str, box: Box, size: Size) -> None: ...


class YoloEditor(Editor):
    """A place is the number of a line."""

    def parse(self) -> list[str]:
        return self.original.decode(self.encoding).splitlines(keepends=True)

    def content(self) -> bytes:
        return "".join(self.document).encode(self.encoding)

    def places(self, entry: Entry) -> list[int]:
        return [number for number, line in enumerate(self.document) if line.strip()]

    def _number(self, entry: Entry, name: str) -> int:
        assert entry.image
        files = self.reader.class_names.for_folder(self.path.parent, entry.image.parent).files
        numbers = [n for names in files.values() for n, own in names.items() if class_key(own) == class_key(name)]
        if files and not numbers:
            raise NeedsAPerson(_NO_CLASS)
        return numbers[0] if files else int(name)

    def _replace_words(self, place: int, first: int, words: list[str]) -> None:
        pieces = re.split(r"(\S+)", self.document[place])  # spaces and words, in turn
        pieces[2 * first + 1 : 2 * (first + len(words)) : 2] = words
        self.document[place] = "".join(pieces)

    def rename(self, place: int, entry: Entry, name: str) -> None:
        self._replace_words(place, 0, [str(self._number(entry, name))])

    def move(self, place: int, box: Box, size: Size) -> None:
        values = list(map(float, self.document[place].split()[1:]))
        key_points = self.reader.class_names.for_folder(self.path.parent, self.path.parent).key_points
        if yolo.is_polygon(values, key_points=key_points):
            raise NeedsAPerson(_OUTLINE)
        self._replace_words(place, 1, yolo.yolo_line(0, box, size).split()[1:])

    def remove(self, place: int) -> None:
        self.document[place] = ""

    def add(self, entry: Entry, name: str, box: Box, size: Size) -> None:
        line = yolo.yolo_line(self._number(entry, name), box, size).rstrip() + self.newline
        ends_a_line = "".join(self.document)[-1:] in ("", "\n", "\r")
        self.document.append(line if ends_a_line else self.newline + line)


class JsonEditor(Editor):
    def parse(self) -> Any:
        return json.loads(self.original.decode(self.encoding))

    def content(self) -> bytes:
        """Lay the file out as it was, so that a comparison of the two shows only the edits."""
        text = self.original.decode(self.encoding)
        indent = re.match(r"\s*\{\r?\n([ \t]*)", text)
        separators = None if re.match(r'\s*\{\s*"[^"]*":\s', text) else (",", ":")
        written = json.dumps(
            self.document, indent=indent and indent[1], separators=separators, ensure_ascii=text.isascii()
        )
        return (written.replace("\n", self.newline) + text[len(text.rstrip()) :]).encode(self.encoding)


def _without(items: list[Any], unwanted: list[Any]) -> list[Any]:
    """Two repeated labels may be equal, so they are told apart by identity."""
    return [item for item in items if not any(item is own for own in unwanted)]


class CocoEditor(JsonEditor):
    """A place is an annotation. Its `segmentation` is never changed."""

    def __init__(self, path: Path, reader: Any) -> None:
        super().__init__(path, reader)
        annotations = self.document.setdefault("annotations", [])
        self.categories = {class_key(name): id for name, id in reader.read_table(path).categories.items()}
        self.last_id = max((int(own["id"]) for own in annotations if str(own.get("id")).isdecimal()), default=0)
        self.example = annotations[0] if annotations else {}

    def places(self, entry: Entry) -> list[Any]:
        return [own for own in self.document["annotations"] if str(own["image_id"]) == str(entry.id)]

    def _category(self, name: str) -> int | str:
        if class_key(name) not in self.categories:
            raise NeedsAPerson(_NO_CLASS)
        return self.categories[class_key(name)]

    def rename(self, place: Any, entry: Entry, name: str) -> None:
        place["category_id"] = self._category(name)

    def move(self, place: Any, box: Box, size: Size) -> None:
        if isinstance(place.get("attributes"), dict) and place["attributes"].get("rotation"):
            raise NeedsAPerson(_OUTLINE)
        width, height = round(box[2] - box[0], 2), round(box[3] - box[1], 2)
        place["bbox"] = [box[0], box[1], width, height]
        if "area" in place and not place.get("segmentation"):
            place["area"] = round(width * height, 2)

    def remove(self, place: Any) -> None:
        self.document["annotations"] = _without(self.document["annotations"], [place])

    def add(self, entry: Entry, name: str, box: Box, size: Size) -> None:
        self.last_id += 1
        id = str(self.last_id) if isinstance(self.example.get("id"), str) else self.last_id
        place: dict[str, Any] = {"id": id, "image_id": entry.id, "category_id": self._category(name)}
        place |= {"bbox": [], "area": 0}
        place |= {"segmentation": [], "iscrowd": 0} if "segmentation" in self.example else {"iscrowd": 0}
        self.move(place, box, size)
        self.document["annotations"].append(place)


class LabelMeEditor(JsonEditor):
    """A place is the list of an object's shapes."""

    def places(self, entry: Entry) -> list[Any]:
        shapes = self.document["shapes"]
        return [[shapes[position] for position in own] for own in labelme.objects_in(self.path)]

    def rename(self, place: Any, entry: Entry, name: str) -> None:
        for shape in place:
            shape["label"] = name

    def move(self, place: Any, box: Box, size: Size) -> None:
        shape, (x1, y1, x2, y2) = place[0], box
        if shape.get("shape_type") != "rectangle":
            raise NeedsAPerson(_OUTLINE)
        has_four_corners = len(shape["points"]) == 4  # as X-AnyLabeling writes them
        shape["points"] = [[x1, y1], [x2, y1], [x2, y2], [x1, y2]] if has_four_corners else [[x1, y1], [x2, y2]]

    def remove(self, place: Any) -> None:
        self.document["shapes"] = _without(self.document["shapes"], place)

    def add(self, entry: Entry, name: str, box: Box, size: Size) -> None:
        shape = {"label": name, "points": [box[:2], box[2:]], "group_id": None, "shape_type": "rectangle"}
        self.document["shapes"].append({**shape, "flags": {}})


class XmlEditor(Editor):
    """A place is an element. The file has been read before, so it is well-formed."""

    def parse(self) -> Any:
        return etree.fromstring(self.original.lstrip())

    def content(self) -> bytes:
        tree = self.document.getroottree()
        encoding = self.encoding if tree.docinfo.encoding.lower() == "utf-8" else tree.docinfo.encoding
        text = self.original.decode(encoding)
        declaration = re.match(r"\s*(<\?xml.*?\?>\s*)?", text, re.DOTALL)
        assert declaration
        body = etree.tostring(tree, encoding="unicode").replace("\n", self.newline)
        return (declaration[0] + body + text[len(text.rstrip()) :]).encode(encoding, "xmlcharrefreplace")

    def remove(self, place: Any) -> None:
        if place.getnext() is None and place.getprevious() is not None:
            place.getprevious().tail = place.tail  # which indents the parent's closing tag
        place.getparent().remove(place)

    @staticmethod
    def append(parent: Any, element: Any) -> None:
        """Add a last child, indented like the first."""
        if len(parent):
            element.tail, parent[-1].tail = parent[-1].tail, parent.text
        parent.append(element)


class VocEditor(XmlEditor):
    def places(self, entry: Entry) -> list[Any]:
        objects = [own for own in self.document.iter("object") if own.findtext("deleted", "").strip() != "1"]
        return [element for element in objects for _ in element.findall("bndbox") or [element]]

    @staticmethod
    def _require_one_box(place: Any) -> None:
        if len(place.findall("bndbox")) > 1:
            raise NeedsAPerson("its object has several boxes")

    def rename(self, place: Any, entry: Entry, name: str) -> None:
        self._require_one_box(place)
        place.find("name").text = name

    def remove(self, place: Any) -> None:
        self._require_one_box(place)
        super().remove(place)

    def move(self, place: Any, box: Box, size: Size) -> None:
        self._require_one_box(place)
        is_turned = any(voc.rotation_of(own, str(self.path)) for own in place.iterchildren("attributes"))
        if place.find("bndbox") is None or is_turned:
            raise NeedsAPerson(_OUTLINE)
        for corner in self._object("", box, size).find("bndbox"):
            place.find(f"bndbox/{corner.tag}").text = corner.text

    def add(self, entry: Entry, name: str, box: Box, size: Size) -> None:
        element = self._object(name, box, size)
        etree.indent(element, (self.document.text or "").strip("\n"), level=1)
        self.append(self.document, element)

    @staticmethod
    def _object(name: str, box: Box, size: Size) -> Any:
        return etree.fromstring(voc.voc_xml("", size, [Annotation(name, box)])).find("object")


class CvatEditor(XmlEditor):
    def _image(self, entry: Entry) -> Any:
        images = self.document.iterfind("image")
        return next(image for image in images if cvat.origin_of(image, self.path) == entry.origin)

    def places(self, entry: Entry) -> list[Any]:
        return [shape for shape in self._image(entry).iterchildren("*") if cvat.area_of(shape, str(self.path))]

    def rename(self, place: Any, entry: Entry, name: str) -> None:
        place.set("label", name)

    def move(self, place: Any, box: Box, size: Size) -> None:
        if place.tag != "box" or float(place.get("rotation", 0)):
            raise NeedsAPerson(_OUTLINE)
        place.attrib.update({key: f"{value:.2f}" for key, value in zip(("xtl", "ytl", "xbr", "ybr"), box, strict=True)})

    def add(self, entry: Entry, name: str, box: Box, size: Size) -> None:
        shape = etree.Element("box", label=name, source="auto", occluded="0")
        self.move(shape, box, size)
        self.append(self._image(entry), shape)


EDITORS: dict[type[LayoutReader], type[Editor]] = {
    voc.VocReader: VocEditor,
    CocoReader: CocoEditor,
    labelme.LabelMeReader: LabelMeEditor,
    cvat.CvatReader: CvatEditor,
    YoloReader: YoloEditor,
}

"""CVAT's own XML, which it calls "CVAT for images"."""

import re
from pathlib import Path
from typing import Any

from rcnn.data.inventory import stated_path
from rcnn.data.reader import Annotation, Entry
from rcnn.data.shapes import NOT_AN_AREA, Box, ellipse_box, enclosing_box, turned_box
from rcnn.data.tables import Row, Table, TableReader
from rcnn.data.text import MAX_TABLE_BYTES, number, read_start, read_xml
from rcnn.errors import RcnnError

_ROOT_TAG = re.compile(r"<annotations[\s>]")


def _box(shape: Any, where: str) -> Box | None:
    """Enclose a shape, if it has an area."""

    def numbers(*keys: str) -> list[float]:
        return [number(shape.get(key), f"{where}, {key}") for key in keys]

    degrees = number(shape.get("rotation", "0"), f"{where}, rotation")
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return turned_box((x1, y1, x2, y2), degrees)
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = numbers("cx", "cy", "rx", "ry")
        return ellipse_box(x, y, x_radius, y_radius, degrees)
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return x, y, x + width, y + height
    if shape.tag == "polygon":
        points = [point.partition(",") for point in shape.get("points", "").split(";")]
        return enclosing_box([(number(x, where), number(y, where)) for x, _, y in points])
    return None


def _row(image: Any, path: Path) -> Row:
    stated = stated_path(image.get("name", ""))
    entry = Entry(stated.stem, None, f"{path}, image {stated} (line {image.sourceline})")
    width, height = (round(number(image.get(side, "0"), entry.origin)) for side in ("width", "height"))
    entry.stated_size = (width, height) if width > 0 and height > 0 else None
    for shape in image.iterchildren("*"):
        if box := _box(shape, f"{path}, line {shape.sourceline}"):
            entry.annotations.append(Annotation(shape.get("label", ""), box))
        else:
            entry.remarks.append(NOT_AN_AREA)
    return Row(stated, entry, image.get("subset", ""))


class CvatReader(TableReader):
    """This reader reads `annotations.xml`. A project's subsets are its splits."""

    title, suffix = "CVAT", ".xml"

    @staticmethod
    def looks_like_table(path: Path) -> bool:
        return bool(_ROOT_TAG.search(read_start(path)))

    def read_table(self, path: Path) -> Table:
        document = read_xml(path, MAX_TABLE_BYTES)
        if document.find("track") is not None:
            raise RcnnError(f'{path} is "CVAT for video"; export it as "CVAT for images" or COCO, with its images')
        table = Table()
        for position, label in enumerate(document.iterfind("meta//labels/label"), start=1):
            if label.findtext("type") not in ("tag", "points", "polyline", "skeleton"):
                table.categories[label.findtext("name") or ""] = position
        for image in document.iterfind("image"):
            try:
                table.rows.append(_row(image, path))
            except RcnnError as error:
                table.faults.append(str(error))
        return table

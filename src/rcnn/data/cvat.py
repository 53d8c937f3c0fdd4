"""CVAT's own XML, which it calls "CVAT for images"."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from rcnn.data.inventory import stated_path
from rcnn.data.outlines import Outline, decode_rows, ellipse_polygon, fill_polygons
from rcnn.data.reader import Annotation, Entry
from rcnn.data.shapes import NOT_AN_AREA, Box, ellipse_box, enclosing_box, turned_box
from rcnn.data.tables import Row, Table, TableReader
from rcnn.data.text import MAX_TABLE_BYTES, number, read_start, read_xml
from rcnn.errors import RcnnError

_ROOT_TAG = re.compile(r"<annotations[\s>]")


def area_of(shape: Any, where: str) -> tuple[Box, Outline | None] | None:
    """Return the box around a shape and the outline of its mask, if it has an area."""

    def numbers(*keys: str) -> list[float]:
        return [number(shape.get(key), f"{where}, {key}") for key in keys]

    degrees = number(shape.get("rotation", "0"), f"{where}, rotation")
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return turned_box((x1, y1, x2, y2), degrees), None
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = numbers("cx", "cy", "rx", "ry")
        ellipse = x, y, x_radius, y_radius, degrees
        return ellipse_box(*ellipse), partial(fill_polygons, [ellipse_polygon(*ellipse)])
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        box = x, y, x + width, y + height
        return box, partial(decode_rows, shape.get("rle", ""), list(map(round, box)))
    if shape.tag == "polygon":
        points = [point.partition(",") for point in shape.get("points", "").split(";")]
        corners = [(number(x, where), number(y, where)) for x, _, y in points]
        return enclosing_box(corners), partial(fill_polygons, [corners])
    return None


def origin_of(image: Any, path: Path) -> str:
    return f"{path}, image {stated_path(image.get('name', ''))} (line {image.sourceline})"


def _row(image: Any, path: Path, *, with_masks: bool) -> Row:
    stated = stated_path(image.get("name", ""))
    entry = Entry(stated.stem, None, origin_of(image, path))
    width, height = (round(number(image.get(side, "0"), entry.origin)) for side in ("width", "height"))
    entry.stated_size = (width, height) if width > 0 and height > 0 else None
    for shape in image.iterchildren("*"):
        if area := area_of(shape, f"{path}, line {shape.sourceline}"):
            box, outline = area
            entry.annotations.append(Annotation(shape.get("label", ""), box, outline=outline if with_masks else None))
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
                table.rows.append(_row(image, path, with_masks=self.with_masks))
            except RcnnError as error:
                table.faults.append(str(error))
        return table

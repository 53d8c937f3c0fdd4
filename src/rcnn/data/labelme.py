"""LabelMe's own JSON files, which AnyLabeling and its kin also write."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import FiniteFloat

from rcnn.data.inventory import stated_path
from rcnn.data.outlines import Outline, decode_png, ellipse_polygon, fill_polygons, unite
from rcnn.data.per_image import PerImageReader
from rcnn.data.reader import Annotation, Entry
from rcnn.data.shapes import NOT_AN_AREA, Box, ellipse_box, enclosing_box
from rcnn.data.text import read_json, read_start

_LABELME_KEY = re.compile(r'"(shapes"\s*:\s*\[|image(Path|Data)"\s*:)')
_NO_AREA = ("point", "points", "line", "linestrip")


@dataclass
class _Shape:
    label: str | int
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = "polygon"
    group_id: int | str | None = None
    difficult: bool | None = False
    mask: object = None
    """A shape of the type "mask" has a PNG of its box here, in base64."""


@dataclass
class _Document:
    shapes: list[_Shape]
    imagePath: str | None = None
    imageWidth: int | None = None
    imageHeight: int | None = None


def _box(shape: _Shape) -> Box:
    if shape.shape_type == "circle":  # its centre, and a point on its rim
        radius = math.dist(shape.points[0], shape.points[-1])
        return ellipse_box(*shape.points[0], radius, radius)
    return enclosing_box(shape.points)


def _outline(shape: _Shape) -> Outline | None:
    """Return the pixels inside a shape. A rectangle, whether upright or turned, is only a box."""
    if shape.shape_type == "circle":
        radius = math.dist(shape.points[0], shape.points[-1])
        return partial(fill_polygons, [ellipse_polygon(*shape.points[0], radius, radius)])
    if shape.shape_type == "mask":
        x, y = shape.points[0]
        return partial(decode_png, str(shape.mask), int(x), int(y))
    return partial(fill_polygons, [shape.points]) if shape.shape_type in ("polygon", None) else None


def _objects(document: _Document) -> list[list[int]]:
    objects: dict[object, list[int]] = defaultdict(list)
    for position, shape in enumerate(document.shapes):
        if shape.points and shape.shape_type not in _NO_AREA:
            is_alone = shape.group_id is None or shape.shape_type == "rectangle"
            objects[position if is_alone else (shape.label, shape.group_id)].append(position)
    return list(objects.values())


def objects_in(path: Path) -> list[list[int]]:
    """Return, for each object of a file, the positions of its shapes."""
    return _objects(read_json(path, _Document))


class LabelMeReader(PerImageReader):
    """This reader reads a JSON file for each image. Outlines with one label and one group are parts of one object."""

    title, suffix = "LabelMe", ".json"

    @staticmethod
    def looks_like_label(path: Path) -> bool:
        return bool(_LABELME_KEY.search(read_start(path)))

    def stated_suffix(self, path: Path) -> str:
        return stated_path(read_json(path, _Document).imagePath or "").suffix

    def read_label(self, path: Path, image: Path | None) -> Entry:
        document = read_json(path, _Document)
        entry = Entry(path.stem, image, str(path))
        if document.imageWidth and document.imageHeight:
            entry.stated_size = document.imageWidth, document.imageHeight
        objects = _objects(document)
        entry.remarks += [NOT_AN_AREA] * (len(document.shapes) - sum(map(len, objects)))
        for positions in objects:
            parts = [document.shapes[position] for position in positions]
            corners = [corner for box in map(_box, parts) for corner in (box[:2], box[2:])]
            annotation = Annotation(str(parts[0].label), enclosing_box(corners), bool(parts[0].difficult))
            if self.with_masks:
                annotation = annotation._replace(outline=partial(unite, list(filter(None, map(_outline, parts)))))
            entry.annotations.append(annotation)
        return entry

"""COCO instances files, as COCO itself, CVAT, Roboflow, Label Studio, makesense and FiftyOne write them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import FiniteFloat, NonNegativeInt

from rcnn.data.inventory import stated_path
from rcnn.data.naming import is_plain_role
from rcnn.data.outlines import Outline, decode_runs, fill_polygons
from rcnn.data.reader import Annotation, Entry
from rcnn.data.shapes import turned_box
from rcnn.data.tables import Row, Table, TableReader
from rcnn.data.text import read_json, read_start

Xywh = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
_Polygon = list[FiniteFloat]
_FLICKR_PHOTO = re.compile(r"/(\d+)_[^/]*$")
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "labels_", "image_info_")
_COCO_KEY = re.compile(r'"(file_name|category_id|supercategory)"\s*:')


@dataclass(slots=True)
class _Image:
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None
    flickr_url: str | None = None


@dataclass(slots=True)
class _CvatAttributes:
    occluded: object = None
    rotation: FiniteFloat | None = None


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    category_id: int | str
    bbox: Xywh
    iscrowd: bool | None = False
    area: float | None = None
    attributes: _CvatAttributes | list[object] | None = None


@dataclass(slots=True)
class _Runs:
    counts: str | list[NonNegativeInt]
    size: tuple[int, int]


@dataclass(slots=True)
class _MaskedAnnotation(_Annotation):
    segmentation: list[_Polygon] | _Polygon | _Runs | None = None


@dataclass(slots=True)
class _Category:
    id: int | str
    name: str | int
    supercategory: object = None


@dataclass
class _Instances:
    images: list[_Image]
    categories: list[_Category]
    annotations: Sequence[_Annotation] = field(default_factory=list)


@dataclass
class _MaskedInstances(_Instances):
    annotations: Sequence[_MaskedAnnotation] = field(default_factory=list)


def image_ids_by_name(path: Path) -> dict[str, int | str]:
    return {stated_path(image.file_name).name: image.id for image in read_json(path, _Instances).images}


def _classes(document: _Instances) -> dict[str, int | str]:
    """Give the categories' ids by name, less any that has no objects and is only the parent of others."""
    used = {str(annotation.category_id) for annotation in document.annotations}
    parents = {str(category.supercategory) for category in document.categories}
    classes: dict[str, int | str] = {}
    for category in document.categories:
        name = str(category.name)
        is_parent = name in parents and category.supercategory != name
        if str(category.id) in used or not (is_parent or name in classes):
            classes[name] = category.id
    return classes


def _row(image: _Image, path: Path) -> Row:
    entry = Entry(image.id, None, f"{path}, image {image.file_name}")
    if image.width and image.height:
        entry.stated_size = round(image.width), round(image.height)
    if photo := _FLICKR_PHOTO.search(image.flickr_url or ""):
        entry.photo_id = photo[1]
    return Row(stated_path(image.file_name), entry)


def _outline(annotation: _Annotation) -> Outline | None:
    if not isinstance(annotation, _MaskedAnnotation) or not annotation.segmentation:
        return None
    if isinstance(shape := annotation.segmentation, _Runs):
        return partial(decode_runs, shape.counts, shape.size[::-1])
    return partial(fill_polygons, shape if isinstance(shape[0], list) else [shape])


def _add_object(entry: Entry, name: str, annotation: _Annotation) -> None:
    x, y, width, height = annotation.bbox
    box, crowd = (x, y, x + width, y + height), bool(annotation.iscrowd)
    if isinstance(cvat := annotation.attributes, _CvatAttributes):
        if not crowd:
            box = turned_box(box, cvat.rotation or 0)
        elif cvat.occluded is not None:  # CVAT has no crowds: it sets `iscrowd` on whatever was drawn as a mask
            crowd = False
            entry.remarks.append("masks that CVAT marked as crowds are read as single objects")
    entry.annotations.append(Annotation(name, box, crowd=crowd, area=annotation.area, outline=_outline(annotation)))


class CocoReader(TableReader):
    """This reader reads files such as `instances_NAME.json`, `NAME/_annotations.coco.json` and `NAME.json`."""

    title, suffix = "COCO", ".json"

    @staticmethod
    def looks_like_table(path: Path) -> bool:
        start = read_start(path).lstrip()
        if not start:  # an empty file with a table's name is a damaged table
            return path.name.startswith(("instances_", "_annotations")) or is_plain_role(path.stem)
        return not start.startswith("[") and bool(_COCO_KEY.search(start))  # a list holds results, not labels

    def find_tables(self) -> list[Path]:
        tables = super().find_tables()
        if any(path.name.startswith("instances_") for path in tables):
            return [path for path in tables if not path.name.startswith(_OTHER_TASKS)]
        return tables

    def read_table(self, path: Path) -> Table:
        document = read_json(path, _MaskedInstances if self.with_masks else _Instances)
        table = Table(categories=_classes(document))
        # Ids are compared as text: some tools quote them in one table and not in another.
        names: dict[str, str] = {}
        for category in document.categories:
            if names.setdefault(str(category.id), str(category.name)) != str(category.name):
                both = f"{names[str(category.id)]} and {category.name}"
                table.faults.append(f"{path}: the categories {both} have the same id, {category.id}")
        entries: dict[str, Entry] = {}
        for image in document.images:
            if str(image.id) in entries:
                table.faults.append(f"{path}: two images have the id {image.id}")
            table.rows.append(_row(image, path))
            entries[str(image.id)] = table.rows[-1].entry
        for index, annotation in enumerate(document.annotations):
            image_id, category_id = str(annotation.image_id), str(annotation.category_id)
            if image_id in entries and category_id in names:
                _add_object(entries[image_id], names[category_id], annotation)
            else:
                unknown = f"category {category_id}" if image_id in entries else f"image {image_id}"
                table.faults.append(f"{path}: annotation {index} names {unknown}, which the file does not list")
        return table

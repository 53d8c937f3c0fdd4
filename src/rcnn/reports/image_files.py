"""The writers of `rcnn detect` that give each image or frame a file of its own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rcnn.data.reader import Annotation
from rcnn.data.voc import voc_xml
from rcnn.data.yolo import yolo_line
from rcnn.errors import RcnnError
from rcnn.files import atomic, write_bytes, write_text
from rcnn.outputs import Outputs
from rcnn.reports import drawing, mask_formats
from rcnn.reports.found import Found, Writer, output_file

CLASS_MAPS, OBJECT_MAPS = "SegmentationClass", "SegmentationObject"
"""These are VOC's names for the two folders of masks."""


def _save(picture: Image.Image, path: Path, outputs: Outputs, **options: Any) -> None:
    with outputs.writing(path), atomic(path) as scratch:
        picture.save(scratch, **options)


def to_drawings(folder: Path, classes: Sequence[str], outputs: Outputs) -> Writer:
    """Draw the images. The frames of videos are left to `to_drawn_videos`."""

    def write(found: Found) -> None:
        if not found.frame:
            path = output_file(folder, found.name, ".jpg")
            with outputs.writing(path):
                drawing.save(drawing.draw(found.pixels, found.detections, classes), path)

    return write


def to_frames(folder: Path, outputs: Outputs) -> Writer:
    """Save the frames of videos, without which their labels would be of no use."""

    def write(found: Found) -> None:
        if found.frame:
            path = output_file(folder, found.name, ".jpg")
            _save(Image.fromarray(found.pixels), path, outputs, format="JPEG", quality=95)

    return write


def to_voc(folder: Path, classes: Sequence[str]) -> Writer:
    def write(found: Found) -> None:
        annotations = [Annotation(classes[label], box) for label, _, box in found.rows()]
        image_name = f"{found.name.name}.jpg" if found.frame else found.source.path.name
        write_bytes(output_file(folder, found.name, ".xml"), voc_xml(image_name, found.size, annotations))

    return write


def yolo_names(classes: Sequence[str]) -> list[str]:
    return [" ".join(name.split()) for name in classes]


def _polygon_lines(found: Found) -> Iterator[str]:
    """An object whose mask is empty keeps its box, as four corners: one file cannot mix boxes and polygons."""
    for (label, _, (x1, y1, x2, y2)), patch in zip(found.rows(), found.patches(), strict=True):
        corners = mask_formats.polygon(patch) if patch.area else np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
        fractions = (corners / found.size).ravel().tolist()
        yield " ".join([str(label), *(f"{fraction:.8f}" for fraction in fractions)]) + "\n"


def to_yolo(folder: Path, classes: Sequence[str]) -> Writer:
    def write(found: Found) -> None:
        box_lines = (yolo_line(label, box, found.size) for label, _, box in found.rows())
        lines = _polygon_lines(found) if found.has_masks else box_lines
        write_text(output_file(folder, found.name, ".txt"), "".join(lines))

    if not (folder / "classes.txt").exists():
        write_text(folder / "classes.txt", "".join(f"{name}\n" for name in yolo_names(classes)))
    return write


def to_maps(folder: Path, classes: Sequence[str], outputs: Outputs) -> Writer:
    def write(found: Found) -> None:
        labels, most = found.detections["labels"].numpy(), mask_formats.MOST_IN_A_PNG
        if len(labels) > most:
            raise RcnnError(f"{found.source.path} has more than the {most:,} objects that a PNG can number; use --coco")
        objects = mask_formats.object_map(found.patches(), found.size)
        class_of_object = np.array([0, *(labels + 1)], np.uint16)
        maps = (CLASS_MAPS, class_of_object[objects], len(classes)), (OBJECT_MAPS, objects, len(labels))
        for kind, numbers, highest in maps:
            path = output_file(folder / kind, found.name, ".png")
            _save(mask_formats.map_image(numbers, highest), path, outputs, format="PNG")

    return write

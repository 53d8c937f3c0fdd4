"""Writers for `rcnn detect`. Each takes one image at a time, so memory does not grow with their number."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from rcnn.data.reader import Annotation
from rcnn.data.voc import voc_xml
from rcnn.data.yolo import yolo_line
from rcnn.evaluation.result_files import coco_rows
from rcnn.evaluation.voc import Results
from rcnn.files import atomic, csv_rows, write_bytes, write_text
from rcnn.outputs import Outputs
from rcnn.regions import Detections, as_arrays
from rcnn.reports import drawing


class Found(NamedTuple):
    path: Path
    name: Path
    """This is a relative path with no extension, which no other input has."""
    image_id: int | str
    pixels: np.ndarray
    detections: Detections

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def rows(self) -> Iterator[tuple[int, float, list[float]]]:
        labels, scores, boxes = as_arrays(self.detections)
        return zip(
            labels.tolist(),
            scores.astype(float).round(6).tolist(),
            boxes.astype(float).round(2).tolist(),
            strict=True,
        )


Writer = Callable[[Found], Any]

_CSV_HEADER = ["image", "class", "score", "x1", "y1", "x2", "y2"]


def distinct_names(paths: Sequence[Path]) -> list[Path]:
    """Name each file by its stem or, where that is shared, by its path below the common folder or its extension."""
    paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (resolve() would follow links)
    common = os.path.commonpath([path.parent for path in paths])
    names = [Path(path.stem) for path in paths]
    for longer in (
        lambda path, _: path.relative_to(common).with_suffix(""),
        lambda path, _: path.relative_to(common),
        lambda path, position: Path(f"{path.relative_to(common)}~{position}"),
    ):
        counts = Counter(str(name).casefold() for name in names)  # some file systems ignore case
        pairs = enumerate(zip(paths, names, strict=True))
        names = [longer(path, i) if counts[str(name).casefold()] > 1 else name for i, (path, name) in pairs]
    return names


def output_file(folder: Path, name: Path, suffix: str) -> Path:
    return folder / f"{name}{suffix}"


@contextmanager
def _json_list(path: Path) -> Iterator[Callable[[Any], None]]:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as stream:
        separators = chain(["\n"], repeat(",\n"))
        stream.write("[")
        yield lambda item: print(next(separators), json.dumps(item), sep="", end="", file=stream)
        stream.write("\n]\n")


@contextmanager
def to_json(path: Path, classes: Sequence[str]) -> Iterator[Writer]:
    def item(found: Found) -> dict[str, Any]:
        detections = [{"class": classes[label], "score": score, "box": box} for label, score, box in found.rows()]
        return {
            "image": str(found.path),
            "width": found.size[0],
            "height": found.size[1],
            "detections": detections,
        }

    with _json_list(path) as append:
        yield lambda found: append(item(found))


@contextmanager
def to_coco(path: Path, category_ids: Sequence[int | str]) -> Iterator[Writer]:
    def write(found: Found) -> None:
        for row in coco_rows(Results.of([as_arrays(found.detections)]), [found.image_id], category_ids):
            append(row)

    with _json_list(path) as append:
        yield write


@contextmanager
def to_csv(path: Path, classes: Sequence[str]) -> Iterator[Writer]:
    def write(found: Found) -> None:
        for label, score, box in found.rows():
            append([str(found.path), classes[label], score, *box])

    with csv_rows(path) as append:
        append(_CSV_HEADER)
        yield write


def to_terminal(classes: Sequence[str]) -> Writer:
    def write(found: Found) -> None:
        lines = [f"  {classes[label]} {score:.2f} {[round(x) for x in box]}" for label, score, box in found.rows()]
        tqdm.write("\n".join([f"{found.path}: {len(lines)} found", *lines]))

    return write


def to_drawings(folder: Path, classes: Sequence[str], outputs: Outputs) -> Writer:
    def write(found: Found) -> None:
        path, picture = output_file(folder, found.name, ".jpg"), drawing.draw(found.pixels, found.detections, classes)
        with outputs.writing(path):
            drawing.save(picture, path)

    return write


def to_voc(folder: Path, classes: Sequence[str]) -> Writer:
    def write(found: Found) -> None:
        annotations = [Annotation(classes[label], box) for label, _, box in found.rows()]
        write_bytes(output_file(folder, found.name, ".xml"), voc_xml(found.path.name, found.size, annotations))

    return write


def yolo_names(classes: Sequence[str]) -> list[str]:
    return [" ".join(name.split()) for name in classes]


def to_yolo(folder: Path, classes: Sequence[str]) -> Writer:
    def write(found: Found) -> None:
        lines = (yolo_line(label, box, found.size) for label, _, box in found.rows())
        write_text(output_file(folder, found.name, ".txt"), "".join(lines))

    if not (folder / "classes.txt").exists():
        write_text(folder / "classes.txt", "".join(f"{name}\n" for name in yolo_names(classes)))
    return write

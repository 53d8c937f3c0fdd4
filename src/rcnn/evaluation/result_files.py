"""Detections in the devkit's comp4 files and in COCO's results file."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from pydantic import FiniteFloat

from rcnn.data.coco import Xywh
from rcnn.data.reader import some
from rcnn.data.records import Record, class_key
from rcnn.data.text import MAX_TABLE_BYTES, read_json, read_text
from rcnn.data.voc import VOC_OFFSET
from rcnn.errors import RcnnError
from rcnn.evaluation.coco import xywh
from rcnn.evaluation.voc import Results
from rcnn.files import safe_name, write_text

_COMP4_ROW = np.dtype([("image", object), ("values", float, 5)])


def _positions(found: Sequence[object], known: Sequence[object], what: str, path: Path) -> np.ndarray:
    index = {str(key): position for position, key in enumerate(known)}
    try:
        return np.array([index[str(key)] for key in found], np.int64)
    except KeyError:
        unknown = sorted({str(key) for key in found} - set(index))
        raise RcnnError(f"{path} names {len(unknown)} {what} that the split lacks: {some(unknown)}") from None


def _comp4_id(record: Record) -> str:
    return "%20".join(str(record.id).replace("%", "%25").split())  # spaces separate the columns


def comp4_files(folder: Path, split: str, classes: Sequence[str]) -> list[Path]:
    """Return the files that `write_comp4` writes, one for each class."""
    return [folder / f"comp4_det_{safe_name(split)}_{safe_name(name)}.txt" for name in classes]


def write_comp4(folder: Path, split: str, results: Results, records: Sequence[Record], classes: Sequence[str]) -> None:
    ids = [_comp4_id(record) for record in records]
    for label, path in enumerate(comp4_files(folder, split, classes)):
        images, _, scores, boxes = results.select(results.labels == label)
        rows = zip(images.tolist(), scores.tolist(), (boxes + VOC_OFFSET).tolist(), strict=True)
        lines = (
            "{} {:.9g} {:.3f} {:.3f} {:.3f} {:.3f}\n".format(ids[image], score, *box) for image, score, box in rows
        )
        write_text(path, "".join(lines))


def _comp4_label(path: Path, classes: Sequence[str]) -> int | None:
    """Names may hold underscores, so the longest one that ends the file's name is meant."""
    stem = class_key(unquote(path.stem))
    matches = [label for label, name in enumerate(classes) if stem.endswith(f"_{class_key(name)}")]
    return max(matches, key=lambda label: len(classes[label]), default=None)


def read_comp4(folder: Path, records: Sequence[Record], classes: Sequence[str]) -> Results:
    files: dict[int, Path] = {}
    for path in sorted(folder.glob("comp[34]*.txt")):
        label = _comp4_label(path, classes)
        if label is not None and files.setdefault(label, path) != path:
            raise RcnnError(f"both {files[label]} and {path} hold {classes[label]} detections")
    if not files:
        raise RcnnError(f"{folder} has neither a detector nor comp4_det_SPLIT_CLASS.txt files for {some(classes)}")

    ids, parts = [_comp4_id(record) for record in records], []
    for label, path in files.items():
        text = read_text(path, MAX_TABLE_BYTES)
        try:
            rows = (
                np.loadtxt(io.StringIO(text, None), _COMP4_ROW, None, ndmin=1)
                if text.strip()
                else np.zeros(0, _COMP4_ROW)
            )
        except ValueError as error:
            raise RcnnError(f"{path}: expected rows of image, score, xmin, ymin, xmax, ymax ({error})") from error
        if not np.isfinite(rows["values"]).all():
            raise RcnnError(f"{path}: a score or coordinate is not finite")
        images = _positions(rows["image"].tolist(), ids, "images", path)
        parts.append((images, np.full(len(rows), label), rows["values"][:, 0], rows["values"][:, 1:] - VOC_OFFSET))
    return Results(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(slots=True)
class _CocoResult:
    image_id: int | str
    category_id: int | str
    bbox: Xywh
    score: FiniteFloat


def coco_rows(
    results: Results, image_ids: Sequence[int | str], category_ids: Sequence[int | str]
) -> list[dict[str, Any]]:
    columns = results.images, results.labels, xywh(results.boxes).round(3), results.scores
    return [
        {"image_id": image_ids[image], "category_id": category_ids[label], "bbox": box, "score": score}
        for image, label, box, score in zip(*(column.tolist() for column in columns), strict=True)
    ]


def write_coco(path: Path, results: Results, records: Sequence[Record], category_ids: Sequence[int | str]) -> None:
    ids = [record.id for record in records]
    chunks = (results.select(np.s_[start : start + 10_000]) for start in range(0, len(results.scores), 10_000))
    write_text(path, "[" + ",".join(json.dumps(coco_rows(chunk, ids, category_ids))[1:-1] for chunk in chunks) + "]")


def read_coco(path: Path, records: Sequence[Record], category_ids: Sequence[int | str]) -> Results:
    rows = read_json(path, list[_CocoResult])
    boxes = np.array([row.bbox for row in rows]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return Results(
        _positions([row.image_id for row in rows], [record.id for record in records], "images", path),
        _positions([row.category_id for row in rows], category_ids, "categories", path),
        np.array([row.score for row in rows]),
        boxes,
    )

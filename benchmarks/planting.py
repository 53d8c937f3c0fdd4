"""Planting faults in a data set's labels, and telling whether a suspect points at one."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rcnn.data.records import Record
from rcnn.evaluation.voc import overlap_of

KINDS = ("missing object", "wrong class", "badly placed", "box on nothing", "repeated box")


@dataclass(frozen=True)
class Fault:
    image: str
    kind: str
    box: list[float]
    """This is the faulty label's box, or that of the object which has lost its label."""


def ious(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    return overlap_of(np.tile(box, (len(boxes), 1)), boxes, cover=False)


def misplaced(box: np.ndarray, size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Shift and stretch a box until its IoU with the true one is between 0.3 and 0.6."""
    sides = np.tile(box[2:] - box[:2], 2)
    while True:
        moved = (box + sides * (np.tile(rng.uniform(-0.4, 0.4, 2), 2) + rng.uniform(-0.2, 0.2, 4))).clip(0, size * 2)
        if 0.3 < ious(moved, box[None])[0] < 0.6:
            return moved


def on_nothing(record: Record, like: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Place a box of the size of `like` where it hardly meets any label. It shrinks until there is room."""
    sides = like[2:] - like[:2]
    while True:
        corner = rng.random(2) * (record.size - sides)
        box, sides = np.concatenate([corner, corner + sides]), 0.99 * sides
        if ious(box, record.boxes).max() < 0.05:
            return box


def with_fault(record: Record, kind: str, class_count: int, rng: np.random.Generator) -> tuple[Record, Fault]:
    """Spoil one of an image's objects, drawn at random whatever its size."""
    boxes, labels, row = record.boxes.copy(), record.labels.copy(), rng.integers(len(record.labels))
    box = boxes[row].copy()
    if kind == "missing object":
        boxes, labels = np.delete(boxes, row, axis=0), np.delete(labels, row)
    elif kind == "wrong class":
        labels[row] = (labels[row] + rng.integers(1, class_count)) % class_count
    elif kind == "badly placed":
        box = boxes[row] = misplaced(box, record.size, rng)
    else:
        slip = np.tile(box[2:] - box[:2], 2) * rng.uniform(-0.04, 0.04, 4)
        box = on_nothing(record, box, rng) if kind == "box on nothing" else (box + slip).clip(0, record.size * 2)
        boxes, labels = np.vstack([boxes, box]).astype(np.float32), np.append(labels, labels[row])
    flags = np.zeros(len(labels), bool)
    changed = replace(record, boxes=boxes, labels=labels, difficult=flags, crowd=flags)
    return changed, Fault(record.file.name, kind, box.tolist())


def plant(records: list[Record], class_count: int, count: int, seed: int) -> tuple[list[Record], list[Fault]]:
    """Give `count` of the images one fault each, of the kinds in turn."""
    rng, planted, faults = np.random.default_rng(seed), list(records), []
    kinds = [kind for kind in KINDS if class_count > 1 or kind != "wrong class"]
    labelled = [index for index, record in enumerate(records) if len(record.labels)]
    for turn, index in enumerate(rng.choice(labelled, count, replace=False)):
        planted[index], fault = with_fault(records[index], kinds[turn % len(kinds)], class_count, rng)
        faults.append(fault)
    return planted, faults


def is_at(fault: Fault, image: str, box: list[float]) -> bool:
    """Tell whether a suspect with this box points at the fault."""
    return image == fault.image and ious(np.array(box), np.array([fault.box]))[0] >= 0.5


def write_coco(records: list[Record], classes: list[str], folder: Path) -> None:
    """Write the images and one COCO file, with no split."""
    folder.mkdir(parents=True)
    images, annotations = [], []
    for number, record in enumerate(records):
        shutil.copyfile(record.file, folder / record.file.name)
        images.append({"id": number, "file_name": record.file.name})
        for (x1, y1, x2, y2), label in zip(record.boxes.tolist(), record.labels.tolist(), strict=True):
            ids = {"id": len(annotations), "image_id": number, "category_id": label}
            annotations.append({**ids, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": label, "name": name} for label, name in enumerate(classes)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(document))

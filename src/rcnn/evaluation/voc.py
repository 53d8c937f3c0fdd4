"""PASCAL VOC's average precision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rcnn.data.records import Record


class Results(NamedTuple):
    """Results are the detections on a whole split, a row each. `images` indexes its records."""

    images: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray

    def select(self, rows: np.ndarray | slice) -> "Results":
        return Results(*(column[rows] for column in self))

    @staticmethod
    def of(per_image: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> "Results":
        """Join each image's labels, scores and boxes."""
        images = np.repeat(np.arange(len(per_image)), [len(labels) for labels, _, _ in per_image])
        return Results(images, *map(np.concatenate, zip(*per_image, strict=True)))


class Objects(NamedTuple):
    """Objects are the ground truth of a whole split, a row each."""

    images: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    ignored: np.ndarray
    crowd: np.ndarray

    @staticmethod
    def of(records: Sequence[Record]) -> "Objects":
        images = np.repeat(np.arange(len(records)), [len(record.labels) for record in records])
        columns = (np.concatenate([getattr(record, name) for record in records]) for name in Objects._fields[1:])
        return Objects(images, *columns)


def pairs_in_turn(keys: np.ndarray, object_keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of all the boxes and objects that share a key. The nth turn pairs each box with its nth object."""
    order = object_keys.argsort(kind="stable")
    counts = np.bincount(object_keys, minlength=keys.max(initial=0) + 1)
    first, remaining = (counts.cumsum() - counts)[keys], counts[keys]
    rows = remaining.nonzero()[0]
    for nth in range(remaining.max(initial=0)):
        rows = rows[remaining[rows] > nth]
        yield rows, order[first[rows] + nth]


def overlap_of(boxes: np.ndarray, objects: np.ndarray, *, cover: bool | np.ndarray) -> np.ndarray:
    """Return each box's IoU with the object in its row or, where `cover` is true, the part of it inside that object."""
    (x1, y1, x2, y2), (u1, v1, u2, v2) = boxes.astype(float).T, objects.astype(float).T
    width, height = np.minimum(x2, u2) - np.maximum(x1, u1), np.minimum(y2, v2) - np.maximum(y1, v1)
    shared, area = width.clip(min=0) * height.clip(min=0), (x2 - x1) * (y2 - y1)
    return shared / np.where(cover, area, area + (u2 - u1) * (v2 - v1) - shared).clip(min=1e-12)


def best_overlaps(
    keys: np.ndarray, boxes: np.ndarray, object_keys: np.ndarray, objects: np.ndarray, *, cover: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return each box's highest IoU with the objects that have its key, and that object's index (or 0 and −1).

    With `cover`, the overlap is the part of the box that lies inside the object.
    """
    best, matched = np.zeros(len(keys)), np.full(len(keys), -1)
    for rows, partners in pairs_in_turn(keys, object_keys):
        overlap = overlap_of(boxes[rows], objects[partners], cover=cover)
        better = overlap > best[rows]
        best[rows[better]], matched[rows[better]] = overlap[better], partners[better]
    return best, matched


class Judged(NamedTuple):
    """These are detections by class and then by falling score, less those that count neither way."""

    results: Results
    correct: np.ndarray
    overlap: np.ndarray
    """This is the IoU with the best object of the detection's class."""
    matched: np.ndarray


def judge(results: Results, objects: Objects, class_count: int, iou: float = 0.5) -> Judged:
    """A detection is right if its best object has IoU ≥ `iou` and no higher score has taken it."""
    order = np.argsort(-results.scores, kind="stable")
    results = results.select(order[results.labels[order].astype(np.uint16).argsort(kind="stable")])
    keys, object_keys = (table.images * class_count + table.labels for table in (results, objects))
    single = (~objects.crowd).nonzero()[0]
    overlap, matched = best_overlaps(keys, results.boxes, object_keys[single], objects.boxes[single])
    matched = np.append(single, -1)[matched]

    hits = (overlap >= iou).nonzero()[0]
    correct, counted = np.zeros(len(keys), bool), np.ones(len(keys), bool)
    correct[hits[np.unique(matched[hits], return_index=True)[1]]] = True
    counted[hits] = ~objects.ignored[matched[hits]]
    if objects.crowd.any():
        crowds = object_keys[objects.crowd], objects.boxes[objects.crowd]
        counted &= correct | (best_overlaps(keys, results.boxes, *crowds, cover=True)[0] < iou)
    return Judged(results.select(counted), correct[counted], overlap[counted], matched[counted])


@dataclass(frozen=True)
class Curve:
    """A curve has the precision and recall after each of a class's detections."""

    precision: np.ndarray
    recall: np.ndarray

    @staticmethod
    def of(correct: np.ndarray, object_count: int) -> "Curve":
        found = correct.cumsum()
        return Curve(found / np.arange(1, len(found) + 1), found / object_count)

    def precision_at(self, recalls: np.ndarray) -> np.ndarray:
        """Return the best precision at each recall or beyond."""
        envelope = np.maximum.accumulate(np.append(self.precision, 0)[::-1])[::-1]
        return envelope[self.recall.searchsorted(recalls)]

    def average_precision(self, metric: str) -> float:
        """voc07 averages 11 points; voc12 is the area under the curve."""
        if metric == "voc07":
            return float(self.precision_at(np.arange(0, 1.1, 0.1)).mean())
        return float(np.diff(self.recall, prepend=0) @ self.precision_at(self.recall))


def curves(judged: Judged, objects: Objects, class_count: int) -> dict[int, Curve]:
    """Return the curves by label. A class with no objects has no curve."""
    counts = np.bincount(objects.labels[~objects.ignored], minlength=class_count)
    per_class = np.split(judged.correct, judged.results.labels.searchsorted(np.arange(1, class_count)))
    return {int(label): Curve.of(per_class[label], counts[label]) for label in counts.nonzero()[0]}

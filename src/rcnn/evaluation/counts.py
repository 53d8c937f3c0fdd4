"""What a user sees at the display thresholds: the objects that are found, missed, confused and counted."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rcnn.data.records import Record
from rcnn.evaluation.voc import Objects, Results, best_overlaps, judge

_RESAMPLINGS = 500


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


class Counts:
    """These are the detections that pass their classes' thresholds, judged at IoU 0.5.

    `objects`, `shown` and `right` are `[images, classes]`: the labelled objects, the detections, and the right ones.
    """

    def __init__(self, results: Results, records: Sequence[Record], thresholds: np.ndarray) -> None:
        self.truth, self.class_count = Objects.of(records), len(thresholds)
        displayed = results.select(results.scores >= thresholds[results.labels])
        self.judged = judged = judge(displayed, self.truth, self.class_count)
        self.is_missed = ~self.truth.ignored
        self.is_missed[judged.matched[judged.correct]] = False

        def table(rows: Objects | Results, is_counted: np.ndarray | slice) -> np.ndarray:
            counts = np.zeros((len(records), self.class_count), int)
            np.add.at(counts, (rows.images[is_counted], rows.labels[is_counted]), 1)
            return counts

        self.objects = table(self.truth, ~self.truth.ignored)
        self.shown, self.right = table(judged.results, slice(None)), table(judged.results, judged.correct)

    def figures(self, labels: int | slice = slice(None)) -> dict[str, Any]:
        """Return the figures of one class, or of all the objects together. One with nothing to divide by is None.

        `count_error` is how far an image's count is off, on average. `count_bias` is 0.1 if the total is 10% too high.
        """
        objects, shown, right = (own[:, labels] for own in (self.objects, self.shown, self.right))
        excess = (shown - objects).reshape(len(objects), -1).sum(axis=1)
        return {
            "objects": int(objects.sum()),
            "precision": _share(right.sum(), shown.sum()),
            "recall": _share(right.sum(), objects.sum()),
            "f1": _share(2 * right.sum(), shown.sum() + objects.sum()),
            "count_error": float(abs(excess).mean()),
            "count_bias": _share(excess.sum(), objects.sum()),
        }

    def as_json(self, classes: Sequence[str]) -> dict[str, Any]:
        return self.figures() | {"by_class": {name: self.figures(label) for label, name in enumerate(classes)}}

    @cached_property
    def intervals(self) -> dict[str, list[float]]:
        """These are the 95% intervals of precision and recall, from resampling the images."""
        images = len(self.objects)
        draws = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), _RESAMPLINGS)
        right, shown, objects = (draws @ own.sum(axis=1) for own in (self.right, self.shown, self.objects))
        wholes = {"precision": shown, "recall": objects}
        return {name: np.percentile(right / own.clip(min=1), [2.5, 97.5]).tolist() for name, own in wholes.items()}

    @cached_property
    def confusion(self) -> np.ndarray:
        """Rows are the labels' classes, and columns the detections'. The last of each is the background.

        A wrong detection on a missed object is a confusion, once for each object. So a row adds up to its class's
        objects, and a column to its class's detections.
        """
        wrong, missed = self.judged.results.select(~self.judged.correct), self.is_missed.nonzero()[0]
        wrong = wrong.select(np.argsort(-wrong.scores, kind="stable"))
        ious, nearest = best_overlaps(wrong.images, wrong.boxes, self.truth.images[missed], self.truth.boxes[missed])
        confused = (ious >= 0.5).nonzero()[0]
        confused = confused[np.unique(nearest[confused], return_index=True)[1]]
        true, said = self.truth.labels[missed[nearest[confused]]], wrong.labels[confused]
        matrix = np.diag(np.append(self.right.sum(axis=0), 0))
        np.add.at(matrix, (true[true != said], said[true != said]), 1)
        matrix[:-1, -1] = self.objects.sum(axis=0) - matrix[:-1].sum(axis=1)
        matrix[-1, :-1] = self.shown.sum(axis=0) - matrix[:, :-1].sum(axis=0)
        return matrix

    @cached_property
    def mistakes(self) -> np.ndarray:
        """This is `[images, 2]`: each image's missed objects, and its wrong detections."""
        return np.stack([(own - self.right).sum(axis=1) for own in (self.objects, self.shown)], axis=1)

"""COCO's metrics, from pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rcnn.data.records import Record
from rcnn.evaluation.voc import Objects, Results

_SUMMARY = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")
_SUMMARY_RECALL = ("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large")


def xywh(boxes: np.ndarray) -> np.ndarray:
    boxes = boxes.astype(float)
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def _index(image_count: int, labels: Sequence[int], **columns: np.ndarray) -> COCO:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    dataset: Any = {
        "images": [{"id": image} for image in range(image_count)],
        "categories": [{"id": label} for label in labels],
        "annotations": [dict(zip(columns, row, strict=True), id=n) for n, row in enumerate(rows, start=1)],
    }
    index = COCO()
    index.dataset = dataset
    index.createIndex()
    return index


def coco_scores(
    results: Results, records: Sequence[Record], labels: Sequence[int]
) -> tuple[list[float], dict[str, float | None]]:
    """AP at 0.5:0.95 for each of `labels`, and the twelve summary figures. Difficult objects are crowds."""
    objects, found = Objects.of(records), xywh(results.boxes)
    with redirect_stdout(io.StringIO()):
        truth = _index(
            len(records),
            labels,
            image_id=objects.images,
            category_id=objects.labels,
            bbox=xywh(objects.boxes),
            area=np.concatenate([record.areas for record in records]),
            iscrowd=objects.ignored,
        )
        detections = _index(
            len(records),
            labels,
            image_id=results.images,
            category_id=results.labels,
            bbox=found,
            area=found[:, 2] * found[:, 3],
            score=results.scores,
        )
        evaluation = COCOeval(truth, detections, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    precision = np.asarray(evaluation.eval["precision"])[:, :, :, 0, -1]  # all sizes, 100 detections
    figures = zip(_SUMMARY + _SUMMARY_RECALL, evaluation.stats, strict=True)
    return precision.mean(axis=(0, 1)).tolist(), {name: float(value) if value >= 0 else None for name, value in figures}

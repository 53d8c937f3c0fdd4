"""AP per class and its mean, by any of the three metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rcnn.data.records import Record
from rcnn.errors import RcnnError
from rcnn.evaluation.coco import coco_scores
from rcnn.evaluation.voc import Curve, Objects, Results, curves, judge

METRICS = ("voc07", "voc12", "coco")


@dataclass(frozen=True)
class Scores:
    metric: str
    ap: dict[str, float]
    """Every class that has objects in the split is here. One that is never detected has an AP of 0."""
    curves: dict[str, Curve]
    """The curves are at IoU 0.5."""
    coco: dict[str, float | None]
    """These are COCO's twelve figures, whatever the metric. One is None if no object has its size."""

    @property
    def map(self) -> float | None:
        return float(np.mean(list(self.ap.values()))) if self.ap else None

    def as_json(self) -> dict[str, Any]:
        return {"metric": self.metric, "map": self.map, "ap": self.ap, "coco": self.coco}


def score(results: Results, records: Sequence[Record], classes: Sequence[str], metric: str = "voc07") -> Scores:
    if metric not in METRICS:
        raise RcnnError(f"there is no metric {metric!r}; choose from {', '.join(METRICS)}")
    objects = Objects.of(records)
    by_label = curves(judge(results, objects, len(classes)), objects, len(classes))
    ap, summary = coco_scores(results, records, len(classes))
    if metric != "coco":
        ap = {label: curve.average_precision(metric) for label, curve in by_label.items()}
    named_curves = {classes[label]: curve for label, curve in by_label.items()}
    return Scores(metric, {classes[label]: value for label, value in ap.items()}, named_curves, summary)


def bootstrap_map(results: Results, records: Sequence[Record], class_count: int, metric: str) -> list[float]:
    """Return VOC mAP on 200 resamplings of the images. Runs on one split share the resamplings, so they pair up."""
    objects = Objects.of(records)
    judged = judge(results, objects, class_count)
    bounds = judged.results.labels.searchsorted(np.arange(1, class_count))
    per_class = list(zip(np.split(judged.correct, bounds), np.split(judged.results.images, bounds), strict=True))
    rng, maps = np.random.default_rng(0), []
    for _ in range(200):
        copies = np.bincount(rng.integers(len(records), size=len(records)), minlength=len(records))
        counts = np.bincount(objects.labels, copies[objects.images] * ~objects.ignored, class_count)
        ap = [
            Curve.of(correct.repeat(copies[images]), count).average_precision(metric)
            for (correct, images), count in zip(per_class, counts, strict=True)
            if count
        ]
        maps.append(float(np.mean(ap or [0])))
    return maps

"""COCO's average precision and recall, equal to those of pycocotools but computed on whole arrays."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rcnn.data.records import Record
from rcnn.evaluation.voc import Curve, Objects, Results, overlap_of, pairs_in_turn

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREAS = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
USUAL_LIMIT = 100
DETECTIONS_PER_OBJECT = 3
_RECALL_LIMITS = (1, 10, 100)


def xywh(boxes: np.ndarray) -> np.ndarray:
    boxes = boxes.astype(float)
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def detection_limit(objects: Objects, class_count: int) -> int:
    """Return how many detections count for each image and class. It is COCO's 100, unless an image has more objects."""
    most = int(np.bincount(objects.images * class_count + objects.labels).max(initial=0))
    return DETECTIONS_PER_OBJECT * most if most > USUAL_LIMIT else USUAL_LIMIT


def _ranked(results: Results, class_count: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that count, by class and falling score, and each one's rank in its image and class."""
    rows = np.lexsort((results.images, -results.scores, results.labels))
    keys = (results.images * class_count + results.labels)[rows]
    order = keys.argsort(kind="stable")
    ranks = np.empty(len(keys), int)
    ranks[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return rows[ranks < limit], ranks[ranks < limit]


class Pairs(NamedTuple):
    """Each row is a detection and an object of its image and class that overlap enough to match at some IoU."""

    rows: np.ndarray
    partners: np.ndarray
    overlaps: np.ndarray

    @staticmethod
    def of(results: Results, objects: Objects, class_count: int) -> "Pairs":
        keys, object_keys = (table.images * class_count + table.labels for table in (results, objects))
        parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        for rows, partners in pairs_in_turn(keys, object_keys):
            overlaps = overlap_of(results.boxes[rows], objects.boxes[partners], cover=objects.ignored[partners])
            near = overlaps >= IOUS[0]
            parts.append((rows[near], partners[near], overlaps[near]))
        return Pairs(*map(np.concatenate, zip(*parts, strict=True)))

    def among(self, rows: np.ndarray, row_count: int) -> "Pairs":
        """Return the pairs of some of the detections, numbered by their places in `rows`."""
        places = np.full(row_count, -1)
        places[rows] = np.arange(len(rows))
        is_kept = places[self.rows] >= 0
        return Pairs(places[self.rows][is_kept], self.partners[is_kept], self.overlaps[is_kept])


def _match(pairs: Pairs, ranks: np.ndarray, wanted: np.ndarray, crowds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Say, as `[IoUs, detections]`, which detections take an object, and which take one that is `wanted`.

    In order of rank, each detection takes the free object that it overlaps most, and a wanted one before any other.
    A crowd is always free. Detections of one rank never compete for an object, so they all choose at once.
    """
    order = np.lexsort((pairs.partners, pairs.overlaps, wanted[pairs.partners], pairs.rows, ranks[pairs.rows]))
    matched, correct = np.zeros((2, len(IOUS), len(ranks)), bool)
    free = np.ones((len(IOUS), len(wanted)), bool)
    for turn in np.split(order, np.unique(ranks[pairs.rows[order]], return_index=True)[1])[1:]:
        rows, partners, overlaps = (column[turn] for column in pairs)
        is_open = free[:, partners] & (overlaps >= IOUS[:, None])
        # A detection's pairs are in rising order of preference, so it takes the last one that is open.
        firsts = np.unique(rows, return_index=True)[1]
        last_open = np.maximum.reduceat(np.where(is_open, np.arange(len(turn)), -1), firsts, axis=1)
        levels, chosen = (last_open >= 0).nonzero()[0], last_open[last_open >= 0]
        matched[levels, rows[chosen]] = True
        correct[levels, rows[chosen]] = wanted[partners[chosen]]
        free[levels, partners[chosen]] = crowds[partners[chosen]]
    return matched, correct


def _average_precision(correct: np.ndarray, object_count: int) -> float:
    """Return the mean precision at 101 recalls. Only the points of the curve at right detections can affect it."""
    places = correct.nonzero()[0] + 1
    found = np.arange(1, len(places) + 1)
    return float(Curve(found / places, found / object_count).precision_at(RECALLS).mean())


def _mean(values: Sequence[float] | Sequence[np.ndarray]) -> float | None:
    return float(np.mean(values)) if values else None


def coco_scores(
    results: Results, records: Sequence[Record], class_count: int
) -> tuple[dict[int, float], dict[str, float | None]]:
    """Return the AP at IoU 0.5 to 0.95 of each label that has objects, and COCO's twelve summary figures.

    Difficult objects are crowds. A figure is None if no object has its size.
    """
    objects = Objects.of(records)
    areas, object_areas = xywh(results.boxes)[:, 2:].prod(axis=1), np.concatenate([r.areas for r in records])
    return scores_of_pairs(results, objects, Pairs.of(results, objects, class_count), areas, object_areas, class_count)


def scores_of_pairs(
    results: Results, objects: Objects, pairs: Pairs, areas: np.ndarray, object_areas: np.ndarray, class_count: int
) -> tuple[dict[int, float], dict[str, float | None]]:
    """Do the work of `coco_scores` with overlaps and areas that are given, and may be those of masks."""
    rows, ranks = _ranked(results, class_count, detection_limit(objects, class_count))
    results, pairs, areas = results.select(rows), pairs.among(rows, len(areas)), areas[rows]
    bounds = results.labels.searchsorted(np.arange(class_count + 1))

    ap: dict[str, dict[int, np.ndarray]] = {size: {} for size in AREAS}  # by size and label, at each IoU
    recall: dict[str | int, list[float]] = defaultdict(list)  # by size, and by limit
    for size, (least, most) in AREAS.items():
        wanted = ~objects.ignored & (least <= object_areas) & (object_areas <= most)
        matched, correct = _match(pairs, ranks, wanted, objects.ignored)
        counted = correct | (~matched & (least <= areas) & (areas <= most))
        for label, count in zip(*np.unique(objects.labels[wanted], return_counts=True), strict=True):
            own = slice(bounds[label], bounds[label + 1])
            levels = zip(correct[:, own], counted[:, own], strict=True)
            ap[size][int(label)] = np.array([_average_precision(right[kept], count) for right, kept in levels])
            hit_ranks = ranks[own][correct[:, own].nonzero()[1]]
            recall[size].append(len(hit_ranks) / (count * len(IOUS)))
            if size == "all":
                for limit in _RECALL_LIMITS:
                    recall[limit].append(np.count_nonzero(hit_ranks < limit) / (count * len(IOUS)))

    overall, sizes = list(ap["all"].values()), ("small", "medium", "large")
    summary = {
        "ap": _mean(overall),
        "ap50": _mean([by_iou[0] for by_iou in overall]),
        "ap75": _mean([by_iou[5] for by_iou in overall]),
        **{f"ap_{size}": _mean(list(ap[size].values())) for size in sizes},
        **{f"ar{limit}": _mean(recall[limit]) for limit in _RECALL_LIMITS},
        **{f"ar_{size}": _mean(recall[size]) for size in sizes},
    }
    return {label: float(by_iou.mean()) for label, by_iou in ap["all"].items()}, summary

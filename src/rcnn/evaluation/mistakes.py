"""What kinds of mistakes a detector makes, after Hoiem et al. (2012)."""

from collections.abc import Sequence

import numpy as np

from rcnn.data.records import class_key
from rcnn.evaluation.voc import Judged, Objects, best_overlaps

FALSE_POSITIVES = ("localisation", "similar class", "other class", "background")
MISSES = ("never proposed", "scored too low", "badly placed")
NEAR = 0.1


def _tally(
    labels: np.ndarray, kinds: np.ndarray, classes: Sequence[str], names: Sequence[str]
) -> dict[str, dict[str, int]]:
    counts = np.zeros((len(classes), len(names)), int)
    np.add.at(counts, (labels, kinds), 1)
    return {name: dict(zip(names, row, strict=True)) for name, row in zip(classes, counts.tolist(), strict=True)}


def false_positives(
    judged: Judged, objects: Objects, classes: Sequence[str], similar: Sequence[Sequence[str]]
) -> dict[str, dict[str, int]]:
    """Count false positives by class and kind, among a class's N best detections, where N is its number of objects."""
    labels = judged.results.labels
    place_in_class = np.arange(len(labels)) - labels.searchsorted(labels)
    counts = np.bincount(objects.labels[~objects.ignored], minlength=len(classes))
    wrong = ~judged.correct & (place_in_class < counts[labels])
    images, labels, _, boxes = judged.results.select(wrong)

    families = {class_key(name): len(classes) + index for index, group in enumerate(similar) for name in group}
    family = np.array([families.get(class_key(name), label) for label, name in enumerate(classes)])
    spread = family.max() + 1
    keys, object_keys = images * spread + family[labels], objects.images * spread + family[objects.labels]
    overlaps = (
        judged.overlap[wrong],
        best_overlaps(keys, boxes, object_keys, objects.boxes)[0],
        best_overlaps(images, boxes, objects.images, objects.boxes)[0],
    )
    return _tally(labels, np.select([overlap >= NEAR for overlap in overlaps], [0, 1, 2], 3), classes, FALSE_POSITIVES)


def misses(
    judged: Judged,
    objects: Objects,
    classes: Sequence[str],
    thresholds: np.ndarray,
    proposal_overlaps: np.ndarray,
) -> dict[str, dict[str, int]]:
    """Count, by class and cause, the objects that no displayed detection finds.

    `proposal_overlaps` is the best IoU with a proposal of each object that counts. A proposed object is
    badly placed if a displayed, wrong detection of its class overlaps it; otherwise it scored too low.
    """
    shown = judged.results.scores >= thresholds[judged.results.labels]
    indices = (~objects.ignored).nonzero()[0]
    missed = ~np.isin(indices, judged.matched[shown & judged.correct])
    near_miss = np.isin(indices, judged.matched[shown & (judged.overlap >= NEAR)])
    kinds = np.select([proposal_overlaps < 0.5, near_miss], [0, 2], 1)
    return _tally(objects.labels[indices][missed], kinds[missed], classes, MISSES)

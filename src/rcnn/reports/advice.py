"""What to do next. Each piece of advice is given only where the run's own figures call for it."""

from collections.abc import Iterator, Mapping

import numpy as np

from rcnn.data.reader import some
from rcnn.data.records import Dataset
from rcnn.evaluation.counts import Counts
from rcnn.evaluation.mistakes import NEAR
from rcnn.evaluation.voc import best_overlaps
from rcnn.solvers.calibration import Thresholds

_ENOUGH_TO_JUDGE, _ENOUGH_TO_LEARN = 10, 30
_ENOUGH_CASES = 3
_SURE = 0.8
_NOTABLE_SHARE = 0.1

_CURES = {
    "never proposed": "no proposal was on them. A higher proposals.limit or image_size may reach them",
    "scored too low": "they scored below the threshold. Label more images like theirs, or set thresholds.aim=recall",
    "badly placed": "their boxes were badly placed. Check that the labels are drawn by one rule, and use refine=edges",
}


def _named(dataset: Dataset, is_named: np.ndarray) -> str:
    return some([name for name, named in zip(dataset.classes, is_named, strict=True) if named], 8)


def _on_labels(dataset: Dataset, counts: Counts) -> Iterator[str]:
    found, truth = counts.judged.results, counts.truth
    is_on_nothing = best_overlaps(found.images, found.boxes, truth.images, truth.boxes)[0] < NEAR
    if (unlabelled := (is_on_nothing & (found.scores >= _SURE)).sum()) >= _ENOUGH_CASES:
        yield (
            f"{unlabelled} sure detections are on nothing that is labelled. They may be objects that lack a label, "
            "which `rcnn review` finds."
        )
    confusions = counts.confusion[:-1, :-1] * (1 - np.eye(counts.class_count, dtype=int))
    true, said = np.unravel_index(confusions.argmax(), confusions.shape)
    objects = counts.objects[:, true].sum()
    if confusions.max() >= max(_ENOUGH_CASES, _NOTABLE_SHARE * objects):
        yield (
            f"{confusions.max()} of the {objects} objects of {dataset.classes[true]} were taken for "
            f"{dataset.classes[said]}. Check the two classes' labels with `rcnn review`, and label more of both."
        )
    if (is_rare := dataset.object_counts("train") < _ENOUGH_TO_LEARN).any():
        yield f"Label more of {_named(dataset, is_rare)}: each has fewer than {_ENOUGH_TO_LEARN} objects to learn from."


def _on_trust(dataset: Dataset, counts: Counts) -> Iterator[str]:
    if leaks := sum(leak["split"] == "test" for leak in dataset.leaks):
        yield f"{leaks} test images have a near copy in another split, which flatters the score. Keep copies together."
    cure = "Label more images." if dataset.is_cross_validated else "With data.folds=5, every image is scored."
    objects = counts.objects.sum(axis=0)
    if (is_few := objects < _ENOUGH_TO_JUDGE).any():
        yield f"Fewer than {_ENOUGH_TO_JUDGE} test objects are too few to judge {_named(dataset, is_few)}. {cure}"
    low, high = counts.intervals["recall"]
    if high - low > 2 * _NOTABLE_SHARE:
        yield f"The test images are too few to trust: the recall may be anything from {low:.0%} to {high:.0%}. {cure}"


def _on_thresholds(counts: Counts, thresholds: Thresholds) -> Iterator[str]:
    figures = counts.figures()
    if thresholds.aim in counts.intervals and counts.intervals[thresholds.aim][1] < thresholds.level:
        yield (
            f"The thresholds aim for a {thresholds.aim} of {thresholds.level:.0%}, but the test images give "
            f"{figures[thresholds.aim] or 0:.0%}. Label more images, or lower thresholds.level."
        )
    if thresholds.aim == "f1" and abs(bias := figures["count_bias"]) > _NOTABLE_SHARE:
        direction = "high" if bias > 0 else "low"
        yield f"The total count is {abs(bias):.0%} too {direction}. If you count objects, set thresholds.aim=counts."


def _on_misses(counts: Counts, misses: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    totals = {cause: sum(row[cause] for row in misses.values()) for cause in _CURES}
    cause, missed = max(totals, key=totals.__getitem__), sum(totals.values())
    if missed >= max(_ENOUGH_CASES, _NOTABLE_SHARE * counts.objects.sum()):
        yield f"Of the {missed} missed objects, {totals[cause]} were missed because {_CURES[cause]}."


def advise(
    dataset: Dataset, counts: Counts, misses: Mapping[str, Mapping[str, int]], thresholds: Thresholds
) -> list[str]:
    """Return advice on a run, from its test split. `misses` counts each class's missed objects by their cause."""
    return [
        *_on_labels(dataset, counts),
        *_on_misses(counts, misses),
        *_on_thresholds(counts, thresholds),
        *_on_trust(dataset, counts),
    ]

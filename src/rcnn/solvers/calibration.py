"""Turning scores into probabilities, and choosing the probability from which each class is displayed."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from rcnn.evaluation.voc import Curve, Judged
from rcnn.ranges import Overlap

_MIN_SLOPE = 0.05
_MIN_OBJECTS = 10
_SHARED_WEIGHT = 10  # makes the terms that all classes share 100 times cheaper than a class's own
_MAX_DETECTIONS_PER_OBJECT = 20


@dataclass(frozen=True)
class Thresholds:
    aim: Literal["f1", "recall", "precision", "counts"] = "f1"
    """A class's threshold gives the best F1, a stated `recall` or `precision`, or `counts` that are right in total."""
    level: Overlap = 0.9
    """This is the recall or the precision that the thresholds aim for."""

    def __str__(self) -> str:
        fixed = {"f1": "the best F1", "counts": "counts that are right in total"}
        return fixed.get(self.aim, f"a {self.aim} of {self.level:.0%}")


BEST_F1 = Thresholds()


def fit_sigmoids(judged: Judged, object_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit P(right) = sigmoid(slope · score + offset) for each class, with a positive slope. This is Platt scaling.

    Each class is a penalised departure from one shared curve, which classes with few detections fall
    back on. One made-up hit and one miss keep that curve defined with any data.
    """
    class_count, labels = len(object_counts), judged.results.labels
    # The deep tail of sure misses would bend the curve where people read it.
    place_in_class = np.arange(len(labels)) - labels.searchsorted(labels)
    kept = place_in_class < _MAX_DETECTIONS_PER_OBJECT * object_counts[labels].clip(min=1)
    scores = judged.results.scores[kept].astype(float)
    centre, spread = (scores.mean(), max(scores.std(), 1e-6)) if len(scores) > 1 else (0, 1)
    scores = np.append((scores - centre) / spread, [3, -3])[:, None]  # so that the penalty has no unit
    own = sparse.csr_array((np.ones(kept.sum()), (np.arange(kept.sum()), labels[kept])), (len(scores), class_count))
    terms = sparse.hstack([np.full_like(scores, _SHARED_WEIGHT), own])
    model = LogisticRegression(fit_intercept=False, max_iter=1000, tol=1e-8)
    model.fit(sparse.hstack([terms.multiply(scores), terms]), np.append(judged.correct[kept], [True, False]))
    slopes, offsets = (row[0] * _SHARED_WEIGHT + row[1:] for row in model.coef_.reshape(2, -1))
    slopes = slopes.clip(min=_MIN_SLOPE) / spread
    return slopes, offsets - slopes * centre


def _threshold(probabilities: np.ndarray, correct: np.ndarray, object_count: int, wanted: Thresholds) -> float:
    """Choose the last detection to show, and return a probability between its own and the next one's.

    Where a stated recall or precision cannot be reached, the threshold comes as near to it as it can.
    """
    order = np.argsort(-probabilities, kind="stable")
    curve = Curve.of(correct[order], object_count)
    precision, recall = curve.precision, curve.recall
    choices: dict[str, int | np.intp] = {
        "f1": np.argmax(precision * recall / (precision + recall).clip(min=1e-12)),
        "recall": np.argmax(recall >= min(wanted.level, recall.max())),
        "precision": np.argmax(np.where(precision >= min(wanted.level, precision.max()), recall, -1)),
        "counts": min(object_count, len(order)) - 1,
    }
    last = choices[wanted.aim]
    return float(np.append(probabilities[order], 0)[last : last + 2].mean())


def choose_thresholds(
    judged: Judged, probabilities: np.ndarray, object_counts: np.ndarray, wanted: Thresholds = BEST_F1
) -> np.ndarray:
    """Return each class's threshold. Classes with few objects take that of all classes."""
    enough = object_counts.sum() >= _MIN_OBJECTS and judged.correct.any()
    pooled = _threshold(probabilities, judged.correct, object_counts.sum(), wanted) if enough else 0.5
    thresholds = np.full(len(object_counts), pooled)
    for label in (object_counts >= _MIN_OBJECTS).nonzero()[0]:
        own = judged.results.labels == label
        if judged.correct[own].any():
            thresholds[label] = _threshold(probabilities[own], judged.correct[own], object_counts[label], wanted)
    return thresholds

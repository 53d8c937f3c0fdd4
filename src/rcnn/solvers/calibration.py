"""Turning scores into probabilities, and choosing the probability from which each class is displayed."""

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from rcnn.evaluation.voc import Curve, Judged

_MIN_SLOPE = 0.05
_MIN_OBJECTS = 10
_SHARED_WEIGHT = 10  # makes the terms that all classes share 100 times cheaper than a class's own
_MAX_DETECTIONS_PER_OBJECT = 20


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


def _best_threshold(probabilities: np.ndarray, correct: np.ndarray, object_count: int) -> float:
    order = np.argsort(-probabilities, kind="stable")
    curve = Curve.of(correct[order], object_count)
    best = np.argmax(curve.precision * curve.recall / (curve.precision + curve.recall).clip(min=1e-12))
    return float(np.append(probabilities[order], 0)[best : best + 2].mean())


def choose_thresholds(judged: Judged, probabilities: np.ndarray, object_counts: np.ndarray) -> np.ndarray:
    """Return the threshold with the best F1 for each class. Classes with few objects take that of all classes."""
    enough = object_counts.sum() >= _MIN_OBJECTS and judged.correct.any()
    pooled = _best_threshold(probabilities, judged.correct, object_counts.sum()) if enough else 0.5
    thresholds = np.full(len(object_counts), pooled)
    for label in (object_counts >= _MIN_OBJECTS).nonzero()[0]:
        members = judged.results.labels == label
        if judged.correct[members].any():
            thresholds[label] = _best_threshold(probabilities[members], judged.correct[members], object_counts[label])
    return thresholds

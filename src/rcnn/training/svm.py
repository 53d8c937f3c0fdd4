"""One linear SVM per class, with hard-negative mining.

On features scaled to a fixed mean norm, each class minimises

    ½‖w‖² + ½(b / bias_feature)² + C · (positive_weight · Σ₊ hinge + Σ₋ hinge)

over all of its negatives, while holding only a working set of them. A round scores images for all classes
at once, adds each class's hardest negatives, refits, and evicts the easy ones. Early rounds read few images.
The minimum over a working set is a lower bound on the true one, so a class is done when its objective over
all images is within `tolerance` of that.

Each rank scans its own images and fits its own classes. The result does not depend on the number of ranks.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC
from torch import Tensor

from rcnn.progress import track
from rcnn.training import ranks

_FIRST_IMAGES, _GROWTH = 4, 6
_ROWS_PER_IMAGE = 1 << 24


@dataclass
class SvmSettings:
    layer: str
    negative_iou: float
    c: float
    positive_weight: float
    bias_feature: float
    feature_norm: float
    hard_above: float
    evict_below: float
    additions: int
    tolerance: float
    max_passes: int


class TrainingImages(Protocol):
    def __len__(self) -> int: ...

    def positives(self, image: int) -> tuple[Tensor, Tensor, float]:
        """The objects' `[M, D]` features and labels, and the mean norm of the image's regions."""

    def candidates(self, image: int) -> tuple[Tensor, Tensor]:
        """All regions' `[N, D]` features, and `[N, C]`: for which classes each is a negative."""


class MiningRound(NamedTuple):
    images: int
    classes: int
    """How many were still being mined."""
    negatives: int
    """The size of all working sets."""
    objective: float
    """Summed over the classes, on their working sets."""


class _Negatives(NamedTuple):
    ids: np.ndarray
    scores: np.ndarray
    features: np.ndarray

    @staticmethod
    def hardest(parts: Sequence["_Negatives"], limit: int | None = None) -> "_Negatives":
        """The highest-scoring distinct members of all parts, in an order that the parts do not affect."""
        ids, scores, features = map(np.concatenate, zip(*parts, strict=True))
        distinct = np.unique(ids, return_index=True)[1]
        kept = distinct[np.argsort(-scores[distinct], kind="stable")[:limit]]
        return _Negatives(ids[kept], scores[kept], features[kept])

    @staticmethod
    def none(width: int) -> "_Negatives":
        return _Negatives(np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros((0, width), np.float16))


def solve(positives: np.ndarray, negatives: np.ndarray, settings: SvmSettings) -> tuple[np.ndarray, float]:
    """w and b for features that are scaled already."""
    svm = LinearSVC(
        C=settings.c,
        loss="hinge",
        dual=True,
        class_weight={1: settings.positive_weight, 0: 1},
        intercept_scaling=settings.bias_feature,
        tol=0.01,
        random_state=0,
    )
    labels = np.arange(len(positives) + len(negatives)) < len(positives)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        svm.fit(np.concatenate([positives, negatives], dtype=np.float64), labels.astype(int))
    return svm.coef_[0].astype(np.float32), float(svm.intercept_[0])


def objective(
    weight: np.ndarray, bias: float, positives: np.ndarray, negatives: np.ndarray, settings: SvmSettings
) -> float:
    missed = np.maximum(0, 1 - (positives @ weight + bias)).sum()
    false_alarms = np.maximum(0, 1 + (negatives @ weight + bias)).sum()
    penalty = (weight @ weight + (bias / settings.bias_feature) ** 2) / 2
    return float(penalty + settings.c * (settings.positive_weight * missed + false_alarms))


class _ClassFit:
    """One class's positives, working set and current solution, on the rank that owns it."""

    def __init__(self, positives: np.ndarray, scale: float, settings: SvmSettings) -> None:
        self.positives, self.scale, self.settings = positives * np.float32(scale), np.float32(scale), settings
        self.negatives = _Negatives.none(positives.shape[1])
        self.weight, self.bias = np.zeros(positives.shape[1], np.float32), 0.0
        self.bound = 0.0
        self.done = not len(positives)

    @property
    def capacity(self) -> int:
        """How many negatives to ask for. The support vectors grow with the positives, not the negatives."""
        return 0 if self.done else self.settings.additions + max(len(self.negatives.ids), len(self.positives))

    def update(self, found: Sequence[_Negatives], hinge: float, saw_all_images: bool) -> None:
        settings = self.settings
        if saw_all_images and self.bound:
            without_negatives = objective(self.weight, self.bias, self.positives, self.positives[:0], settings)
            self.done = without_negatives + settings.c * hinge <= self.bound * (1 + settings.tolerance)
        if self.done:
            return
        ids, _, features = _Negatives.hardest([self.negatives, _Negatives.hardest(found, self.capacity)])
        if not len(ids):
            self.done = saw_all_images
            return
        by_id = ids.argsort()  # rounding in the scores must not reorder the solver's input
        ids, features = ids[by_id], features[by_id]
        scaled = torch.from_numpy(features).float().mul_(float(self.scale)).numpy()
        self.weight, self.bias = solve(self.positives, scaled, settings)
        self.bound = objective(self.weight, self.bias, self.positives, scaled, settings)
        scores = scaled @ self.weight + np.float32(self.bias)
        kept = scores >= settings.evict_below
        self.negatives = _Negatives(ids[kept], scores[kept], features[kept])


def _scan(
    images: TrainingImages,
    chosen: Sequence[int],
    weight: Tensor,
    bias: Tensor,
    limits: list[int],
    floor: float,
) -> list[tuple[_Negatives, float]]:
    """Per class, up to `limits` negatives that score highest, and the hinge loss of all of them."""
    found = [[_Negatives.none(weight.shape[1])] for _ in limits]
    held, hinges = [0] * len(limits), torch.zeros(len(limits), dtype=torch.float64)
    floors = torch.tensor([floor if limit else torch.inf for limit in limits])
    for image in track(chosen, "Mining", show=ranks.is_first()):
        features, is_negative = images.candidates(image)
        scores = torch.addmm(bias, features, weight.T).masked_fill_(~is_negative, -torch.inf)
        hinges += (scores + 1).clamp_(min=0).sum(dim=0)
        hard = (scores >= floors).T.contiguous().numpy()
        for label in np.flatnonzero(hard.any(axis=1)):
            rows = hard[label].nonzero()[0]
            ids = image * _ROWS_PER_IMAGE + rows
            found[label].append(_Negatives(ids, scores.numpy()[rows, label], features[rows].half().numpy()))
            held[label] += len(rows)
            if held[label] > 1.5 * limits[label]:
                found[label], held[label] = [_Negatives.hardest(found[label], limits[label])], limits[label]
                floors[label] = float(found[label][0].scores[-1])
    hardest = [_Negatives.hardest(found.pop(0), limit) for limit in limits]
    return list(zip(hardest, hinges.tolist(), strict=True))


def _start_fits(images: TrainingImages, class_count: int, settings: SvmSettings) -> list[_ClassFit]:
    mine = track(ranks.share(range(len(images))), "Reading positives", show=ranks.is_first())
    features, labels, norms = zip(*ranks.reunite([images.positives(image) for image in mine]), strict=True)
    all_features, all_labels = torch.cat(features), torch.cat(labels)
    scale = settings.feature_norm / max(float(np.mean(norms)), 1e-12)
    owned = ranks.share(range(class_count))
    return [_ClassFit(all_features[all_labels == label].numpy(), scale, settings) for label in owned]


def fit_svms(
    images: TrainingImages, class_count: int, settings: SvmSettings, on_round: Callable[[MiningRound], None]
) -> tuple[Tensor, Tensor]:
    """`[C, D]` weights and `[C]` biases for unscaled features. A class with no positives gets zeros."""
    fits = _start_fits(images, class_count, settings)
    order = np.random.default_rng(0).permutation(len(images))
    image_count, passes = _FIRST_IMAGES, 0
    while True:
        states = ranks.reunite([(fit.weight * fit.scale, fit.bias, fit.capacity) for fit in fits])
        weights, biases, limits = map(list, zip(*states, strict=True))
        weight, bias = torch.from_numpy(np.stack(weights)), torch.tensor(biases, dtype=torch.float32)
        if not any(limits) or passes == settings.max_passes:
            return weight, bias

        saw_all_images = image_count >= len(images)
        chosen = [int(image) for image in order[:image_count] if image % ranks.count() == ranks.index()]
        scanned = ranks.send_to_owners(_scan(images, chosen, weight, bias, limits, settings.hard_above))
        for fit in track(fits, "Fitting SVMs", show=ranks.is_first()):
            found, hinges = zip(*scanned.pop(0), strict=True)
            if not fit.done:
                fit.update(found, sum(hinges), saw_all_images)

        sizes, bounds = zip(*ranks.reunite([(len(fit.negatives.ids), fit.bound) for fit in fits]), strict=True)
        on_round(MiningRound(min(image_count, len(images)), sum(map(bool, limits)), sum(sizes), sum(bounds)))
        image_count, passes = image_count * _GROWTH, passes + saw_all_images

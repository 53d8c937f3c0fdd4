"""One linear SVM per class, with hard-negative mining.

On features scaled to a fixed mean norm, each class minimises

    ½‖w‖² + ½(b / bias_feature)² + C · (positive_weight · Σ₊ hinge + Σ₋ hinge)

over all of its negatives, while holding only a working set of them. A round scores images for all classes
at once, adds each class's hardest negatives, refits, and evicts the easy ones. The first pass over the images
is cut into rounds of doubling length; later rounds are whole passes. A fit on a working set gives a lower bound
on the true minimum, so a class is done when its objective over all images is within `tolerance` of that.

Each rank scans its own images and fits its own classes. The result does not depend on the number of ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol

import numpy as np
import torch
from pydantic import FiniteFloat, PositiveInt
from torch import Tensor

from rcnn import ranks
from rcnn.model.packing import Packed, unpack
from rcnn.progress import map_in_threads, track
from rcnn.ranges import NonNegative, Overlap, Positive, one_of
from rcnn.solvers import hinge

_FIRST_IMAGES = 2
_NORM_IMAGES = 200
_ROWS_PER_IMAGE = 1 << 24
_SOLVER_SHARE = 0.2  # of the tolerance; the rest is left for negatives outside the working set
_FINEST_TOLERANCE = 1e-4


@dataclass(frozen=True)
class SvmSettings:
    layer: Literal["auto", "pool5", "fc6", "fc7"]
    """The SVMs read this layer. `auto` is fc7, or pool5 where fc7 has never been trained."""
    negative_iou: Overlap
    """A region that overlaps every object of a class by less than this is a negative for that class."""
    c: Positive
    """This is the weight of the hinge loss in the objective."""
    positive_weight: Positive
    """A positive counts this many times as much as a negative."""
    bias_feature: Positive
    """Every feature vector ends in this constant, whose weight gives the bias."""
    feature_norm: Positive
    """The features are scaled to this mean norm."""
    hard_above: FiniteFloat
    """A negative that scores above this is hard, and joins the working set that the solver sees."""
    evict_below: FiniteFloat
    """A negative that scores below this leaves the working set."""
    additions: PositiveInt
    """In a round of mining, a working set has room for at least this many new negatives."""
    tolerance: NonNegative
    """Mining ends when the objective is this close to that of a fit on all the negatives."""
    max_passes: PositiveInt
    """Mining also ends after this many passes over the images."""
    solver: Annotated[str, one_of(hinge.SOLVERS)]
    """`sklearn` is scikit-learn's `LinearSVC`. `warm` is the same method, but goes on from the last round's fit."""


class TrainingImages(Protocol):
    def __len__(self) -> int: ...

    def features(self, image: int) -> Packed:
        """Return the features of all of an image's regions, of which the first are its objects."""

    def labels(self, image: int) -> Tensor:
        """Return the labels of an image's objects."""

    def negatives(self, image: int) -> Tensor:
        """Return, as `[N, C]`, for which classes each region is a negative."""


class MiningRound(NamedTuple):
    """A round scanned some images for some classes, and left so many negatives and this objective in all of them."""

    images: int
    classes: int
    negatives: int
    objective: float


class _Rows(NamedTuple):
    """These are regions with their packed features. Positives have ids below 0."""

    ids: np.ndarray
    scores: np.ndarray
    codes: np.ndarray
    ranges: np.ndarray

    def select(self, rows: np.ndarray) -> "_Rows":
        return _Rows(*(column[rows] for column in self))

    @staticmethod
    def join(parts: Sequence["_Rows"]) -> "_Rows":
        return parts[0] if len(parts) == 1 else _Rows(*map(np.concatenate, zip(*parts, strict=True)))

    def hardest(self, limit: int) -> "_Rows":
        """Return the `limit` rows that score highest, in any order."""
        return self if len(self.ids) <= limit else self.select(np.lexsort([self.ids, -self.scores])[:limit])


class _ClassFit:
    """The rank that owns a class keeps its working set, which begins with the positives, and its solution."""

    def __init__(self, positives: _Rows, scale: float, settings: SvmSettings) -> None:
        self.rows, self.scale, self.settings = positives, np.float32(scale), settings
        self.positive_count = len(positives.ids)
        self.alphas, self.w = np.zeros(self.positive_count), np.zeros(positives.codes.shape[1] + 1, np.float32)
        self.bound = self.without_negatives = 0.0
        self.done = not self.positive_count

    @property
    def model(self) -> tuple[np.ndarray, float]:
        """The model is the weights and the bias for unscaled features."""
        return self.w[:-1] * self.scale, float(self.w[-1] * self.settings.bias_feature)

    @property
    def negative_ids(self) -> np.ndarray:
        return self.rows.ids[self.positive_count :]

    @property
    def capacity(self) -> int:
        """This many negatives are asked for. The support vectors grow with the positives, not the negatives."""
        return 0 if self.done else self.settings.additions + max(len(self.negative_ids), self.positive_count)

    def update(self, found: Sequence[_Rows], loss: float, saw_all_images: bool) -> None:
        """`loss` is the hinge loss of all negatives in the images that were scanned."""
        settings = self.settings
        if saw_all_images and not self.done:
            objective = self.without_negatives + settings.c * loss
            self.done = not self.bound > 0 or objective <= self.bound * (1 + settings.tolerance)
        if self.done or not found:
            return
        new = _Rows.join(found).hardest(self.capacity)
        unknown = np.flatnonzero(~np.isin(new.ids, self.rows.ids))
        # By id, so that neither the ranks nor rounding in the scores reorders the solver's input.
        self._refit(_Rows.join([self.rows, new.select(unknown[new.ids[unknown].argsort()])]))

    def _refit(self, rows: _Rows) -> None:
        settings, is_positive = self.settings, rows.ids < 0
        signs, costs = np.where(is_positive, 1, -1), np.where(is_positive, settings.positive_weight, 1.0) * settings.c
        problem = hinge.Problem(rows.codes, rows.ranges * self.scale, signs, costs, float(settings.bias_feature))
        alphas = np.pad(self.alphas, (0, len(rows.ids) - len(self.alphas)))
        tolerance = max(settings.tolerance * _SOLVER_SHARE, _FINEST_TOLERANCE)
        margins, self.bound = hinge.SOLVERS[settings.solver](problem, alphas, self.w, tolerance)
        missed = (costs * (1 - margins).clip(min=0))[is_positive].sum()
        self.without_negatives = float(np.square(self.w).sum() / 2 + missed)
        kept = is_positive | (alphas > 0) | (-margins >= settings.evict_below)
        self.rows, self.alphas = rows if kept.all() else rows.select(kept), alphas[kept]


def _readers() -> int:
    return min(torch.get_num_threads(), 4)


def _scan(
    images: TrainingImages, chosen: Sequence[int], weight: Tensor, bias: Tensor, limits: list[int], floor: float
) -> list[tuple[list[_Rows], float]]:
    """Return, for each class, negatives that include the `limits` hardest, and the hinge loss of all of them."""
    found: list[list[_Rows]] = [[] for _ in limits]
    held, losses = [0] * len(limits), torch.zeros(len(limits), dtype=torch.float64)
    floors, weight_sums = torch.tensor([floor if limit else torch.inf for limit in limits]), weight.sum(dim=1)
    read = track(map_in_threads(images.features, chosen, _readers()), "Mining", len(chosen), show=ranks.is_first())
    for image, (codes, ranges) in zip(chosen, read, strict=True):
        scores = (codes.float() @ weight.T) * ranges[:, 1:] + ranges[:, :1] * weight_sums + bias
        scores.masked_fill_(~images.negatives(image), -torch.inf)
        losses += (scores + 1).clamp_(min=0).sum(dim=0)
        hard = (scores >= floors).T.contiguous().numpy()
        ids, columns = image * _ROWS_PER_IMAGE + np.arange(len(codes)), (codes.numpy(), ranges.numpy())
        for label in np.flatnonzero(hard.any(axis=1)):
            found[label].append(_Rows(ids, scores.numpy()[:, label], *columns).select(hard[label].nonzero()[0]))
            held[label] += len(found[label][-1].ids)
            if held[label] > 2 * limits[label]:
                found[label], held[label] = [_Rows.join(found[label]).hardest(limits[label])], limits[label]
                floors[label] = float(found[label][0].scores.min())
    return list(zip(found, losses.tolist(), strict=True))


def start_of(images: TrainingImages, feature_norm: float) -> tuple[Packed, Tensor, float]:
    """Return all objects' features and labels, and the scale that gives a sample of the regions that mean norm."""

    def read(image: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        (codes, ranges), labels = images.features(image), images.labels(image)
        is_sampled = image % max(len(images) // _NORM_IMAGES, 1) == 0
        sample = slice(len(codes) if is_sampled else 0)
        norms = unpack(codes[sample], ranges[sample]).norm(dim=1)
        return codes[: len(labels)].clone(), ranges[: len(labels)].clone(), labels, norms

    mine = ranks.share(range(len(images)))
    parts = list(track(map_in_threads(read, mine, _readers()), "Reading positives", len(mine), show=ranks.is_first()))
    codes, ranges, labels, norms = map(torch.cat, zip(*ranks.reunite(parts), strict=True))
    return (codes, ranges), labels, feature_norm / max(float(norms.mean().nan_to_num()), 1e-12)


def _rounds(image_count: int, max_passes: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield each round's images, and whether it is a whole pass by models that have seen them all."""
    order = np.random.default_rng(0).permutation(image_count)
    for part in filter(len, np.split(order, _FIRST_IMAGES << np.arange(image_count.bit_length()))):
        yield part, False
    yield from [(order, True)] * (max_passes - 1)


def fit_svms(
    images: TrainingImages, class_count: int, settings: SvmSettings, on_round: Callable[[MiningRound], None]
) -> tuple[Tensor, Tensor]:
    """Return `[C, D]` weights and `[C]` biases for unscaled features. A class with no positives gets zeros."""
    (codes, ranges), labels, scale = start_of(images, settings.feature_norm)
    positives = _Rows(np.full(len(labels), -1), np.zeros(len(labels), np.float32), codes.numpy(), ranges.numpy())
    owned = ranks.share(range(class_count))
    fits = [_ClassFit(positives.select(labels.numpy() == label), scale, settings) for label in owned]

    def models() -> tuple[Tensor, Tensor]:
        weights, biases = zip(*ranks.reunite([fit.model for fit in fits]), strict=True)
        return torch.from_numpy(np.stack(weights)), torch.tensor(biases)

    for part, is_whole_pass in _rounds(len(images), settings.max_passes):
        limits = ranks.reunite([fit.capacity for fit in fits])
        if not any(limits):
            break
        chosen = [int(image) for image in part if image % ranks.count() == ranks.index()]
        scanned = ranks.send_to_owners(_scan(images, chosen, *models(), limits, settings.hard_above))
        _update(fits, scanned, is_whole_pass)
        sizes, bounds = zip(*ranks.reunite([(len(fit.negative_ids), fit.bound) for fit in fits]), strict=True)
        on_round(MiningRound(len(part), sum(map(bool, limits)), sum(sizes), sum(bounds)))
    return models()


def _update(fits: Sequence[_ClassFit], scanned: list[list[tuple[list[_Rows], float]]], is_whole_pass: bool) -> None:
    """`scanned` has, for each fit, what each rank found. It is emptied on the way, to free its memory."""

    def update(index: int) -> None:
        (found, losses), scanned[index] = zip(*scanned[index], strict=True), []
        fits[index].update([part for parts in found for part in parts], sum(losses), is_whole_pass)

    updates = map_in_threads(update, range(len(fits)), torch.get_num_threads())
    list(track(updates, "Fitting SVMs", len(fits), show=ranks.is_first()))

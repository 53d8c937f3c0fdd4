"""One box regressor per class: ridge regression from pool5 to (tx, ty, tw, th).

On features scaled to a fixed mean norm, each class minimises ‖Xw + b − t‖² + λ‖w‖². The intercept centres the
targets. Whitening them, as the released code does, changes nothing: all four share one λ, so the solution is
linear in the targets.

Features are read a block at a time. A class with few pairs is solved by scikit-learn, and one with many from running
sums, so memory depends on the width of pool5 and not on the number of pairs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from rcnn import ranks
from rcnn.boxes import encode
from rcnn.data.labels import regression_pairs, targets
from rcnn.data.records import Record
from rcnn.progress import track
from rcnn.ranges import Positive, ProperFraction
from rcnn.solvers.least_squares import Affine, least_squares_for

_BLOCK_ENTRIES = 2**23

Pool5 = Callable[[int, Tensor], Tensor]
"""Given an image's number and rows of its regions, this returns their features."""


@dataclass(frozen=True)
class RegressionSettings:
    enabled: bool
    """If false, the proposals are left where they are."""
    min_iou: ProperFraction
    """A region that overlaps an object by more is paired with it. With crops, under 0.4 needs new features."""
    ridge_lambda: Positive
    """This is the λ that the weights are penalised by."""
    feature_norm: Positive
    """The features are scaled to this mean norm."""
    max_pairs: PositiveInt | None
    """Each class is fitted on a seeded sample of this many pairs, which bounds time. Null uses all."""
    shared_lambda: Positive | None
    """With this λ, one regressor is first fitted to all classes, and each class then fits what it leaves."""
    one_scale: bool
    """If true, the mean norm is that of all proposals, as in the released code, and not that of each class's pairs."""


class Pairs(NamedTuple):
    """A pair is a region and the move that would take it to its object. Pairs are in the order of the images."""

    images: Tensor
    rows: Tensor
    labels: Tensor
    deltas: Tensor

    @staticmethod
    def of(records: Sequence[Record], regions: Callable[[Record], Tensor], min_iou: float) -> "Pairs":
        parts = []
        for image, record in enumerate(records):
            boxes, (objects, labels) = regions(record), targets(record)
            rows, matched = regression_pairs(record, boxes, min_iou)
            parts.append((torch.full_like(rows, image), rows, labels[matched], encode(boxes[rows], objects[matched])))
        return Pairs(*map(torch.cat, zip(*parts, strict=True)))

    def sample(self, members: Tensor, limit: int | None) -> "Pairs":
        """Return at most `limit` of the pairs that `members` marks."""
        chosen = np.sort(np.random.default_rng(0).permutation(members.numpy().nonzero()[0])[:limit])
        return self.select(chosen)

    def select(self, chosen: np.ndarray | slice) -> "Pairs":
        return Pairs(*(column[chosen] for column in self))


def _read_own_images(pairs: Pairs, pool5: Pool5, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and the features of the pairs whose images this rank has encoded."""
    mine = (pairs.images % ranks.count() == ranks.index()).nonzero().flatten()
    features = torch.empty(len(mine), width)
    for image in pairs.images[mine].unique().tolist():
        members = pairs.images[mine] == image
        features[members] = pool5(image, pairs.rows[mine][members]).cpu()
    return mine.numpy(), features.numpy()


def _blocks_for_owner(samples: Sequence[Pairs], pool5: Pool5, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Given a sample for each of the first ranks, yield the features and deltas of this rank's, a block at a time.

    Every rank must go through all its blocks, even if it has no sample, since it reads its images for the others.
    """
    size = max(_BLOCK_ENTRIES // width, 1)
    for start in range(0, max(len(pairs.rows) for pairs in samples), size):
        blocks = [pairs.select(slice(start, start + size)) for pairs in samples]
        received = ranks.send_to_owners([_read_own_images(block, pool5, width) for block in blocks])
        for block, parts in zip(ranks.share(blocks), received, strict=True):
            features = np.empty((len(block.rows), width), np.float32)
            for positions, part in parts:
                features[positions] = part
            if len(features):
                yield torch.from_numpy(features), block.deltas


def fit_regressors(
    pairs: Pairs,
    pool5: Pool5,
    width: int,
    class_count: int,
    settings: RegressionSettings,
    proposals_norm: Callable[[], float],
) -> tuple[Tensor, Tensor]:
    """Return `[C, 4, D]` weights, for the unscaled features, and `[C, 4]` biases."""
    common_norm = proposals_norm() if settings.one_scale else None

    def improve(base: Affine, samples: Sequence[Pairs], ridge_lambda: float) -> Affine:
        """Return `base` plus a fit to what it leaves of this rank's sample. With no pairs, that is `base`."""
        count = sum(len(sample.rows) for sample in ranks.share(samples))
        problem, norms = least_squares_for(count, width, outputs=4), 0.0
        for features, deltas in _blocks_for_owner(samples, pool5, width):
            norms += float(features.norm(dim=1).sum())
            problem.add(features, deltas - base(features))
        if not count:
            return base
        scale = settings.feature_norm / max(common_norm or norms / count, 1e-12)
        fit = problem.solve(ridge_lambda / scale**2)  # the same as scaling the features, and the weights back
        return Affine(base.weight + fit.weight, base.bias + fit.bias)

    base = Affine(torch.zeros(4, width), torch.zeros(4))
    if settings.shared_lambda is not None:
        everything = pairs.sample(pairs.labels >= 0, settings.max_pairs and 2 * settings.max_pairs)
        base = ranks.from_first(improve(base, [everything], settings.shared_lambda))

    fitted = []
    for first in track(range(0, class_count, ranks.count()), "Fitting regressors", show=ranks.is_first()):
        labels = range(first, class_count)[: ranks.count()]
        samples = [pairs.sample(pairs.labels == label, settings.max_pairs) for label in labels]
        regressor = improve(base, samples, settings.ridge_lambda)
        if ranks.share(samples):
            fitted.append(regressor)
    weights, biases = zip(*ranks.reunite(fitted), strict=True)
    return torch.stack(weights), torch.stack(biases)

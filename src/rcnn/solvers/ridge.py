"""One box regressor per class: ridge regression from pool5 to (tx, ty, tw, th).

On features scaled to a fixed mean norm, each class minimises ‖Xw + b − t‖² + λ‖w‖². The intercept centres the
targets. Whitening them, as the released code does, changes nothing: all four share one λ, so the solution is
linear in the targets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from sklearn.linear_model import Ridge
from torch import Tensor

from rcnn import ranks
from rcnn.boxes import encode
from rcnn.data.labels import regression_pairs, targets
from rcnn.data.records import Record
from rcnn.progress import track
from rcnn.ranges import Positive, ProperFraction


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
    """Each class is fitted on a seeded sample of this many pairs, which bounds memory. Null uses all."""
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
        return Pairs(*(column[chosen] for column in self))


def solve(
    features: Tensor, deltas: Tensor, ridge_lambda: float, scale_of: Callable[[Tensor], float]
) -> tuple[Tensor, Tensor]:
    """Return `[4, D]` weights for the unscaled features, and `[4]` biases. This overwrites `features`."""
    if not len(features):
        return torch.zeros(4, features.shape[1]), torch.zeros(4)
    scale = scale_of(features)
    ridge = Ridge(ridge_lambda, copy_X=False).fit(features.mul_(scale).numpy(), deltas.numpy())
    return torch.from_numpy(ridge.coef_ * scale).float(), torch.from_numpy(ridge.intercept_).float()


def _features_for_owner(samples: Sequence[Pairs], pool5: Callable[[int, Tensor], Tensor], width: int) -> Tensor:
    """Given a sample for each rank, return the features of this rank's. Each rank reads its own images."""
    read = []
    for pairs in samples:
        mine = (pairs.images % ranks.count() == ranks.index()).nonzero().flatten()
        features = torch.empty(len(mine), width)
        for image in pairs.images[mine].unique().tolist():
            members = pairs.images[mine] == image
            features[members] = pool5(image, pairs.rows[mine][members]).cpu()
        read.append((mine.numpy(), features.numpy()))
    received = ranks.send_to_owners(read)
    if not received:
        return torch.empty(0, width)
    positions, parts = zip(*received[0], strict=True)
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts)[np.concatenate(positions).argsort()])


def fit_regressors(
    pairs: Pairs,
    pool5: Callable[[int, Tensor], Tensor],
    width: int,
    class_count: int,
    settings: RegressionSettings,
    proposals_norm: Callable[[], float],
) -> tuple[Tensor, Tensor]:
    """Return `[C, 4, D]` weights and `[C, 4]` biases. `pool5(image, rows)` gives features."""
    common_norm = proposals_norm() if settings.one_scale else None

    def scale_of(features: Tensor) -> float:
        return settings.feature_norm / max(common_norm or float(features.norm(dim=1).mean()), 1e-12)

    base = torch.zeros(4, width), torch.zeros(4)
    if settings.shared_lambda is not None:
        everything = pairs.sample(pairs.labels >= 0, settings.max_pairs and 2 * settings.max_pairs)
        features = _features_for_owner([everything], pool5, width)
        base = ranks.from_first(solve(features, everything.deltas, settings.shared_lambda, scale_of))

    fitted = []
    for first in track(range(0, class_count, ranks.count()), "Fitting regressors", show=ranks.is_first()):
        labels = range(first, class_count)[: ranks.count()]
        samples = [pairs.sample(pairs.labels == label, settings.max_pairs) for label in labels]
        features = _features_for_owner(samples, pool5, width)
        for mine in ranks.share(samples):
            remaining = mine.deltas - features @ base[0].T - base[1]
            fitted.append(solve(features, remaining, settings.ridge_lambda, scale_of))
    weights, biases = zip(*ranks.reunite(fitted), strict=True)
    return torch.stack(weights) + base[0], torch.stack(biases) + base[1]

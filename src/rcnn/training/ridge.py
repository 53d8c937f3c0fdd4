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
from sklearn.linear_model import Ridge
from torch import Tensor

from rcnn.boxes import encode
from rcnn.data.records import Record
from rcnn.progress import track
from rcnn.training import ranks
from rcnn.training.labels import regression_pairs, targets


@dataclass
class RegressionSettings:
    enabled: bool
    min_iou: float
    ridge_lambda: float
    feature_norm: float
    max_pairs: int | None
    shared_lambda: float | None


class Pairs(NamedTuple):
    """Regions and the objects that they should move to, in the order of the images."""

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

    def sample(self, label: int | None, limit: int | None) -> "Pairs":
        """At most `limit` pairs of one class, or of any."""
        members = np.arange(len(self.labels)) if label is None else (self.labels == label).numpy().nonzero()[0]
        chosen = np.sort(np.random.default_rng(0).permutation(members)[:limit])
        return Pairs(*(column[chosen] for column in self))


def solve(features: Tensor, deltas: Tensor, ridge_lambda: float, feature_norm: float) -> tuple[Tensor, Tensor]:
    """`[4, D]` weights for the unscaled features, and `[4]` biases. Overwrites `features`."""
    if not len(features):
        return torch.zeros(4, features.shape[1]), torch.zeros(4)
    scale = feature_norm / max(float(features.norm(dim=1).mean()), 1e-12)
    ridge = Ridge(ridge_lambda, copy_X=False).fit(features.mul_(scale).numpy(), deltas.numpy())
    return torch.from_numpy(ridge.coef_ * scale).float(), torch.from_numpy(ridge.intercept_).float()


def _features_for_owner(samples: Sequence[Pairs], pool5: Callable[[int, Tensor], Tensor], width: int) -> Tensor:
    """Given a sample for each rank, all features of this rank's sample. Each rank reads its own images."""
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
) -> tuple[Tensor, Tensor]:
    """`[C, 4, D]` weights and `[C, 4]` biases. `pool5(image, rows)` gives features.

    With `shared_lambda`, one regressor is first fitted to all classes, and each class then fits what it leaves.
    """
    base = torch.zeros(4, width), torch.zeros(4)
    if settings.shared_lambda is not None:
        everything = pairs.sample(None, settings.max_pairs and 2 * settings.max_pairs)
        features = _features_for_owner([everything], pool5, width)
        base = ranks.from_first(solve(features, everything.deltas, settings.shared_lambda, settings.feature_norm))

    fitted = []
    for first in track(range(0, class_count, ranks.count()), "Fitting regressors", show=ranks.is_first()):
        samples = [pairs.sample(label, settings.max_pairs) for label in range(first, class_count)[: ranks.count()]]
        features = _features_for_owner(samples, pool5, width)
        for mine in ranks.share(samples):
            remaining = mine.deltas - features @ base[0].T - base[1]
            fitted.append(solve(features, remaining, settings.ridge_lambda, settings.feature_norm))
    weights, biases = zip(*ranks.reunite(fitted), strict=True)
    return torch.stack(weights) + base[0], torch.stack(biases) + base[1]

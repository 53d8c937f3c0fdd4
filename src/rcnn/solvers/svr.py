"""One linear support vector regressor (SVR) for each class, which predicts a segment's overlap with that class.

Each minimises ½‖w‖² + ½b² + C Σ max(0, |w·x + b − overlap| − ε). A segment that is predicted to within ε adds nothing,
and most overlap nothing and are. So scikit-learn is given only the others, which are found by mining.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from sklearn.svm import LinearSVR
from torch import Tensor

from rcnn.model.packing import Packed, unpack
from rcnn.ranges import Fraction, Positive

_CHUNK = 2048
_ADDITIONS = 500
_TOLERANCE = 0.005


@dataclass(frozen=True, kw_only=True)
class SvrSettings:
    c: Positive
    """This is the SVRs' C, the weight of their errors against that of their weights."""
    epsilon: Fraction
    """An overlap that is predicted to within this is no error."""
    feature_norm: Positive
    """Features are scaled so that their mean norm is this."""


def _rows(features: Sequence[Packed], rows: Tensor | slice) -> Tensor:
    return torch.cat([unpack(codes[rows], ranges[rows]) for codes, ranges in features], dim=1)


def _chunks(features: Sequence[Packed]) -> Iterator[Tensor]:
    return (_rows(features, slice(start, start + _CHUNK)) for start in range(0, len(features[0][0]), _CHUNK))


def fit_svrs(features: Sequence[Packed], overlaps: Tensor, settings: SvrSettings) -> tuple[Tensor, Tensor]:
    """Return `[C, D]` weights and `[C]` biases for `[N, C]` overlaps. The parts of `features` lie side by side."""
    scale = settings.feature_norm / torch.cat([chunk.norm(dim=1) for chunk in _chunks(features)]).mean().item()
    weight = torch.zeros(overlaps.shape[1], sum(codes.shape[1] for codes, _ in features))
    bias, is_held = torch.zeros(overlaps.shape[1]), torch.zeros_like(overlaps, dtype=torch.bool)
    svr = LinearSVR(C=settings.c, epsilon=settings.epsilon, tol=1e-3, max_iter=100_000, random_state=0)
    while True:
        predicted = torch.cat([chunk @ weight.T + bias for chunk in _chunks(features)])
        errors = ((predicted - overlaps).abs() - settings.epsilon).masked_fill(is_held, 0)
        unsettled = (errors > _TOLERANCE).any(dim=0).nonzero().flatten().tolist()
        if not unsettled:
            return weight, bias
        for label in unsettled:
            worst = errors[:, label].topk(min(_ADDITIONS, len(errors)))
            is_held[worst.indices[worst.values > 0], label] = True
            svr.fit((scale * _rows(features, is_held[:, label])).numpy(), overlaps[is_held[:, label], label].numpy())
            weight[label], bias[label] = scale * torch.from_numpy(svr.coef_), svr.intercept_[0].item()

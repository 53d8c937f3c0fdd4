"""The per-class linear models on top of the features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MARGIN_LOG_ODDS = 3
"""Before calibration, a score s stands for a confidence of sigmoid(3s): 0.95 on an SVM's margin."""
_SURE = 5  # logits above this (0.993) grow only logarithmically, or float32 would round them all to a tie at 1


class LinearModels(nn.Module):
    """Scorers, box regressors, and what turns a class's score into a probability.

    With `softmax`, the scorer has a last row for the background, and its log-odds are put on the SVMs' scale.
    """

    score_weight: Tensor
    score_bias: Tensor
    box_weight: Tensor
    box_bias: Tensor
    learned: Tensor
    """Which classes had training objects. The others are never detected."""
    slopes: Tensor
    offsets: Tensor
    thresholds: Tensor
    """The probability from which each class is displayed."""

    def __init__(self, class_count: int, layer: str, width: int, pool5_width: int, softmax: bool) -> None:
        super().__init__()
        self.layer, self.softmax = layer, softmax
        for name, value in {
            "score_weight": torch.zeros(class_count + softmax, width),
            "score_bias": torch.zeros(class_count + softmax),
            "box_weight": torch.zeros(class_count, 4, pool5_width),
            "box_bias": torch.zeros(class_count, 4),
            "learned": torch.ones(class_count, dtype=torch.bool),
            "slopes": torch.ones(class_count),
            "offsets": torch.zeros(class_count),
            "thresholds": torch.full((class_count,), 0.5),
        }.items():
            self.register_buffer(name, value)

    def scores(self, features: Tensor) -> Tensor:
        """`[N, C]`, before calibration."""
        scores = F.linear(features, self.score_weight, self.score_bias)
        if self.softmax:
            log_p = scores.double().log_softmax(dim=1)[:, :-1].clamp(max=-1e-15)
            scores = (log_p - (-log_p.expm1()).log()).float() / MARGIN_LOG_ODDS
        return scores.masked_fill(~self.learned, -torch.inf)

    def deltas(self, pool5: Tensor) -> Tensor:
        """`[N, C, 4]` regression outputs."""
        return (pool5 @ self.box_weight.flatten(0, 1).T).unflatten(1, (-1, 4)) + self.box_bias

    def probabilities(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Rises with the score, so the order within a class is kept."""
        slopes, offsets = self.slopes.to(scores.device)[labels], self.offsets.to(scores.device)[labels]
        logits = slopes * scores.double() + offsets
        excess = (logits - _SURE).clamp(min=0)
        return (logits - excess + excess.log1p()).sigmoid().float()

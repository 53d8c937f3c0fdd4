"""The stages of detection. Each takes regions, and returns them with something added or changed.

    Encode       boxes                         adds features and pool5
    Score        features                      adds class_scores [N, C] and class_boxes [N, C, 4]
    Fuse         class_scores, class_logits    mixes a learned proposer's confidence into class_scores
    Regress      pool5                         moves class_boxes
    Suppress     class_scores, class_boxes     gives boxes, scores and labels
    RefineEdges  boxes, scores                 moves boxes, and lowers the scores of unsure ones
    Calibrate    scores, labels                turns scores into probabilities

`Suppress` is in suppression.py, and `RefineEdges` in refinement.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcnn.boxes import clip, decode, has_area, size_of
from rcnn.model.encoder import Encoder
from rcnn.parts import Maps, Part
from rcnn.regions import Regions

MARGIN_LOG_ODDS = 3
"""Before calibration, a score s stands for a confidence of sigmoid(3s), which is 0.95 on an SVM's margin."""
_MAX_LOG_ODDS = 34.5
_LOG_LEAST_CONFIDENCE = math.log(0.003)
_SURE = 5  # logits above this (0.993) grow only logarithmically, or float32 would round them all to a tie at 1


def score_of(log_confidence: Tensor) -> Tensor:
    return (log_confidence - (-log_confidence.clamp(max=-1e-15).expm1()).log()) / MARGIN_LOG_ODDS


def weakened(scores: Tensor, log_factors: Tensor) -> Tensor:
    """Return the scores whose confidence is that of `scores` times some factors of at most 1."""
    return torch.where(log_factors < 0, score_of(F.logsigmoid(MARGIN_LOG_ODDS * scores) + log_factors), scores)


class Stage(Part):
    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        raise NotImplementedError


@dataclass(eq=False)
class Encode(Stage):
    kind = "encode"

    layer: str

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        features, pool5 = encoder.describe(maps, regions.boxes, self.layer)
        return regions.replace(features=features, pool5=pool5)


@dataclass(eq=False)
class Score(Stage):
    """This stage scores each region with one linear SVM for each class. A class that was not `learned` scores −∞."""

    kind = "svm"

    class_count: int
    width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = nn.Buffer(torch.zeros(self.output_count, self.width))
        self.bias = nn.Buffer(torch.zeros(self.output_count))
        self.learned = nn.Buffer(torch.ones(self.class_count, dtype=torch.bool))

    @property
    def output_count(self) -> int:
        return self.class_count

    def scores(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        return regions.replace(
            class_scores=self.scores(regions.features).masked_fill(~self.learned, -torch.inf),
            class_boxes=regions.boxes[:, None].expand(-1, self.class_count, 4),
        )


class SoftmaxScore(Score):
    """This stage scores with the fine-tuned network's own last layer, whose last output is the background."""

    kind = "softmax"

    @property
    def output_count(self) -> int:
        return self.class_count + 1

    def scores(self, features: Tensor) -> Tensor:
        """Return each class's log-odds, on the scale of the SVMs' scores."""
        log_p = super().scores(features).log_softmax(dim=1)
        # For the likeliest output, 1 − p may round to 0, so the other outputs are summed instead.
        is_best = torch.arange(self.output_count, device=log_p.device) == log_p.argmax(dim=1, keepdim=True)
        rest = log_p.masked_fill(is_best, -torch.inf)
        second = rest.max(dim=1, keepdim=True).values
        others = second + (rest - second).exp().sum(dim=1, keepdim=True).log()  # torch 2.11 cannot export logsumexp
        log_odds = log_p - torch.where(is_best, others, (-log_p.exp()).log1p())
        return log_odds[:, :-1].clamp(max=_MAX_LOG_ODDS) / MARGIN_LOG_ODDS


@dataclass(eq=False)
class Fuse(Stage):
    """This stage takes a weighted geometric mean of the classifier's confidence and a learned proposer's.

    Pairs of a region and a class that are all but impossible go no further. A caller's proposals are left alone.
    """

    kind = "fuse"

    proposer_share: float

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        if "class_logits" not in regions.fields:
            return regions
        ours, theirs = F.logsigmoid(MARGIN_LOG_ODDS * regions.class_scores), F.logsigmoid(regions.class_logits)
        fused = (1 - self.proposer_share) * ours + self.proposer_share * theirs
        return regions.replace(class_scores=torch.where(fused > _LOG_LEAST_CONFIDENCE, score_of(fused), -torch.inf))


@dataclass(eq=False)
class Regress(Stage):
    """This stage moves each region once for each class, by that class's linear regressor."""

    kind = "regress"

    class_count: int
    width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = nn.Buffer(torch.zeros(self.class_count, 4, self.width))
        self.bias = nn.Buffer(torch.zeros(self.class_count, 4))

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        deltas = (regions.pool5 @ self.weight.flatten(0, 1).T).unflatten(1, (self.class_count, 4)) + self.bias
        return regions.replace(class_boxes=clip(decode(regions.boxes[:, None], deltas), size_of(maps["image"])))


@dataclass(eq=False)
class TwoPasses(Stage):
    """This stage runs its inner stages on the proposals, and again on the best `count` of the boxes that they moved."""

    kind = "two_passes"

    count: int

    def of(self, stages: Sequence[Stage]) -> Self:
        self.parts.extend(stages)
        return self

    def one_pass(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        for stage in self.parts:
            regions = stage(regions, maps, encoder)
        return regions

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        first = self.one_pass(regions, maps, encoder)
        scores, labels = first.class_scores.max(dim=1)
        rows = scores.topk(torch.sym_min(self.count, scores.shape[0])).indices
        moved = first.class_boxes[rows, labels[rows]]
        moved = moved.where(has_area(moved)[:, None], first.boxes[rows])  # a box may have left the image
        return Regions.cat([first, self.one_pass(regions[rows].replace(boxes=moved), maps, encoder)])


@dataclass(eq=False)
class Calibrate(Stage):
    """This stage turns scores into probabilities by a rising curve for each class, which keeps the class's order."""

    kind = "calibrate"

    class_count: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.slopes = nn.Buffer(torch.ones(self.class_count))
        self.offsets = nn.Buffer(torch.zeros(self.class_count))

    def probabilities(self, scores: Tensor, labels: Tensor) -> Tensor:
        logits = self.slopes[labels] * scores + self.offsets[labels]
        excess = (logits - _SURE).clamp(min=0)
        return (logits - excess + excess.log1p()).sigmoid()

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        return regions.replace(scores=self.probabilities(regions.scores, regions.labels)).best_first()

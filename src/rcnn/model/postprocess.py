"""From every region's scores and refined boxes to a few detections."""

import math
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torchvision.ops import box_iou, nms

from rcnn.model.linear import MARGIN_LOG_ODDS

_FULL_SUPPORT = math.log(200)  # more votes than this add nothing, so a confidence is never raised


class Detections(TypedDict):
    """As in torchvision: `[N, 4]` xyxy boxes in the image's pixels, by falling score."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def as_arrays(detections: Detections) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return detections["labels"].numpy(), detections["scores"].numpy(), detections["boxes"].numpy()


def select(detections: Detections, rows: Tensor) -> Detections:
    return Detections(
        boxes=detections["boxes"][rows], scores=detections["scores"][rows], labels=detections["labels"][rows]
    )


@dataclass
class Postprocess:
    """The defaults are the released code's steps; conf/config.yaml explains each setting."""

    nms_iou: float = 0.3
    refine_first: bool = True
    vote_iou: float | None = None
    support: float = 0.0
    soft_nms: float | None = None
    second_pass: int = 0
    candidates: int | None = None
    max_detections: int = 2000

    def __call__(self, proposals: Tensor, refined: Tensor, scores: Tensor) -> Detections:
        """`refined` is `[N, C, 4]` and `scores` `[N, C]`. A box is dropped at IoU > `nms_iou` with a better one."""
        class_count = scores.shape[1]
        scores = scores.masked_fill((refined[..., 2:] <= refined[..., :2]).any(dim=2), -torch.inf).flatten()
        scores, pairs = scores.topk(min(self.candidates or len(scores), int(scores.isfinite().sum())))
        labels, by_class = (pairs % class_count).sort(stable=True)
        rows, scores = pairs[by_class] // class_count, scores[by_class]
        boxes = refined[rows, labels]
        compared = boxes if self.refine_first else proposals[rows]

        counts = labels.unique_consecutive(return_counts=True)[1].tolist() or [0]
        classes = map(self._suppress, *(column.split(counts) for column in (compared, boxes, scores, labels)))
        boxes, scores, labels = map(torch.cat, zip(*classes, strict=True))
        best = scores.argsort(descending=True, stable=True)[: self.max_detections]
        return Detections(boxes=boxes[best].cpu(), scores=scores[best].cpu(), labels=labels[best].cpu())

    def _suppress(self, compared: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """What is left of one class's boxes, scores and labels."""
        kept = nms(compared, scores, self.nms_iou)
        kept_boxes, kept_scores = boxes[kept], scores[kept]
        if self.vote_iou is not None:
            kept_boxes, log_votes = _vote(kept_boxes, boxes, scores, self.vote_iou)
            kept_scores = _weakened(kept_scores, self.support * (log_votes - _FULL_SUPPORT).clamp(max=0))
        if self.soft_nms is not None:
            with_better_boxes = box_iou(kept_boxes, kept_boxes).tril(-1)
            kept_scores = _weakened(kept_scores, -with_better_boxes.square().sum(dim=1) / self.soft_nms)
        return kept_boxes, kept_scores, labels[: len(kept)]


def _vote(kept: Tensor, voters: Tensor, scores: Tensor, iou: float) -> tuple[Tensor, Tensor]:
    """Each kept box as the mean of the voters at IoU ≥ `iou`, weighted by confidence; and the log of their sum."""
    votes = torch.where(box_iou(kept, voters) >= iou, logsigmoid(MARGIN_LOG_ODDS * scores), -torch.inf)
    return votes.softmax(dim=1) @ voters, votes.logsumexp(dim=1)


def _weakened(scores: Tensor, log_factors: Tensor) -> Tensor:
    """The scores whose confidence is that of `scores` times factors of at most 1."""
    log_p = logsigmoid(MARGIN_LOG_ODDS * scores) + log_factors
    return torch.where(log_factors < 0, (log_p - (-log_p.expm1()).log()) / MARGIN_LOG_ODDS, scores)

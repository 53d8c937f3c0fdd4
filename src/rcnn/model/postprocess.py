"""From every region's scores and refined boxes to a few detections."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

_VOTE_SHARPNESS = 3  # a region on the SVM's negative margin gets a twentieth of a positive's vote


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
    second_pass: int = 0
    candidates: int | None = None
    max_detections: int = 2000

    def __call__(self, proposals: Tensor, refined: Tensor, scores: Tensor) -> Detections:
        """`refined` is `[N, C, 4]` and `scores` `[N, C]`. A box is dropped at IoU > `nms_iou` with a better one."""
        class_count = scores.shape[1]
        scores = scores.masked_fill((refined[..., 2:] <= refined[..., :2]).any(dim=2), -torch.inf).flatten()
        scores, pairs = scores.topk(min(self.candidates or len(scores), int(scores.isfinite().sum())))
        rows, labels = pairs // class_count, pairs % class_count
        boxes = refined[rows, labels]
        compared = boxes if self.refine_first else proposals[rows]

        survives, final = torch.zeros_like(scores, dtype=torch.bool), boxes.clone()
        for label in labels.unique():
            members = (labels == label).nonzero().flatten()
            kept = members[nms(compared[members], scores[members], self.nms_iou)]
            survives[kept] = True
            if self.vote_iou is not None:
                final[kept] = _vote(boxes[kept], boxes[members], scores[members], self.vote_iou)
        best = survives.nonzero().flatten()[: self.max_detections]
        return Detections(boxes=final[best].cpu(), scores=scores[best].cpu(), labels=labels[best].cpu())


def _vote(kept: Tensor, voters: Tensor, scores: Tensor, iou: float) -> Tensor:
    """Each kept box as the mean of the voters at IoU ≥ `iou`, weighted by their confidence."""
    confidence = torch.nn.functional.logsigmoid(_VOTE_SHARPNESS * scores)
    return torch.where(box_iou(kept, voters) >= iou, confidence, -torch.inf).softmax(dim=1) @ voters

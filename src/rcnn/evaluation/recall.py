"""How well proposals cover the objects, which caps what R-CNN can find."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from rcnn.data.records import Record

BOX_COUNTS = (10, 30, 100, 300, 1000, 2000, 10_000)


@dataclass(frozen=True)
class Coverage:
    """A coverage has a row for each object that counts, in the order of the records."""

    labels: np.ndarray
    overlaps: np.ndarray
    """This is the object's best IoU with the first n proposals, for each n of BOX_COUNTS, and with all of them."""

    @staticmethod
    def of(records: Sequence[Record], proposals: Sequence[Tensor]) -> "Coverage":
        rows = []
        for record, boxes in zip(records, proposals, strict=True):
            overlaps = box_iou(torch.from_numpy(record.boxes[~record.ignored]), boxes)
            running_best = torch.nn.functional.pad(overlaps, (1, 0)).cummax(dim=1).values
            rows.append(running_best[:, [*(min(count, len(boxes)) for count in BOX_COUNTS), -1]].numpy())
        return Coverage(np.concatenate([record.labels[~record.ignored] for record in records]), np.concatenate(rows))

    def best(self, count: int | None = None) -> np.ndarray:
        return self.overlaps[:, BOX_COUNTS.index(count) if count else -1]

    def recall(self, count: int | None = None, label: int | None = None) -> float:
        """Return the share of objects that have a proposal at IoU ≥ 0.5."""
        best = self.best(count)
        return float(((best if label is None else best[self.labels == label]) >= 0.5).mean())

    def mabo(self, count: int | None = None) -> float:
        """Return each object's best IoU, averaged per class and then over classes."""
        return float(np.mean([self.best(count)[self.labels == label].mean() for label in np.unique(self.labels)]))

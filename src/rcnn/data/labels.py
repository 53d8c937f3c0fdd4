"""The three labelling rules. Each reads an image's objects, then its proposals, as one list of regions."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad
from torchvision.ops import box_iou

from rcnn.boxes import covered_fraction, match
from rcnn.data.records import Record

BACKGROUND, IGNORED = -1, -2


def training_regions(record: Record, proposals: Tensor) -> Tensor:
    """Return the objects that are learned from, followed by the proposals."""
    return torch.cat([targets(record)[0], proposals])


def targets(record: Record) -> tuple[Tensor, Tensor]:
    """Return the boxes and labels of the objects that are neither difficult nor crowds."""
    return torch.from_numpy(record.boxes[~record.ignored]), torch.from_numpy(record.labels[~record.ignored])


def _overlaps(record: Record, regions: Tensor) -> Tensor:
    """Return the `[N, objects]` IoUs. A region that lies inside a crowd overlaps it fully."""
    objects = torch.from_numpy(record.boxes)
    overlaps = box_iou(regions, objects)
    if record.crowd.any():
        overlaps[:, record.crowd] = covered_fraction(regions, objects[record.crowd])
    return overlaps


def finetune_labels(record: Record, regions: Tensor, iou: float) -> tuple[Tensor, Tensor]:
    """Return each region's label and best IoU. The label is its best match's at IoU ≥ `iou`, or else BACKGROUND.

    A region that would be background, but overlaps a difficult object or a crowd as much, is IGNORED.
    """
    objects, classes = targets(record)
    overlap, matched = match(regions, objects)
    labels = torch.full((len(regions),), BACKGROUND)
    labels[(_overlaps(record, regions)[:, record.ignored] >= iou).any(dim=1)] = IGNORED
    positive = overlap >= iou
    labels[positive] = classes[matched[positive]]
    return labels, overlap


def soft_targets(record: Record, regions: Tensor, class_count: int, iou: float, softness: float) -> Tensor:
    """Return `[N, C + 1]` probabilities, with the background last.

    The class of a region's best match has a share that rises from 0 to 1 between IoU `iou` ∓ `softness`.
    """
    objects, classes = targets(record)
    overlap, matched = match(regions, objects)
    nearest = pad(classes, (0, 1))[matched]  # any class will do where there is no match
    share = (0.5 + (overlap - iou) / (2 * softness)).clamp(0, 1).masked_fill(overlap == 0, 0)
    return torch.column_stack([one_hot(nearest, class_count) * share[:, None], 1 - share])


def svm_negatives(record: Record, regions: Tensor, class_count: int, negative_iou: float) -> Tensor:
    """Return, as `[N, C]`, whether a region has IoU < `negative_iou` with every object of that class."""
    near = _overlaps(record, regions) >= negative_iou
    hits = torch.zeros(len(regions), class_count).index_add_(1, torch.from_numpy(record.labels), near.float())
    return hits == 0


def regression_pairs(record: Record, regions: Tensor, min_iou: float) -> tuple[Tensor, Tensor]:
    """Return the rows of the regions with IoU > `min_iou`, and the index among `targets` of each one's best match."""
    overlap, matched = match(regions, targets(record)[0])
    rows = (overlap > min_iou).nonzero().flatten()
    return rows, matched[rows]

"""What each cell of the learned proposer should predict, and the loss for what it does predict."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from rcnn.boxes import centres_and_sizes
from rcnn.proposals.base import Example

_SPREAD = 0.15
_MIN_CLOSENESS = 0.1
_FINE_BELOW = 3.5


class Cells(NamedTuple):
    """This is what the N cells of both maps predict for B images, in working pixels.

    The `[B, N, classes]` logits are high where a cell is central in an object of that class and its box is good. The
    boxes are `[B, N, 4]` and the centres `[N, 2]`. The first fifth of the cells are the coarse map's.
    """

    logits: Tensor
    boxes: Tensor
    centres: Tensor


class Targets(NamedTuple):
    """Each cell has the box and label of its object, which mean nothing where its `closeness` is 0.

    Closeness is 1 at the cell nearest to an object's centre, and falls to 0 for the background. `box_weights` is
    closeness, scaled so that a large object's many cells do not drown a small one's. Cells in an ignored object are not
    `counted`.
    """

    boxes: Tensor
    labels: Tensor
    closeness: Tensor
    box_weights: Tensor
    counted: Tensor


def assign(example: Example, centres: Tensor) -> Targets:
    """Give each object the cells under a Gaussian about its centre, as in TTFNet (Liu et al., 2020).

    The Gaussian's deviations are 0.15 of the box's sides. An object of under 3.5 coarse cells goes to the fine map.
    """
    boxes, labels, ignored = example.objects.boxes, example.objects.labels, example.ignored.boxes[:, None]
    count, cell = len(centres), 2 * centres[0].mean()
    is_ignored = ((ignored[..., :2] <= centres) & (centres <= ignored[..., 2:])).all(dim=2).any(dim=0)
    if not len(boxes):
        nothing = centres.new_zeros(count)
        return Targets(centres.new_zeros(count, 4), nothing.long(), nothing, nothing, ~is_ignored)

    middles, sizes = centres_and_sizes(boxes)
    deviations = (sizes * _SPREAD).clamp(min=cell / 7)
    x, y = ((centres[:, axis] - middles[:, axis, None]) / deviations[:, axis, None] for axis in (0, 1))
    is_small = sizes.prod(dim=1, keepdim=True).sqrt() < _FINE_BELOW * cell
    is_fine = torch.arange(count, device=centres.device) >= count // 5
    energy = ((x.square() + y.square()) / 2).where(is_small == is_fine, torch.inf)
    closeness, owners = (energy.amin(dim=1, keepdim=True) - energy).exp().max(dim=0)
    closeness = closeness.where(closeness > _MIN_CLOSENESS, 0)
    totals = closeness.new_zeros(len(boxes)).index_add(0, owners, closeness)
    box_weights = closeness / totals[owners].clamp(min=_MIN_CLOSENESS).sqrt()
    return Targets(boxes[owners], labels[owners], closeness, box_weights, (closeness > 0) | ~is_ignored)


def proposal_loss(cells: Cells, targets: Targets) -> Tensor:
    """Add the quality focal loss (Li et al., 2020) against closeness × GIoU, and the weighted GIoU loss of the boxes.

    The targets are those of the B images, stacked.
    """
    positives = targets.closeness.nonzero(as_tuple=True)
    box_losses = generalized_box_iou_loss(cells.boxes[positives], targets.boxes[positives])
    wanted = torch.zeros_like(cells.logits)
    wanted[*positives, targets.labels[positives]] = targets.closeness[positives] * (1 - box_losses.detach()).clamp(
        min=0
    )
    focus = (cells.logits.sigmoid() - wanted).square() * targets.counted[..., None]
    score_loss = (F.binary_cross_entropy_with_logits(cells.logits, wanted, reduction="none") * focus).sum()
    box_loss = (box_losses * targets.box_weights[positives]).sum()
    return 2 * score_loss / targets.closeness.sum().clamp(min=1) + 2 * box_loss / targets.box_weights.sum().clamp(min=1)

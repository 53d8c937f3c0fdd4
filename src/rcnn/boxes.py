"""Box geometry. Boxes are float `[N, 4]` tensors of x1, y1, x2, y2: 0-based, with width x2 − x1."""

import math

import torch
from torch import Tensor
from torchvision.ops import box_iou

Size = tuple[int, int]
"""An image's width and height."""

MAX_LOG_GROWTH = math.log(100)


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def from_centres(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def clip(boxes: Tensor, size: Size) -> Tensor:
    return boxes.clamp(min=0).minimum(boxes.new_tensor(size * 2))


def mirror(boxes: Tensor, width: int) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([width - x2, y1, width - x1, y2], dim=-1)


def encode(proposals: Tensor, objects: Tensor) -> Tensor:
    """The regression targets (tx, ty, tw, th). `decode(p, encode(p, g))` is `g`."""
    centres, sizes = centres_and_sizes(proposals)
    object_centres, object_sizes = centres_and_sizes(objects)
    return torch.cat([(object_centres - centres) / sizes, (object_sizes / sizes).log()], dim=-1)


def decode(proposals: Tensor, deltas: Tensor) -> Tensor:
    """Apply regression targets. A side grows at most 100-fold, so that it stays finite."""
    centres, sizes = centres_and_sizes(proposals)
    growth = deltas[..., 2:].clamp(max=MAX_LOG_GROWTH).exp()
    return from_centres(centres + deltas[..., :2] * sizes, sizes * growth)


def match(boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's highest IoU with any object, and that object's index; the first wins a tie.

    With no objects, every IoU is 0 and every index is −1.
    """
    if not len(objects):
        return boxes.new_zeros(len(boxes)), boxes.new_full((len(boxes),), -1, dtype=torch.long)
    best = box_iou(boxes, objects).max(dim=1)
    return best.values, best.indices


def covered_fraction(boxes: Tensor, regions: Tensor) -> Tensor:
    """`[N, M]`: the part of each box's area that lies inside each region."""
    top_left = boxes[:, None, :2].maximum(regions[:, :2])
    bottom_right = boxes[:, None, 2:].minimum(regions[:, 2:])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1, keepdim=True)
    return (bottom_right - top_left).clamp(min=0).prod(dim=2) / areas

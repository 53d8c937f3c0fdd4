"""Box geometry. Boxes are float `[N, 4]` tensors of x1, y1, x2, y2: 0-based, with width x2 − x1."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, box_convert, box_iou, clip_boxes_to_image, nms

Size = tuple[int, int]
"""A size is a width and a height."""

MAX_LOG_GROWTH = math.log(100)


def size_of(image: Tensor) -> Size:
    """Return the size of an `[H, W, C]` image or map."""
    return image.shape[1], image.shape[0]


def exact(numbers: float | Iterable[float]) -> Tensor:
    """Return sizes or scales in float64 on the CPU, so that they are rounded the same way on every device."""
    return torch.tensor(numbers, dtype=torch.float64)


def with_whole_image(boxes: Tensor, size: Size) -> Tensor:
    """Return the boxes, and then one of the whole image, which spares a network an empty batch."""
    return torch.cat([boxes, torch.tensor([[0, 0, *size]], dtype=boxes.dtype, device=boxes.device)])


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    centres, sizes = box_convert(boxes, "xyxy", "cxcywh").split(2, dim=-1)
    return centres, sizes


def from_centres(centres: Tensor, sizes: Tensor) -> Tensor:
    return box_convert(torch.cat([centres, sizes], dim=-1), "cxcywh", "xyxy")


def clip(boxes: Tensor, size: Size) -> Tensor:
    return clip_boxes_to_image(boxes, size[::-1])


def rescale(boxes: Tensor, old: Size, new: Size) -> Tensor:
    """Return where the boxes of an image of the `old` size are once it has the `new` size."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    across, down = new[0] / old[0], new[1] / old[1]
    return torch.stack([x1 * across, y1 * down, x2 * across, y2 * down], dim=-1)


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)


def mirror(boxes: Tensor, width: int) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([width - x2, y1, width - x1, y2], dim=-1)


def jitter(boxes: Tensor, spreads: tuple[float, float], limit: float, rng: torch.Generator | None = None) -> Tensor:
    """Move each side at random, by at most `limit`. Each box draws its own standard deviation from `spreads`.

    Both are shares of the box's width or height.
    """
    spread = torch.empty_like(boxes[..., :1]).uniform_(*spreads, generator=rng)
    shifts = (spread * torch.empty_like(boxes).normal_(generator=rng)).clamp(-limit, limit)
    return boxes + shifts * (boxes[..., 2:] - boxes[..., :2]).tile(2)


def encode(proposals: Tensor, objects: Tensor) -> Tensor:
    """Return the regression targets (tx, ty, tw, th). `decode(p, encode(p, g))` is `g`."""
    centres, sizes = centres_and_sizes(proposals)
    object_centres, object_sizes = centres_and_sizes(objects)
    return torch.cat([(object_centres - centres) / sizes, (object_sizes / sizes).log()], dim=-1)


def decode(proposals: Tensor, deltas: Tensor) -> Tensor:
    """Apply regression targets. A side grows at most 100-fold, so that it stays finite."""
    centres, sizes = centres_and_sizes(proposals)
    growth = deltas[..., 2:].clamp(max=MAX_LOG_GROWTH).exp()
    return from_centres(centres + deltas[..., :2] * sizes, sizes * growth)


def match(boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
    """Return each box's highest IoU with any object, and that object's index. The first object wins a tie.

    With no objects, every IoU is 0 and every index is −1.
    """
    if not len(objects):
        return boxes.new_zeros(len(boxes)), boxes.new_full((len(boxes),), -1, dtype=torch.long)
    best = box_iou(boxes, objects).max(dim=1)
    return best.values, best.indices


def shared_area(first: Tensor, second: Tensor) -> Tensor:
    """Return the area that each box of `first` shares with its partner in `second`. The two broadcast."""
    sides = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    return sides.clamp(min=0).prod(dim=-1)


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the `[N]` IoUs of N boxes with their N partners."""
    shared = shared_area(first, second)
    return shared / (box_area(first) + box_area(second) - shared)


def covered_fraction(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return, as `[N, M]`, the part of each box's area that lies inside each region."""
    return shared_area(boxes[:, None], regions) / box_area(boxes)[:, None]


def nms_by_class(boxes: Tensor, scores: Tensor, labels: Tensor, max_iou: float) -> Tensor:
    """Return, best first, the rows of the boxes that no better, kept box of their class overlaps by over `max_iou`."""
    if not torch.compiler.is_exporting():
        return batched_nms(boxes, scores, labels, max_iou)
    # A graph cannot loop over the classes, so it moves each class's boxes to a place of their own.
    spacing = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    return nms(boxes + (labels * spacing)[:, None], scores, max_iou)

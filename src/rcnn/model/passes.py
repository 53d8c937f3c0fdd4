"""Covering an image with passes of the network, and joining what they find.

An object that is smaller than the tiles' overlap is whole in some tile, so a tile's detections that its edge cuts can
be dropped. Larger objects are found on further levels of tiles, each at half the scale of the one before.

All of this is arithmetic on tensors, with no loop over the tiles, so that an exported graph does the same.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rcnn.boxes import covered_fraction, nms_by_class, shared_area
from rcnn.regions import Regions

_LEVELS = 16
_EDGE = 3  # working pixels: a box that comes this near to a seam is cut by it
_SAME_OBJECT_IOU = 0.5


class Pass(NamedTuple):
    """The network sees the xyxy `window` of the image with its longer side at `working_side` pixels.

    Objects with no side as long as `min_side`, in the image's pixels, are left to a finer level.
    """

    window: tuple[int, int, int, int]
    working_side: int
    min_side: float = 0

    def cut(self, image: Tensor) -> Tensor:
        x1, y1, x2, y2 = self.window
        return image[y1:y2, x1:x2]

    def as_row(self) -> Tensor:
        """Return the six numbers of this pass. A *plan* has such a row for each pass."""
        return torch.tensor([*self.window, self.working_side, self.min_side], dtype=torch.float64)

    @staticmethod
    def of(row: Tensor) -> "Pass":
        x1, y1, x2, y2, working_side = row[:5].long().tolist()
        return Pass((x1, y1, x2, y2), working_side, row[5].item())


class TileSizes(NamedTuple):
    """These are in working pixels. An image up to `largest` takes one pass, and a larger one takes tiles of `tile`."""

    largest: float
    tile: float
    overlap: float
    longest_object: float


def plan_passes(size: Tensor, scale: Tensor, sizes: TileSizes) -> Tensor:
    """Return the `[P, 6]` plan for an image whose width and height are `size`. The finest level comes first.

    Each side gets the fewest equal spans that will do. For example, tiles of 48 that overlap by 6 cover a side of 100
    with the spans 0–38, 31–69 and 62–100.
    """
    largest, tile, overlap, longest_object = torch.tensor(sizes, dtype=torch.float64)
    scales = scale / torch.tensor([2**level for level in range(_LEVELS)], dtype=torch.float64)
    tiles, overlaps = (tile / scales)[:, None], (overlap / scales)[:, None]
    is_tiled = size.max() * scales > largest
    needs_coarser = is_tiled & (overlaps[:, 0] < longest_object / scale)
    is_used = torch.cat([torch.tensor([True]), needs_coarser[:-1]])
    min_sides = torch.cat([scales.new_zeros(1), 0.75 * overlaps[:-1, 0]])

    # These are [levels, 2]: across and down.
    counts = ((size - overlaps) / (tiles - overlaps)).ceil().clamp(min=1).where(is_tiled[:, None], 1)
    spans = ((size + (counts - 1) * overlaps) / counts).ceil().minimum(size)
    strides = (size - spans) / (counts - 1).clamp(min=1)
    working_sides = (spans.amax(dim=1) * scales).round().clamp(min=1)

    # Number the tiles of all levels, row by row, and find each number's level, column and row.
    columns, rows = counts.long().unbind(1)
    totals = (columns * rows).where(is_used, 0)
    ends = totals.cumsum(0)
    numbers = torch.arange(ends[-1].item())
    levels = (numbers[:, None] >= ends).sum(dim=1)
    numbers = numbers - (ends - totals)[levels]
    places = torch.stack([numbers % columns[levels], numbers // columns[levels]], dim=1)
    starts = (places * strides[levels]).round()
    return torch.cat([starts, starts + spans[levels], working_sides[levels, None], min_sides[levels, None]], dim=1)


def proposals_in(row: Tensor, proposals: Regions) -> Regions:
    """Return the proposals that are inside a pass's window, in its pixels."""
    window = row[:4].float().to(proposals.boxes.device)
    inside = proposals[covered_fraction(proposals.boxes, window[None])[:, 0] > 0.999]
    return inside.replace(boxes=inside.boxes - window[:2].tile(2))


def whole_objects(row: Tensor, regions: Regions, size: Tensor) -> Regions:
    """Return, in the image's pixels, the regions of a pass that no seam cuts and that no finer level finds."""
    row, size = row.float().to(regions.boxes.device), size.float().to(regions.boxes.device)
    window, working_side, min_side = row[:4], row[4], row[5]
    boxes = regions.boxes + window[:2].tile(2)
    is_seam = window != torch.cat([torch.zeros_like(size), size])
    margin = _EDGE * (window[2:] - window[:2]).max() / working_side
    is_cut = (((boxes - window).abs() < margin) & is_seam).any(dim=1)
    return regions.replace(boxes=boxes)[~is_cut & ((boxes[:, 2:] - boxes[:, :2]).amax(dim=1) >= min_side)]


def join(earlier: Regions, row: Tensor, regions: Regions, size: Tensor) -> Regions:
    """Add a pass's regions to those of the earlier passes, so that an object that several saw is there once."""
    is_near = shared_area(earlier.boxes, row[:4].float().to(earlier.boxes.device)) > 0
    both = Regions.cat([earlier[is_near], whole_objects(row, regions, size)])
    return Regions.cat([earlier[~is_near], both[nms_by_class(both.boxes, both.scores, both.labels, _SAME_OBJECT_IOU)]])

"""Detecting in an image that is too large for one pass of the network.

The *scale* is the number of working pixels for each pixel of the image. Where an image at its scale is larger than one
pass can take, it is covered by tiles that overlap. An object that is smaller than the overlap is whole in some tile, so
a tile's detections that its edge cuts can be dropped. Larger objects are found on further levels of tiles, each at half
the scale of the one before.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor
from torchvision.ops import batched_nms, box_area

from rcnn.boxes import Size, shared_area
from rcnn.errors import RcnnError
from rcnn.regions import Regions

Tiles = Literal["auto", "off"] | Annotated[int, Field(ge=32)]

LARGEST_PASS = 704
"""A pass takes this many working pixels a side, unless `image_size` is more. Attention is slow on larger ones."""
TILE = 560
_UNUSUALLY_LARGE = 1.5
_EDGE = 3  # working pixels: a box that comes this near to a seam is cut by it
_SAME_OBJECT_IOU = 0.5
_PROBES = 4
_MOSAIC_SHARE = 0.125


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


Detect = Callable[[Pass], Regions]
"""This runs one pass, and answers in the pixels of its window."""


def spans(length: int, tile: float, overlap: float) -> list[tuple[int, int]]:
    """Cover a length with the fewest equal spans of at most `tile` that share `overlap` with their neighbours.

    For example, `spans(100, 48, 6)` is `[(0, 38), (31, 69), (62, 100)]`.
    """
    count = max(math.ceil((length - overlap) / (tile - overlap)), 1)
    span = min(math.ceil((length + (count - 1) * overlap) / count), length)
    return [(start, start + span) for start in np.linspace(0, length - span, count).round().astype(int).tolist()]


@dataclass(frozen=True)
class ObjectSizes:
    """This is what the training objects look like at the working scale. A size is the root of an object's area."""

    log_means: tuple[float, ...]
    log_deviations: tuple[float, ...]
    common_side: float
    """Nine in ten objects have no longer side than this."""
    longest_side: float
    per_image: float


@dataclass(frozen=True)
class Tiling:
    """A tiling chooses an image's scale and its passes. It is made from the training images, and stored."""

    tiles: Tiles
    image_size: int
    """An image of the usual scene is scaled so that its longer side has this length, within the limits on the scale."""
    largest_pass: int = 4096
    min_scale: float = 0
    max_scale: float = 1000
    typical_side: float | None = None
    """This is the longer side of a typical training image. Detectors of formats 1 and 2 know no more than the above."""
    large_side: float | None = None
    objects: ObjectSizes | None = None

    def scale(self, size: Size) -> float:
        if isinstance(self.tiles, int):
            return self.typical_scale
        return min(max(self.image_size / max(size), self.min_scale), self.max_scale)

    @property
    def typical_scale(self) -> float:
        return self.image_size / (self.typical_side or int(self.tiles))

    @property
    def _most_on_request(self) -> int:
        """Not even a user's choice of tiles makes a pass larger than this, which could take hours."""
        return 2 * self.largest_pass

    def passes(self, size: Size) -> list[Pass]:
        """Plan the passes of an image that shows the usual scene."""
        if self.tiles == "off":
            return [Pass((0, 0, *size), min(self.image_size, self._most_on_request))]
        return self._passes_at(size, self.scale(size))

    def _passes_at(self, size: Size, scale: float) -> list[Pass]:
        if isinstance(self.tiles, int):
            tile = largest = min(self.tiles * scale, self._most_on_request)
        elif self.image_size <= self.largest_pass:
            tile = largest = self.image_size + 1  # which gives the proposer what it was trained on
        else:
            tile, largest = TILE, self.largest_pass
        overlap = min(max(self.objects.common_side if self.objects else tile / 4, tile / 16), tile / 3)
        longest_object = (self.objects.longest_side if self.objects else math.inf) / scale

        passes, min_side = [], 0.0
        while max(size) * scale > largest:
            columns, rows = (spans(length, tile / scale, overlap / scale) for length in size)
            for (y1, y2), (x1, x2) in product(rows, columns):
                passes.append(Pass((x1, y1, x2, y2), max(round(max(x2 - x1, y2 - y1) * scale), 1), min_side))
            if overlap / scale >= longest_object:
                return passes
            min_side, scale = 0.75 * overlap / scale, scale / 2
        return [*passes, Pass((0, 0, *size), max(round(max(size) * scale), 1), min_side)]

    def with_tiles(self, tiles: Tiles | str | None) -> "Tiling":
        """Return this tiling with a user's choice of tiles, if they have made one."""
        if tiles == "auto" and self.objects is None:
            raise RcnnError(
                "this detector does not know its objects' sizes, which tiles=auto needs; give a tile's side"
            )
        try:
            return self if tiles is None else replace(self, tiles=TypeAdapter(Tiles).validate_python(tiles))
        except ValidationError:
            raise RcnnError(f"tiles must be auto, off, or a side of 32 pixels or more; got {tiles}") from None

    def takes_one_pass(self, size: Size) -> bool:
        return len(self.passes(size)) == 1 and not self._may_be_a_mosaic(size)

    def detect(self, size: Size, detect: Detect) -> Regions:
        """Run the passes of an image of this size, and join their detections."""
        usual = self.passes(size)
        found = list(map(detect, usual))
        if self._may_be_a_mosaic(size):
            mosaic = self._passes_at(size, self.typical_scale)
            if not self._is_plainly_a_photo(size, usual, found) and self._shows_objects(size, mosaic, detect):
                usual, found = mosaic, list(map(detect, mosaic))
        return found[0] if len(usual) == 1 else merge(usual, found, size)

    def _may_be_a_mosaic(self, size: Size) -> bool:
        if self.tiles != "auto" or self.large_side is None:
            return False
        is_shrunk = self.scale(size) * _UNUSUALLY_LARGE < self.typical_scale
        return is_shrunk and max(size) > _UNUSUALLY_LARGE * self.large_side

    def _is_plainly_a_photo(self, size: Size, passes: list[Pass], found: list[Regions]) -> bool:
        """Objects of the usual sizes prove a photo only if a mosaic's would be far smaller than any of those."""
        assert self.objects is not None
        if math.log(self.typical_scale / self.scale(size)) < 3 * max(self.objects.log_deviations):
            return False
        sizes = (self._sizes(one, regions) for one, regions in zip(passes, found, strict=True))
        weights, surprises = map(torch.cat, zip(*sizes, strict=True))
        return bool(weights.sum() > 0.3 * self.objects.per_image and weights @ surprises > -0.5 * weights.sum())

    def _shows_objects(self, size: Size, passes: list[Pass], detect: Detect) -> bool:
        """Count the sure, whole objects of a usual size in a few tiles. The tiles of a photo show only parts."""
        assert self.objects is not None
        tiles, counts = [one for one in passes if not one.min_side], []
        for index in np.unique(np.linspace(0, len(tiles) - 1, _PROBES + 2)[1:-1].astype(int)):
            one = tiles[index]
            weights, surprises = self._sizes(one, _whole_objects(one, detect(one), size))
            counts.append(float(weights @ (-surprises.square() / 2).exp()))
        usual_count = self.objects.per_image * min(tiles[0].working_side / self.image_size, 1) ** 2
        return sum(counts) / len(counts) > _MOSAIC_SHARE * usual_count

    def _sizes(self, one: Pass, found: Regions) -> tuple[Tensor, Tensor]:
        """Return each detection's weight, and how many deviations its log size is above its class's mean."""
        assert self.objects is not None
        x1, y1, x2, y2 = one.window
        sizes = box_area(found.boxes).sqrt() * one.working_side / max(x2 - x1, y2 - y1)
        means, deviations = found.boxes.new_tensor([self.objects.log_means, self.objects.log_deviations])[
            :, found.labels
        ]
        return found.scores.square(), (sizes.clamp(min=1).log() - means) / deviations


def merge(passes: Sequence[Pass], found: Sequence[Regions], size: Size) -> Regions:
    """Join the passes' detections, so that an object that several of them saw is there once."""
    merged = found[0][:0]
    for one, regions in zip(passes, found, strict=True):
        regions = _whole_objects(one, regions, size)
        is_near = shared_area(merged.boxes, merged.boxes.new_tensor(one.window)) > 0
        both = Regions.cat([merged[is_near], regions])
        merged = Regions.cat(
            [merged[~is_near], both[batched_nms(both.boxes, both.scores, both.labels, _SAME_OBJECT_IOU)]]
        )
    return merged.best_first()


def _whole_objects(one: Pass, regions: Regions, size: Size) -> Regions:
    """Return, in the image's pixels, the regions of a pass that no seam cuts and that no finer level finds."""
    regions = regions.shift(*one.window[:2])
    window, boxes = regions.boxes.new_tensor(one.window), regions.boxes
    is_seam = window != window.new_tensor([0, 0, *size])
    margin = _EDGE * (window[2:] - window[:2]).max() / one.working_side
    is_cut = (((boxes - window).abs() < margin) & is_seam).any(dim=1)
    return regions[~is_cut & ((boxes[:, 2:] - boxes[:, :2]).amax(dim=1) >= one.min_side)]

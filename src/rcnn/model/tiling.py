"""Detecting in an image that is too large for one pass of the network.

The *scale* is the number of working pixels for each pixel of the image. Where an image at its scale is larger than one
pass can take, it is covered by tiles that overlap. This file chooses the scale, and passes.py places the tiles.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor
from torchvision.ops import box_area

from rcnn.boxes import Size, exact
from rcnn.errors import RcnnError
from rcnn.model.passes import Pass, TileSizes, join, plan_passes, whole_objects
from rcnn.regions import Regions

Tiles = Literal["auto", "off"] | Annotated[int, Field(ge=32)]

LARGEST_PASS = 704
"""A pass takes this many working pixels a side, unless `image_size` is more. Attention is slow on larger ones."""
TILE = 560
_UNUSUALLY_LARGE = 1.5
_PROBES = 4
_MOSAIC_SHARE = 0.125


Detect = Callable[[Pass], Regions]
"""This runs one pass, and answers in the pixels of its window."""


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
        return self._scale(exact(size)).item()

    def _scale(self, size: Tensor) -> Tensor:
        if isinstance(self.tiles, int):
            return exact(self.typical_scale)
        return (exact(self.image_size) / size.max()).clamp(exact(self.min_scale), exact(self.max_scale))

    @property
    def typical_scale(self) -> float:
        return self.image_size / (self.typical_side or int(self.tiles))

    @property
    def _most_on_request(self) -> int:
        """Not even a user's choice of tiles makes a pass larger than this, which could take hours."""
        return 2 * self.largest_pass

    @property
    def has_tiles(self) -> bool:
        """This is false if every image of the usual scene takes one pass, however many pixels it has."""
        is_scale_fixed = self.min_scale > 0 or isinstance(self.tiles, int)
        return self.tiles != "off" and (is_scale_fixed or self.image_size > self.largest_pass)

    def plan(self, size: Tensor) -> Tensor:
        """Return a row for each pass of an image that shows the usual scene. `size` is float64."""
        if self.tiles == "off":
            return torch.cat([exact([0, 0]), size, exact([min(self.image_size, self._most_on_request), 0])])[None]
        return plan_passes(size, self._scale(size), self._tile_sizes)

    def passes(self, size: Size) -> list[Pass]:
        return list(map(Pass.of, self.plan(exact(size))))

    @property
    def _tile_sizes(self) -> TileSizes:
        if isinstance(self.tiles, int):
            tile = largest = min(self.tiles * self.typical_scale, self._most_on_request)
        elif self.image_size <= self.largest_pass:
            tile = largest = self.image_size + 1  # which gives the proposer what it was trained on
        else:
            tile, largest = TILE, self.largest_pass
        overlap = min(max(self.objects.common_side if self.objects else tile / 4, tile / 16), tile / 3)
        return TileSizes(largest, tile, overlap, self.objects.longest_side if self.objects else math.inf)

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

    def detect(self, size: Size, detect: Detect, keep: Callable[[Regions], Regions] = lambda found: found) -> Regions:
        """Run the passes of an image of this size, and join those of their detections that `keep` returns."""
        passes = self.passes(size)
        found: Iterable[Regions] = map(detect, passes)
        if self._may_be_a_mosaic(size):
            found = list(found)
            mosaic = list(map(Pass.of, plan_passes(exact(size), exact(self.typical_scale), self._tile_sizes)))
            if not self._is_plainly_a_photo(size, passes, found) and self._shows_objects(size, mosaic, detect):
                passes, found = mosaic, map(detect, mosaic)
        return _merge(passes, map(keep, found), size)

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
            weights, surprises = self._sizes(one, whole_objects(one.as_row(), detect(one), exact(size)))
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


def _merge(passes: list[Pass], found: Iterator[Regions], size: Size) -> Regions:
    first = next(found)
    if len(passes) == 1:
        return first
    merged = first[:0]
    for one, regions in zip(passes, chain([first], found), strict=True):
        merged = join(merged, one.as_row(), regions, exact(size))
    return merged.best_first()

"""Segments from selective search: the regions of its hierarchies themselves, and not only their boxes."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from rcnn.boxes import rescale, size_of
from rcnn.data.images import resize
from rcnn.parts import Maps
from rcnn.patches import Patch
from rcnn.proposals.ranking import rank
from rcnn.proposals.selective import MODES, Hierarchy, SelectiveSearch
from rcnn.regions import Regions

SEGMENT_SIDE = 64
_COMPARED_STEP = 4  # segments are compared on every fourth pixel


def grid_of(patch: Patch) -> Tensor:
    """Return the share of each of `[64, 64]` parts of a patch's box that the mask covers, in 8 bits as it is cached."""
    pixels = np.ascontiguousarray(patch.pixels, np.uint8) * 255
    return torch.from_numpy(cv2.resize(pixels, (SEGMENT_SIDE, SEGMENT_SIDE), interpolation=cv2.INTER_AREA)) / 255


def as_segments(patches: list[Patch]) -> Regions:
    boxes = torch.tensor([patch.box for patch in patches], dtype=torch.float32).view(-1, 4)
    masks = torch.stack(list(map(grid_of, patches))) if patches else torch.zeros(0, SEGMENT_SIDE, SEGMENT_SIDE)
    return Regions(boxes, masks=masks)


class _Ranges(NamedTuple):
    """The first regions are renumbered, so that each later one is the pixels with `starts ≤ number < ends`."""

    numbers: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @staticmethod
    def of(hierarchy: Hierarchy) -> "_Ranges":
        first_count, merges = len(hierarchy.merges) + 1, hierarchy.merges.tolist()
        lengths, starts = [1] * first_count, [0] * len(hierarchy.boxes)
        for left, right in merges:
            lengths.append(lengths[left] + lengths[right])
        for region, (left, right) in reversed(list(enumerate(merges, start=first_count))):
            starts[left], starts[right] = starts[region], starts[region] + lengths[left]
        return _Ranges(np.array(starts)[hierarchy.labels], np.array(starts), np.add(starts, lengths))

    def pixels(self, region: int, step: int = 1) -> np.ndarray:
        numbers = self.numbers[::step, ::step]
        return (self.starts[region] <= numbers) & (numbers < self.ends[region])


@dataclass(eq=False, kw_only=True)
class SegmentSearch(SelectiveSearch):
    """This proposer gives `masks` with its boxes. Its `duplicate_iou` is that of masks, and it has no `margin`."""

    kind = "segments"

    def forward(self, image: Tensor, maps: Maps) -> Regions:
        working = self.working_size(size_of(image))
        segments = as_segments(self._patches(resize(image.cpu().numpy(), working)))
        return segments.replace(boxes=rescale(segments.boxes, working, size_of(image))).to(image.device)

    def _patches(self, image: np.ndarray) -> list[Patch]:
        hierarchies = [own for space in MODES[self.mode].colour_spaces for own in self.hierarchies(image, space)]
        ranges = list(map(_Ranges.of, hierarchies))
        names = [[(number, region) for region in range(len(own.boxes))] for number, own in enumerate(hierarchies)]
        patches: list[Patch] = []
        samples = np.zeros((0, image[::_COMPARED_STEP, ::_COMPARED_STEP, 0].size), bool)
        for number, region in rank(list(map(np.array, names))):
            if len(patches) == self.limit:
                break
            x1, y1, x2, y2 = hierarchies[number].boxes[region]
            sample = ranges[number].pixels(region, _COMPARED_STEP).ravel()
            is_repeat = (samples & sample).sum(axis=1) >= self.duplicate_iou * (samples | sample).sum(axis=1)
            if min(x2 - x1, y2 - y1) >= self.min_size and not is_repeat.any():
                samples = np.vstack([samples, sample])
                patches.append(Patch(0, 0, ranges[number].pixels(region)).trimmed())
        return patches

"""Batches for the mask head: boxes that are a little off, as detections are, with the true mask in each."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from rcnn.boxes import clip, jitter
from rcnn.cache.sources import Sources
from rcnn.data.records import Record
from rcnn.data.views import mask_in_box
from rcnn.finetune.parts import ExampleDataModule, PartTraining
from rcnn.model.mask_head import MASK_SIDE
from rcnn.proposals.base import Example
from rcnn.regions import Regions

_JITTER, _LARGEST_SHIFT = (0.01, 0.1), 0.3


def learned_masks(record: Record) -> list[int]:
    """Return the rows of the objects that have masks, and are neither difficult nor crowds."""
    return [row for row, mask in enumerate(record.masks) if mask and not record.ignored[row]]


def jittered_objects(record: Record, count: int, rng: np.random.Generator) -> Regions:
    """Draw objects, and move their sides. Each has its `masks` in the moved box, and `weights` that are 0 on void."""
    rows = np.resize(rng.permutation(learned_masks(record)), count)
    generator = torch.Generator().manual_seed(int(rng.integers(2**32)))
    moved = jitter(torch.from_numpy(record.boxes[rows]), _JITTER, _LARGEST_SHIFT, generator)
    boxes = clip(moved, record.size).numpy()

    patches = {row: mask.patch() for row in set(rows) if (mask := record.masks[row])}
    masks = np.stack([mask_in_box(record, patches[row], box, MASK_SIDE) for row, box in zip(rows, boxes, strict=True)])
    weights = np.ones_like(masks)
    if record.void:
        void = record.void.patch()
        weights -= np.stack([mask_in_box(record, void, box, MASK_SIDE) for box in boxes])
    return Regions(torch.from_numpy(boxes), masks=torch.from_numpy(masks), weights=torch.from_numpy(weights))


class MaskDataModule(ExampleDataModule):
    def __init__(
        self,
        splits: Mapping[str, Sequence[Record]],
        sources: Sources,
        settings: PartTraining,
        seed: int,
        weight: Callable[[Record], int],
        boxes_per_image: int,
    ) -> None:
        super().__init__(splits, sources, settings, seed, weight)
        self.boxes_per_image = boxes_per_image

    def example(self, record: Record, position: int) -> Example:
        objects = jittered_objects(record, self.boxes_per_image, np.random.default_rng([self.seed, position]))
        return Example(self.sources.maps(record), objects, ignored=objects[:0])

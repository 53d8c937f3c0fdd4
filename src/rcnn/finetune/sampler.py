"""Which regions make up each fine-tuning batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from rcnn.data.labels import BACKGROUND, finetune_labels, training_regions
from rcnn.data.records import Record
from rcnn.ranges import Fraction, Overlap, ProperFraction

HARD_IOU = 0.1


@dataclass(frozen=True)
class BatchRecipe:
    iou: Overlap
    """A proposal that overlaps an object this much is a positive, and the others are negatives."""
    soft_labels: ProperFraction | None
    """The object's share of a region's target rises from 0 to 1 between IoU `iou` ∓ this. Null gives hard labels."""
    positives: PositiveInt
    """A batch has this many positives, over all ranks."""
    negatives: PositiveInt
    """A batch has this many negatives, over all ranks."""
    hard_fraction: Fraction
    """This share of the negatives is drawn from those that overlap an object at IoU 0.1 or more."""
    images_per_batch: PositiveInt | None
    """A batch comes from this many images. Null draws from all; use 2 to 4 when a shared trunk is trained."""
    mirror: bool
    """If true, half of the images are mirrored. For a frozen shared map, the sampled grid is mirrored instead."""


class Draw(NamedTuple):
    """A draw has a row for each region of a batch, with the positives first."""

    images: np.ndarray
    rows: np.ndarray
    """These index the `training_regions` of their images."""
    labels: np.ndarray
    mirrored: np.ndarray

    def select(self, members: np.ndarray) -> "Draw":
        return Draw(*(column[members] for column in self))


class _Pool:
    """A pool holds the regions of one kind in every image."""

    def __init__(self, rows: Sequence[np.ndarray]) -> None:
        self.counts = np.array([len(part) for part in rows])
        self.starts, self.rows = self.counts.cumsum() - self.counts, np.concatenate(rows).astype(np.int32)

    def draw(self, rng: np.random.Generator, images: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw images and rows uniformly over the regions of `images`, or of all images if those have none."""
        images = images if self.counts[images].any() else np.arange(len(self.counts))
        ends = self.counts[images].cumsum()
        picks = rng.choice(ends[-1], count, replace=count > ends[-1])
        owners = ends.searchsorted(picks, side="right")
        chosen = images[owners]
        return chosen, self.rows[self.starts[chosen] + picks - ends[owners] + self.counts[chosen]]


class RegionSampler:
    """Batch n depends on (seed, n) alone, so it is the same after a resume and on any number of ranks."""

    def __init__(
        self, records: Sequence[Record], proposals: dict[Record, Tensor], recipe: BatchRecipe, seed: int
    ) -> None:
        self.recipe, self.seed = recipe, seed
        self.labels, hard = [], []
        for record in records:
            labels, overlaps = finetune_labels(record, training_regions(record, proposals[record]), recipe.iou)
            self.labels.append(labels.short().numpy())
            hard.append(((labels == BACKGROUND) & (overlaps >= HARD_IOU)).numpy().nonzero()[0])
        self.positives = _Pool([(labels >= 0).nonzero()[0] for labels in self.labels])
        self.negatives = _Pool([(labels == BACKGROUND).nonzero()[0] for labels in self.labels])
        self.hard_negatives = _Pool(hard) if any(map(len, hard)) else self.negatives

    @property
    def can_draw(self) -> bool:
        return bool(self.positives.counts.any() and self.negatives.counts.any())

    def __getitem__(self, step: int) -> Draw:
        recipe, rng = self.recipe, np.random.default_rng([self.seed, step])
        candidates = np.arange(len(self.labels))
        if recipe.images_per_batch:
            candidates = rng.choice(candidates, min(recipe.images_per_batch, len(candidates)), replace=False)
        hard = round(recipe.negatives * recipe.hard_fraction)
        parts = (
            self.positives.draw(rng, candidates, recipe.positives),
            self.hard_negatives.draw(rng, candidates, hard),
            self.negatives.draw(rng, candidates, recipe.negatives - hard),
        )
        images, rows = map(np.concatenate, zip(*parts, strict=True))
        labels = np.array([self.labels[image][row] for image, row in zip(images, rows, strict=True)], np.int64)
        mirrored = (rng.random(len(self.labels)) < 0.5) & recipe.mirror
        return Draw(images, rows, labels, mirrored[images])

    def share(self, step: int, rank: int, rank_count: int) -> Draw:
        """Return one rank's part of a batch. Batches from few images are split by image, so none is done twice."""
        draw = self[step]
        mine = np.arange(len(draw.rows))[rank::rank_count]
        if self.recipe.images_per_batch:
            mine = np.array_split(draw.images.argsort(kind="stable"), rank_count)[rank]
        return draw.select(mine)

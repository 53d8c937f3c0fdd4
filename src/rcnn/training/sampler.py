"""Which regions make up each fine-tuning batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rcnn.data.records import Record
from rcnn.training.labels import BACKGROUND, finetune_labels, training_regions

HARD_IOU = 0.1


@dataclass
class BatchRecipe:
    iou: float
    soft_labels: float | None
    positives: int
    negatives: int
    hard_fraction: float
    images_per_batch: int | None
    mirror: bool


class Draw(NamedTuple):
    """A row for each region of a batch: positives first."""

    images: np.ndarray
    rows: np.ndarray
    """Into the image's `training_regions`."""
    labels: np.ndarray
    mirrored: np.ndarray

    def select(self, members: np.ndarray) -> "Draw":
        return Draw(*(column[members] for column in self))


class _Pool:
    """The regions of one kind in every image."""

    def __init__(self, rows: Sequence[np.ndarray]) -> None:
        self.counts = np.array([len(part) for part in rows])
        self.starts, self.rows = self.counts.cumsum() - self.counts, np.concatenate(rows).astype(np.int32)

    def draw(self, rng: np.random.Generator, images: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Images and rows, uniformly over the regions of `images`, or of all images if those have none."""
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
        """One rank's part of a batch. Batches from few images are split by image, so that none is done twice."""
        draw = self[step]
        mine = np.arange(len(draw.rows))[rank::rank_count]
        if self.recipe.images_per_batch:
            mine = np.array_split(draw.images.argsort(kind="stable"), rank_count)[rank]
        return draw.select(mine)

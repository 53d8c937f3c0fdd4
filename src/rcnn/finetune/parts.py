"""Training a proposer, a refiner or a mask head on the cached maps, by its own loss."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from rcnn.cache.sources import Sources
from rcnn.data.labels import targets
from rcnn.data.records import Record
from rcnn.finetune.datamodules import StepDataModule
from rcnn.finetune.optimisation import Learner, Optimisation
from rcnn.model.mask_head import MaskHead
from rcnn.model.refinement import RefineEdges
from rcnn.proposals.base import Example, Proposer
from rcnn.regions import Regions


@dataclass(frozen=True, kw_only=True)
class PartTraining(Optimisation):
    images_per_batch: PositiveInt
    """A batch has this many images, over all ranks."""


class PartLearner(Learner):
    def __init__(
        self,
        name: str,
        part: Proposer | RefineEdges | MaskHead,
        settings: PartTraining,
        seed: int,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        super().__init__(settings, settings.images_per_batch, seed)
        self.log_prefix, self.part, self.autocast = f"{name}/", part, autocast

    def measure(self, batch: list[Example]) -> tuple[dict[str, Tensor], int]:
        with self.autocast():
            return {"loss": self.part.loss(batch)}, len(batch)


def draws_for(object_count: int) -> int:
    """Return how often an image is drawn in an epoch: more often if it has more objects, and never if it has none."""
    return round(object_count**0.5)


@lru_cache(4)
def _order(weights: tuple[int, ...], seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(np.arange(len(weights)).repeat(weights))


class ExampleDataModule(StepDataModule):
    """Batches go through the images in a shuffled order, in which each comes as many times as its `weight` says."""

    def __init__(
        self,
        splits: Mapping[str, Sequence[Record]],
        sources: Sources,
        settings: PartTraining,
        seed: int,
        weight: Callable[[Record], int],
    ) -> None:
        self.weights = {role: tuple(map(weight, splits[role])) for role in ("train", "val")}
        super().__init__(settings.val_batches if any(self.weights["val"]) else 0, workers=0)
        self.splits, self.sources, self.batch_size, self.seed = splits, sources, settings.images_per_batch, seed

    def prepare(self) -> None:
        self.sources.fill([*self.splits["train"], *self.splits["val"]])

    def batch(self, split: str, rank: int, rank_count: int, step: int) -> list[Example]:
        weights, examples = self.weights[split], []
        for position in range(step * self.batch_size, (step + 1) * self.batch_size)[rank::rank_count]:
            epoch, place = divmod(position, sum(weights))
            record = self.splits[split][_order(weights, self.seed, epoch)[place]]
            examples.append(self.example(record, position))
        return examples

    def example(self, record: Record, position: int) -> Example:
        """Make the example that has this position in the whole of training."""
        boxes, labels = targets(record)
        ignored = Regions(torch.from_numpy(record.boxes[record.ignored]))
        return Example(self.sources.maps(record), Regions(boxes, labels=labels), ignored)

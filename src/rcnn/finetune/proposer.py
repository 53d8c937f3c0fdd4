"""Training a proposer on the cached maps, by its own loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from rcnn.cache.sources import Sources
from rcnn.data.labels import targets
from rcnn.data.records import Record
from rcnn.finetune.datamodules import StepDataModule
from rcnn.finetune.optimisation import Learner, Optimisation
from rcnn.proposals.base import Example, Proposer
from rcnn.regions import Regions


@dataclass(frozen=True, kw_only=True)
class ProposerTraining(Optimisation):
    images_per_batch: PositiveInt
    """A batch has this many images, over all ranks."""


class ProposerLearner(Learner):
    log_prefix = "proposer/"

    def __init__(self, proposer: Proposer, settings: ProposerTraining, seed: int) -> None:
        super().__init__(settings, settings.images_per_batch, seed)
        self.proposer = proposer

    def measure(self, batch: list[Example]) -> tuple[dict[str, Tensor], int]:
        return {"loss": self.proposer.loss(batch)}, len(batch)


class ExampleDataModule(StepDataModule):
    def __init__(
        self, splits: Mapping[str, Sequence[Record]], sources: Sources, settings: ProposerTraining, seed: int
    ) -> None:
        super().__init__(settings.val_batches, workers=0)
        self.splits, self.sources, self.batch_size, self.seed = splits, sources, settings.images_per_batch, seed

    def prepare(self) -> None:
        self.sources.fill([*self.splits["train"], *self.splits["val"]])

    def batch(self, split: str, rank: int, rank_count: int, step: int) -> list[Example]:
        records = self.splits[split]
        chosen = np.random.default_rng([self.seed, step]).integers(len(records), size=self.batch_size)
        examples = []
        for record in (records[index] for index in chosen[rank::rank_count]):
            boxes, labels = targets(record)
            examples.append(Example(self.sources.maps(record), Regions(boxes, labels=labels)))
        return examples

"""What a loader's worker processes are given.

A worker never runs the network: one that is forked cannot use CUDA, and one that is spawned gets only what pickles.
"""

import copy
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import Dataset

from rcnn.cache.sources import Sources
from rcnn.data.records import Record
from rcnn.model.encoder import Encoder


class Step(NamedTuple):
    """A step names one rank's part of one batch."""

    split: str
    rank: int
    rank_count: int
    number: int


class _NotCachedError(Exception):
    """An image's entry has been pruned or damaged since the cache was filled."""


class Steps(Dataset[Any]):
    """An item is one rank's part of a batch. If a worker cannot make that, the item is its `Step` instead."""

    def __init__(
        self, make_batch: Callable[[str, int, int, int], Any], split: str, rank: int, rank_count: int, numbers: range
    ) -> None:
        self.make_batch, self.split, self.rank, self.rank_count = make_batch, split, rank, rank_count
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Any:
        step = Step(self.split, self.rank, self.rank_count, self.numbers[index])
        try:
            return self.make_batch(*step)
        except _NotCachedError:
            return step

    def __getstate__(self) -> bytes:
        """Pickle tensors by value. The loader would share each image's proposals through an open file of its own."""
        return pickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


class CachedSources:
    """This stands in for `Sources` in a worker. It reads the cache, and computes nothing."""

    def __init__(self, sources: Sources, records: Sequence[Record]) -> None:
        self.cache, self.encoder = sources.cache, without_weights(sources.encoder)
        self.keys = {record: sources.task(record).key for record in records}

    def source(self, record: Record) -> Tensor:
        entry = self.cache.read(self.keys[record])
        if entry is None:
            raise _NotCachedError
        return entry[self.encoder.source]


def without_weights(encoder: Encoder) -> Encoder:
    """Return an encoder that can warp and sample as this one does, but has none of its layers."""
    layers = [*encoder.backbone.children(), *(child for child in encoder.children() if child is not encoder.backbone)]
    return copy.deepcopy(encoder, memo={id(layer): nn.Module() for layer in layers})

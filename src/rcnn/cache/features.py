"""The features of each image's regions, computed once and kept in the cache at 8 bits a value.

The regions of a training image are its objects and then its proposals. Those of a held-out image are its proposals.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from rcnn.cache.entries import Key, Task, to_bytes
from rcnn.cache.sources import Proposals, Sources
from rcnn.data.labels import regression_pairs, training_regions
from rcnn.data.records import Record
from rcnn.model.encoder import Description
from rcnn.model.packing import Packed, pack, unpack
from rcnn.parts import Maps
from rcnn.tensors import Tensors, digest

POOL5_FLOOR = 0.4
"""A training image keeps pool5 for regions above this IoU, so that any `bbox.min_iou` from here up reuses it."""
_SAMPLE_REGIONS = 8


class FeatureStore(ABC):
    """A store holds the features that one state of an encoder's weights gives at one `layer`."""

    def __init__(self, sources: Sources, proposals: Proposals, layer: str, min_iou: float) -> None:
        self.sources, self.proposals, self.layer = sources, proposals, layer
        self.cache, self.encoder, self.pool5_floor = sources.cache, sources.encoder, min(min_iou, POOL5_FLOOR)
        backbone = self.encoder.backbone
        above_trunk = backbone.neck.state_dict(), backbone.head.state_dict() if layer != "pool5" else None
        self.digest = digest(
            sources.trunk_digest, *above_trunk, layer, backbone.architecture, self.encoder.encoding.warp, type(self)
        )

    @abstractmethod
    def maps(self, record: Record) -> Maps: ...

    @abstractmethod
    def features(self, record: Record) -> Packed:
        """Return the features of all of a training image's regions, on the CPU."""

    @abstractmethod
    def pool5(self, record: Record, rows: Tensor) -> Tensor:
        """Return the pool5 of some of a training image's regions, which must be near enough to an object to regress."""

    @abstractmethod
    def held_out(self, record: Record, maps: Maps) -> Description:
        """Return what the encoder says of a held-out image's proposals."""

    @abstractmethod
    def tasks(self, scored: Sequence[Record], regressed: Sequence[Record], held_out: Sequence[Record]) -> list[Task]:
        """List the entries that `features`, `pool5` and `held_out` will read for these three sets of images."""

    def regions(self, record: Record) -> Tensor:
        return training_regions(record, self.proposals[record])

    @torch.no_grad()
    def bytes_per_region(self, record: Record) -> float:
        """Estimate the size of one region's features in the cache."""
        features, _ = self.encoder.describe(self.maps(record), self.regions(record)[:_SAMPLE_REGIONS], self.layer)
        return len(to_bytes("features", _packed("features", features))) / max(len(features), 1)


def _packed(name: str, values: Tensor) -> Tensors:
    codes, ranges = pack(values)
    return {f"{name}.codes": codes, f"{name}.ranges": ranges}


def _stored(entry: Tensors, name: str, rows: Tensor | slice = slice(None)) -> Packed:
    return entry[f"{name}.codes"][rows], entry[f"{name}.ranges"][rows]


class CropStore(FeatureStore):
    """Crops are slow to encode, so an entry has the features of every region, and any pool5 that will be read."""

    def maps(self, record: Record) -> Maps:
        return self.sources.compute(record)

    def _task(self, record: Record, boxes: Tensor, pool5_rows: Tensor) -> Task:
        def compute() -> Tensors:
            features, pool5 = self.encoder.describe(self.maps(record), boxes, self.layer)
            if self.layer == "pool5":
                return _packed("features", features)
            return _packed("features", features) | _packed("pool5", pool5[pool5_rows]) | {"pool5.rows": pool5_rows}

        return Task(Key.of("features", record.digest, boxes, pool5_rows, self.digest), compute)

    def _training_task(self, record: Record) -> Task:
        regions = self.regions(record)
        return self._task(record, regions, regression_pairs(record, regions, self.pool5_floor)[0])

    def _held_out_task(self, record: Record) -> Task:
        return self._task(record, self.proposals[record], torch.arange(len(self.proposals[record])))

    def _unpacked(self, packed: Packed) -> Tensor:
        return unpack(*(part.to(self.encoder.device) for part in packed))

    def _pool5(self, entry: Tensors, rows: Tensor) -> Tensor:
        if self.layer == "pool5":
            return self._unpacked(_stored(entry, "features", rows))
        return self._unpacked(_stored(entry, "pool5", torch.searchsorted(entry["pool5.rows"], rows)))

    def features(self, record: Record) -> Packed:
        return _stored(self.cache.get(self._training_task(record)), "features")

    def pool5(self, record: Record, rows: Tensor) -> Tensor:
        return self._pool5(self.cache.get(self._training_task(record)), rows)

    def held_out(self, record: Record, maps: Maps) -> Description:
        entry = self.cache.get(self._held_out_task(record))
        features = self._unpacked(_stored(entry, "features"))
        return Description(features, self._pool5(entry, torch.arange(len(features))))

    def tasks(self, scored: Sequence[Record], regressed: Sequence[Record], held_out: Sequence[Record]) -> list[Task]:
        return [*map(self._training_task, dict.fromkeys([*scored, *regressed])), *map(self._held_out_task, held_out)]


class MapStore(FeatureStore):
    """A cached map is quick to sample again. Only fc6 and fc7 are kept, for mining, which reads them many times."""

    def maps(self, record: Record) -> Maps:
        return self.sources.maps(record)

    def _compute(self, record: Record) -> Tensors:
        return _packed("features", self.encoder.head(self.pool5(record, slice(None)), self.layer).cpu())

    def _task(self, record: Record) -> Task:
        key = Key.of("features", record.digest, self.regions(record), self.digest)
        return Task(key, partial(self._compute, record))

    def features(self, record: Record) -> Packed:
        entry = self._compute(record) if self.layer == "pool5" else self.cache.get(self._task(record))
        return _stored(entry, "features")

    @torch.no_grad()
    def pool5(self, record: Record, rows: Tensor | slice) -> Tensor:
        return self.encoder.pool5_of(self.sources.source(record), self.regions(record)[rows], record.size)

    def held_out(self, record: Record, maps: Maps) -> Description:
        return self.encoder.describe(maps, self.proposals[record], self.layer)

    def tasks(self, scored: Sequence[Record], regressed: Sequence[Record], held_out: Sequence[Record]) -> list[Task]:
        maps = list(map(self.sources.task, dict.fromkeys([*scored, *regressed, *held_out])))
        return maps if self.layer == "pool5" else [*maps, *map(self._task, scored)]


class CachedEncoder(nn.Module):
    """This stands in for the encoder on one held-out image, and answers from the store what the encoder would."""

    def __init__(self, store: FeatureStore, record: Record) -> None:
        super().__init__()
        self.store, self.record, self.maps = store, record, store.maps(record)
        self.autocast = store.encoder.autocast
        self.proposals = store.proposals[record].to(store.encoder.device)

    def forward(self, image: Tensor, working_side: int | None) -> Maps:
        return self.maps

    @cached_property
    def description(self) -> Description:
        return self.store.held_out(self.record, self.maps)

    def describe(self, maps: Maps, boxes: Tensor, layer: str) -> Description:
        is_stored = torch.equal(boxes, self.proposals)
        return self.description if is_stored else self.store.encoder.describe(maps, boxes, layer)

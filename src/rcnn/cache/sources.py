"""Each image's maps and proposals, computed once and kept in the cache."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rcnn import ranks
from rcnn.boxes import size_of
from rcnn.cache.entries import Cache, Key, Task
from rcnn.data.records import Record
from rcnn.data.views import View, image_of
from rcnn.layers import dense_map
from rcnn.model.batches import feeding_threads
from rcnn.model.encoder import Encoder
from rcnn.parts import Maps
from rcnn.proposals.base import Proposer, checked_boxes
from rcnn.tensors import Tensors, digest

Proposals = dict[Record, Tensor]


def pixels_of(record: Record) -> Tensor:
    return torch.from_numpy(image_of(record))


def working_side_of(record: Record) -> int | None:
    return record.working_side if isinstance(record, View) else None


class Sources:
    """These are the maps that an encoder gives with its present weights. Make new sources when those change."""

    def __init__(self, cache: Cache, encoder: Encoder) -> None:
        self.cache, self.encoder = cache, encoder
        backbone, encoding = encoder.backbone, encoder.encoding
        network = (
            backbone.architecture.name,
            backbone.architecture.stages,
            backbone.architecture.extra_stages,
            encoder.std,
            encoder.device.type if encoder.is_int8 else encoder.uses_bfloat16,  # these decide how the trunk computes
        )
        weights = backbone.trunk.state_dict(), encoder.standardise.state_dict()
        self.trunk_digest = digest(*weights, network, encoding.image_size, encoding.mean)
        inputs = {"pixels": ("images", encoding.image_size), "trunk": ("maps", self.trunk_digest)}
        self.kind, self.settings = inputs[encoder.source]

    @property
    def threads(self) -> int:
        return feeding_threads(self.encoder.device)

    def compute(self, record: Record) -> Maps:
        return self.encoder(pixels_of(record).to(self.encoder.device), working_side_of(record))

    def task(self, record: Record) -> Task:
        def all_but_the_image() -> Tensors:
            return {name: value for name, value in self.compute(record).items() if name != "image"}

        return Task(Key.of(self.kind, record.digest, self.settings), all_but_the_image)

    def source(self, record: Record) -> Tensor:
        """Return the map that windows are sampled from. It is memory-mapped, and on the CPU."""
        return self.cache.get(self.task(record))[self.encoder.source]

    def maps(self, record: Record) -> Maps:
        maps = self.cache.get(self.task(record))
        maps["image"] = maps["pixels"] if size_of(maps["pixels"]) == record.size else pixels_of(record)
        return {name: value.to(self.encoder.device) for name, value in maps.items()}

    def channels(self, record: Record) -> int:
        """Count the channels that a proposer or a refiner is given."""
        return dense_map(self.maps(record)).shape[2]

    def fill(self, records: Sequence[Record]) -> None:
        """Cache these images' maps where every rank can read them."""
        tasks, title = list(map(self.task, records)), f"Caching {self.kind}"
        self.cache.fill(ranks.share(tasks), title, self.threads)
        # Where each node has a cache of its own, its ranks now fill in what the other nodes made.
        self.cache.fill(ranks.share_of_node(tasks), title, self.threads)
        ranks.wait()


def search_task(proposer: Proposer, identity: object, record: Record) -> Task:
    """Make the task of a proposer that reads only the image. `identity` stands for its code and settings."""
    key = Key.of("proposals", record.digest, identity, proposer.state_dict())
    return Task(key, lambda: _proposed(proposer, record, {"image": pixels_of(record)}))


def map_reading_tasks(proposer: Proposer, identity: object, sources: Sources, records: Sequence[Record]) -> list[Task]:
    def compute(record: Record) -> Tensors:
        return _proposed(proposer, record, sources.maps(record))

    inputs = digest(identity, proposer.state_dict(), sources.settings)
    return [Task(Key.of("proposals", record.digest, inputs), partial(compute, record)) for record in records]


def _proposed(proposer: Proposer, record: Record, maps: Maps) -> Tensors:
    return {"boxes": checked_boxes(proposer(maps["image"], maps).boxes, record.size, type(proposer).__name__)}


def collect_proposals(cache: Cache, records: Sequence[Record], tasks: Sequence[Task], threads: int) -> Proposals:
    """Return every record's proposals on every rank. Each rank computes its own share."""
    mine = ranks.share(tasks)
    cache.fill(mine, "Proposing", threads)
    found = ranks.reunite([cache.get(task)["boxes"].numpy() for task in mine])
    return dict(zip(records, map(torch.from_numpy, found), strict=True))

"""Each image's proposals, source and features, computed once and kept in the cache."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from filelock import Timeout
from torch import Tensor

from rcnn.data.images import load_image
from rcnn.data.records import Record
from rcnn.model.encoder import RegionEncoder, RegionFeatures, SharedEncoder
from rcnn.model.quantise import Packed, pack, unpack
from rcnn.progress import map_in_threads, track
from rcnn.proposals.search import Search
from rcnn.proposals.stored import StoredProposals
from rcnn.training import ranks
from rcnn.training.cache import Cache, Key, Tensors, digest
from rcnn.training.labels import regression_pairs, training_regions

Job = tuple[Key, Callable[[], Tensors]]

POOL5_FLOOR = 0.4
"""A training image keeps pool5 for regions above this IoU, so that any `bbox.min_iou` from here up reuses it."""


def fill(cache: Cache, jobs: Sequence[Job], title: str, threads: int) -> int:
    """Compute the missing entries, and count them. Those that another job is busy with are left for last."""
    computed = []

    def run(job: Job, wait: bool = False) -> Job | None:
        def compute() -> Tensors:
            computed.append(job[0])
            return job[1]()

        try:
            cache.get(job[0], compute, wait=wait)
        except Timeout:
            return job
        return None

    missing = [job for job in jobs if job[0] not in cache]
    outcomes = track(map_in_threads(run, missing, threads), title, len(missing), show=ranks.is_first())
    for busy in list(filter(None, outcomes)):
        run(busy, wait=True)
    return len(computed)


def _search_job(search: Search, record: Record) -> Job:
    key = Key("proposals", digest(record.digest, search))
    return key, lambda: {"boxes": torch.from_numpy(search(load_image(record.file)))}


def is_proposed(cache: Cache, proposer: Search | StoredProposals, record: Record) -> bool:
    return isinstance(proposer, StoredProposals) or _search_job(proposer, record)[0] in cache


def proposals_of(cache: Cache, proposer: Search | StoredProposals, record: Record) -> Tensor:
    if isinstance(proposer, StoredProposals):
        return torch.from_numpy(proposer.of(record.file, record.size))
    return cache.get(*_search_job(proposer, record))["boxes"]


def propose(
    cache: Cache, proposer: Search | StoredProposals, records: Sequence[Record], threads: int
) -> dict[Record, Tensor]:
    """Every record's proposals, on every rank. Each rank searches its own share."""
    mine = ranks.share(records)
    if isinstance(proposer, Search):
        fill(cache, [_search_job(proposer, record) for record in mine], "Proposing", threads)
    found = ranks.reunite([proposals_of(cache, proposer, record).numpy() for record in mine])
    return dict(zip(records, map(torch.from_numpy, found), strict=True))


class RegionStore:
    """Features of one state of an encoder's weights: make a new store when they change.

    An entry holds the scoring layer at 8 bits. Crops keep pool5 too, for every proposal of a held-out
    image but only the regression candidates of a training image. A shared map is sampled again instead.
    """

    def __init__(
        self,
        cache: Cache,
        encoder: RegionEncoder,
        proposals: dict[Record, Tensor],
        layer: str,
        min_iou: float,
    ) -> None:
        self.cache, self.encoder, self.proposals, self.layer = cache, encoder, proposals, layer
        self.shared = isinstance(encoder, SharedEncoder)
        self.pool5_floor = None if self.shared else min(min_iou, POOL5_FLOOR)
        encoding, backbone = encoder.encoding, encoder.backbone
        network = (
            backbone.architecture.name,
            backbone.architecture.stages,
            backbone.std,
            encoder.uses_bfloat16,
        )
        self._trunk = digest(backbone.trunk.state_dict(), network, encoding.image_size, encoding.mean)

    @cached_property
    def network_digest(self) -> str:
        backbone = self.encoder.backbone
        above_trunk = backbone.neck.state_dict() | (backbone.head.state_dict() if self.layer != "pool5" else {})
        crop_size = None if self.shared else backbone.architecture.crop_size
        warp = self.encoder.encoding.warp
        return digest(self._trunk, above_trunk or None, self.layer, crop_size, backbone.grid, warp)

    def source_job(self, record: Record) -> Job:
        kind, settings = ("maps", self._trunk) if self.shared else ("images", self.encoder.encoding.image_size)
        return Key(kind, digest(record.digest, settings)), lambda: {"source": self._fresh_source(record)}

    def _fresh_source(self, record: Record) -> Tensor:
        return self.encoder.source(load_image(record.file))

    def source(self, record: Record) -> Tensor:
        """Memory-mapped, so that a few windows read only their own part of it."""
        return self.cache.get(*self.source_job(record))["source"]

    def regions(self, record: Record, training: bool) -> Tensor:
        return training_regions(record, self.proposals[record]) if training else self.proposals[record]

    def encode(self, record: Record, boxes: Tensor) -> RegionFeatures:
        source = self.source(record) if self.shared else self._fresh_source(record)
        return self.encoder.encode(source, boxes, record.size, self.layer)

    def features_job(self, record: Record, training: bool) -> Job:
        regions = self.regions(record, training)
        kept = (len(regions) - len(self.proposals[record]), self.pool5_floor) if training else None
        key = Key("features", digest(record.digest, regions, self.network_digest, kept))
        return key, partial(self._packed_features, record, training)

    def _packed_features(self, record: Record, training: bool) -> Tensors:
        regions = self.regions(record, training)
        if self.shared and self.layer == "pool5":
            self.source(record)
            return {}
        scoring, pool5 = self.encode(record, regions)
        entry = dict(zip(("codes", "ranges"), pack(scoring), strict=True))
        if self.pool5_floor is not None and self.layer != "pool5":
            rows = regression_pairs(record, regions, self.pool5_floor)[0] if training else torch.arange(len(regions))
            entry["pool5_rows"] = rows
            entry["pool5_codes"], entry["pool5_ranges"] = pack(pool5[rows])
        return entry

    def _entry(self, record: Record, training: bool) -> Tensors:
        return self.cache.get(*self.features_job(record, training))

    def packed_scoring(self, record: Record) -> Packed:
        """Of all of a training image's regions, on the CPU."""
        if entry := self._entry(record, True):
            return entry["codes"], entry["ranges"]
        codes, ranges = pack(self._sampled(record, self.regions(record, True)))
        return codes.cpu(), ranges.cpu()

    def pool5(self, record: Record, rows: Tensor) -> Tensor:
        """Of some of a training image's regression candidates."""
        if self.shared:
            return self._sampled(record, self.regions(record, True)[rows])
        entry = self._entry(record, True)
        if self.layer == "pool5":
            return self._unpacked(entry, rows=rows)
        return self._unpacked(entry, "pool5_", torch.searchsorted(entry["pool5_rows"], rows))

    def held_out_features(self, record: Record) -> RegionFeatures:
        entry, proposals = self._entry(record, False), self.proposals[record]
        if not entry:
            return self.encode(record, proposals)
        scoring = self._unpacked(entry)
        if self.shared:
            return RegionFeatures(scoring, self._sampled(record, proposals))
        return RegionFeatures(scoring, scoring if self.layer == "pool5" else self._unpacked(entry, "pool5_"))

    def _unpacked(self, entry: Tensors, prefix: str = "", rows: Tensor | slice = slice(None)) -> Tensor:
        return unpack(*(entry[prefix + part][rows].to(self.encoder.device) for part in ("codes", "ranges")))

    @torch.no_grad()
    def _sampled(self, record: Record, boxes: Tensor) -> Tensor:
        return self.encoder.pool5_of(self.source(record), boxes, record.size)

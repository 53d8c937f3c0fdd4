"""Each image's segments and their features, computed once and kept in the cache."""

from collections.abc import Sequence
from functools import partial

from rcnn.cache.entries import Cache, Key, Task
from rcnn.cache.sources import Proposals, Sources, collect_proposals, pixels_of
from rcnn.data.records import Record
from rcnn.model.packing import Packed, pack
from rcnn.model.segments import Crop, segments_pool5
from rcnn.proposals.segments import SegmentSearch
from rcnn.regions import Regions
from rcnn.tensors import Tensors, digest


def _search_task(search: SegmentSearch, record: Record) -> Task:
    def compute() -> Tensors:
        segments = search(pixels_of(record), {})
        return {"boxes": segments.boxes, "masks": (255 * segments.masks).round().byte()}

    return Task(Key.of("proposals", record.digest, repr(search)), compute)


def cached_segments(cache: Cache, search: SegmentSearch, record: Record) -> Regions:
    entry = cache.get(_search_task(search, record))
    return Regions(entry["boxes"], masks=entry["masks"] / 255)


def segment_boxes(cache: Cache, search: SegmentSearch, records: Sequence[Record], threads: int) -> Proposals:
    return collect_proposals(cache, records, [_search_task(search, record) for record in records], threads)


class SegmentFeatures:
    """An entry has one kind of crop at both fc6 and fc7, so the paper's six variants take two passes of the trunk."""

    def __init__(self, sources: Sources, layer: str) -> None:
        self.sources, self.layer, encoder = sources, layer, sources.encoder
        self.layers = ("pool5",) if layer == "pool5" else ("fc6", "fc7")
        above_trunk = encoder.backbone.neck.state_dict(), encoder.backbone.head.state_dict()
        self.digest = digest(
            sources.trunk_digest, *above_trunk, self.layers, encoder.backbone.architecture, encoder.encoding.warp
        )

    def _compute(self, record: Record, segments: Regions, crop: Crop) -> Tensors:
        encoder, entry = self.sources.encoder, {}
        pool5 = segments_pool5(encoder, self.sources.compute(record), segments.to(encoder.device), crop)
        with encoder.autocast():  # around both layers, so that fc6's many weights are converted once
            for layer in self.layers:
                entry[f"{layer}.codes"], entry[f"{layer}.ranges"] = pack(encoder.head(pool5, layer))
        return entry

    def of(self, record: Record, segments: Regions, crop: Crop) -> Packed:
        key = Key.of("features", record.digest, segments.fields, crop, self.digest)
        entry = self.sources.cache.get(Task(key, partial(self._compute, record, segments, crop)))
        return entry[f"{self.layer}.codes"], entry[f"{self.layer}.ranges"]

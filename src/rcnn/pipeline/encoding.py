"""The first step: building the encoder that suits the settings and the training images."""

from copy import deepcopy
from dataclasses import fields, replace

import numpy as np
import torch

from rcnn import ranks
from rcnn.cache.entries import Cache, Key, Task
from rcnn.cache.features import CropStore, FeatureStore, MapStore
from rcnn.cache.sources import Sources
from rcnn.data.images import load_image, shrink
from rcnn.data.records import Dataset, Record
from rcnn.data.views import tile_of
from rcnn.model.backbone import Architecture, Backbone
from rcnn.model.encoder import CropEncoder, Encoder, Encoding, SharedEncoder
from rcnn.model.int8 import Int8Trunk, needs_examples, quantised
from rcnn.model.sampling import Mean
from rcnn.model.tiling import Tiling
from rcnn.model.warp import Warp
from rcnn.model.zoo import build_backbone
from rcnn.pipeline.job import Job
from rcnn.pipeline.settings import Method, NetworkSettings
from rcnn.progress import track
from rcnn.tensors import Tensors

_STATISTICS_IMAGES = 16

ENCODERS: dict[str, type[Encoder]] = {"crop": CropEncoder, "shared": SharedEncoder}
STORES: dict[type[Encoder], type[FeatureStore]] = {CropEncoder: CropStore, SharedEncoder: MapStore}


def backbone_for(settings: NetworkSettings) -> Backbone:
    architecture = Architecture(*(getattr(settings.backbone, field.name) for field in fields(Architecture)))
    torch.manual_seed(settings.seed)
    return build_backbone(architecture, settings.backbone.weights)


def build_encoder(method: Method, dataset: Dataset, tiling: Tiling, job: Job) -> Encoder:
    backbone = backbone_for(method)
    if method.backbone.neck_width and not (backbone.head_is_pretrained or method.finetune.steps):
        # Nothing would ever train this neck.
        backbone = backbone_for(replace(method, backbone=replace(method.backbone, neck_width=None)))
    mean: Mean = "region"
    if method.mean == "dataset":
        mean = _mean_colour(dataset.splits["train"], job.cache)
    elif method.mean == "backbone":
        mean = tuple(255 * channel for channel in backbone.mean)
    encoding = Encoding(mean, Warp(method.warp, method.padding), tiling.image_size, method.precision)
    encoder = ENCODERS[method.regions](backbone, encoding).to(job.device)
    if method.precision == "int8" and method.regions == "shared" and not method.trains_shared_map:
        _add_int8_trunk(encoder, job.cache)
    if method.standardise and encoder.source == "trunk":
        return _standardised(encoder, dataset.splits["train"], tiling, job.cache)
    return encoder


def _add_int8_trunk(encoder: Encoder, cache: Cache) -> None:
    """Give a frozen transformer its int8 twin. A run on a GPU does so too, because its detector may go to a CPU."""
    trunk = encoder.backbone.trunk
    if needs_examples(trunk):
        return

    def compute() -> Tensors:
        return {"graph": quantised(deepcopy(trunk).cpu(), encoder.trunk_input()).state_dict()["graph"]}

    architecture = encoder.backbone.architecture
    key = Key.of("fits", "int8", trunk.state_dict(), architecture.name, architecture.stages, architecture.extra_stages)
    graph = ranks.from_first(cache.get(Task(key, compute)) if ranks.is_first() else {})["graph"]
    encoder.backbone.trunk = Int8Trunk(trunk, graph.numpy().tobytes())


def _mean_colour(records: list[Record], cache: Cache) -> tuple[float, ...]:
    """Return the mean RGB of the images, in whole levels so that one more image seldom changes it."""

    def compute() -> Tensors:
        means = [shrink(load_image(r.file), 64).mean(axis=(0, 1)) for r in track(records, "Measuring the mean")]
        return {"mean": torch.from_numpy(np.mean(means, axis=0).round())}

    key = Key.of("fits", "mean", [record.digest for record in records])
    return tuple(cache.get(Task(key, compute))["mean"].tolist())


def _standardised(encoder: Encoder, records: list[Record], tiling: Tiling, cache: Cache) -> Encoder:
    """Return the encoder with its map standardised, by the statistics of one pass over each of a few images."""
    sources, views = Sources(cache, encoder), []
    for record in sorted(records, key=lambda record: record.digest)[:_STATISTICS_IMAGES]:
        passes = tiling.passes(record.size)
        views.append(tile_of(record, *passes[len(passes) // 3][:2]))

    def compute() -> Tensors:
        cells = torch.cat([sources.compute(view)["trunk"].flatten(0, 1) for view in views]).float()
        return {"mean": cells.mean(dim=0), "deviation": (cells.var(dim=0) + 1e-6).sqrt()}

    key = Key.of("fits", "standardise", sources.trunk_digest, [view.digest for view in views])
    statistics = ranks.from_first(cache.get(Task(key, compute)) if ranks.is_first() else {})
    encoder = type(encoder)(encoder.backbone, replace(encoder.encoding, standardised_channels=len(statistics["mean"])))
    encoder.standardise.load_state_dict(statistics)
    return encoder.to(encoder.device)

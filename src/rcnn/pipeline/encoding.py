"""The first step: building the encoder that suits the settings and the training images."""

import logging
from dataclasses import fields, replace

import numpy as np
import torch

from rcnn.cache.entries import Cache, Key, Task
from rcnn.cache.features import CropStore, FeatureStore, MapStore
from rcnn.data.images import load_image, shrink
from rcnn.data.records import Dataset, Record
from rcnn.model.backbone import Architecture, Backbone
from rcnn.model.encoder import CropEncoder, Encoder, Encoding, SharedEncoder
from rcnn.model.sampling import Mean
from rcnn.model.warp import Warp
from rcnn.model.zoo import build_backbone
from rcnn.pipeline.settings import Method, NetworkSettings
from rcnn.progress import track
from rcnn.tensors import Tensors

log = logging.getLogger(__name__)

ENCODERS: dict[str, type[Encoder]] = {"crop": CropEncoder, "shared": SharedEncoder}
STORES: dict[type[Encoder], type[FeatureStore]] = {CropEncoder: CropStore, SharedEncoder: MapStore}


def backbone_for(settings: NetworkSettings) -> Backbone:
    architecture = Architecture(*(getattr(settings.backbone, field.name) for field in fields(Architecture)))
    torch.manual_seed(settings.seed)
    return build_backbone(architecture, settings.backbone.weights)


def build_encoder(method: Method, dataset: Dataset, cache: Cache) -> Encoder:
    backbone = backbone_for(method)
    if method.backbone.neck_width and not (backbone.head_is_pretrained or method.finetune.steps):
        # Nothing would ever train this neck.
        backbone = backbone_for(replace(method, backbone=replace(method.backbone, neck_width=None)))
    mean: Mean = "region"
    if method.mean == "dataset":
        mean = _mean_colour(dataset.splits["train"], cache)
    elif method.mean == "backbone":
        mean = tuple(255 * channel for channel in backbone.mean)
    encoding = Encoding(mean, Warp(method.warp, method.padding), _image_size(method, dataset), method.precision)
    return ENCODERS[method.regions](backbone, encoding)


def _mean_colour(records: list[Record], cache: Cache) -> tuple[float, ...]:
    """Return the mean RGB of the images, in whole levels so that one more image seldom changes it."""

    def compute() -> Tensors:
        means = [shrink(load_image(r.file), 64).mean(axis=(0, 1)) for r in track(records, "Measuring the mean")]
        return {"mean": torch.from_numpy(np.mean(means, axis=0).round())}

    key = Key.of("fits", "mean", [record.digest for record in records])
    return tuple(cache.get(Task(key, compute))["mean"].tolist())


def _image_size(method: Method, dataset: Dataset) -> int:
    if method.min_object_size is None:
        return method.image_size
    wanted = method.min_object_size / (dataset.smallest_typical_object("train") * method.image_size)
    zoom = min(max(round(wanted * 4) / 4, 1), 2)  # in steps, so that a few more labels leave the cache valid
    if zoom > 1:
        log.info("  Some classes are small, so image_size is raised to %d.", method.image_size * zoom)
    return int(method.image_size * zoom)

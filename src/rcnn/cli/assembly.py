"""From a config to the library's objects."""

import logging
import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from rcnn.cli.schema import DataConfig, JobConfig, ProposalsConfig, RunConfig
from rcnn.data.records import Dataset
from rcnn.data.splits import load_splits
from rcnn.detector import SEARCHES
from rcnn.errors import RcnnError
from rcnn.model.backbone import Architecture, Backbone
from rcnn.model.encoder import Encoding, build_encoder
from rcnn.model.warp import Warp
from rcnn.model.zoo import build_backbone
from rcnn.proposals.search import Search
from rcnn.proposals.stored import StoredProposals
from rcnn.training.cache import Cache
from rcnn.training.experiment import Experiment, mean_colour

log = logging.getLogger(__name__)


def dataset_from(config: DataConfig) -> Dataset:
    try:
        return load_splits(instantiate(config.reader), config)
    except InstantiationException as error:
        raise error.__cause__ or error from None


def backbone_from(config: JobConfig) -> Backbone:
    settings: dict[str, Any] = asdict(config.backbone) | {"stages": tuple(config.backbone.stages)}
    weights = settings.pop("weights")
    torch.manual_seed(config.seed)
    return build_backbone(Architecture(**settings), weights)


def proposer_from(config: ProposalsConfig) -> Search | StoredProposals:
    if config.kind == "file":
        return StoredProposals(config.path or "", config.limit)
    search = SEARCHES[config.kind]
    return search(**{field.name: getattr(config, field.name) for field in fields(search)})


def workers_from(config: JobConfig) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or cores // config.trainer.layout()[0]
    return config.workers or min(max(share, 1), 16)


def _scoring_layer(config: RunConfig, backbone: Backbone) -> str:
    has_head = backbone.head_is_pretrained or config.finetune.steps > 0
    if config.svm.layer == "auto":
        return "fc7" if has_head else "pool5"
    if config.svm.layer != "pool5" and not has_head:
        raise RcnnError(
            f"{config.backbone.name} has no trained {config.svm.layer}; "
            "choose svm.layer=pool5, finetune.steps above 0, or backbone=alexnet or vgg16"
        )
    return config.svm.layer


def _image_size(config: RunConfig, dataset: Dataset) -> int:
    if config.min_object_size is None:
        return config.image_size
    wanted = config.min_object_size / (dataset.smallest_typical_object("train") * config.image_size)
    zoom = min(max(round(wanted * 4) / 4, 1), 2)  # in steps, so that a few more labels leave the cache valid
    if zoom > 1:
        log.info("  Some classes are small, so image_size is raised to %d.", config.image_size * zoom)
    return int(config.image_size * zoom)


def experiment_from(config: RunConfig, dataset: Dataset, run_dir: Path) -> Experiment:
    backbone, cache = backbone_from(config), Cache(config.cache_dir)
    if config.backbone.neck_width and not (backbone.head_is_pretrained or config.finetune.steps):
        backbone = backbone_from(replace(config, backbone=replace(config.backbone, neck_width=None)))  # never trained
    svm = replace(config.svm, layer=_scoring_layer(config, backbone))
    mean = {
        "dataset": lambda: mean_colour(dataset.splits["train"], cache),
        "backbone": lambda: tuple(255 * channel for channel in backbone.mean),
        "region": lambda: None,
    }[config.mean]()
    encoding = Encoding(
        config.regions,
        Warp(config.warp, config.padding),
        _image_size(config, dataset),
        mean,
        config.precision,
    )
    return Experiment(
        dataset=dataset,
        proposer=proposer_from(config.proposals),
        encoder=build_encoder(backbone, encoding),
        finetune=config.finetune,
        svm=svm,
        softmax=config.classifier == "softmax",
        bbox=config.bbox,
        postprocess=config.postprocess,
        metric=config.evaluation.metric,
        cache=cache,
        run_dir=run_dir,
        seed=config.seed,
        workers=workers_from(config),
    )

"""The type of every setting. Their values are in conf/."""

from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from rcnn.cli.places import default_cache_dir
from rcnn.data.splits import Splits
from rcnn.model.postprocess import Postprocess
from rcnn.reports.tracking import Tracking
from rcnn.training.experiment import FinetuneSettings
from rcnn.training.fitting import Hardware
from rcnn.training.module import Optimisation
from rcnn.training.ridge import RegressionSettings
from rcnn.training.svm import SvmSettings


@dataclass
class DataConfig(Splits):
    root: str | None = MISSING
    reader: Any = MISSING


@dataclass
class BackboneConfig:
    name: str
    weights: str
    crop_size: int
    stages: list[int]
    grid: int
    neck_width: int | None
    head_width: int
    dropout: float


@dataclass
class ProposalsConfig:
    kind: str
    mode: str
    sigma: float
    size: int
    fixed_width: bool
    min_size: int
    margin: float | None
    duplicate_iou: float
    limit: int | None
    path: str | None


@dataclass
class EvaluationConfig:
    metric: str


@dataclass
class ReportConfig:
    pictures: int
    similar: list[list[str]]


@dataclass
class JobConfig:
    backbone: BackboneConfig
    seed: int
    precision: str
    trainer: Hardware
    logger: Tracking
    run_dir: str | None
    cache_dir: str
    workers: int | None


@dataclass
class RunConfig(JobConfig):
    data: DataConfig
    proposals: ProposalsConfig
    regions: str
    warp: str
    padding: float
    mean: str
    image_size: int
    min_object_size: int | None
    finetune: FinetuneSettings
    classifier: str
    svm: SvmSettings
    bbox: RegressionSettings
    postprocess: Postprocess
    evaluation: EvaluationConfig
    report: ReportConfig


@dataclass
class PretrainConfig(JobConfig):
    root: str
    batch_size: int
    pretrain: Optimisation


ConfigStore.instance().store("run_schema", RunConfig)
ConfigStore.instance().store("pretrain_schema", PretrainConfig)
OmegaConf.register_new_resolver("default_cache_dir", lambda: str(default_cache_dir()))

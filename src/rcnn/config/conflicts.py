"""Settings that cannot work together, and overrides that nothing would read."""

import logging
import os
from collections.abc import Iterable, Iterator

from rcnn.config.schema import JobConfig, PretrainConfig, RunConfig
from rcnn.data.records import Dataset
from rcnn.errors import refuse
from rcnn.finetune.module import ClassifierTraining
from rcnn.finetune.optimisation import Optimisation
from rcnn.model.zoo import PUBLISHED, RANDOM
from rcnn.proposals.base import Proposer
from rcnn.proposals.learned import LearnedProposals

log = logging.getLogger(__name__)

Unread = tuple[str, str]
"""This is the names of some settings or groups of settings, with spaces between, and why nothing reads them."""


def refuse_conflicts(config: RunConfig) -> None:
    problems = []
    if config.classifier == "softmax" and not config.finetune.steps:
        problems.append("classifier=softmax needs finetune.steps above 0; without fine-tuning, set classifier=svm")
    if config.regions == "shared" and config.mean == "region":
        problems.append("mean=region needs regions=crop; with a shared map, choose dataset or backbone")
    if config.masks == "head" and not config.mask_training.steps:
        problems.append("masks=head needs mask_training.steps above 0")
    if config.masks == "regions" and (config.regions, config.tiles, config.views.count) != ("crop", "off", 0):
        problems.append(
            "masks=regions is the paper's method, and needs regions=crop, tiles=off and views.count=0; "
            "with a recipe such as experiment=fast, set masks=head"
        )
    if config.data.folds and config.init:
        problems.append("data.folds needs detectors that have not seen its images, so it cannot be combined with init")
    if config.data.folds and config.masks != "none":
        problems.append("data.folds scores boxes only; set masks=none")
    if config.init and config.masks == "regions":
        problems.append("masks=regions cannot start from an earlier run; leave out init")
    if config.data.root and config.data.reader["_target_"].endswith(".demo_data"):
        problems.append("data=demo generates its images, and does not read data.root; set data=auto")
    refuse(problems, "the settings")


def refuse_unread(config: JobConfig, unread: Iterable[Unread]) -> None:
    """In a sweep, another point may read the setting, so the run only says that it does not."""
    reasons: dict[str, str] = {}
    for names, reason in unread:
        for key in config.overridden:
            if any(f"{key}.".startswith(f"{name}.") for name in names.split()):
                reasons.setdefault(key, f"nothing would read {key}: {reason}")
    if config.is_multirun or "WANDB_SWEEP_ID" in os.environ:
        for reason in reasons.values():
            log.warning("Note: at this point of the sweep, %s", reason)
    else:
        refuse(list(reasons.values()), "the overrides")


def unread_settings(config: JobConfig) -> Iterator[Unread]:
    if config.backbone.name.startswith(("alexnet", "vgg")):
        own = "backbone.stages backbone.extra_stages backbone.grid backbone.head_width backbone.neck_width"
        yield own, "AlexNet and VGG keep their own pool5, fc6 and fc7; it needs another backbone"
    if isinstance(config, PretrainConfig):
        yield from _unread_in_classifier("pretrain", config.pretrain)
    if isinstance(config, RunConfig):
        yield from _unread_in_run(config)


def unread_with(config: RunConfig, dataset: Dataset, proposer: object) -> Iterator[Unread]:
    """List what turns out to be unread once the data and the proposer are known."""
    for role in ("val", "test"):
        if not dataset.origins[role].startswith("held out"):
            yield (
                f"data.{role}_fraction",
                f"nothing is held out, as the {role} images are those of {dataset.origins[role]!r}",
            )
    if not (proposer.is_trainable if isinstance(proposer, Proposer) else isinstance(proposer, LearnedProposals)):
        yield "proposer_training", "it needs a proposer that has parameters to train"


def _unread_in_run(config: RunConfig) -> Iterator[Unread]:
    yield from _unread_in_classifier("finetune", config.finetune)
    yield from _unread_in_optimisation("proposer_training", config.proposer_training)
    if not config.finetune.steps:
        yield "backbone.dropout", "it needs finetune.steps above 0"
    if not config.finetune.steps and config.backbone.weights in (PUBLISHED, RANDOM):
        yield "backbone.neck_width backbone.head_width", "a new neck and head need finetune.steps above 0"
    yield from _unread_in_optimisation("refiner_training", config.refiner_training)
    if config.refine != "edges":
        yield "refiner refiner_training", "it needs refine=edges"
    yield from _unread_in_optimisation("mask_training", config.mask_training)
    if config.masks != "head":
        yield "mask_head mask_training", "it needs masks=head"
    if config.masks == "regions":
        svm = " ".join(f"svm.{name}" for name in vars(config.svm) if name != "layer")
        postprocess = " ".join(f"postprocess.{name}" for name in vars(config.postprocess) if name != "nms_iou")
        boxes = (
            "classifier bbox refine refiner refiner_training learn_difficult proposals.margin proposals.duplicate_iou"
        )
        yield f"{svm} {postprocess} {boxes}", "masks=regions scores segments, by the settings under segments"
    else:
        yield "segments", "it needs masks=regions"
    if config.masks == "regions":
        yield "thresholds", "masks=regions keeps as many segments as there are objects"
    if config.thresholds.aim not in ("recall", "precision"):
        yield "thresholds.level", "it needs thresholds.aim=recall or thresholds.aim=precision"
    if not config.init:
        yield "init_share", "it needs init=RUN"
    if config.data.folds:
        yield "data.val_fraction data.test_fraction data.test_images", "with data.folds, every image is scored"
    if not config.views.count:
        yield (
            " ".join(f"views.{name}" for name in vars(config.views) if name != "count"),
            "it needs views.count above 0",
        )
    if config.regions == "crop":
        yield "standardise backbone.extra_stages", "it needs regions=shared"
    if config.classifier == "softmax" and config.masks != "regions":
        yield "svm", "it needs classifier=svm, and this run has classifier=softmax"
    if config.regions == "shared":
        yield "backbone.crop_size", "it needs regions=crop, and this run has regions=shared"
    if not config.bbox.enabled:
        others = " ".join(f"bbox.{name}" for name in vars(config.bbox) if name != "enabled")
        yield f"{others} postprocess.second_pass postprocess.refine_first", "it needs bbox.enabled=true"
    if config.postprocess.vote_iou is None:
        yield "postprocess.support", "it needs voting, which postprocess.vote_iou switches on"


def _unread_in_classifier(group: str, settings: ClassifierTraining) -> Iterator[Unread]:
    yield from _unread_in_optimisation(group, settings)
    if not settings.train_trunk:
        yield f"{group}.trunk_lr_scale {group}.freeze_batchnorm", f"it needs {group}.train_trunk=true"


def _unread_in_optimisation(group: str, settings: Optimisation) -> Iterator[Unread]:
    if not settings.steps:
        yield (
            " ".join(f"{group}.{name}" for name in vars(settings) if name != "steps"),
            f"it needs {group}.steps above 0",
        )
    if settings.steps != "auto":
        yield f"{group}.auto_steps", f"it needs {group}.steps=auto"
    if settings.optimizer != "sgd":
        yield f"{group}.momentum", f"it needs {group}.optimizer=sgd"
    if settings.schedule != "step":
        yield f"{group}.decay {group}.decay_every", f"it needs {group}.schedule=step"

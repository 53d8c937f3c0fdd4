"""Refusing settings that cannot work, before any work is done."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rcnn.detector import SEARCHES
from rcnn.errors import refuse
from rcnn.evaluation.scores import METRICS
from rcnn.model.backbone import LAYERS
from rcnn.model.encoder import ENCODERS, PRECISIONS
from rcnn.model.warp import PAPER_CROP, SHAPES
from rcnn.proposals.selective import MODES
from rcnn.training.module import OPTIMIZERS, SCHEDULES

# Settings are named here by their last part, so that `finetune.lr` and `pretrain.lr` share a rule.
_CHOICES: dict[str, Collection[str]] = {
    "warp": SHAPES,
    "regions": ENCODERS,
    "mean": ("dataset", "region", "backbone"),
    "classifier": ("svm", "softmax"),
    "layer": ("auto", *LAYERS),
    "precision": PRECISIONS,
    "optimizer": OPTIMIZERS,
    "schedule": SCHEDULES,
    "metric": METRICS,
    "kind": (*SEARCHES, "file"),
    "mode": MODES,
    "accelerator": ("auto", "cpu", "gpu"),
}
_RANGES: list[tuple[str, Callable[[float], bool], str]] = [
    ("from 0 to 1", lambda x: 0 <= x <= 1, "nms_iou support hard_fraction momentum dropout decay"),
    ("above 0 and at most 1", lambda x: 0 < x <= 1, "iou negative_iou duplicate_iou"),
    ("above 0 and below 1", lambda x: 0 < x < 1, "min_iou vote_iou soft_labels val_fraction test_fraction"),
    ("from 0 to 113, under half of a 227 px crop", lambda x: 0 <= x < PAPER_CROP / 2, "padding"),
    ("from 16 to 4096", lambda x: 16 <= x <= 4096, "size crop_size image_size"),
    (
        "0 or more",
        lambda x: 0 <= x < math.inf,
        "steps warmup weight_decay trunk_lr_scale val_batches tolerance second_pass pictures seed split_seed",
    ),
    (
        "above 0",
        lambda x: 0 < x < math.inf,
        "lr positives negatives images_per_batch decay_every val_every checkpoint_every c positive_weight "
        "bias_feature feature_norm additions max_passes ridge_lambda shared_lambda max_pairs candidates "
        "max_detections sigma min_size min_object_size limit grid head_width workers devices num_nodes "
        "neck_width margin soft_nms init_std train_images test_images batch_size",
    ),
]


def check_settings(settings: Mapping[str, Any]) -> None:
    """`settings` are by their dotted names."""
    problems = []
    for key, value in settings.items():
        name = key.rpartition(".")[2]
        if value is None or key.startswith("data.reader."):
            continue
        if name in _CHOICES and value not in _CHOICES[name]:
            problems.append(f"{key}={value}: choose from {', '.join(_CHOICES[name])}")
        problems += [
            f"{key}={value} must be {rule}"
            for rule, holds, names in _RANGES
            if name in names.split() and not holds(value)
        ]
    if settings.get("classifier") == "softmax":
        if not settings["finetune.steps"]:
            problems.append("classifier=softmax needs finetune.steps above 0; without fine-tuning, set classifier=svm")
        if settings["svm.layer"] not in ("auto", "fc7"):
            problems.append("classifier=softmax reads fc7; leave svm.layer unset, or set classifier=svm")
    if settings.get("regions") == "shared" and settings["mean"] == "region":
        problems.append("mean=region needs regions=crop; with a shared map, choose dataset or backbone")
    refuse(problems, "the settings")

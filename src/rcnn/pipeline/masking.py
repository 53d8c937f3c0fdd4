"""The step that trains the mask head, on whichever images have masks."""

from dataclasses import replace

import torch

from rcnn.cache.sources import Sources
from rcnn.data.records import Dataset, Record
from rcnn.errors import RcnnError
from rcnn.finetune.mask_batches import MaskDataModule, learned_masks
from rcnn.finetune.parts import PartLearner, draws_for
from rcnn.model.mask_head import MaskHead
from rcnn.model.tiling import Tiling
from rcnn.pipeline.job import Job
from rcnn.pipeline.networks import labels_digest, train_network
from rcnn.pipeline.settings import Method
from rcnn.pipeline.start import Start
from rcnn.pipeline.views import views_at
from rcnn.tensors import digest


def require_masks(method: Method, dataset: Dataset) -> None:
    if method.masks != "none" and not any(len(learned_masks(record)) for record in dataset.splits["train"]):
        raise RcnnError(
            f"masks={method.masks} needs masks; none of the {len(dataset.splits['train'])} training images has any. "
            "Masks are polygons or run lengths in COCO, YOLO, LabelMe or CVAT labels, or PNGs in VOC's folders "
            "SegmentationClass and SegmentationObject. To learn boxes alone, set masks=none"
        )


def masks_digest(records: list[Record]) -> str:
    return digest(*((record.masks, record.void) for record in records))


def _weight(record: Record) -> int:
    return draws_for(len(learned_masks(record)))


def train_mask_head(
    job: Job, method: Method, dataset: Dataset, tiling: Tiling, sources: Sources, start: Start
) -> MaskHead:
    """Train the head. The images that have masks may be few, so they get as many views as a data set of their own."""
    masked = {role: [record for record in dataset.splits[role] if record.has_masks] for role in ("train", "val")}
    views = views_at(tiling, method, replace(dataset, splits=masked), kept={}).dataset
    views = replace(views, splits={role: list(filter(_weight, own)) for role, own in views.splits.items()})
    rules, settings, training = method.mask_head, method.mask_training, views.splits["train"]
    if not training:
        raise RcnnError("no view shows enough of an object that has a mask; raise views.count or views.side")
    channels = sources.channels(training[0])
    torch.manual_seed(method.seed)
    head = MaskHead(rules, channels)
    start.give_weights(head, dataset.classes)
    module = PartLearner("mask_head", head, settings, method.seed, sources.encoder.autocast)
    data = MaskDataModule(views.splits, sources, settings, method.seed, _weight, rules.boxes_per_image)
    inputs = [rules, sources.settings, labels_digest(views), masks_digest(training)]
    train_network(job, "mask_head", module, data, len(training), inputs)
    return head

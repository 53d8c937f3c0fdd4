"""The step that fine-tunes the encoder on positive and negative regions."""

from collections.abc import Sequence

import pytorch_lightning as pl

from rcnn.cache.disk import require_space
from rcnn.cache.sources import Proposals, Sources
from rcnn.data.records import Dataset
from rcnn.finetune.datamodules import RegionDataModule, WholeImageDataModule
from rcnn.finetune.module import Loss, RegionClassifier, WholeImageClassifier
from rcnn.model.encoder import Encoder
from rcnn.pipeline.encoding import STORES
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.networks import labels_digest, train_network
from rcnn.pipeline.settings import Method


def region_classifier(method: Method, dataset: Dataset, encoder: Encoder, loss: Loss) -> RegionClassifier:
    settings = method.finetune
    kind = WholeImageClassifier if method.trains_shared_map else RegionClassifier
    batch_size = settings.positives + settings.negatives
    return kind(encoder, [*dataset.classes, "background"], loss, settings, batch_size, method.seed)


def finetune(
    job: Job,
    method: Method,
    module: RegionClassifier,
    dataset: Dataset,
    sources: Sources,
    proposals: Proposals,
    parts: OwnParts,
    callbacks: Sequence[pl.Callback],
) -> None:
    settings, encoder, records = method.finetune, sources.encoder, dataset.splits["train"]
    kind = WholeImageDataModule if method.trains_shared_map else RegionDataModule
    data = kind(dataset, proposals, sources, settings, method.seed, settings.val_batches, job.workers)

    def check_disk() -> None:
        """New weights need new features, and it is better to learn now that there is no room for them."""
        store = STORES[type(encoder)](sources, proposals, "fc7", method.bbox.min_iou)
        regions = sum(map(len, proposals.values()))
        require_space({job.cache.root: regions * store.bytes_per_region(records[0])})

    inputs = [encoder.encoding, encoder.backbone.architecture, labels_digest(dataset)]
    inputs += [proposals[record] for record in records]
    inputs += [parts.loss.identity, *(own.identity for own in parts.callbacks)]
    all_callbacks = [*callbacks, *(own.value for own in parts.callbacks)]
    train_network(job, "finetune", module, data, len(records), inputs, all_callbacks, check_disk)

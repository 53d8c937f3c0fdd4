"""rcnn pretrain: the method's first stage."""

import logging
from pathlib import Path

from torch.nn.functional import cross_entropy

from rcnn.cli.launch import is_first_rank, open_job, prepare_process, run_folder
from rcnn.config.schema import PretrainConfig, as_plain
from rcnn.config.targets import build_callbacks
from rcnn.files import write_bytes
from rcnn.finetune.datamodules import ImageFolderDataModule
from rcnn.finetune.module import RegionClassifier
from rcnn.model.encoder import CropEncoder, Encoding
from rcnn.pipeline.encoding import backbone_for
from rcnn.pipeline.networks import train_network
from rcnn.pipeline.run_folder import publishing, refuse_data_folder
from rcnn.tensors import serialise

log = logging.getLogger(__name__)


def pretrain(config: PretrainConfig) -> None:
    prepare_process(config)
    backbone, settings, root = backbone_for(config), config.pretrain, Path(config.root).expanduser()
    mean, image_size = tuple(255 * channel for channel in backbone.mean), 2 * config.backbone.crop_size
    encoder = CropEncoder(backbone, Encoding(mean, image_size=image_size, precision=config.precision))
    callbacks = build_callbacks(config.callbacks)
    refuse_data_folder(run_folder(config), root, [])

    with open_job(config) as job:
        data = ImageFolderDataModule(root, encoder, config.batch_size, settings.val_batches, job.workers, config.seed)
        images = [path for path, _ in data.items["train"]]
        log.info("Pre-training %s on %d images of %d classes.", config.backbone.name, len(images), len(data.classes))
        module = RegionClassifier(encoder, data.classes, cross_entropy, settings, config.batch_size, config.seed)
        # Sizes and times stand in for contents here: hashing ILSVRC would take longer than resuming saves.
        files = [(str(path.relative_to(root)), path.stat().st_size, path.stat().st_mtime) for path in images]
        inputs = [files, encoder.encoding, backbone.architecture, config.batch_size, [c.identity for c in callbacks]]
        train_network(job, "pretrain", module, data, len(images), inputs, [callback.value for callback in callbacks])
        if is_first_rank():
            with publishing(job.folder, as_plain(config)) as folder:
                write_bytes(folder / "backbone.safetensors", serialise(backbone.state_dict()))
            path = job.folder / "backbone.safetensors"
            log.info("Fine-tune from it with the same backbone settings and backbone.weights=%s", path)

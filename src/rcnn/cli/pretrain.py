"""rcnn pretrain: the method's first stage."""

import logging
from pathlib import Path

from rcnn.cli.assembly import backbone_from, workers_from
from rcnn.cli.launch import is_first_rank, open_job, prepare_process, run_folder
from rcnn.cli.schema import PretrainConfig
from rcnn.model.encoder import CropEncoder, Encoding
from rcnn.model.storage import write_tensors
from rcnn.model.warp import Warp
from rcnn.training.cache import digest
from rcnn.training.datamodules import ImageFolderDataModule
from rcnn.training.fitting import fit
from rcnn.training.module import RegionClassifier

log = logging.getLogger(__name__)


def pretrain(config: PretrainConfig) -> None:
    prepare_process(config)
    backbone, settings, folder = backbone_from(config), config.pretrain, run_folder(config)
    mean, image_size = tuple(255 * channel for channel in backbone.mean), 2 * config.backbone.crop_size
    encoder = CropEncoder(backbone, Encoding("crop", Warp(padding=0), image_size, mean, config.precision))
    root = Path(config.root).expanduser()
    data = ImageFolderDataModule(
        root, encoder, config.batch_size, settings.val_batches, workers_from(config), config.seed
    )
    log.info(
        "Pre-training %s on %d images of %d classes.",
        config.backbone.name,
        len(data.items["train"]),
        len(data.classes),
    )
    module = RegionClassifier(encoder, data.classes, config.batch_size, settings, config.seed)
    # Sizes stand in for contents here: hashing ILSVRC would take longer than resuming saves.
    files = [(path.relative_to(root).as_posix(), path.stat().st_size) for path, _ in data.items["train"]]

    with open_job(config) as logger:
        fit(
            module,
            data,
            [],
            config.trainer,
            logger,
            folder / "checkpoints" / f"{digest(files, backbone.state_dict())}.ckpt",
        )
        if is_first_rank():
            write_tensors(folder / "backbone.safetensors", backbone.state_dict())
            log.info(
                "Fine-tune from it with the same backbone settings and backbone.weights=%s",
                folder / "backbone.safetensors",
            )

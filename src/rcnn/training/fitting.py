"""Running Lightning's Trainer: on which devices, with checkpoints, and ending rightly on a signal."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.callbacks.progress.tqdm_progress import Tqdm
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from rcnn.errors import RcnnError
from rcnn.files import write_bytes
from rcnn.training import ranks
from rcnn.training.module import RegionClassifier


@dataclass
class Hardware:
    accelerator: str
    distributed: bool
    devices: int | None
    num_nodes: int | None

    @property
    def device_type(self) -> str:
        if self.accelerator == "gpu" and not torch.cuda.is_available():
            raise RcnnError("PyTorch sees no GPU here; use trainer=cpu, or install a CUDA build of torch")
        return "cuda" if self.accelerator != "cpu" and torch.cuda.is_available() else "cpu"

    def layout(self) -> tuple[int, int]:
        """Ranks per node, and nodes: as torchrun or srun started them, or else as asked for."""
        launched = _launched_layout()
        if not self.distributed:
            if launched not in (None, (1, 1)) or (self.devices or 1) * (self.num_nodes or 1) > 1:
                raise RcnnError("several devices or processes need trainer=ddp")
            return 1, 1
        per_node, nodes = launched or (torch.cuda.device_count() if self.device_type == "cuda" else 2, 1)
        asked = self.devices or per_node, self.num_nodes or nodes
        if launched and asked != launched:
            raise RcnnError(
                f"the launcher started {per_node} ranks on each of {nodes} nodes, which is not what trainer.devices "
                "and trainer.num_nodes say; leave those unset"
            )
        if not launched and asked[1] > 1:
            raise RcnnError("several nodes need a launcher: start the job with torchrun or srun")
        return asked


def _launched_layout() -> tuple[int, int] | None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        return int(env["LOCAL_WORLD_SIZE"]), int(env["WORLD_SIZE"]) // int(env["LOCAL_WORLD_SIZE"])
    if "SLURM_STEP_NUM_TASKS" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        nodes = int(env["SLURM_STEP_NUM_NODES"])
        return int(env["SLURM_STEP_NUM_TASKS"]) // nodes, nodes
    return None


class _WholeCheckpoints(TorchCheckpointIO):
    """Lightning writes through the system's temporary folder, from where a move is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_bytes(Path(path), content.getvalue())


class _HeedLateSigterm(pl.Callback):
    """Lightning only notes a SIGTERM that comes after the last step. The long stages must not then begin."""

    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.received_sigterm:
            raise SIGTERMException


class _Progress(TQDMProgressBar):
    """One bar over all steps, also after a resume."""

    def on_train_start(self, *_: Any) -> None:
        bar = self.train_progress_bar = self.init_train_tqdm()
        bar.total = self.trainer.max_steps
        bar.initial = bar.n = self.trainer.global_step

    def on_train_epoch_start(self, *_: Any) -> None:
        pass

    def init_validation_tqdm(self) -> Any:
        return Tqdm(disable=True)

    def get_metrics(self, trainer: pl.Trainer, module: pl.LightningModule) -> Any:
        return {name: value for name, value in super().get_metrics(trainer, module).items() if "loss" in name}


def fit(
    module: RegionClassifier,
    data: pl.LightningDataModule,
    callbacks: Sequence[pl.Callback],
    hardware: Hardware,
    logger: Logger,
    checkpoint: Path,
) -> None:
    """Train, going on from `checkpoint` if it exists."""
    settings, (devices, nodes) = module.settings, hardware.layout()
    if devices * nodes > module.batch_size:
        raise RcnnError(f"a batch of {module.batch_size} cannot be split over {devices * nodes} ranks; use fewer")
    saver = ModelCheckpoint(
        checkpoint.parent,
        checkpoint.stem,
        every_n_train_steps=settings.checkpoint_every,
        enable_version_counter=False,
    )
    is_parallel = devices * nodes > 1
    # Inside a SLURM job, Lightning would otherwise wait for ranks that no srun has started.
    environment = [] if is_parallel and _launched_layout() else [LightningEnvironment()]
    try:
        trainer = pl.Trainer(
            accelerator=hardware.device_type,
            devices=devices,
            num_nodes=nodes,
            strategy=DDPStrategy(timeout=ranks.PATIENCE, find_unused_parameters=True) if is_parallel else "auto",
            use_distributed_sampler=False,
            max_steps=settings.steps,
            val_check_interval=max(min(settings.val_every, settings.steps), 1),
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            log_every_n_steps=max(min(settings.steps // 20, 50), 1),
            logger=logger,
            callbacks=[
                _HeedLateSigterm(),
                *callbacks,
                saver,
                _Progress(1 if sys.stderr.isatty() else max(settings.steps // 10, 1)),
            ],
            plugins=[_WholeCheckpoints(), *environment],
            enable_model_summary=False,
            enable_autolog_hparams=False,
            default_root_dir=checkpoint.parent,
        )
    except MisconfigurationException as error:
        raise RcnnError(str(error)) from error
    try:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    except SIGTERMException:  # Lightning would exit with 0, which a scheduler takes for success
        sys.exit(128 + signal.SIGTERM)

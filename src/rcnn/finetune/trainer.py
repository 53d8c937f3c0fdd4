"""Running Lightning's Trainer: with checkpoints, and ending rightly on a signal."""

import io
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments import LightningEnvironment
from pytorch_lightning.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from pytorch_lightning.callbacks.progress.tqdm_progress import Tqdm
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from rcnn import ranks
from rcnn.errors import RcnnError
from rcnn.files import write_bytes
from rcnn.finetune.hardware import Hardware
from rcnn.finetune.launchers import Place
from rcnn.finetune.optimisation import Learner


class _WholeCheckpoints(TorchCheckpointIO):
    """Lightning writes through the system's temporary folder, from where a move is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_bytes(Path(path), content.getvalue())


class _RanksThatHaveMet(LightningEnvironment):
    """This tells Lightning the place that a rank already has. To Lightning, the local rank numbers the device."""

    def __init__(self, place: Place, device_number: int) -> None:
        super().__init__()
        self.place, self.device_number = place, device_number

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self.place.count

    def global_rank(self) -> int:
        return self.place.rank

    def local_rank(self) -> int:
        return self.device_number

    def node_rank(self) -> int:
        return self.place.node

    def teardown(self) -> None:
        """The launcher's variables stay, as the next network is trained by the same ranks."""


def _placement(hardware: Hardware) -> dict[str, Any]:
    """Return the Trainer's arguments that put it on this rank's device."""
    place, device = hardware.place(), hardware.device()
    devices: int | list[int]
    if place.count == 1:
        devices, environment = [device.index] if hardware.gpus else 1, LightningEnvironment()
    else:
        devices = min(place.local_count, hardware.gpus or place.local_count)
        environment = _RanksThatHaveMet(place, place.local_rank % devices)
    return {
        "accelerator": device.type,
        "devices": devices,
        "num_nodes": place.nodes,
        "strategy": DDPStrategy(find_unused_parameters=True) if place.count > 1 else "auto",
        "plugins": [_WholeCheckpoints(), environment],
    }


class _HeedSigterm(pl.Callback):
    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Lightning's handler sends the other ranks a message that they do not expect, on which all may hang."""
        if ranks.count() > 1:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Lightning only notes a SIGTERM that comes after the last step. The long stages must not then begin."""
        if trainer.received_sigterm:
            raise SIGTERMException


class _Progress(TQDMProgressBar):
    """One bar covers all the steps, also after a resume."""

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


def build_trainer(
    module: Learner,
    steps: int,
    callbacks: Sequence[pl.Callback],
    hardware: Hardware,
    checkpoint: Path,
    arguments: Mapping[str, Any],
) -> pl.Trainer:
    """Build a Trainer for the module's settings. `arguments` are the Trainer's own, and replace ours."""
    settings, callbacks = module.settings, [_HeedSigterm(), *callbacks]
    if arguments.get("enable_checkpointing", True):
        every = settings.checkpoint_every
        callbacks.append(
            ModelCheckpoint(checkpoint.parent, checkpoint.stem, every_n_train_steps=every, enable_version_counter=False)
        )
    if arguments.get("enable_progress_bar", True) and not any(isinstance(own, ProgressBar) for own in callbacks):
        callbacks.append(_Progress(1 if sys.stderr.isatty() else max(steps // 10, 1)))
    steps = arguments.get("max_steps", steps)
    ours = {
        **_placement(hardware),
        "use_distributed_sampler": False,
        "max_steps": steps,
        "val_check_interval": max(min(settings.val_every, steps), 1),
        "check_val_every_n_epoch": None,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": max(min(steps // 20, 50), 1),
        "callbacks": callbacks,
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        "default_root_dir": checkpoint.parent,
    }
    try:
        return pl.Trainer(**(ours | dict(arguments)))
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise RcnnError(f"Lightning's Trainer refuses its arguments: {error}") from error


def fit(trainer: pl.Trainer, module: Learner, data: pl.LightningDataModule, checkpoint: Path) -> None:
    """Train, going on from `checkpoint` if it exists."""
    resumes = trainer.max_steps != 0 and checkpoint.exists()
    ranks.wait()  # from here on they wait only for `trainer.timeout`
    try:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint if resumes else None, weights_only=True)
    except SIGTERMException:  # Lightning would exit with 0, which a scheduler takes for success
        sys.exit(128 + signal.SIGTERM)

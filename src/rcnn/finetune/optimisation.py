"""What every network that a run trains has in common: its optimiser, its schedule and its steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pytorch_lightning as pl
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor
from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, LinearLR, LRScheduler, StepLR

from rcnn import ranks
from rcnn.errors import RcnnError
from rcnn.finetune.muon import Muon, hidden_matrices
from rcnn.ranges import Fraction, NonNegative, Positive
from rcnn.tensors import Tensors

BOOKKEEPING = ("val_every", "val_batches", "checkpoint_every")
"""These settings do not change the result."""


@dataclass(frozen=True, kw_only=True)
class Optimisation:
    steps: NonNegativeInt | Literal["auto"]
    """The network is trained for this many steps. With 0 it is not trained, and `auto` follows the data's size."""
    auto_steps: Positive
    """With `steps=auto`, 1,000 training views get this many steps, and four times the views get twice as many."""
    optimizer: Literal["sgd", "adamw", "muon"]
    """This optimiser takes the steps. Muon suits small networks that start from random weights."""
    lr: Positive
    """This is the learning rate, before the schedule lowers it."""
    momentum: Fraction
    """This is the momentum of `sgd`."""
    weight_decay: NonNegative
    """This is the optimiser's weight decay."""
    max_gradient_norm: Positive | None
    """A longer gradient is shortened to this length."""
    schedule: Literal["step", "cosine"]
    """The rate falls along half a cosine, or in steps."""
    warmup: NonNegativeInt
    """The rate first rises for this many steps."""
    decay_every: PositiveInt
    """With `schedule=step`, the rate falls after each run of this many steps."""
    decay: Fraction
    """With `schedule=step`, each fall multiplies the rate by this."""
    val_every: PositiveInt
    """The validation loss is measured after each run of this many steps."""
    val_batches: NonNegativeInt
    """The validation loss is measured on this many batches."""
    checkpoint_every: PositiveInt
    """A checkpoint to resume from is written after each run of this many steps."""

    def step_count(self, views: int) -> int:
        return round(self.auto_steps * (views / 1000) ** 0.5) if self.steps == "auto" else self.steps

    def build_optimizer(self, groups: Any, network: torch.nn.Module) -> torch.optim.Optimizer:
        if self.optimizer == "muon":
            return Muon(groups, hidden_matrices(network), self.lr, self.weight_decay)
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr, self.momentum, weight_decay=self.weight_decay, fused=True)
        return torch.optim.AdamW(groups, self.lr, weight_decay=self.weight_decay, fused=True)

    def build_scheduler(self, optimizer: torch.optim.Optimizer, steps: int) -> LRScheduler:
        warmup = max(self.warmup, 1)
        falling: LRScheduler
        if self.schedule == "step":
            falling = StepLR(optimizer, self.decay_every, self.decay)
        else:
            falling = CosineAnnealingLR(optimizer, max(steps, 1))
        return ChainedScheduler([falling, LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1)])


class Learner(pl.LightningModule):
    """A learner trains one network on batches of `batch_size` examples, which the ranks divide between them."""

    log_prefix = ""

    def __init__(self, settings: Optimisation, batch_size: int, seed: int) -> None:
        super().__init__()
        self.settings, self.batch_size, self.seed = settings, batch_size, seed
        self.strict_loading = False  # frozen weights are not stored

    def measure(self, batch: Any) -> tuple[Mapping[str, Tensor], int]:
        """Return the mean "loss" and any other figures of this rank's examples, and the number of those."""
        raise NotImplementedError

    def parameter_groups(self) -> Any:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def trained_state(self) -> Tensors:
        return self.state_dict()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.trained_state()

    def on_train_start(self) -> None:
        if len(set(ranks.gather(self.global_step))) > 1:
            raise RcnnError("only some ranks found the checkpoint; put run_dir on a disk that all nodes share")
        self.train()

    def _step(self, batch: Any, split: str) -> Tensor:
        figures, count = self.measure(batch)
        weight = count * ranks.count() / self.batch_size  # so that the mean over the ranks is the whole batch's
        if ranks.index() >= self.batch_size:
            weight = 0  # no example is left for this rank, which repeats another's only to keep in step
        logged = {f"{self.log_prefix}{split}/{name}": value * weight for name, value in figures.items()}
        self.log_dict(logged, prog_bar=True, batch_size=1, sync_dist=True)
        return figures["loss"] * weight

    def training_step(self, batch: Any) -> Tensor:
        torch.manual_seed(hash((self.seed, self.global_step, self.global_rank)))  # dropout, the same on resume
        return self._step(batch, "train")

    def validation_step(self, batch: Any) -> None:
        self._step(batch, "val")

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.settings.max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.settings.max_gradient_norm, foreach=True)
        # Gradients are the same on every rank, so all stop together.
        gradients = (parameter.grad for parameter in reversed(optimizer.param_groups[0]["params"]))
        if not next(gradient for gradient in gradients if gradient is not None).isfinite().all():
            raise RcnnError(
                f"the loss diverged at step {self.global_step}; try a learning rate under {self.settings.lr:g}"
            )

    def configure_optimizers(self) -> Any:
        optimizer = self.settings.build_optimizer(self.parameter_groups(), self)
        scheduler = self.settings.build_scheduler(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

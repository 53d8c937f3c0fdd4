"""Training a backbone to classify: regions when fine-tuning, whole images when pre-training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from rcnn.errors import RcnnError
from rcnn.model.encoder import RegionEncoder
from rcnn.training import ranks

OPTIMIZERS = ("sgd", "adamw")
SCHEDULES = ("step", "cosine")


@dataclass
class Optimisation:
    steps: int
    init_std: float
    optimizer: str
    lr: float
    trunk_lr_scale: float
    momentum: float
    weight_decay: float
    schedule: str
    warmup: int
    decay_every: int
    decay: float
    train_trunk: bool
    freeze_batchnorm: bool
    val_every: int
    val_batches: int
    checkpoint_every: int

    def lr_factor(self, step: int) -> float:
        warm = min((step + 1) / max(self.warmup, 1), 1)
        if self.schedule == "step":
            return warm * self.decay ** (step // self.decay_every)
        return warm * (1 + math.cos(math.pi * step / max(self.steps, 1))) / 2


class RegionClassifier(pl.LightningModule):
    """An encoder under a new linear layer. The label −1, background, is the last output."""

    def __init__(
        self, encoder: RegionEncoder, outputs: Sequence[str], batch_size: int, settings: Optimisation, seed: int
    ) -> None:
        super().__init__()
        self.encoder, self.batch_size, self.settings, self.seed = encoder, batch_size, settings, seed
        self.classifier = nn.Linear(encoder.backbone.width("fc7"), len(outputs))
        nn.init.zeros_(self.classifier.bias)
        for row, name in zip(self.classifier.weight.data, outputs, strict=True):
            # Seeded by name, so that the order in which a file lists its classes does not matter.
            generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode(), seed))
            row.normal_(std=settings.init_std, generator=generator)
        encoder.backbone.trunk.requires_grad_(settings.train_trunk)
        self.strict_loading = settings.train_trunk

    def trained_state(self) -> dict[str, Tensor]:
        """The state dict, less a frozen trunk."""
        state, keeps_all = self.state_dict().items(), self.settings.train_trunk
        return {name: value for name, value in state if keeps_all or not name.startswith("encoder.backbone.trunk.")}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.trained_state()

    def train(self, mode: bool = True) -> "RegionClassifier":
        super().train(mode)
        if not self.settings.train_trunk:
            self.encoder.backbone.trunk.eval()
        for module in self.modules():
            if self.settings.freeze_batchnorm and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def on_train_start(self) -> None:
        if len(set(ranks.gather(self.global_step))) > 1:
            raise RcnnError("only some ranks found the checkpoint; put run_dir on a disk that all nodes share")
        self.train()

    def forward(self, batch: dict[str, Any]) -> Tensor:
        encoder = self.encoder
        if "samples" in batch:
            samples = batch["samples"]
        else:
            maps = ((encoder.source(pixels.cpu().numpy()), boxes, size) for pixels, boxes, size in batch["images"])
            samples = torch.cat([encoder.sample(source, boxes, tuple(size)) for source, boxes, size in maps])
        return self.classifier(encoder(encoder.pool5(samples)))

    def _loss(self, batch: dict[str, Any], split: str) -> Tensor:
        """Weighted so that the mean over the ranks is the mean over the whole batch."""
        logits, labels = self(batch), batch["labels"] % self.classifier.out_features
        weight = self.trainer.world_size / self.batch_size
        loss = F.cross_entropy(logits, batch.get("targets", labels), reduction="sum") * weight
        metrics = {
            f"{split}/loss": loss,
            f"{split}/accuracy": (logits.argmax(dim=1) == labels).sum() * weight,
        }
        self.log_dict(metrics, prog_bar=True, batch_size=1, sync_dist=True)
        return loss

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        torch.manual_seed(hash((self.seed, self.global_step, self.global_rank)))  # dropout, the same on resume
        return self._loss(batch, "train")

    def validation_step(self, batch: dict[str, Any]) -> None:
        self._loss(batch, "val")

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Gradients are the same on every rank, so all stop together.
        assert self.classifier.weight.grad is not None
        if not self.classifier.weight.grad.isfinite().all():
            raise RcnnError(
                f"the loss diverged at step {self.global_step}; try a learning rate under {self.settings.lr:g}"
            )

    def configure_optimizers(self) -> Any:
        settings, backbone = self.settings, self.encoder.backbone
        above_trunk = nn.ModuleList([backbone.neck, backbone.head, self.classifier])
        groups: list[dict[str, Any]] = [{"params": list(above_trunk.parameters())}]
        if settings.train_trunk:
            groups.append({"params": list(backbone.trunk.parameters()), "lr": settings.lr * settings.trunk_lr_scale})
        optimizer: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            optimizer = torch.optim.SGD(
                groups, settings.lr, settings.momentum, weight_decay=settings.weight_decay, fused=True
            )
        else:
            optimizer = torch.optim.AdamW(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: settings.lr_factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

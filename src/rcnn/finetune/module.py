"""Training a backbone to classify: regions when fine-tuning, and whole images when pre-training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from rcnn.finetune.optimisation import Learner, Optimisation
from rcnn.model.encoder import Encoder
from rcnn.ranges import Fraction, NonNegative, Positive
from rcnn.tensors import Tensors

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class ClassifierTraining(Optimisation):
    train_trunk: bool
    """If false, the trunk is frozen, and only the neck, fc6, fc7 and the new last layer are trained."""
    trunk_lr_scale: NonNegative
    """The trunk's learning rate is `lr` times this."""
    last_lr_scale: Positive
    """The new last layer's learning rate is `lr` times this."""
    caffe_biases: bool
    """If true, every bias has twice its layer's learning rate and no weight decay, as in the released code."""
    freeze_batchnorm: bool
    """If true, BatchNorm keeps its published statistics. Make it false when the weights are random."""
    channel_dropout: Fraction
    """This share of a shared map's channels is dropped from each region in training."""
    init_std: Positive
    """The new last layer starts from random weights of this standard deviation."""


class RegionClassifier(Learner):
    """This is an encoder under a new linear layer. The label −1, which is the background, is the last output."""

    settings: ClassifierTraining

    def __init__(
        self,
        encoder: Encoder,
        outputs: Sequence[str],
        loss: Loss,
        settings: ClassifierTraining,
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__(settings, batch_size, seed)
        self.encoder, self.loss = encoder, loss
        self.classifier = nn.Linear(encoder.backbone.width("fc7"), len(outputs))
        nn.init.zeros_(self.classifier.bias)
        for row, name in zip(self.classifier.weight.data, outputs, strict=True):
            # Seeded by name, so that the order in which a file lists its classes does not matter.
            generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode(), seed))
            row.normal_(std=settings.init_std, generator=generator)
        encoder.backbone.trunk.requires_grad_(settings.train_trunk)

    def trained_state(self) -> Tensors:
        if self.settings.train_trunk:
            return self.state_dict()
        state = self.state_dict().items()
        return {name: value for name, value in state if not name.startswith("encoder.backbone.trunk.")}

    def train(self, mode: bool = True) -> "RegionClassifier":
        super().train(mode)
        if not self.settings.train_trunk:
            self.encoder.backbone.trunk.eval()
        for module in self.modules():
            if self.settings.freeze_batchnorm and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def samples(self, batch: dict[str, Any]) -> Tensor:
        return batch["samples"]

    def forward(self, batch: dict[str, Any]) -> Tensor:
        samples = nn.functional.dropout2d(self.samples(batch), self.settings.channel_dropout, self.training)
        return self.classifier(self.encoder.head(self.encoder.pool5(samples)))

    def measure(self, batch: dict[str, Any]) -> tuple[dict[str, Tensor], int]:
        logits, labels = self(batch), batch["labels"] % self.classifier.out_features
        loss = self.loss(logits, batch.get("soft_labels", labels))
        return {"loss": loss, "accuracy": (logits.argmax(dim=1) == labels).float().mean()}, len(labels)

    def parameter_groups(self) -> Any:
        settings, backbone = self.settings, self.encoder.backbone
        layers = [(self.classifier, settings.last_lr_scale), (nn.ModuleList([backbone.neck, backbone.head]), 1)]
        if settings.train_trunk:
            layers.append((backbone.trunk, settings.trunk_lr_scale))
        groups: list[dict[str, Any]] = []
        for layer, scale in layers:
            parameters, lr = dict(layer.named_parameters()), settings.lr * scale
            biases = [
                parameters.pop(name) for name in list(parameters) if settings.caffe_biases and name.endswith("bias")
            ]
            groups += [
                {"params": list(parameters.values()), "lr": lr},
                {"params": biases, "lr": 2 * lr, "weight_decay": 0},
            ]
        return [group for group in groups if group["params"]]


class WholeImageClassifier(RegionClassifier):
    """A shared map cannot be cached while its trunk is trained, so this classifier makes the maps in every step."""

    def samples(self, batch: dict[str, Any]) -> Tensor:
        maps = ((self.encoder(image, side), windows) for image, side, windows in batch["images"])
        return torch.cat([self.encoder.sample(own["trunk"], windows) for own, windows in maps])

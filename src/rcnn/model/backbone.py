"""A backbone is a trunk, a head and its own preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

LAYERS = ("pool5", "fc6", "fc7")


@dataclass(frozen=True)
class Architecture:
    """What rebuilds a backbone, less its weights.

    `stages` picks the timm feature maps that are stacked into pool5, and `grid` is pool5's side. With
    `neck_width`, pool5 is a learned projection to that many channels. AlexNet and VGG bring their own pool5
    and head, and use only `crop_size` and `dropout`.
    """

    name: str
    crop_size: int = 227
    grid: int = 4
    stages: tuple[int, ...] = (-1,)
    head_width: int = 512
    dropout: float = 0.0
    neck_width: int | None = None


def flatten(pool5: Tensor) -> Tensor:
    """`[N, C, G, G]` as `[N, G·G·C]`, which costs nothing in channels-last memory."""
    return pool5.permute(0, 2, 3, 1).flatten(1)


class Head(nn.Module):
    """fc6 and fc7, each after its ReLU, from flattened pool5."""

    def __init__(self, fc6: nn.Linear, fc7: nn.Linear, dropout: float) -> None:
        super().__init__()
        self.fc6, self.fc7, self.dropout = fc6, fc7, nn.Dropout(dropout)

    def forward(self, features: Tensor, layer: str = "fc7") -> Tensor:
        for linear in (self.fc6, self.fc7)[: LAYERS.index(layer)]:
            features = self.dropout(linear(features).relu())
        return features


class Backbone(nn.Module):
    """`trunk` turns `[N, 3, H, W]` images into maps; H and W are multiples of `patch_size`.

    `neck` is linear in the channels, which come last, so it may be applied before sampling or after.
    `mean` and `std` are RGB, from 0 to 1. Unless `head_is_pretrained`, the neck, fc6 and fc7 mean nothing
    before fine-tuning.
    """

    def __init__(
        self,
        architecture: Architecture,
        trunk: nn.Module,
        head: Head,
        *,
        grid: int,
        mean: Sequence[float],
        std: Sequence[float],
        head_is_pretrained: bool,
        patch_size: int = 1,
        neck: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.architecture, self.trunk, self.head = architecture, trunk, head
        self.neck = neck or nn.Identity()
        self.grid, self.patch_size = grid, patch_size
        self.mean, self.std = mean, std
        self.head_is_pretrained = head_is_pretrained

    def width(self, layer: str) -> int:
        return self.head.fc6.in_features if layer == "pool5" else self.head.fc7.out_features

"""A backbone is a trunk, a head and its own preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from rcnn.ranges import Fraction, Side

LAYERS = ("pool5", "fc6", "fc7")


@dataclass(frozen=True)
class Architecture:
    """An architecture is all that is needed to rebuild a backbone, apart from its weights."""

    name: str
    """The backbone is `alexnet`, or the timm model of this name."""
    crop_size: Side = 227
    """With `regions=crop`, each window is sampled as a square of this many pixels."""
    grid: PositiveInt = 4
    """pool5 has this many rows and columns. AlexNet and VGG keep their own."""
    stages: Annotated[tuple[int, ...], Field(min_length=1)] = (-1,)
    """These of a timm model's feature maps are stacked into pool5."""
    head_width: PositiveInt = 512
    """A new fc6 and fc7 have this many units. AlexNet and VGG keep their own."""
    dropout: Fraction = 0.0
    """This share of the units of fc6 and fc7 is dropped during fine-tuning."""
    neck_width: PositiveInt | None = None
    """A neck is a learned linear layer that narrows pool5 to this many channels. Only fine-tuning trains it."""
    extra_stages: tuple[int, ...] = ()
    """A shared map also holds these earlier feature maps, which only the proposer and the refiner read."""


def flatten(pool5: Tensor) -> Tensor:
    """Return `[N, C, G, G]` as `[N, G·G·C]`, which costs nothing in channels-last memory."""
    return pool5.permute(0, 2, 3, 1).flatten(1)


class Head(nn.Module):
    """The head computes fc6 and fc7, each after its ReLU, from flattened pool5."""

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
    before fine-tuning. The first `extra_channels` of the trunk's map are not part of pool5.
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
        extra_channels: int = 0,
    ) -> None:
        super().__init__()
        self.architecture, self.trunk, self.head = architecture, trunk, head
        self.neck = neck or nn.Identity()
        self.grid, self.patch_size, self.extra_channels = grid, patch_size, extra_channels
        self.mean, self.std = mean, std
        self.head_is_pretrained = head_is_pretrained

    def width(self, layer: str) -> int:
        return self.head.fc6.in_features if layer == "pool5" else self.head.fc7.out_features

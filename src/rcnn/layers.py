"""The layers that the learned proposer and the edge refiner share."""

import torch.nn.functional as F
from torch import Tensor, nn

from rcnn.parts import Maps

_PATCH = 8


def dense_map(maps: Maps) -> Tensor:
    """Return the trunk's `[h, w, C]` map. Crops have no such map, and patches of the pixels stand in for it."""
    if "trunk" in maps:
        return maps["trunk"].float()
    pixels = scale_pixels(maps["pixels"][None])
    size = [max(round(side / _PATCH), 1) * _PATCH for side in pixels.shape[2:]]
    return F.pixel_unshuffle(F.interpolate(pixels, size, mode="bilinear"), _PATCH)[0].permute(1, 2, 0)


def scale_pixels(pixels: Tensor) -> Tensor:
    """Turn uint8 `[B, H, W, 3]` images into float `[B, 3, H, W]` ones, from −2 to 2."""
    return (pixels.permute(0, 3, 1, 2).float() - 128) / 64


def drop_channels(maps: Tensor, share: float, *, training: bool) -> Tensor:
    """In training, set a random share of the channels of each of `[B, h, w, C]` maps to 0."""
    return F.dropout2d(maps.permute(0, 3, 1, 2), share, training).permute(0, 2, 3, 1)


def activate(features: Tensor) -> Tensor:
    """Normalise each cell of `[B, C, h, w]` features alone, so that no other cell matters, and rectify it."""
    cells = features.permute(0, 2, 3, 1)
    return F.layer_norm(cells, [cells.shape[-1]]).relu().permute(0, 3, 1, 2)


class Residual(nn.Module):
    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv(activate(features))


def residuals(width: int) -> nn.Sequential:
    """Return four residual convolutions, which together see 17 cells across."""
    return nn.Sequential(*(Residual(width, dilation) for dilation in (1, 2, 4, 1)))

"""A small convolutional network that looks around a box and says where each of its sides really is.

It knows no classes, and takes a map of any stride and width. Compare LocNet (Gidaris and Komodakis, 2016).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcnn.boxes import centres_and_sizes, from_centres, rescale, size_of
from rcnn.layers import residuals, scale_pixels
from rcnn.model.sampling import sampling_grid

GRID = 16
CONTEXT = 1.7
_PIXELS_PER_PART = 4
_BINS_PER_PART = 2
_L1_WEIGHT = 10
_LARGEST_ERROR = 2  # a sliver's error has no bound, and such outliers would flatten the calibration


def _sample(maps: Tensor, windows: Tensor, grid: int) -> Tensor:
    """Return `[B·N, C, grid, grid]` samples of `[B, C, h, w]` maps, in `[B, N, 4]` fractions of the image."""
    points = sampling_grid(windows.flatten(0, 1), grid).view(maps.shape[0], -1, grid, 2)
    samples = F.grid_sample(maps.float(), points, align_corners=False)
    return samples.permute(0, 2, 3, 1).contiguous().view(-1, grid, grid, maps.shape[1]).permute(0, 3, 1, 2)


class WindowNetwork(nn.Module):
    """This gives features on a grid over each window, which tell the object in its middle from the rest."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(channels, width)
        self.stem = nn.Sequential(
            nn.Conv2d(3, 24, _PIXELS_PER_PART, stride=_PIXELS_PER_PART), nn.ReLU(), nn.Conv2d(24, width, 3, padding=1)
        )
        self.position = nn.Parameter(0.1 * torch.randn(GRID, GRID, width))
        self.centre = nn.Linear(width, width)
        self.likeness = nn.Parameter(torch.randn(width, 1, 1))
        self.blocks = residuals(width)

    def forward(self, pixels: Tensor, trunk: Tensor, windows: Tensor) -> Tensor:
        """Return `[B·N, width, 16, 16]` for `[B, H, W, 3]` pixels, `[B, h, w, C]` maps and `[B, N, 4]` windows."""
        fractions = rescale(windows, size_of(pixels[0]), (1, 1))
        features = _sample(self.narrow(trunk).permute(0, 3, 1, 2), fractions, GRID)
        detail = self.stem(_sample(scale_pixels(pixels), fractions, GRID * _PIXELS_PER_PART))
        middle = slice(GRID * 3 // 8, GRID * 5 // 8)
        centre = features[:, :, middle, middle].mean(dim=(2, 3))
        # The cosine of each cell with the centre: what resembles the middle of the window is likely the object.
        likeness = (features * F.normalize(centre, dim=1)[..., None, None]).sum(dim=1, keepdim=True)
        likeness = likeness * (features.square().sum(dim=1, keepdim=True) + 1e-6).rsqrt()
        features = features + self.position.permute(2, 0, 1) + likeness * self.likeness
        features = features.to(detail.dtype) + detail + self.centre(centre)[..., None, None]
        return self.blocks(features.contiguous(memory_format=torch.channels_last)).relu()


class Edges(NamedTuple):
    """For x1, y1, x2 and y2 of N boxes, the `[N, 4, bins]` logits are over equal bins across the `[N, 4]` windows."""

    logits: Tensor
    windows: Tensor

    def _positions(self) -> Tensor:
        bins = self.logits.shape[-1]
        steps = (torch.arange(bins, device=self.logits.device) + 0.5) / bins
        starts, ends = self.windows[:, :2, None], self.windows[:, 2:, None]
        return (starts + steps * (ends - starts)).repeat(1, 2, 1)

    def boxes(self) -> Tensor:
        """Put each side at its expected position, and at least a pixel from the opposite one."""
        sides = (self.logits.softmax(dim=-1) * self._positions()).sum(dim=-1)
        return torch.cat([sides[:, :2], sides[:, 2:].maximum(sides[:, :2] + 1)], dim=1)

    def log_quality(self) -> Tensor:
        """Return roughly the log of the IoU to expect of `boxes()`. It is 0 where the network is sure of every side."""
        boxes = self.boxes()
        errors = (self.logits.softmax(dim=-1) * (self._positions() - boxes[..., None]).abs()).sum(dim=-1)
        return -(errors / (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)).sum(dim=1).clamp(max=_LARGEST_ERROR)

    def loss(self, objects: Tensor) -> Tensor:
        """Add the cross-entropy on the two bins nearest each true side, and its error as a share of the window."""
        bins = self.logits.shape[-1]
        starts, sizes = self.windows[:, :2].repeat(1, 2), (self.windows[:, 2:] - self.windows[:, :2]).repeat(1, 2)
        wanted = ((objects - starts) / sizes * bins - 0.5).clamp(0, bins - 1)
        indices = torch.arange(bins, device=objects.device)
        targets = (1 - (indices - wanted[..., None]).abs()).clamp(min=0)
        cross_entropy = -(targets * self.logits.log_softmax(dim=-1)).sum(dim=-1)
        error = ((self.logits.softmax(dim=-1) * indices).sum(dim=-1) - wanted).abs() / bins
        return (cross_entropy + _L1_WEIGHT * error).mean()


class EdgeNetwork(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.body = WindowNetwork(channels, width)
        self.across, self.down = (
            nn.Sequential(
                nn.Conv1d(2 * width, width, 3, padding=1), nn.ReLU(), nn.Conv1d(width, 2 * _BINS_PER_PART, 3, padding=1)
            )
            for _ in range(2)
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor, trunk: Tensor, boxes: Tensor) -> Edges:
        """Return the edges of B·N boxes, from `[B, H, W, 3]` pixels, `[B, h, w, C]` maps and `[B, N, 4]` boxes."""
        centres, sizes = centres_and_sizes(boxes)
        windows = from_centres(centres, sizes * CONTEXT)
        features = self.body(pixels, trunk, windows)
        left, right = _side_logits(self.across, features, line=(GRID, 1))
        top, bottom = _side_logits(self.down, features, line=(1, GRID))
        return Edges(torch.stack([left, top, right, bottom], dim=1).float(), windows.flatten(0, 1))


def _side_logits(head: nn.Module, features: Tensor, line: tuple[int, int]) -> tuple[Tensor, ...]:
    """Return the `[N, bins]` logits of two opposite sides, from the maximum and the mean of each column or row."""
    profile = torch.cat([F.max_pool2d(features, line), F.avg_pool2d(features, line)], dim=1).flatten(2)
    logits: Tensor = head(profile).unflatten(1, (2, _BINS_PER_PART))
    return logits.transpose(2, 3).flatten(2).unbind(1)

"""Sampling windows: from the pixels of an image, or from the cells of a feature map."""

from itertools import pairwise

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn.model.warp import Windows


def _cell_centres(extent: Tensor, count: int) -> Tensor:
    """`[N, 2, count]`: x and y of the centres of `count` equal parts of each window."""
    steps = (torch.arange(count, device=extent.device) + 0.5) / count
    return extent[:, :2, None] + steps * (extent[:, 2:] - extent[:, :2])[..., None]


def interpolate_with_opencv(image: Tensor, extent: Tensor, size: int) -> Tensor:
    """Bilinear `[N, 3, size, size]` float crops of a uint8 `[H, W, 3]` image, on the CPU."""
    pixels = image.numpy()
    corners = extent.double().numpy() * ((pixels.shape[1], pixels.shape[0]) * 2)
    crops = np.empty((len(extent), size, size, 3), np.uint8)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for crop, (x1, y1, x2, y2) in zip(crops, corners, strict=True):
        dx, dy = (x2 - x1) / size, (y2 - y1) / size
        to_image = np.array([[dx, 0, x1 + (dx - 1) / 2], [0, dy, y1 + (dy - 1) / 2]])
        cv2.warpAffine(pixels, to_image, (size, size), crop, flags, cv2.BORDER_REPLICATE)
    return torch.from_numpy(crops).permute(0, 3, 1, 2).float()


def interpolate_with_torch(image: Tensor, extent: Tensor, size: int) -> Tensor:
    """The same crops on any device, in one kernel. Several times slower than OpenCV on a CPU."""
    x, y = (_cell_centres(extent, size) * 2 - 1).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1).view(1, -1, size, 2)
    planes = image.permute(2, 0, 1)[None].float()
    crops = F.grid_sample(planes, grid, padding_mode="border", align_corners=False).round_()
    return crops.view(3, -1, size, size).transpose(0, 1).contiguous(memory_format=torch.channels_last)


def interpolate(image: Tensor, extent: Tensor, size: int) -> Tensor:
    return (interpolate_with_opencv if image.is_cpu else interpolate_with_torch)(image, extent, size)


def normalise(crops: Tensor, windows: Windows, mean: Tensor | None, std: Tensor) -> Tensor:
    """Interpolated crops as a trunk takes them, 0 (the mean) outside each window's visible part. In place.

    `mean` and `std` are RGB, from 0 to 255. With no `mean`, each crop's visible part gives its own.
    """
    crops, size = crops.permute(0, 2, 3, 1), crops.shape[-1]
    centres = _cell_centres(windows.extent, size)
    inside = (centres >= windows.visible[:, :2, None]) & (centres <= windows.visible[:, 2:, None])
    columns, rows = inside.float().unbind(1)
    if mean is None:
        counts = (rows.sum(1) * columns.sum(1)).clamp(min=1)
        mean = torch.einsum("nyxc,ny,nx->nc", crops, rows, columns) / counts[:, None]
    # Whole rows at a time: broadcasting over three channels would not vectorise.
    lines = crops.flatten(2).sub_(mean.view(-1, 1, 3).repeat(1, 1, size))
    lines.mul_((columns[:, :, None] / std).flatten(1)[:, None]).mul_(rows[:, :, None])
    return crops.permute(0, 3, 1, 2)


def sample_pixels(image: Tensor, windows: Windows, size: int, mean: Tensor | None, std: Tensor) -> Tensor:
    """Normalised `[N, 3, size, size]` crops of a uint8 `[H, W, 3]` image."""
    return normalise(interpolate(image, windows.extent, size), windows, mean, std)


def _summed_area_table(feature_map: Tensor) -> Tensor:
    """`[H + 1, W + 1, C]`: the sum of the cells above and to the left of each corner."""
    table = F.pad(feature_map, (0, 0, 1, 0, 1, 0)).float()
    if table.requires_grad or not table.is_cpu:
        return table.cumsum(0).cumsum(1)
    for axis in (0, 1):  # on a CPU, torch's cumsum does not vectorise over the channels
        for before, line in pairwise(table.unbind(axis)):
            line.add_(before)
    return table


def sample_map(feature_map: Tensor, windows: Windows, grid: int) -> Tensor:
    """`[N, C, grid, grid]`: the exact mean of an `[H, W, C]` map over each part of each window.

    The map is 0 outside a window's visible part. A part smaller than a cell is widened to one cell,
    which makes its mean the bilinear sample. Differentiable in the map.
    """
    height, width, channels = feature_map.shape
    table = _summed_area_table(feature_map)
    cells = torch.tensor([[width], [height]], device=table.device)

    centres = _cell_centres(windows.extent, grid) * cells
    part = (windows.extent[:, 2:] - windows.extent[:, :2]).abs()[..., None] * cells / grid
    low, high = windows.visible[:, :2, None] * cells, windows.visible[:, 2:, None] * cells
    starts, ends = (centres - part / 2).clamp(low, high), (centres + part / 2).clamp(low, high)
    shown, reach = (ends - starts) / part, (ends - starts).clamp(min=1)
    starts = ((starts + ends - reach) / 2).minimum(cells - reach).clamp(min=0)

    # The summed-area table is linear between its entries, so each side of a part reads two of them.
    sides = torch.stack([starts, starts + reach], dim=-1)
    before = sides.floor().minimum(cells[..., None] - 1)
    signs = torch.tensor([-1, 1], device=table.device) * (shown / reach)[..., None]
    x, y = torch.cat([before, before + 1], dim=-1).long().unbind(1)
    x_weight, y_weight = torch.cat([(1 - sides + before) * signs, (sides - before) * signs], dim=-1).unbind(1)
    entries = (y[:, :, None, :, None] * (width + 1) + x[:, None, :, None, :]).reshape(-1, 16)
    weights = (y_weight[:, :, None, :, None] * x_weight[:, None, :, None, :]).reshape(-1, 16)
    means = F.embedding_bag(entries, table.reshape(-1, channels), mode="sum", per_sample_weights=weights)
    return means.view(-1, grid, grid, channels).permute(0, 3, 1, 2)

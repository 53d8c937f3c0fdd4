"""Sampling windows: from the pixels of an image, or from the cells of a feature map."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn.boxes import Size, size_of
from rcnn.model.warp import Windows

Mean = tuple[float, ...] | Literal["region"]
"""The mean is one RGB colour, from 0 to 255, or that of each region's own visible part."""
_MOST_HALVINGS = 8


def _cell_centres(extent: Tensor, count: int) -> Tensor:
    """Return, as `[N, 2, count]`, the x and y of the centres of `count` equal parts of each window."""
    steps = (torch.arange(count, device=extent.device) + 0.5) / count
    return extent[:, :2, None] + steps * (extent[:, 2:] - extent[:, :2])[..., None]


def sampling_grid(extent: Tensor, size: int) -> Tensor:
    """Return the `[N, size, size, 2]` centres of the windows' parts, as `grid_sample` takes them."""
    x, y = (_cell_centres(extent, size) * 2 - 1).unbind(1)
    return torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)


def interpolate(image: Tensor, extent: Tensor, size: int) -> Tensor:
    """Return bilinear `[N, 3, size, size]` float crops of a uint8 `[H, W, 3]` image."""
    # Torch shares the crops among its threads if each has a view of the image. A graph would copy each view.
    views = 1 if torch.compiler.is_exporting() else extent.shape[0]
    planes = image.permute(2, 0, 1).float().expand(views, -1, -1, -1)
    points = sampling_grid(extent, size)
    points = points.flatten(0, 1)[None] if views == 1 else points
    crops = F.grid_sample(planes, points, padding_mode="border", align_corners=False).round_()
    return crops.permute(0, 2, 3, 1).contiguous().view(-1, size, size, 3).permute(0, 3, 1, 2)


def normalise(crops: Tensor, windows: Windows, mean: Mean, std: Sequence[float]) -> Tensor:
    """Subtract the mean from crops and divide by `std`, in place. Outside its window's visible part, a crop is 0."""
    crops, size = crops.permute(0, 2, 3, 1), crops.shape[-1]
    centres = _cell_centres(windows.extent, size)
    inside = (centres >= windows.visible[:, :2, None]) & (centres <= windows.visible[:, 2:, None])
    columns, rows = inside.float().unbind(1)
    if mean == "region":
        counts = (rows.sum(1) * columns.sum(1)).clamp(min=1)
        means = torch.einsum("nyxc,ny,nx->nc", crops, rows, columns) / counts[:, None]
    else:
        means = crops.new_tensor([mean])
    # Whole rows at a time: broadcasting over three channels would not vectorise.
    lines = crops.flatten(2).sub_(means[:, None].repeat(1, 1, size))
    lines.mul_((columns[:, :, None] / crops.new_tensor(std)).flatten(1)[:, None]).mul_(rows[:, :, None])
    return crops.permute(0, 3, 1, 2)


def sample_pixels(image: Tensor, windows: Windows, size: int, mean: Mean, std: Sequence[float]) -> Tensor:
    """Return normalised `[N, 3, size, size]` crops of a uint8 `[H, W, 3]` image."""
    return normalise(interpolate(image, windows.extent, size), windows, mean, std)


def resize(image: Tensor, size: Size | Tensor) -> Tensor:
    """Return a uint8 `[H, W, 3]` image at another size. Halving it first keeps bilinear sampling from aliasing."""
    size, is_graph = torch.as_tensor(size), torch.compiler.is_exporting()
    halves = torch.tensor(size_of(image)) // torch.tensor([[2**count] for count in range(_MOST_HALVINGS + 1)])
    halvings = (halves[1:] >= size).all(dim=1).sum()
    # A graph takes the same number of steps for any image, of which the spare ones change nothing.
    steps = halves[torch.arange(1, (_MOST_HALVINGS if is_graph else int(halvings)) + 1).minimum(halvings)]
    planes = image[None].permute(0, 3, 1, 2)
    if is_graph or not image.is_cpu:  # only the CPU can interpolate uint8
        planes = planes.float()
    for step in steps:
        planes = _bilinear(planes, step)
    return _bilinear(planes.float(), size).round().byte().permute(0, 2, 3, 1)[0].contiguous()


def _bilinear(planes: Tensor, size: Tensor) -> Tensor:
    width, height = size.tolist()
    torch._check(width > 0)  # an exporter cannot know this
    torch._check(height > 0)
    return F.interpolate(planes, (height, width), mode="bilinear")


def _summed_area_table(feature_map: Tensor) -> Tensor:
    """Return, as `[H + 1, W + 1, C]`, the sum of the cells above and to the left of each corner."""
    table = F.pad(feature_map, (0, 0, 1, 0, 1, 0)).float()
    if table.requires_grad or not table.is_cpu or torch.compiler.is_exporting():
        return table.cumsum(0).cumsum(1)
    for axis in (0, 1):  # on a CPU, torch's cumsum does not vectorise over the channels
        for before, line in pairwise(table.unbind(axis)):
            line.add_(before)
    return table


def _weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return `[N, C]` sums of the `[N, K]` rows of a table, each times its weight."""
    if not torch.compiler.is_exporting():
        return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
    # That would become a slow loop over N.
    pairs = zip(rows.unbind(1), weights.split(1, dim=1), strict=True)
    return reduce(torch.add, (table.index_select(0, own) * weight for own, weight in pairs))


def sample_map(feature_map: Tensor, windows: Windows, grid: int) -> Tensor:
    """Return, as `[N, C, grid, grid]`, the exact mean of an `[H, W, C]` map over each part of each window.

    The map is 0 outside a window's visible part. A part smaller than a cell is widened to one cell,
    which makes its mean the bilinear sample. Gradients reach the map.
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
    means = _weighted_sums(table.reshape(-1, channels), entries, weights)
    return means.view(-1, grid, grid, channels).permute(0, 3, 1, 2)

"""What pool5 units see: each unit is run as a detector, and its best regions are shown."""

import heapq
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, cast

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.ops import nms

from rcnn.data.images import load_image, shrink
from rcnn.errors import RcnnError
from rcnn.model.detector import Detector
from rcnn.model.encoder import CropEncoder, Encoder
from rcnn.model.receptive_field import receptive_field
from rcnn.model.sampling import sample_pixels
from rcnn.progress import track
from rcnn.reports.drawing import caption

TILE = 128
_LABEL_WIDTH = 84
_GREY = 128
_NMS_IOU = 0.1  # the paper shows a different thing in each crop, not one thing many times
_CANDIDATE_CHANNELS = 2048
_PROBE_SIDE = 448


class Unit(NamedTuple):
    row: int
    column: int
    channel: int


class Response(NamedTuple):
    activation: float
    path: Path
    box: list[float]


def _shape(encoder: Encoder) -> tuple[int, int, int]:
    grid = encoder.backbone.grid
    return grid, grid, encoder.backbone.width("pool5") // grid**2


def top_responses(
    detector: Detector, paths: Sequence[Path], units: Sequence[Unit] | None, count: int
) -> dict[Unit, list[Response]]:
    """Return each unit's `count` strongest regions after suppression. With no `units`, the centre cell's are watched.

    Only that many regions are held for a unit, however many are seen.
    """
    if detector.encoder.exact_trunk is None:
        raise RcnnError("an int8 trunk's receptive fields cannot be traced; give the detector that it was made from")
    encoder, shape = detector.encoder, _shape(detector.encoder)
    units = units or [Unit(shape[0] // 2, shape[1] // 2, channel) for channel in range(shape[2])][:_CANDIDATE_CHANNELS]
    if outside := [unit for unit in units if not all(0 <= at < side for at, side in zip(unit, shape, strict=True))]:
        raise RcnnError(f"pool5 has {shape} rows, columns and channels, so there is no unit {tuple(outside[0])}")
    rows, columns, channels = torch.tensor(units).T
    heaps: list[list[Response]] = [[] for _ in units]
    floors = torch.full((len(units),), -torch.inf)
    for path in track(paths, "Watching units"):
        pixels = load_image(path)
        (source, boxes), size = detector.propose(pixels), (pixels.shape[1], pixels.shape[0])
        with torch.no_grad():
            pool5 = encoder.pool5_of(source, boxes, size).cpu().unflatten(1, shape)
        activations = pool5[:, rows, columns, channels]
        for index in (activations > floors).any(dim=0).nonzero().flatten().tolist():
            heap, strong = heaps[index], activations[:, index] > floors[index]
            values, regions = activations[strong, index], boxes.cpu()[strong]
            for kept in nms(regions, values, _NMS_IOU)[:count]:
                push = heapq.heappush if len(heap) < count else heapq.heappushpop
                push(heap, Response(float(values[kept]), path, regions[kept].tolist()))
            floors[index] = heap[0].activation if len(heap) == count else -torch.inf
    return {unit: sorted(heap, reverse=True) for unit, heap in zip(units, heaps, strict=True) if heap}


def pick_units(responses: dict[Unit, list[Response]], count: int) -> dict[Unit, list[Response]]:
    """Pick the units whose weakest response is strongest, and pass over any that mostly repeat another's images."""
    picked: dict[Unit, list[Response]] = {}
    for unit in sorted(responses, key=lambda unit: -responses[unit][-1].activation):
        images = {response.path for response in responses[unit]}
        repeats = (len(images & {response.path for response in other}) for other in picked.values())
        if len(picked) < count and all(shared <= max(len(images) // 3, 1) for shared in repeats):
            picked[unit] = responses[unit]
    return picked


def field_in_window(encoder: Encoder, unit: Unit, window_size: Tensor) -> Tensor:
    """Return a unit's receptive field as fractions of its window, which is `window_size` px in the trunk's input."""
    grid, cell = encoder.backbone.grid, torch.tensor([unit.column, unit.row])
    if isinstance(encoder, CropEncoder):
        side = encoder.crop_size
        cells = _map_side(encoder, side)  # pool5 is the mean of these, as adaptive pooling divides them
        first, last = (cell * cells // grid).tolist(), (-(-(cell + 1) * cells // grid) - 1).tolist()
        return torch.tensor([*_field(encoder, side, *first)[:2], *_field(encoder, side, *last)[2:]]) / side
    cells = _map_side(encoder, _PROBE_SIDE)
    x1, _, x2, _ = _field(encoder, _PROBE_SIDE, cells // 2, cells // 2)
    reach = (x2 - x1 - _PROBE_SIDE / cells) / 2 / window_size
    return torch.cat([cell / grid - reach, (cell + 1) / grid + reach]).clamp(0, 1)


@lru_cache(4)
@torch.no_grad()
def _map_side(encoder: Encoder, side: int) -> int:
    return cast(torch.nn.Module, encoder.exact_trunk)(torch.zeros(1, 3, side, side, device=encoder.device)).shape[-1]


@lru_cache(64)
def _field(encoder: Encoder, side: int, column: int, row: int) -> tuple[int, int, int, int]:
    return receptive_field(cast(torch.nn.Module, encoder.exact_trunk), side, row, column)


def _tile(encoder: Encoder, unit: Unit, response: Response, strongest: float) -> Image.Image:
    image = load_image(response.path)
    pixels, size = torch.from_numpy(shrink(image, 8 * TILE)), (image.shape[1], image.shape[0])
    windows = encoder.encoding.warp(torch.tensor([response.box]), size)
    crop = sample_pixels(pixels, windows, TILE, (_GREY,) * 3, (1, 1, 1))[0].permute(1, 2, 0) + _GREY
    tile = Image.fromarray(crop.byte().numpy())
    window_size = (
        (windows.extent[0, 2:] - windows.extent[0, :2]) * torch.tensor(size) * encoder.encoding.image_size / max(size)
    )
    canvas = ImageDraw.Draw(tile)
    canvas.rectangle((field_in_window(encoder, unit, window_size) * (TILE - 1)).tolist(), outline="white", width=2)
    caption(canvas, f"{response.activation / (strongest or 1):.2f}", 0, 0, 12, (255, 255, 255))
    return tile


def unit_grid(encoder: Encoder, responses: dict[Unit, list[Response]]) -> Image.Image:
    """Draw a row for each unit: its windows, with the receptive field in white and the normalised activation."""
    if not responses:
        raise RcnnError("the images gave no proposals, so there is nothing to show")
    step = TILE + 2
    grid = Image.new("RGB", (_LABEL_WIDTH + step * max(map(len, responses.values())), step * len(responses)), "white")
    for row, (unit, best) in enumerate(responses.items()):
        caption(ImageDraw.Draw(grid), ",".join(map(str, unit)), 2, (row + 0.55) * step, 13, (255, 255, 255))
        for column, response in enumerate(best):
            grid.paste(_tile(encoder, unit, response, best[0].activation), (_LABEL_WIDTH + column * step, row * step))
    return grid

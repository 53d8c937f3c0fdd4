"""A region becomes features in one of two orders.

    regions=crop     pool5 = trunk(sample(image, windows))      the paper
    regions=shared   pool5 = sample(trunk(image), windows)      one pass per image

Windows are sampled from a *source*: the image in the first case, its feature map in the second. A backbone
with a neck then narrows pool5's channels.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcnn.boxes import Size
from rcnn.data.images import resize, shrink
from rcnn.errors import RcnnError
from rcnn.model.backbone import Backbone, flatten
from rcnn.model.bfloat16 import FrozenBfloat16
from rcnn.model.quantise import pack, unpack
from rcnn.model.sampling import interpolate, normalise, sample_map, sample_pixels
from rcnn.model.warp import Warp, Windows

PRECISIONS = ("auto", "float32", "mixed")
_MIN_TRUNK_INPUT, _CNN_STRIDE = 64, 32


@dataclass(frozen=True)
class Encoding:
    """How regions are presented to a backbone.

    `image_size` is the longer side: crops are cut from an image no larger, and a shared map is made at
    exactly that size. `mean` is RGB from 0 to 255, or None for each region's own. `precision` "auto"
    means bfloat16 on GPUs; "mixed" adds the CPUs that have it in hardware.
    """

    regions: str = "crop"
    warp: Warp = field(default_factory=Warp)
    image_size: int = 1024
    mean: tuple[float, ...] | None = None
    precision: str = "auto"


class RegionFeatures(NamedTuple):
    scoring: Tensor
    """`[N, D]` from the layer that the classifier reads."""
    pool5: Tensor
    """`[N, D5]`, from the same pass, for the regressors."""


class RegionEncoder(nn.Module, ABC):
    def __init__(self, backbone: Backbone, encoding: Encoding) -> None:
        super().__init__()
        self.backbone, self.encoding = backbone, encoding

    @property
    def device(self) -> torch.device:
        return self.backbone.head.fc6.weight.device

    @property
    def uses_bfloat16(self) -> bool:
        if self.device.type == "cuda":
            return self.encoding.precision != "float32" and torch.cuda.is_bf16_supported(False)
        is_cpu = self.device.type == "cpu"
        return is_cpu and self.encoding.precision == "mixed" and torch.cpu._is_avx512_bf16_supported()

    def autocast(self) -> torch.autocast:
        """Wraps the network alone, so that box arithmetic stays in float32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16)

    @abstractmethod
    def source(self, image: np.ndarray) -> Tensor:
        """`[H, W, C]`: what windows are sampled from."""

    @abstractmethod
    def sample(self, source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        """`[N, C, S, S]` on the source's device, for boxes in the pixels of an image of `image_size`."""

    @abstractmethod
    def sample_batch(self, sources: Sequence[Tensor], counts: Sequence[int], windows: Windows) -> Tensor:
        """The same for several images, of which each has so many of the windows."""

    @abstractmethod
    def pool5_of(self, source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        """`pool5` of the boxes' samples, by the quickest way. There may be no boxes."""

    def pool5(self, samples: Tensor) -> Tensor:
        """Flattened float32 pool5 of samples."""
        with self.autocast():
            return self.backbone.neck(samples.permute(0, 2, 3, 1)).flatten(1).float()

    def forward(self, pool5: Tensor, layer: str = "fc7") -> Tensor:
        with self.autocast():
            return self.backbone.head(pool5, layer).float()

    @torch.no_grad()
    def encode(self, source: Tensor, boxes: Tensor, image_size: Size, layer: str) -> RegionFeatures:
        """Features as the classifier knows them: it was fitted on cached ones, which have 8 bits."""
        pool5 = self.pool5_of(source, boxes, image_size)
        return RegionFeatures(unpack(*pack(self(pool5, layer))), pool5)

    def _normalisation(self, device: torch.device) -> tuple[Tensor | None, Tensor]:
        mean = self.encoding.mean
        std = torch.tensor(self.backbone.std, device=device) * 255
        return None if mean is None else std.new_tensor(mean), std


def _multiple(length: float, step: int) -> int:
    return max(round(length / step), 1) * step


class CropEncoder(RegionEncoder):
    @property
    def crop_size(self) -> int:
        return _multiple(self.backbone.architecture.crop_size, self.backbone.patch_size)

    def source(self, image: np.ndarray) -> Tensor:
        return torch.from_numpy(shrink(image, self.encoding.image_size))

    def sample(self, source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        windows = self.encoding.warp(boxes, image_size)
        return sample_pixels(source, windows, self.crop_size, *self._normalisation(source.device))

    def sample_batch(self, sources: Sequence[Tensor], counts: Sequence[int], windows: Windows) -> Tensor:
        crops = torch.cat(list(map(partial(interpolate, size=self.crop_size), sources, windows.extent.split(counts))))
        return normalise(crops, windows, *self._normalisation(crops.device))

    def pool5(self, samples: Tensor) -> Tensor:
        with self.autocast():
            maps = self.backbone.trunk(samples)
        grid = self.backbone.grid
        return super().pool5(maps if maps.shape[-1] == grid else F.adaptive_avg_pool2d(maps, grid))

    def pool5_of(self, source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        # A CPU is quickest when a batch's activations fit its cache; a GPU wants them large.
        pixels_per_batch = 800_000 if self.device.type == "cpu" else 50_000_000
        batch_size = max(pixels_per_batch // self.crop_size**2, 1)
        source, boxes = source.to(self.device), boxes.to(self.device)
        pool5 = torch.empty(len(boxes), self.backbone.width("pool5"), device=self.device)
        for start in range(0, len(boxes), batch_size):
            batch = slice(start, start + batch_size)
            pool5[batch] = self.pool5(self.sample(source, boxes[batch], image_size))
        return pool5

    def encode(self, source: Tensor, boxes: Tensor, image_size: Size, layer: str) -> RegionFeatures:
        scoring, pool5 = super().encode(source, boxes, image_size, layer)
        return RegionFeatures(scoring, unpack(*pack(pool5)))  # with no map to sample, pool5 is cached too


class SharedEncoder(RegionEncoder):
    def source(self, image: np.ndarray) -> Tensor:
        height, width = image.shape[:2]
        scale = self.encoding.image_size / max(height, width)
        # Whole cells, so that the map covers exactly the image. Small patches are a hierarchy's first step.
        cell = self.backbone.patch_size if self.backbone.patch_size > 4 else _CNN_STRIDE
        width, height = (_multiple(max(side * scale, _MIN_TRUNK_INPUT), cell) for side in (width, height))
        pixels = torch.from_numpy(resize(image, (width, height))).to(self.device)
        mean, std = self._normalisation(self.device)
        assert mean is not None
        is_frozen_on_cpu = self.uses_bfloat16 and pixels.is_cpu and not torch.is_grad_enabled()
        with self.autocast(), FrozenBfloat16() if is_frozen_on_cpu else nullcontext():
            feature_map = self.backbone.trunk(((pixels - mean) / std)[None].permute(0, 3, 1, 2))
        feature_map = feature_map[0].permute(1, 2, 0).contiguous()
        return feature_map if feature_map.requires_grad else feature_map.half()  # as it is cached

    def sample(self, source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        return sample_map(source, self.encoding.warp(boxes, image_size), self.backbone.grid)

    def sample_batch(self, sources: Sequence[Tensor], counts: Sequence[int], windows: Windows) -> Tensor:
        return torch.cat(list(map(partial(sample_map, grid=self.backbone.grid), sources, windows.split(counts))))

    def pool5_of(self, source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        narrow_map = self.backbone.neck(source.to(self.device).float())  # first, which leaves less to sample
        return flatten(self.sample(narrow_map, boxes.to(self.device), image_size))


ENCODERS: dict[str, type[CropEncoder | SharedEncoder]] = {"crop": CropEncoder, "shared": SharedEncoder}


def build_encoder(backbone: Backbone, encoding: Encoding) -> RegionEncoder:
    if encoding.regions == "shared" and encoding.mean is None:
        raise RcnnError("mean=region needs regions=crop: regions that share a map share one mean")
    return ENCODERS[encoding.regions](backbone, encoding).eval()

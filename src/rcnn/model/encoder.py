"""A region becomes features in one of two orders.

    regions=crop     pool5 = trunk(sample(image, windows))      the paper
    regions=shared   pool5 = sample(trunk(image), windows)      one pass per image

Windows are sampled from one of the encoder's maps, which is called the source: the pixels in the first case, and the
trunk's map in the second. A backbone with a neck then narrows pool5's channels.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import TypeAdapter
from torch import Tensor, nn

from rcnn.boxes import Size, exact, size_of
from rcnn.model.backbone import Architecture, Backbone, flatten
from rcnn.model.batches import crops_per_batch
from rcnn.model.bfloat16 import FrozenBfloat16, has_bfloat16
from rcnn.model.graphs import Input
from rcnn.model.int8 import Int8Trunk
from rcnn.model.packing import pack, unpack
from rcnn.model.sampling import Mean, interpolate, normalise, resize, sample_map, sample_pixels
from rcnn.model.warp import Warp, Windows
from rcnn.model.zoo import blank_backbone
from rcnn.parts import Maps, Part

Precision = Literal["auto", "float32", "mixed", "int8"]
_MIN_TRUNK_INPUT, _CNN_STRIDE = 64, 32


@dataclass(frozen=True)
class Encoding:
    """An encoding says how regions are presented to a backbone. Its fields are the run's settings of those names."""

    mean: Mean
    warp: Warp = field(default_factory=Warp)
    image_size: int = 1024
    precision: Precision = "auto"
    standardised_channels: int = 0
    """A shared map that is standardised has this many channels."""


class Description(NamedTuple):
    """The classifier reads the `[N, D]` features, and the regressors read the pool5 of the same pass."""

    features: Tensor
    pool5: Tensor


class Standardise(nn.Module):
    """This gives each channel of a map a mean of 0 and a variance of 1 over the training images.

    DINOv2's channels have large offsets, above which small networks learn far more slowly.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mean, self.deviation = nn.Buffer(torch.zeros(channels)), nn.Buffer(torch.ones(channels))

    def forward(self, feature_map: Tensor) -> Tensor:
        return (feature_map - self.mean) / self.deviation


class Encoder(Part):
    source: ClassVar[str]

    def __init__(self, backbone: Backbone, encoding: Encoding) -> None:
        super().__init__()
        self.backbone, self.encoding = backbone, encoding
        self.std = [255 * channel for channel in backbone.std]
        self.standardise = (
            Standardise(encoding.standardised_channels) if encoding.standardised_channels else nn.Identity()
        )
        self.eval()

    def forward(self, image: Tensor, working_side: int | None = None) -> Maps:
        """Return the maps of a uint8 `[H, W, 3]` image, at `working_side` or else at `image_size`."""
        return self.maps_of([image], [self.scaled(image, torch.tensor(working_side or self.encoding.image_size))])[0]

    def scaled(self, image: Tensor, working_side: Tensor) -> Tensor:
        size = exact(size_of(image))
        return resize(image, self.working_size(size, working_side / size.max()).long())

    def working_size(self, size: Tensor, scale: Tensor) -> Tensor:
        raise NotImplementedError

    def maps_of(self, images: Sequence[Tensor], pixels: Sequence[Tensor]) -> list[Maps]:
        """Return the maps of images, given each also as it is `scaled`. Those must all have one size."""
        raise NotImplementedError

    def trunk_input(self) -> Input:
        """Describe what a graph of the trunk is given, with the channels last."""
        raise NotImplementedError

    def trunk_examples(self, maps: Maps, boxes: Tensor) -> Tensor:
        """Return what the trunk is given for an image and these boxes."""
        raise NotImplementedError

    def sample(self, source: Tensor, windows: Windows) -> Tensor:
        """Return the `[N, C, S, S]` content of the windows, on the source's device."""
        raise NotImplementedError

    def sample_batch(self, sources: Sequence[Tensor], windows: Windows, counts: Sequence[int]) -> Tensor:
        """Sample several images, of which each has so many of the windows."""
        return torch.cat(list(map(self.sample, sources, windows.split(counts))))

    def pool5(self, samples: Tensor) -> Tensor:
        """Return the flattened float32 pool5 of samples."""
        with self.autocast():
            return self.backbone.neck(samples.permute(0, 2, 3, 1)).flatten(1).float()

    def pool5_of(self, source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        """Return the pool5 of the boxes' samples, by the quickest way. There may be no boxes."""
        raise NotImplementedError

    def head(self, pool5: Tensor, layer: str = "fc7") -> Tensor:
        with self.autocast():
            return self.backbone.head(pool5, layer).float()

    def describe(self, maps: Maps, boxes: Tensor, layer: str) -> Description:
        """Encode boxes. The features are rounded to 8 bits, because the classifier was fitted on such cached ones."""
        pool5 = self.pool5_of(maps[self.source], boxes, size_of(maps["image"]))
        return Description(unpack(*pack(self.head(pool5, layer))), pool5)

    @property
    def device(self) -> torch.device:
        return self.backbone.head.fc6.weight.device

    @property
    def uses_bfloat16(self) -> bool:
        if self.device.type == "cuda":
            return self.encoding.precision != "float32" and torch.cuda.is_bf16_supported(including_emulation=False)
        is_cpu = self.device.type == "cpu"
        return is_cpu and self.encoding.precision in ("mixed", "int8") and has_bfloat16()

    def autocast(self) -> AbstractContextManager[Any]:
        """This wraps the network alone, so that box arithmetic stays in float32."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.uses_bfloat16 else nullcontext()

    @property
    def is_int8(self) -> bool:
        return isinstance(self.backbone.trunk, Int8Trunk)

    @property
    def exact_trunk(self) -> nn.Module | None:
        """This is the trunk in floats. An int8 detector of format 2 or 3 has none."""
        trunk = self.backbone.trunk
        return trunk.exact if isinstance(trunk, Int8Trunk) else trunk

    def use_float32(self, *, keep_int8: bool = False) -> None:
        """Give up bfloat16, and also an int8 trunk if its float weights are there."""
        self.encoding = replace(self.encoding, precision="float32")
        if self.exact_trunk is not None and not keep_int8:
            self.backbone.trunk = self.exact_trunk

    def settings(self) -> dict[str, Any]:
        architecture, encoding = asdict(self.backbone.architecture), asdict(self.encoding)
        trunks = {"int8": self.is_int8, "floats": self.exact_trunk is not None}
        return {"architecture": architecture, "encoding": encoding, **trunks}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        backbone = blank_backbone(TypeAdapter(Architecture).validate_python(settings["architecture"]))
        if settings["int8"]:
            backbone.trunk = Int8Trunk(backbone.trunk if settings.get("floats") else None)
        return cls(backbone, TypeAdapter(Encoding).validate_python(settings["encoding"]))


class CropEncoder(Encoder):
    kind, source = "crop", "pixels"

    def __init__(self, backbone: Backbone, encoding: Encoding) -> None:
        super().__init__(backbone, encoding)
        self._batch_sizes: dict[torch.device, int] = {}

    @property
    def crop_size(self) -> int:
        patch_size = self.backbone.patch_size
        return max(round(self.backbone.architecture.crop_size / patch_size), 1) * patch_size

    def working_size(self, size: Tensor, scale: Tensor) -> Tensor:
        return (size * scale.clamp(max=1)).round().clamp(min=1)

    def maps_of(self, images: Sequence[Tensor], pixels: Sequence[Tensor]) -> list[Maps]:
        return [{"image": image, "pixels": own} for image, own in zip(images, pixels, strict=True)]

    def trunk_input(self) -> Input:
        return Input(torch.zeros(2, self.crop_size, self.crop_size, 3), free_axes=(0,))

    def trunk_examples(self, maps: Maps, boxes: Tensor) -> Tensor:
        return self.sample(maps["pixels"], self.encoding.warp(boxes, size_of(maps["image"])))

    def sample(self, source: Tensor, windows: Windows) -> Tensor:
        return sample_pixels(source, windows, self.crop_size, self.encoding.mean, self.std)

    def sample_batch(self, sources: Sequence[Tensor], windows: Windows, counts: Sequence[int]) -> Tensor:
        """An image has only a few of a batch's crops, so they are normalised all at once."""
        pairs = zip(sources, windows.extent.split(list(counts)), strict=True)
        crops = torch.cat([interpolate(source, extent, self.crop_size) for source, extent in pairs])
        return normalise(crops, windows, self.encoding.mean, self.std)

    def pool5(self, samples: Tensor) -> Tensor:
        with self.autocast():
            maps = self.backbone.trunk(samples)[:, self.backbone.extra_channels :]
        grid = self.backbone.grid
        return super().pool5(maps if maps.shape[-1] == grid else F.adaptive_avg_pool2d(maps, grid))

    def pool5_of(self, source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        if self.device not in self._batch_sizes:
            self._batch_sizes[self.device] = crops_per_batch(self.pool5, self.crop_size, self.device)
        batch_size = self._batch_sizes[self.device]
        source, boxes = source.to(self.device).float(), boxes.to(self.device)
        pool5 = torch.empty(len(boxes), self.backbone.width("pool5"), device=self.device)
        for start in range(0, len(boxes), batch_size):
            batch = slice(start, start + batch_size)
            pool5[batch] = self.pool5(self.sample(source, self.encoding.warp(boxes[batch], image_size)))
        return pool5

    def describe(self, maps: Maps, boxes: Tensor, layer: str) -> Description:
        features, pool5 = super().describe(maps, boxes, layer)
        return Description(features, unpack(*pack(pool5)))  # with no map to sample, pool5 is cached too


class SharedEncoder(Encoder):
    kind, source = "shared", "trunk"

    @property
    def cell(self) -> int:
        """The trunk's input is whole cells of this side, so that its map covers exactly the image."""
        # Small patches are a hierarchy's first step.
        return self.backbone.patch_size if self.backbone.patch_size > 4 else _CNN_STRIDE

    def working_size(self, size: Tensor, scale: Tensor) -> Tensor:
        return ((size * scale).clamp(min=_MIN_TRUNK_INPUT) / self.cell).round() * self.cell

    def _normalised(self, pixels: Tensor) -> Tensor:
        mean, std = torch.tensor([self.encoding.mean, self.std], device=pixels.device)
        return ((pixels - mean) / std).permute(0, 3, 1, 2)

    def maps_of(self, images: Sequence[Tensor], pixels: Sequence[Tensor]) -> list[Maps]:
        is_frozen_on_cpu = self.uses_bfloat16 and pixels[0].is_cpu and not torch.is_grad_enabled()
        with self.autocast(), FrozenBfloat16() if is_frozen_on_cpu else nullcontext():
            trunks = self.backbone.trunk(self._normalised(torch.stack(list(pixels))))
        trunks = self.standardise(trunks.permute(0, 2, 3, 1)).contiguous()
        trunks = trunks if trunks.requires_grad else trunks.half()  # as cached
        return [{"image": images[row], "pixels": own, "trunk": trunks[row]} for row, own in enumerate(pixels)]

    def trunk_input(self) -> Input:
        return Input(torch.zeros(1, 7 * self.cell, 9 * self.cell, 3), free_axes=(1, 2))

    def trunk_examples(self, maps: Maps, boxes: Tensor) -> Tensor:
        return self._normalised(maps["pixels"][None])

    def sample(self, source: Tensor, windows: Windows) -> Tensor:
        return sample_map(source[..., self.backbone.extra_channels :], windows, self.backbone.grid)

    def pool5_of(self, source: Tensor, boxes: Tensor, image_size: Size) -> Tensor:
        own_channels = source[..., self.backbone.extra_channels :].to(self.device).float()
        narrow_map = self.backbone.neck(own_channels)  # first, which leaves less to sample
        return flatten(
            sample_map(narrow_map, self.encoding.warp(boxes.to(self.device), image_size), self.backbone.grid)
        )

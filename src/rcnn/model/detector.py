"""A detector is an encoder, a proposer and a list of stages."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from rcnn.boxes import size_of
from rcnn.data.images import ImageLike, load_image
from rcnn.errors import RcnnError
from rcnn.model.catalogue import describe, rebuild, stored_proposer
from rcnn.model.encoder import Encoder
from rcnn.model.int8 import needs_examples, quantised
from rcnn.model.interface import BaseDetector, Prepared
from rcnn.model.mask_head import MaskHead, MaskStage
from rcnn.model.stages import Stage
from rcnn.model.storage import Header, read_detector, write_detector
from rcnn.model.tiling import Tiling
from rcnn.parts import Maps
from rcnn.proposals.base import Proposer
from rcnn.regions import Regions

FILE_NAME = "detector.safetensors"
_CALIBRATION_CROPS = 256


class Detector(BaseDetector):
    """This is a trained R-CNN. `Detector.load(path)(image)` detects in an image, as `BaseDetector` describes."""

    def __init__(
        self,
        encoder: Encoder,
        proposer: Proposer,
        stages: Sequence[Stage],
        classes: Sequence[str],
        category_ids: Sequence[int | str] = (),
        images: dict[str, list[str]] | None = None,
        tiling: Tiling | None = None,
    ) -> None:
        tiling = tiling or Tiling("off", encoder.encoding.image_size)
        super().__init__(proposer, classes, category_ids, images or {}, tiling)
        self.encoder, self.stages = encoder, nn.ModuleList(stages)
        self.eval()

    def forward(
        self,
        image: Tensor,
        proposals: Regions | None = None,
        working_side: int | None = None,
        min_score: float | Tensor | None = None,
        maps: Maps | None = None,
    ) -> Regions:
        """Make one pass over a uint8 `[H, W, 3]` image. Its `maps` and `proposals` may have been computed ahead.

        Every detection is returned, but a mask head spends time only on those that `passes_threshold` will keep.
        """
        maps = self.encoder(image, working_side) if maps is None else maps
        regions = self.proposer(image, maps) if proposals is None else proposals
        for stage in self.stages:
            if isinstance(stage, MaskHead):
                regions = regions.replace(is_wanted=self.passes_threshold(regions, min_score))
            regions = stage(regions, maps, self.encoder)
        return regions

    def encode_ahead(self, images: list[Prepared], tiling: Tiling) -> list[Prepared]:
        by_shape, images = defaultdict(list), list(images)
        for place, image in enumerate(images):
            if tiling.takes_one_pass(size_of(image.pixels)):
                (one,), whole = tiling.passes(size_of(image.pixels)), image.pixels.to(self.device)
                pixels = self.encoder.scaled(whole, torch.tensor(one.working_side))
                by_shape[pixels.shape].append((place, whole, pixels))
        for group in by_shape.values():
            places, wholes, scaled = zip(*group, strict=True)
            for place, maps in zip(places, self.encoder.maps_of(wholes, scaled), strict=True):
                images[place] = images[place]._replace(pixels=maps["image"], maps=maps)
        return images

    @torch.no_grad()
    def propose(self, image: ImageLike) -> tuple[Tensor, Tensor]:
        """Return the map that an image's windows are sampled from, and the image's proposals."""
        maps = self.encoder(torch.from_numpy(load_image(image)).to(self.device))
        return maps[self.encoder.source], self.proposer(maps["image"], maps).boxes

    def stored_paste_threshold(self) -> float | None:
        return next((stage.paste_threshold.item() for stage in self.stages if isinstance(stage, MaskStage)), None)

    @property
    def device(self) -> torch.device:
        return self.encoder.device

    def to(self, device: str | torch.device) -> Self:  # type: ignore[override]
        try:
            torch.zeros(1, device=device)
        except (RuntimeError, AssertionError) as error:
            raise RcnnError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from error
        return super().to(device)

    def quantise(self, images: Sequence[ImageLike] = ()) -> Self:
        """Give the trunk an int8 twin, which is quicker on a CPU. Convolutions need a few typical images for it."""
        encoder = self.to("cpu").encoder
        if encoder.is_int8:
            raise RcnnError("this detector has an int8 trunk already")
        trunk, examples = encoder.backbone.trunk, []
        if needs_examples(trunk):
            examples = [self._trunk_examples(image, _CALIBRATION_CROPS // len(images)) for image in images]
            if not (examples := [batch for batch in examples if len(batch)]):
                raise RcnnError("a convolutional trunk is quantised on a few typical images, which must have proposals")
        encoder.backbone.trunk = quantised(trunk, encoder.trunk_input(), examples)
        return self

    @torch.no_grad()
    def _trunk_examples(self, image: ImageLike, crops: int) -> Tensor:
        pixels = torch.from_numpy(load_image(image))
        passes = self.tiling.passes(size_of(pixels))
        middle = passes[len(passes) // 2]
        maps = self.encoder(middle.cut(pixels), middle.working_side)
        boxes = self.proposer(maps["image"], maps).boxes
        return self.encoder.trunk_examples(maps, boxes[:: max(len(boxes) // max(crops, 1), 1)])

    def save(self, path: str | os.PathLike[str]) -> None:
        parts = describe(self.encoder), describe(stored_proposer(self.proposer)), list(map(describe, self.stages))
        write_detector(
            Path(path), Header(self.classes, self.category_ids, self.images, *parts, self.tiling), self.state_dict()
        )

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], device: str | torch.device = "cpu", proposer: Proposer | None = None
    ) -> Self:
        """Read a detector file, or a run folder's. This needs no network, and runs no code from the file.

        A detector that was trained with the user's own proposer takes a new `proposer` of that class, and gives it
        any weights that it had.
        """
        path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
        header, tensors = read_detector(path)
        is_trained_elsewhere = header.proposer.kind == "given" and any(name.startswith("proposer.") for name in tensors)
        if proposer is None and is_trained_elsewhere:
            origin = header.proposer.settings["origin"]
            raise RcnnError(f"{path} has weights for {origin}; load it with Detector.load(path, proposer=...)")
        try:
            proposer = rebuild(header.proposer, Proposer) if proposer is None else proposer
            stages = [rebuild(stage, Stage) for stage in header.stages]
            encoder = rebuild(header.encoder, Encoder)
            detector = cls(encoder, proposer, stages, header.classes, header.category_ids, header.images, header.tiling)
            detector.load_state_dict(tensors)
        except (KeyError, TypeError, RuntimeError, ValueError) as error:
            raise RcnnError(f"{path} is damaged, or does not fit its parts: {' '.join(str(error).split())}") from error
        return detector.requires_grad_(False).to(device)

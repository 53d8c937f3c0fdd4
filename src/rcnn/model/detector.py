"""A detector is an encoder, a proposer and a list of stages."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self, cast, overload

import numpy as np
import torch
from torch import Tensor, nn

from rcnn.boxes import covered_fraction, size_of
from rcnn.data.images import ImageLike, load_image
from rcnn.errors import RcnnError
from rcnn.masks import MaskedDetections, as_detections, class_map
from rcnn.model.catalogue import describe, rebuild, stored_proposer
from rcnn.model.encoder import CropEncoder, Encoder
from rcnn.model.int8 import quantised
from rcnn.model.mask_head import MaskHead, MaskStage
from rcnn.model.stages import Stage
from rcnn.model.storage import Header, read_detector, write_detector
from rcnn.model.tiling import Pass, Tiles, Tiling
from rcnn.progress import map_in_threads
from rcnn.proposals.base import Proposer, checked_boxes
from rcnn.regions import Detections, Regions

FILE_NAME = "detector.safetensors"
_CALIBRATION_CROPS = 256

Boxes = Tensor | np.ndarray


class Detector(nn.Module):
    """A trained R-CNN. `Detector.load(path)(image)` gives boxes, probabilities and labels, and masks if it has them.

    `category_ids` has each class's id in the data that it was trained on, and `images` has the digests of the image
    files that its run used, by role: train, val and test.
    """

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
        super().__init__()
        self.encoder, self.proposer, self.stages = encoder, proposer, nn.ModuleList(stages)
        self.classes, self.category_ids = list(classes), list(category_ids or range(1, len(classes) + 1))
        self.images, self.tiling = images or {}, tiling or Tiling("off", encoder.encoding.image_size)
        self.min_scores = nn.Buffer(torch.full((len(classes),), 0.5))
        self.eval()

    def forward(
        self,
        image: Tensor,
        proposals: Regions | None = None,
        working_side: int | None = None,
        min_score: float | None = None,
    ) -> Regions:
        """Make one pass over a uint8 `[H, W, 3]` image. `proposals` stand in for the proposer's.

        Every detection is returned, but a mask head spends time only on those that `passes_threshold` will keep.
        """
        maps = self.encoder(image, working_side)
        regions = self.proposer(image, maps) if proposals is None else proposals
        for stage in self.stages:
            if isinstance(stage, MaskHead):
                regions = regions.replace(is_wanted=self.passes_threshold(regions, min_score))
            regions = stage(regions, maps, self.encoder)
        return regions

    def passes_threshold(self, found: Regions, min_score: float | None = None) -> Tensor:
        """Tell which detections score at least `min_score` or, if that is None, their class's own threshold."""
        return found.scores >= (self.min_scores[found.labels] if min_score is None else min_score)

    @overload
    def __call__(
        self,
        image: ImageLike,
        min_score: float | None = None,
        proposals: Boxes | None = None,
        tiles: Tiles | None = None,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        image: list[ImageLike] | tuple[ImageLike, ...],
        min_score: float | None = None,
        proposals: Sequence[Boxes] | None = None,
        tiles: Tiles | None = None,
    ) -> list[Detections]: ...

    def __call__(self, image, min_score=None, proposals=None, tiles=None):  # type: ignore[no-untyped-def]
        """Detect in one image of any kind, or in each of a list or 4-D batch of images.

        `min_score` is a probability; None uses each class's own threshold. `proposals` are `[N, 4]` xyxy
        boxes to use in place of the proposer's. `tiles` is "auto", "off" or a tile's side in the image's pixels,
        in place of the stored choice. The results are on the CPU. With masks, they are `MaskedDetections`.
        """
        if min_score is not None and not 0 <= min_score <= 1:
            raise RcnnError(f"min_score is a probability, from 0 to 1; got {min_score}")
        tiling = self.tiling.with_tiles(tiles)
        if not isinstance(image, list | tuple) and getattr(image, "ndim", 0) != 4:
            return self.detect(*self.prepare(image, proposals, tiling), min_score, tiling)
        proposals = [None] * len(image) if proposals is None else proposals
        if len(proposals) != len(image):
            raise RcnnError(f"got {len(image)} images but {len(proposals)} sets of proposals")
        pairs = zip(image, proposals, strict=True)
        prepared = map_in_threads(lambda pair: self.prepare(pair[0], pair[1], tiling), pairs, self.feeder_threads)
        return [self.detect(pixels, regions, min_score, tiling) for pixels, regions in prepared]

    def prepare(self, image: ImageLike, proposals: Boxes | None, tiling: Tiling) -> tuple[Tensor, Regions | None]:
        """Do what needs no network, and so can run ahead of it: read an image, and search it if that is possible."""
        pixels = torch.from_numpy(load_image(image))
        if proposals is not None:
            return pixels, Regions(checked_boxes(proposals, size_of(pixels), "proposals"))
        can_search = not self.proposer.reads_maps and tiling.takes_one_pass(size_of(pixels))
        return pixels, self.proposer(pixels, {}) if can_search else None

    @torch.no_grad()
    def detect(self, pixels: Tensor, proposals: Regions | None, min_score: float | None, tiling: Tiling) -> Detections:
        """Run `forward` on each pass over a prepared image, and keep the detections that pass the thresholds."""
        found = tiling.detect(size_of(pixels), partial(self.run_pass, pixels, proposals, min_score))
        return as_detections(found[self.passes_threshold(found, min_score)], size_of(pixels))

    def segment(self, image: ImageLike, tiles: Tiles | None = None) -> Tensor:
        """Return an image's `[H, W]` class map, in which 0 is the background and class k is k + 1."""
        if getattr(image, "ndim", 0) == 4 or isinstance(image, list | tuple):
            raise RcnnError("segment takes one image; call it for each image of a batch")
        found = self(image, self.paste_threshold, tiles=tiles)
        return torch.from_numpy(class_map(cast(MaskedDetections, found))).long()

    def run_pass(self, pixels: Tensor, proposals: Regions | None, min_score: float | None, one: Pass) -> Regions:
        if proposals is not None:
            is_inside = covered_fraction(proposals.boxes, proposals.boxes.new_tensor([one.window]))[:, 0] > 0.999
            proposals = proposals[is_inside].shift(-one.window[0], -one.window[1]).to(self.device)
        return super().__call__(one.cut(pixels).to(self.device), proposals, one.working_side, min_score)

    @torch.no_grad()
    def propose(self, image: ImageLike) -> tuple[Tensor, Tensor]:
        """Return the map that an image's windows are sampled from, and the image's proposals."""
        maps = self.encoder(torch.from_numpy(load_image(image)).to(self.device))
        return maps[self.encoder.source], self.proposer(maps["image"], maps).boxes

    @property
    def feeder_threads(self) -> int:
        """This many images are prepared at once. On a CPU, the network has a use for every core."""
        return 1 if self.device.type == "cpu" else min(torch.get_num_threads(), 8)

    @property
    def thresholds(self) -> dict[str, float]:
        return dict(zip(self.classes, self.min_scores.tolist(), strict=True))

    @property
    def has_masks(self) -> bool:
        return any(isinstance(stage, MaskStage) for stage in self.stages[-1:])

    @property
    def paste_threshold(self) -> float:
        """`segment` pastes the masks of the detections that score at least this."""
        if not self.has_masks:
            raise RcnnError("this detector has no masks; train one with masks=head")
        return cast(MaskStage, self.stages[-1]).paste_threshold.item()

    @property
    def device(self) -> torch.device:
        return self.encoder.device

    def to(self, device: str | torch.device) -> Self:  # type: ignore[override]
        try:
            torch.zeros(1, device=device)
        except (RuntimeError, AssertionError) as error:
            raise RcnnError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from error
        return super().to(device)

    def quantise(self, images: Sequence[ImageLike]) -> Self:
        """Change the trunk to int8, which is quicker on a CPU. Its ranges are set on crops of a few typical images."""
        encoder = self.to("cpu").encoder
        if encoder.is_int8 or not isinstance(encoder, CropEncoder):
            raise RcnnError("only a float detector with regions=crop can be quantised")
        crops: list[Tensor] = []
        for image in map(load_image, images):
            source, boxes = self.propose(image)
            some = boxes[:: max(len(boxes) * len(images) // _CALIBRATION_CROPS, 1)]
            crops += encoder.sample(source, encoder.encoding.warp(some, (image.shape[1], image.shape[0])))
        if not crops:
            raise RcnnError("quantising needs an image that has proposals")
        encoder.backbone.trunk = quantised(encoder.backbone.trunk, torch.stack(crops))
        return self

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

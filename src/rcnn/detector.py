"""Propose, encode, score, refine, suppress."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self, overload

import numpy as np
import torch
from torch import Tensor, nn

from rcnn.boxes import Size, clip, decode
from rcnn.data.images import ImageLike, load_image
from rcnn.errors import RcnnError
from rcnn.model.encoder import CropEncoder, RegionEncoder, RegionFeatures, build_encoder
from rcnn.model.int8 import Int8Trunk, quantised
from rcnn.model.linear import LinearModels
from rcnn.model.postprocess import Detections, Postprocess, select
from rcnn.model.storage import Header, read_detector, write_detector
from rcnn.model.zoo import blank_backbone
from rcnn.progress import map_in_threads
from rcnn.proposals.opencv import OpenCVSearch
from rcnn.proposals.search import Search
from rcnn.proposals.selective import SelectiveSearch
from rcnn.proposals.stored import checked_boxes

FILE_NAME = "detector.safetensors"
SEARCHES: dict[str, type[Search]] = {"selective": SelectiveSearch, "opencv": OpenCVSearch}

_CALIBRATION_CROPS = 256

Boxes = Tensor | np.ndarray


@dataclass(eq=False, repr=False)
class Detector:
    """A trained R-CNN. `Detector.load(path)(image)` gives boxes, probabilities and labels."""

    classes: list[str]
    category_ids: list[int | str]
    """Each class's id in the data that it was trained on."""
    search: Search | None
    encoder: RegionEncoder
    linear: LinearModels
    postprocess: Postprocess
    images: dict[str, list[str]] = field(default_factory=dict)
    """The digests of the image files that its run used, by role: train, val and test."""

    @overload
    def __call__(
        self, image: ImageLike, min_score: float | None = None, proposals: Boxes | None = None
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        image: list[ImageLike] | tuple[ImageLike, ...],
        min_score: float | None = None,
        proposals: Sequence[Boxes] | None = None,
    ) -> list[Detections]: ...

    def __call__(self, image, min_score=None, proposals=None):  # type: ignore[no-untyped-def]
        """Detect in one image, or in each of a list or 4-D batch of images.

        `min_score` is a probability; None uses each class's own threshold. `proposals` are `[N, 4]` xyxy
        boxes to use in place of the search. The results are on the CPU.
        """
        if min_score is not None and not 0 <= min_score <= 1:
            raise RcnnError(f"min_score is a probability, from 0 to 1; got {min_score}")
        if isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4:
            proposals = [None] * len(image) if proposals is None else proposals
            if len(proposals) != len(image):
                raise RcnnError(f"got {len(image)} images but {len(proposals)} sets of proposals")
            pairs = zip(image, proposals, strict=True)
            prepared = map_in_threads(lambda pair: self.prepare(*pair), pairs, self.feeder_threads)
            return [self(pixels, min_score, boxes) for pixels, boxes in prepared]

        pixels, boxes = self.prepare(image, proposals)
        size = pixels.shape[1], pixels.shape[0]
        with torch.no_grad():
            source = self.encoder.source(pixels)

        def encode(regions: Tensor) -> RegionFeatures:
            return self.encoder.encode(source, regions, size, self.linear.layer)

        return self.confident(self.calibrate(self.detect(boxes, encode(boxes), size, encode)), min_score)

    def prepare(self, image: ImageLike, proposals: Boxes | None = None) -> tuple[np.ndarray, Tensor]:
        """The part that runs on the CPU whatever the device: an image's pixels and its proposals."""
        pixels = load_image(image)
        if proposals is None:
            return pixels, self.propose(pixels)
        boxes = torch.as_tensor(proposals).detach().cpu().float()
        return pixels, torch.from_numpy(checked_boxes(boxes, (pixels.shape[1], pixels.shape[0]), "proposals"))

    @property
    def feeder_threads(self) -> int:
        """How many images to prepare at once. On a CPU, the network has a use for every core."""
        return 1 if self.device.type == "cpu" else min(torch.get_num_threads(), 8)

    def propose(self, pixels: np.ndarray) -> Tensor:
        if self.search is None:
            raise RcnnError("this detector was trained on proposals from a file, so it must be given proposals")
        return torch.from_numpy(self.search(pixels, torch.get_num_threads()))

    def detect(
        self,
        proposals: Tensor,
        features: RegionFeatures,
        size: Size,
        encode: Callable[[Tensor], RegionFeatures] | None = None,
    ) -> Detections:
        """Uncalibrated detections from encoded proposals. With no `encode`, boxes are not refined."""
        proposals, scores = proposals.to(self.device), self.linear.scores(features.scoring)
        if encode is None:
            return self.postprocess(proposals, proposals[:, None].expand(-1, len(self.classes), 4), scores)
        refined = self.refine(proposals, features, size)
        if self.postprocess.second_pass:
            best_scores, best_labels = scores.max(dim=1)
            rows = best_scores.topk(min(self.postprocess.second_pass, len(scores))).indices
            again = refined[rows, best_labels[rows]]
            again = again[(again[:, 2:] > again[:, :2]).all(dim=1)]
            features = encode(again)
            proposals = torch.cat([proposals, again])
            scores = torch.cat([scores, self.linear.scores(features.scoring)])
            refined = torch.cat([refined, self.refine(again, features, size)])
        return self.postprocess(proposals, refined, scores)

    def refine(self, proposals: Tensor, features: RegionFeatures, size: Size) -> Tensor:
        """`[N, C, 4]`: each proposal as each class's regressor moves it."""
        return clip(decode(proposals[:, None], self.linear.deltas(features.pool5)), size)

    def calibrate(self, detections: Detections) -> Detections:
        scores = self.linear.probabilities(detections["scores"], detections["labels"])
        return select({**detections, "scores": scores}, scores.argsort(descending=True, stable=True))

    def confident(self, detections: Detections, min_score: float | None = None) -> Detections:
        threshold = self.linear.thresholds.cpu()[detections["labels"]] if min_score is None else min_score
        return select(detections, detections["scores"] >= threshold)

    @property
    def thresholds(self) -> dict[str, float]:
        return dict(zip(self.classes, self.linear.thresholds.tolist(), strict=True))

    @property
    def learned_classes(self) -> list[str]:
        return [name for name, learned in zip(self.classes, self.linear.learned, strict=True) if learned]

    @property
    def device(self) -> torch.device:
        return self.encoder.device

    def to(self, device: str | torch.device) -> Self:
        try:
            torch.zeros(1, device=device)
        except (RuntimeError, AssertionError) as error:
            raise RcnnError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from error
        self._modules().to(device)
        return self

    @property
    def is_int8(self) -> bool:
        return isinstance(self.encoder.backbone.trunk, Int8Trunk)

    @torch.no_grad()
    def quantise(self, images: Sequence[ImageLike]) -> Self:
        """Change the trunk to int8, which is quicker on a CPU. Its ranges are set on crops of a few typical images."""
        if self.is_int8 or not isinstance(self.encoder, CropEncoder):
            raise RcnnError("only a float detector with regions=crop can be quantised")
        crops: list[Tensor] = []
        for pixels, boxes in map(self.prepare, images):
            some = boxes[:: max(len(boxes) * len(images) // _CALIBRATION_CROPS, 1)]
            crops += self.encoder.sample(self.encoder.source(pixels), some, (pixels.shape[1], pixels.shape[0]))
        if not crops:
            raise RcnnError("quantising needs an image that has proposals")
        self.encoder.backbone.trunk = quantised(self.to("cpu").encoder.backbone.trunk, torch.stack(crops))
        return self

    def _modules(self) -> nn.Module:
        return nn.ModuleDict({"backbone": self.encoder.backbone, "linear": self.linear})

    def save(self, path: str | os.PathLike[str]) -> None:
        kinds = {search: kind for kind, search in SEARCHES.items()}
        header = Header(
            classes=self.classes,
            category_ids=self.category_ids,
            search={"kind": kinds[type(self.search)], **asdict(self.search)} if self.search else None,
            architecture=self.encoder.backbone.architecture,
            encoding=self.encoder.encoding,
            layer=self.linear.layer,
            softmax=self.linear.softmax,
            postprocess=self.postprocess,
            int8=self.is_int8,
            images=self.images,
        )
        write_detector(Path(path), header, self._modules().state_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Self:
        """Read a detector file, or a run folder's. Needs no network, and runs no code from the file."""
        path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
        header, tensors = read_detector(path)
        backbone = blank_backbone(header.architecture).requires_grad_(False)
        try:
            if header.int8:
                backbone.trunk = Int8Trunk(tensors["backbone.trunk.graph"])
            search = SEARCHES[header.search.pop("kind")](**header.search) if header.search else None
            widths = backbone.width(header.layer), backbone.width("pool5")
            linear = LinearModels(len(header.classes), header.layer, *widths, header.softmax)
            encoder = build_encoder(backbone, header.encoding)
            detector = cls(header.classes, header.category_ids, search, encoder, linear, header.postprocess)
            detector.images = header.images
            detector._modules().load_state_dict(tensors)
        except (KeyError, TypeError, RuntimeError) as error:
            raise RcnnError(f"{path} is damaged: its contents do not fit its header") from error
        return detector.to(device)

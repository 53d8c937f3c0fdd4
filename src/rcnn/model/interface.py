"""How a detector is used, whether torch runs its passes or an exported graph does."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import NamedTuple, cast, overload

import numpy as np
import torch
from torch import Tensor, nn

from rcnn.boxes import size_of
from rcnn.data.images import ImageLike, load_image
from rcnn.errors import RcnnError
from rcnn.masks import MaskedDetections, as_detections, class_map
from rcnn.model.passes import Pass, proposals_in
from rcnn.model.tiling import Tiles, Tiling
from rcnn.parts import Maps
from rcnn.progress import map_in_threads
from rcnn.proposals.base import Proposer, checked_boxes
from rcnn.regions import Detections, Regions

Boxes = Tensor | np.ndarray

_GPU_BATCH, _GPU_FEEDERS = 8, 8


class Prepared(NamedTuple):
    """An image that is ready for the network has its pixels, and whatever could be computed ahead of its pass."""

    pixels: Tensor
    proposals: Regions | None
    maps: Maps | None = None


class BaseDetector(nn.Module):
    """Calling a detector on an image gives boxes, probabilities and labels, and masks if it has them.

    `category_ids` has each class's id in the data that it was trained on, and `images` has the digests of the image
    files that its run used, by role: train, val and test.
    """

    def __init__(
        self,
        proposer: Proposer,
        classes: Sequence[str],
        category_ids: Sequence[int | str],
        images: dict[str, list[str]],
        tiling: Tiling,
    ) -> None:
        super().__init__()
        self.proposer, self.images, self.tiling = proposer, images, tiling
        self.classes, self.category_ids = list(classes), list(category_ids or range(1, len(classes) + 1))
        self.min_scores = nn.Buffer(torch.full((len(classes),), 0.5))

    def forward(
        self,
        image: Tensor,
        proposals: Regions | None = None,
        working_side: int | None = None,
        min_score: float | Tensor | None = None,
        maps: Maps | None = None,
    ) -> Regions:
        raise NotImplementedError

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
        if not _is_batch(image):
            return next(self.stream([image], min_score, [proposals], tiles))
        if proposals is not None and len(proposals) != len(image):
            raise RcnnError(f"got {len(image)} images but {len(proposals)} sets of proposals")
        return list(self.stream(image, min_score, proposals, tiles))

    def stream(
        self,
        images: Iterable[ImageLike],
        min_score: float | None = None,
        proposals: Iterable[Boxes | None] | None = None,
        tiles: Tiles | None = None,
    ) -> Iterator[Detections]:
        """Yield the result of each of any number of images or frames, and hold only a few of them at a time."""
        if min_score is not None and not 0 <= min_score <= 1:
            raise RcnnError(f"min_score is a probability, from 0 to 1; got {min_score}")
        if isinstance(images, str):
            raise RcnnError("stream takes many images; put the path in a list, or use rcnn.read_video for a video")
        tiling = self.tiling.with_tiles(tiles)
        pairs = zip(images, repeat(None) if proposals is None else proposals, strict=proposals is not None)
        prepared = map_in_threads(lambda pair: self.prepare(pair[0], pair[1], tiling), pairs, self.feeder_threads)
        return self.detect(prepared, min_score, tiling)

    def segment(self, image: ImageLike, tiles: Tiles | None = None) -> Tensor:
        """Return an image's `[H, W]` class map, in which 0 is the background and class k is k + 1."""
        if _is_batch(image):
            raise RcnnError("segment takes one image; call it for each image of a batch")
        found = self(image, self.paste_threshold, tiles=tiles)
        return torch.from_numpy(class_map(cast(MaskedDetections, found))).long()

    def prepare(self, image: ImageLike, proposals: Boxes | None, tiling: Tiling) -> Prepared:
        """Do what needs no network, and so can run ahead of it: read an image, and search it if that is possible."""
        pixels = torch.from_numpy(load_image(image))
        if proposals is not None:
            return Prepared(pixels, Regions(checked_boxes(proposals, size_of(pixels), "proposals")))
        can_search = not self.proposer.reads_maps and tiling.takes_one_pass(size_of(pixels))
        return Prepared(pixels, self.proposer(pixels, {}) if can_search else None)

    @torch.no_grad()
    def detect(self, images: Iterable[Prepared], min_score: float | None, tiling: Tiling) -> Iterator[Detections]:
        """Run `forward` on each pass over each image, and keep the detections that pass the thresholds."""

        def keep(found: Regions) -> Regions:
            return found[self.passes_threshold(found, min_score)]

        pending = iter(images)
        while batch := list(islice(pending, self.batch_size)):
            for image in self.encode_ahead(batch, tiling) if len(batch) > 1 else batch:
                size = size_of(image.pixels)
                yield as_detections(tiling.detect(size, partial(self.run_pass, image, min_score), keep), size)

    def encode_ahead(self, images: list[Prepared], tiling: Tiling) -> list[Prepared]:
        """Return the images, with the maps of those that can go through the trunk together."""
        raise NotImplementedError

    def run_pass(self, image: Prepared, min_score: float | None, one: Pass) -> Regions:
        pixels, proposals, maps = image
        if proposals is not None:
            proposals = proposals_in(one.as_row(), proposals).to(self.device)
        return super().__call__(one.cut(pixels).to(self.device), proposals, one.working_side, min_score, maps)

    def passes_threshold(self, found: Regions, min_score: float | Tensor | None = None) -> Tensor:
        """Tell which detections score at least `min_score` or, if that is None, their class's own threshold."""
        return found.scores >= self.class_thresholds(min_score)[found.labels]

    def class_thresholds(self, min_score: float | Tensor | None) -> Tensor:
        return self.min_scores if min_score is None else torch.zeros_like(self.min_scores) + min_score

    @property
    def batch_size(self) -> int:
        """This many images go through the trunk at once. One is enough to keep a CPU busy."""
        return 1 if self.device.type == "cpu" else _GPU_BATCH

    @property
    def feeder_threads(self) -> int:
        """This many images are prepared at once. On a CPU, the network has a use for every core."""
        return 1 if self.device.type == "cpu" else min(torch.get_num_threads(), _GPU_FEEDERS)

    @property
    def thresholds(self) -> dict[str, float]:
        return dict(zip(self.classes, self.min_scores.tolist(), strict=True))

    @property
    def device(self) -> torch.device:
        return self.min_scores.device

    @property
    def has_masks(self) -> bool:
        return self.stored_paste_threshold() is not None

    @property
    def paste_threshold(self) -> float:
        """`segment` pastes the masks of the detections that score at least this."""
        if (threshold := self.stored_paste_threshold()) is None:
            raise RcnnError("this detector has no masks; train one with masks=head")
        return threshold

    def stored_paste_threshold(self) -> float | None:
        raise NotImplementedError


def _is_batch(image: object) -> bool:
    return isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4

"""The stage that gives each detection a mask. Its network knows no classes, and shares its body with the refiner's."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from rcnn.boxes import centres_and_sizes, from_centres, rescale, size_of, with_whole_image
from rcnn.layers import dense_map, drop_channels
from rcnn.model.edge_network import GRID, WindowNetwork
from rcnn.model.encoder import Encoder
from rcnn.model.stages import Stage
from rcnn.parts import Maps
from rcnn.proposals.base import Example, mean_over_shapes, stacked
from rcnn.ranges import Fraction
from rcnn.regions import Regions

_BOX_CELLS = 12
"""The box is the middle 12 × 12 of its window's 16 × 16 cells."""
_POINTS_PER_CELL = 4
MASK_SIDE = _BOX_CELLS * _POINTS_PER_CELL


class MaskStage(Stage):
    """After this stage, regions have `masks`: `[N, M, M]` probabilities, each of which covers its box.

    The detections that score at least `paste_threshold` are pasted into an image's class map.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.paste_threshold = nn.Buffer(torch.tensor(0.5))


def windows_of(boxes: Tensor) -> Tensor:
    centres, sizes = centres_and_sizes(boxes)
    return from_centres(centres, sizes * GRID / _BOX_CELLS)


class MaskNetwork(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.body = WindowNetwork(channels, width)
        self.points = nn.Conv2d(width, _POINTS_PER_CELL**2, 3)
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor, trunk: Tensor, boxes: Tensor) -> Tensor:
        """Return `[B·N, 48, 48]` logits for `[B, H, W, 3]` pixels, `[B, h, w, C]` maps and `[B, N, 4]` boxes."""
        features = self.body(pixels, trunk, windows_of(boxes))[:, :, 1:-1, 1:-1]  # the convolution trims one more cell
        return F.pixel_shuffle(self.points(features), _POINTS_PER_CELL)[:, 0].float()


@dataclass(frozen=True, kw_only=True)
class MaskRules:
    width: PositiveInt
    """The network has this many channels."""
    dropout: Fraction
    """This share of the trunk's channels is dropped from each image in training."""
    boxes_per_image: PositiveInt
    """A training step learns from this many jittered objects of each image."""


@dataclass(eq=False)
class MaskHead(MaskStage):
    kind = "mask_head"

    rules: MaskRules
    channels: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.network = MaskNetwork(self.channels, self.rules.width)

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        """Run the network on the regions that are marked `is_wanted`. The others' masks are empty."""
        pixels, size = maps["pixels"], size_of(maps["image"])
        rows = regions.is_wanted.nonzero()[:, 0]
        boxes = with_whole_image(regions.boxes[rows], size)
        with encoder.autocast():
            logits = self.network(pixels[None], dense_map(maps)[None], rescale(boxes, size, size_of(pixels))[None])
        masks = logits.new_zeros(regions.boxes.shape[0], MASK_SIDE, MASK_SIDE).index_put((rows,), logits[:-1].sigmoid())
        return Regions(regions.boxes, scores=regions.scores, labels=regions.labels, masks=masks)

    def loss(self, examples: list[Example]) -> Tensor:
        """Return the cross-entropy with the true `masks` of each example's objects, by their `weights`."""
        return mean_over_shapes(self._loss, examples)

    def _loss(self, examples: list[Example]) -> Tensor:
        objects = Regions.cat([example.in_working_pixels().objects for example in examples])
        pixels, trunk = stacked(examples)
        trunk = drop_channels(trunk, self.rules.dropout, training=self.training)
        logits = self.network(pixels, trunk, objects.boxes.view(len(examples), -1, 4))
        return F.binary_cross_entropy_with_logits(logits, objects.masks, objects.weights)

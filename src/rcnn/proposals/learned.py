"""A learned proposer: every cell of two maps predicts a box, and a score for each class.

The coarse map has the trunk's cells. The fine one has cells of half that side, and also sees the pixels.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn
from torchvision.ops import nms

from rcnn.boxes import clip, rescale, size_of
from rcnn.layers import Residual, activate, dense_map, drop_channels, residuals, scale_pixels
from rcnn.parts import Maps
from rcnn.proposals.assignment import Cells, Targets, assign, proposal_loss
from rcnn.proposals.base import Example, Proposer, mean_over_shapes, stacked
from rcnn.ranges import Fraction, Overlap
from rcnn.regions import Regions

_STEM_PIXELS_PER_CELL = 16
_FIRST_SCORE = 0.01
_MAX_LOG_DISTANCE = 5
_CANDIDATES_PER_PROPOSAL = 8


@dataclass(frozen=True)
class LearnedProposals:
    limit: PositiveInt | None = None
    """This many boxes are proposed in each pass. Null is 100, or three times the most objects in a training pass."""
    duplicate_iou: Overlap = 0.7
    """A box that overlaps a better one by more than this is dropped."""
    width: PositiveInt = 96
    """The coarse map has this many channels, and the fine one half as many."""
    dropout: Fraction = 0.2
    """This share of the trunk's channels is dropped from each image in training."""
    score_share: Fraction = 0.65
    """A detection's confidence is the proposer's to this power, times the classifier's to the power of the rest."""


@dataclass(eq=False)
class LearnedProposer(Proposer):
    """Besides their boxes, the regions have `class_logits`, which the `Fuse` stage reads."""

    kind = "learned"

    rules: LearnedProposals
    channels: int
    class_count: int
    limit: int

    def __post_init__(self) -> None:
        super().__post_init__()
        width, fine_width = self.rules.width, max(self.rules.width // 2, 1)
        self.narrow = nn.Linear(self.channels, width)
        self.coarse = residuals(width)
        self.subdivide = nn.Conv2d(width, 4 * fine_width, 1)
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 4, stride=4), nn.ReLU(), nn.Conv2d(24, fine_width, 4, 2, padding=1))
        self.fine = nn.Sequential(Residual(fine_width), Residual(fine_width))
        self.outputs = nn.ModuleList(_output_layer(own, self.class_count) for own in (width, fine_width))
        self.to(memory_format=torch.channels_last)

    def cells(self, pixels: Tensor, trunk: Tensor) -> Cells:
        """Predict from `[B, H, W, 3]` pixels and their `[B, h, w, channels]` maps."""
        trunk = drop_channels(trunk, self.rules.dropout, training=self.training)
        coarse = self.coarse(self.narrow(trunk).permute(0, 3, 1, 2))
        stem_size = [side * _STEM_PIXELS_PER_CELL for side in trunk.shape[1:3]]
        detail = self.stem(F.interpolate(scale_pixels(pixels), stem_size, mode="bilinear"))
        fine = self.fine(F.pixel_shuffle(self.subdivide(coarse), 2) + detail)
        levels = [
            _decode(layer(activate(own)), pixels) for layer, own in zip(self.outputs, (coarse, fine), strict=True)
        ]
        return Cells(*(torch.cat(parts, dim=-2) for parts in zip(*levels, strict=True)))

    def forward(self, image: Tensor, maps: Maps) -> Regions:
        (logits,), (boxes,), _ = self.cells(maps["pixels"][None], dense_map(maps)[None])
        boxes = clip(rescale(boxes, size_of(maps["pixels"]), size_of(image)), size_of(image))
        regions = Regions(boxes, scores=logits.amax(dim=1), class_logits=logits)
        regions = regions.best_first()[: _CANDIDATES_PER_PROPOSAL * self.limit]
        return regions[nms(regions.boxes, regions.scores, self.rules.duplicate_iou)[: self.limit]]

    def loss(self, examples: list[Example]) -> Tensor:
        return mean_over_shapes(self._loss, examples)

    def _loss(self, examples: list[Example]) -> Tensor:
        cells = self.cells(*stacked(examples))
        targets = [assign(example.in_working_pixels(), cells.centres) for example in examples]
        return proposal_loss(cells, Targets(*map(torch.stack, zip(*targets, strict=True))))


def _output_layer(width: int, class_count: int) -> nn.Conv2d:
    """Return a layer that at first gives every cell a low score, and a box of about five cells a side."""
    layer = nn.Conv2d(width, 4 + class_count, 1)
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.bias[:4], 1)
    nn.init.constant_(layer.bias[4:], math.log(_FIRST_SCORE / class_count))
    return layer


def _decode(output: Tensor, pixels: Tensor) -> Cells:
    """`output` is `[B, 4 + classes, h, w]`: the logs of the distances to the box's sides, in cells, and the logits."""
    rows, columns = output.shape[2:]
    y, x = torch.meshgrid(
        *(torch.arange(count, device=output.device) + 0.5 for count in (rows, columns)), indexing="ij"
    )
    centres = torch.stack([x.flatten(), y.flatten()], dim=1)
    output = output.permute(0, 2, 3, 1).flatten(1, 2).float()
    distances = output[..., :4].clamp(max=_MAX_LOG_DISTANCE).exp()
    boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=-1)
    cells, working = (columns, rows), size_of(pixels[0])
    return Cells(output[..., 4:], rescale(boxes, cells, working), rescale(centres.repeat(1, 2), cells, working)[:, :2])

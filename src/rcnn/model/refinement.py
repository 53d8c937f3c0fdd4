"""The stage that moves the sides of the best detections onto their objects' edges."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from rcnn.boxes import clip, has_area, jitter, rescale, size_of, with_whole_image
from rcnn.layers import dense_map, drop_channels
from rcnn.model.edge_network import EdgeNetwork
from rcnn.model.encoder import Encoder
from rcnn.model.stages import MARGIN_LOG_ODDS, Stage, weakened
from rcnn.model.suppression import soften
from rcnn.parts import Maps
from rcnn.proposals.base import Example, mean_over_shapes, stacked
from rcnn.ranges import Fraction, NonNegative, Positive
from rcnn.regions import Regions

_JITTER, _LARGEST_SHIFT = (0.03, 0.16), 0.35


@dataclass(frozen=True, kw_only=True)
class EdgeRules:
    width: PositiveInt
    """The network has this many channels."""
    dropout: Fraction
    """This share of the trunk's channels is dropped from each image in training."""
    boxes_per_image: PositiveInt
    """A training step refines this many jittered objects of each image."""
    passes: PositiveInt
    """A detection is refined this many times over."""
    least: PositiveInt
    """At least this many of a pass's best detections are refined."""
    min_confidence: Fraction
    """So are all the others whose confidence is above this."""
    quality_power: NonNegative
    """A detection's confidence is multiplied by the expected IoU of its box to this power."""
    soft_nms: Positive
    """With this σ, confidence is multiplied by exp(−IoU² / σ) for the nearest better box, as refined boxes converge."""


@dataclass(eq=False)
class RefineEdges(Stage):
    kind = "edges"

    rules: EdgeRules
    channels: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.network = EdgeNetwork(self.channels, self.rules.width)

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        """Refine the first regions, which are the best. The others count as no better than the worst of those."""
        rules = self.rules
        is_sure = (MARGIN_LOG_ODDS * regions.scores).sigmoid() > rules.min_confidence
        is_chosen = is_sure | (torch.arange(is_sure.shape[0], device=is_sure.device) < rules.least)
        chosen, others = regions[is_chosen], regions[~is_chosen]
        boxes, log_quality = self.refine(chosen.boxes, maps, encoder, rules.passes)
        log_factors = rules.quality_power * log_quality
        chosen = chosen.replace(boxes=boxes, scores=weakened(chosen.scores, log_factors))
        others = others.replace(scores=weakened(others.scores, F.pad(log_factors, (0, 1)).min()))
        regions = Regions.cat([chosen[has_area(boxes)], others]).best_first()
        return soften(regions, rules.soft_nms, by="amax").best_first()

    def refine(self, boxes: Tensor, maps: Maps, encoder: Encoder, passes: int) -> tuple[Tensor, Tensor]:
        """Return where `[N, 4]` boxes belong, and roughly the log of the IoU that each can then be expected to have."""
        pixels, trunk, size = maps["pixels"], dense_map(maps), size_of(maps["image"])
        boxes = rescale(with_whole_image(boxes, size), size, size_of(pixels))
        for _ in range(passes):
            with encoder.autocast():
                edges = self.network(pixels[None], trunk[None], boxes[None])
            boxes = edges.boxes()
        return clip(rescale(boxes[:-1], size_of(pixels), size), size), edges.log_quality()[:-1]

    def loss(self, examples: list[Example]) -> Tensor:
        """Return the loss of moving jittered objects back. Every example must have an object."""
        return mean_over_shapes(self._loss, examples)

    def _loss(self, examples: list[Example]) -> Tensor:
        count, drawn = self.rules.boxes_per_image, []
        for example in examples:
            boxes = example.in_working_pixels().objects.boxes
            drawn.append(boxes[torch.randperm(len(boxes)).repeat(count)[:count]])
        objects, (pixels, trunk) = torch.stack(drawn), stacked(examples)
        trunk = drop_channels(trunk, self.rules.dropout, training=self.training)
        return self.network(pixels, trunk, jitter(objects, _JITTER, _LARGEST_SHIFT)).loss(objects.flatten(0, 1))

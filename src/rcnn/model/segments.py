"""The stages of the paper's semantic segmentation. Its regions are segments: boxes that have `masks` from the start.

EncodeSegments   boxes, masks    adds features
Score            features        adds class_scores: the overlap that each class's SVR predicts
PickSegments     class_scores    gives each segment its best class, and drops repeats
"""

from dataclasses import dataclass
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms

from rcnn.boxes import rescale, size_of
from rcnn.errors import RcnnError
from rcnn.model.encoder import Encoder
from rcnn.model.mask_head import MaskStage
from rcnn.model.packing import pack, unpack
from rcnn.model.sampling import sampling_grid
from rcnn.model.stages import Stage
from rcnn.parts import Maps
from rcnn.regions import Regions

Crop = Literal["full", "fg"]
"""A `full` crop is a segment's box, warped as for detection. In `fg`, all but the segment is the mean colour."""
Features = Literal["full", "fg", "full+fg"]

_BATCH = 32


def crops_of(features: Features) -> list[Crop]:
    return cast(list[Crop], features.split("+"))


def sample_segments(encoder: Encoder, maps: Maps, segments: Regions, crop: Crop) -> Tensor:
    """Return the segments' normalised `[N, 3, S, S]` crops, in which the mean colour is 0."""
    size = size_of(maps["image"])
    windows = encoder.encoding.warp(segments.boxes, size)
    crops = encoder.sample(maps["pixels"], windows)
    if crop == "full":
        return crops
    corners, sides = segments.boxes[:, :2], segments.boxes[:, 2:] - segments.boxes[:, :2]
    windows_in_boxes = (rescale(windows.extent, (1, 1), size) - corners.tile(2)) / sides.tile(2)
    points = sampling_grid(windows_in_boxes, crops.shape[-1])
    return crops * F.grid_sample(segments.masks[:, None], points, align_corners=False)


def segments_pool5(encoder: Encoder, maps: Maps, segments: Regions, crop: Crop) -> Tensor:
    pool5 = torch.empty(len(segments), encoder.backbone.width("pool5"), device=encoder.device)
    for start in range(0, len(segments), _BATCH):
        batch = slice(start, start + _BATCH)
        pool5[batch] = encoder.pool5(sample_segments(encoder, maps, segments[batch], crop))
    return pool5


@dataclass(eq=False)
class EncodeSegments(Stage):
    kind = "encode_segments"

    features: Features
    layer: str

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        """Encode each crop, and round it to 8 bits as the cached features were that the SVRs were fitted on."""
        if "masks" not in regions.fields:
            raise RcnnError("a detector with masks=regions scores its own segments, and cannot take boxes as proposals")
        pool5 = (segments_pool5(encoder, maps, regions, crop) for crop in crops_of(self.features))
        return regions.replace(features=torch.cat([unpack(*pack(encoder.head(own, self.layer))) for own in pool5], 1))


@dataclass(eq=False)
class PickSegments(MaskStage):
    kind = "pick_segments"

    nms_iou: float

    def forward(self, regions: Regions, maps: Maps, encoder: Encoder) -> Regions:
        scores, labels = regions.class_scores.max(dim=1)
        picked = Regions(regions.boxes, scores=scores.clamp(0, 1), labels=labels, masks=regions.masks)
        return picked[batched_nms(regions.boxes, scores, labels, self.nms_iou)]

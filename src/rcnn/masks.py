"""Objects' masks. Each is kept within its box, so that memory follows the objects and not the image."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import cv2
import numpy as np
import torch
from torch import Tensor

from rcnn.boxes import Size
from rcnn.patches import Patch as Patch
from rcnn.regions import Detections, Regions


def patch_of(grid: np.ndarray, box: np.ndarray, size: Size) -> Patch:
    """Stretch `[M, M]` probabilities over a box. The mask is the pixels whose centres are in the box and above 0.5."""
    x1, y1, x2, y2 = np.ceil(box - 0.5).clip(0, size * 2).astype(int).tolist()
    if x2 <= x1 or y2 <= y1:
        return Patch(x1, y1, np.zeros((0, 0), bool))
    steps = len(grid) / (box[2:] - box[:2])
    first_cell = (np.array([x1, y1]) + 0.5 - box[:2]) * steps - 0.5
    pixels_to_cells = np.column_stack([np.diag(steps), first_cell])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    stretched = cv2.warpAffine(grid, pixels_to_cells, (x2 - x1, y2 - y1), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return Patch(x1, y1, stretched > 0.5)


@dataclass(eq=False)
class MaskedDetections(Mapping[str, Tensor]):
    """These read as a dict of `boxes`, `scores`, `labels` and `masks`. The `[N, H, W]` masks are built when read.

    `grids` has `[N, M, M]` probabilities, each of which covers its box. `patches()` gives the masks one at a time.
    """

    detections: Detections
    grids: Tensor
    size: Size

    def patches(self) -> Iterator[Patch]:
        for grid, box in zip(self.grids.numpy(), self.detections["boxes"].numpy(), strict=True):
            yield patch_of(grid, box, self.size)

    def select(self, rows: Tensor) -> "MaskedDetections":
        fields = {name: self[name][rows] for name in self.detections}
        return MaskedDetections(cast(Detections, fields), self.grids[rows], self.size)

    @cached_property
    def masks(self) -> Tensor:
        masks = np.zeros((len(self.grids), self.size[1], self.size[0]), bool)
        for mask, patch in zip(masks, self.patches(), strict=True):
            mask[patch.place] = patch.pixels
        return torch.from_numpy(masks)

    def __getitem__(self, name: str) -> Tensor:
        return self.masks if name == "masks" else self.detections[name]  # type: ignore[literal-required]

    def __contains__(self, name: object) -> bool:
        return name in list(self)  # Mapping's own would build the masks

    def __iter__(self) -> Iterator[str]:
        return iter([*self.detections, "masks"])

    def __len__(self) -> int:
        return len(self.detections) + 1


def as_detections(found: Regions, size: Size) -> Detections:
    """Return the final regions of an image as users get them: on the CPU, and as `MaskedDetections` if they can be."""
    fields = found.to("cpu").fields
    if "masks" not in fields:
        return cast(Detections, fields)
    grids = fields.pop("masks")
    return cast(Detections, MaskedDetections(cast(Detections, fields), grids, size))


def class_map(found: MaskedDetections) -> np.ndarray:
    """Paste the masks, surer ones over others, into an `[H, W]` map where 0 is the background and class k is k + 1."""
    labels, boxes, grids = found["labels"].numpy(), found["boxes"].numpy(), found.grids.numpy()
    pasted = np.zeros(found.size[::-1], np.uint8 if labels.max(initial=0) < 254 else np.int32)
    for row in found["scores"].argsort().tolist():
        patch = patch_of(grids[row], boxes[row], found.size)
        pasted[patch.place][patch.pixels] = labels[row] + 1
    return pasted

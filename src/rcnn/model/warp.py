"""Which window of the image stands for a box. Geometry only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rcnn.boxes import Size, centres_and_sizes, from_centres
from rcnn.errors import RcnnError

PAPER_CROP = 227


class Windows(NamedTuple):
    """`extent` is stretched over the whole crop. Of it, only `visible` shows the image; the rest is mean.

    Both are `[N, 4]` xyxy, as fractions of the image's width and height. An extent whose x1 is past its x2 gives
    a mirrored crop.
    """

    extent: Tensor
    visible: Tensor

    def mirror(self, which: Tensor) -> "Windows":
        return self._replace(extent=self.extent[:, [2, 1, 0, 3]].where(which[:, None], self.extent))

    def split(self, counts: Sequence[int]) -> list["Windows"]:
        return list(map(Windows, self.extent.split(counts), self.visible.split(counts)))


def _square(sizes: Tensor) -> Tensor:
    return sizes.amax(dim=1, keepdim=True).expand_as(sizes)


# From the sizes of boxes to the sizes of (extent, visible part), before padding.
SHAPES: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "anisotropic": lambda sizes: (sizes, sizes),
    "isotropic_context": lambda sizes: (_square(sizes), _square(sizes)),
    "isotropic": lambda sizes: (_square(sizes), sizes),
}


@dataclass(frozen=True)
class Warp:
    """`padding` is the context around the box in a 227 px crop; other crop sizes keep the proportion."""

    mode: str = "anisotropic"
    padding: float = 16

    def __post_init__(self) -> None:
        if self.mode not in SHAPES:
            raise RcnnError(f"there is no warp {self.mode!r}; choose from {', '.join(SHAPES)}")
        if not 0 <= self.padding < PAPER_CROP / 2:
            raise RcnnError(f"padding={self.padding:g} must be from 0 to 113: under half of a 227 px crop")

    def __call__(self, boxes: Tensor, image_size: Size | Tensor) -> Windows:
        """`image_size` may be `[N, 2]`, for boxes of several images."""
        centres, sizes = centres_and_sizes(boxes)
        extent, visible = SHAPES[self.mode](sizes)
        context = extent * (2 * self.padding / (PAPER_CROP - 2 * self.padding))
        scale = torch.as_tensor(image_size, device=boxes.device).tile(2)
        return Windows(
            from_centres(centres, extent + context) / scale,
            (from_centres(centres, visible + context) / scale).clamp(0, 1),
        )

"""Which window of the image stands for a box. Geometry only."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rcnn.boxes import Size, centres_and_sizes, clip, from_centres
from rcnn.errors import RcnnError

PAPER_CROP = 227


class Windows(NamedTuple):
    """`extent` is stretched over the whole crop. Of it, only `visible` shows the image; the rest is mean.

    Both are `[N, 4]` xyxy, as fractions of the image's width and height.
    """

    extent: Tensor
    visible: Tensor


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

    def __call__(self, boxes: Tensor, image_size: Size) -> Windows:
        centres, sizes = centres_and_sizes(boxes)
        extent, visible = SHAPES[self.mode](sizes)
        context = extent * (2 * self.padding / (PAPER_CROP - 2 * self.padding))
        scale = torch.tensor(image_size * 2, device=boxes.device)
        return Windows(
            from_centres(centres, extent + context) / scale,
            clip(from_centres(centres, visible + context), image_size) / scale,
        )

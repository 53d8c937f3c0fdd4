"""Which window of the image stands for a box. Geometry only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from rcnn.boxes import Size, centres_and_sizes, from_centres
from rcnn.ranges import one_of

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


WarpMode = Annotated[str, one_of(SHAPES)]
Padding = Annotated[float, Field(ge=0, lt=PAPER_CROP / 2)]


@dataclass(frozen=True)
class Warp:
    """A warp gives each box a window of some shape, with `padding` pixels of context in a 227 px crop."""

    mode: WarpMode = "anisotropic"
    padding: Padding = 16

    def __call__(self, boxes: Tensor, image_size: Size | Tensor) -> Windows:
        """Return the windows of the boxes. For boxes of several images, `image_size` is `[N, 2]`."""
        centres, sizes = centres_and_sizes(boxes)
        extent, visible = SHAPES[self.mode](sizes)
        context = extent * (2 * self.padding / (PAPER_CROP - 2 * self.padding))
        sides = image_size if isinstance(image_size, Tensor) else torch.tensor(image_size)
        scale = sides.to(boxes.device).tile(2)
        return Windows(
            from_centres(centres, extent + context) / scale,
            (from_centres(centres, visible + context) / scale).clamp(0, 1),
        )

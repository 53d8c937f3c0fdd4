"""One object's mask, kept within its box. This needs no torch, so that reading labels does not."""

from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle


class Patch(NamedTuple):
    """A patch is the part of a mask that is within its box: `[h, w]` booleans whose first pixel is at `x`, `y`."""

    x: int
    y: int
    pixels: np.ndarray

    @property
    def box(self) -> tuple[int, int, int, int]:
        height, width = self.pixels.shape
        return self.x, self.y, self.x + width, self.y + height

    @property
    def place(self) -> tuple[slice, slice]:
        """`image[patch.place]` is the part of the image that the patch covers."""
        x1, y1, x2, y2 = self.box
        return slice(y1, y2), slice(x1, x2)

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    def within(self, box: tuple[int, int, int, int]) -> "Patch":
        """Return the part of the patch that is inside an xyxy box."""
        x1, y1 = max(box[0], self.x), max(box[1], self.y)
        x2, y2 = max(box[2], x1), max(box[3], y1)
        return Patch(x1, y1, self.pixels[y1 - self.y : y2 - self.y, x1 - self.x : x2 - self.x])

    def trimmed(self) -> "Patch":
        """Return the same mask in the least box that holds it."""
        columns = np.flatnonzero(self.pixels.any(axis=0)) + self.x
        rows = np.flatnonzero(self.pixels.any(axis=1)) + self.y
        if not len(rows):
            return Patch(self.x, self.y, self.pixels[:0, :0])
        return self.within((int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1))

    def shared_area(self, other: "Patch") -> int:
        ours, theirs = self.within(other.box).pixels, other.within(self.box).pixels
        return int(np.count_nonzero(ours & theirs)) if ours.size and theirs.size else 0


def filled_box(box: np.ndarray) -> Patch:
    """Return the pixels whose centres are in a box."""
    x1, y1, x2, y2 = np.ceil(box - 0.5).astype(int).tolist()
    return Patch(x1, y1, np.broadcast_to(True, (y2 - y1, x2 - x1)))


class Mask(NamedTuple):
    """A mask is a patch as run lengths. At a few hundred bytes each, a whole data set's masks fit in memory."""

    x: int
    y: int
    runs: dict[str, Any]

    @staticmethod
    def of(patch: Patch) -> "Mask | None":
        """Pack a patch. One with no pixels is no mask."""
        x, y, pixels = patch.trimmed()
        return Mask(x, y, rle.encode(np.asfortranarray(pixels, np.uint8))) if pixels.size else None

    def patch(self) -> Patch:
        return Patch(self.x, self.y, rle.decode(self.runs).view(bool))

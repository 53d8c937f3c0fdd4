"""The pixels inside each kind of outline that labelling tools save.

A reader binds a function of this file to its data. `loading` calls it once the image's size is known.
"""

import base64
import io
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from pycocotools import mask as rle

from rcnn.data.text import number
from rcnn.errors import RcnnError
from rcnn.patches import Mask, Patch

Size = tuple[int, int]
Outline = Callable[[Size], Patch]
"""An outline gives an object's pixels in an image of a size."""

_ELLIPSE_CORNERS = 120


def check_size(subject: object, size: Sequence[int], image_size: Size) -> None:
    if tuple(size) != image_size:
        raise RcnnError("{} is {}×{}, but its image is {}×{}".format(subject, *size, *image_size))


def fill_polygons(polygons: Sequence[ArrayLike], size: Size) -> Patch:
    """Fill polygons of x, y pairs as COCO does. Only the box around them is ever held in memory."""
    if any(np.size(polygon) % 2 for polygon in polygons):
        raise RcnnError("a polygon has an odd number of coordinates")
    # The time to fill a polygon follows the length of its sides, so corners far outside the image are brought in.
    parts = [np.reshape(polygon, (-1, 2)).clip(-max(size), 2 * max(size)) for polygon in polygons]
    # COCO rounds corners to fifths of a pixel. Doing so before they are shifted gives the very same pixels.
    parts = [np.where(part > 0, np.floor(5 * part + 0.5) / 5, part) for part in parts if len(part) >= 3]
    corners = np.concatenate(parts or [np.zeros((1, 2))]).clip(0, size)
    (x1, y1), (x2, y2) = np.floor(corners.min(axis=0)).astype(int), np.ceil(corners.max(axis=0)).astype(int)
    if x2 == x1 or y2 == y1:
        return Patch(0, 0, np.zeros((0, 0), bool))
    runs = rle.frPyObjects([(part - (x1, y1)).ravel().tolist() for part in parts], y2 - y1, x2 - x1)
    return Mask(int(x1), int(y1), rle.merge(runs)).patch()


def fill_fractions(polygon: Sequence[float], size: Size) -> Patch:
    """Fill a polygon whose corners are fractions of the image's width and height."""
    return fill_polygons([np.reshape(polygon, (-1, 2)) * size], size)


def ellipse_polygon(x: float, y: float, x_radius: float, y_radius: float, degrees: float = 0) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
    points = (x_radius * np.cos(angles) + 1j * y_radius * np.sin(angles)) * np.exp(1j * np.radians(degrees))
    return np.column_stack([x + points.real, y + points.imag])


def decode_runs(counts: str | Sequence[int], stated_size: Size, size: Size) -> Patch:
    """Decode COCO's run lengths, which go down the columns of the whole image. They are a list, or packed as text."""
    check_size("a mask", stated_size, size)
    damaged = RcnnError("a mask's run lengths do not add up to its size")
    runs = {"size": size[::-1], "counts": counts}
    if not isinstance(counts, str):
        if sum(counts) != size[0] * size[1]:
            raise damaged
        runs = rle.frPyObjects(runs, size[1], size[0])
    try:
        patch = Mask(0, 0, runs).patch()
    except ValueError:
        raise damaged from None
    if patch.area != rle.area(runs):
        raise damaged
    return patch


def decode_rows(text: str, box: Sequence[int], size: Size) -> Patch:
    """Decode CVAT's run lengths, which go along the rows of an xyxy box."""
    counts, (x1, y1, x2, y2) = [round(number(word, "a mask's rle")) for word in text.split(",")], box
    if not (0 < x2 - x1 <= size[0] and 0 < y2 - y1 <= size[1]) or min(counts) < 0:
        raise RcnnError("a mask does not fit its image")
    turned = (y2 - y1, x2 - x1)
    return Patch(x1, y1, decode_runs(counts, turned, turned).pixels.T)


def decode_png(text: str, x: int, y: int, size: Size) -> Patch:
    """Decode a picture of one object in base64, whose first pixel is at `x`, `y`."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as picture:
            if picture.width > size[0] + 1 or picture.height > size[1] + 1:
                check_size("a mask", picture.size, size)
            return Patch(x, y, np.array(picture.convert("L")) > 0)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RcnnError(f"a mask is not a readable PNG ({error})") from error


def _unpack(mask: Mask, subject: object, stated_size: Size, size: Size) -> Patch:
    check_size(subject, stated_size, size)
    return mask.patch()


def drawn(patch: Patch, subject: object, stated_size: Size) -> Outline | None:
    """Keep the pixels that were read from `subject`, a picture of `stated_size`, as an outline."""
    mask = Mask.of(patch)
    return partial(_unpack, mask, subject, stated_size) if mask else None


def unite(outlines: Sequence[Outline], size: Size) -> Patch:
    """Return the pixels that are inside any of the outlines, and inside the image."""
    patches = [patch for outline in outlines if (patch := outline(size).within((0, 0, *size))).pixels.size]
    boxes = np.array([patch.box for patch in patches] or [(0, 0, 0, 0)])
    (x1, y1), (x2, y2) = boxes[:, :2].min(axis=0).tolist(), boxes[:, 2:].max(axis=0).tolist()
    pixels = np.zeros((y2 - y1, x2 - x1), bool)
    for patch in patches:
        pixels[Patch(patch.x - x1, patch.y - y1, patch.pixels).place] |= patch.pixels
    return Patch(x1, y1, pixels)

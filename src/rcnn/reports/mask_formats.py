"""Masks in the forms that other tools read. None of them needs a full-size array for each object."""

from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask
from scipy.spatial import KDTree

from rcnn.boxes import Size
from rcnn.patches import Patch

MOST_IN_A_PALETTE = 254  # 0 is the background, and 255 is VOC's void
MOST_IN_A_PNG = 65_535


def run_lengths(patch: Patch, size: Size) -> dict[str, Any]:
    """Return COCO's RLE: the lengths of the runs of 0s and 1s down the columns of the whole image, compressed."""
    width, height = size
    rows, columns = np.nonzero(np.diff(patch.pixels, axis=0, prepend=False, append=False))
    changes, times = np.unique((columns + patch.x) * height + rows + patch.y, return_counts=True)
    # Where a run ends at the foot of one column and another starts at the head of the next, the two are one run.
    changes = changes[(times == 1) & (changes < width * height)]
    runs = {"size": [height, width], "counts": np.diff(changes, prepend=0, append=width * height)}
    return {"size": [height, width], "counts": coco_mask.frPyObjects(runs, height, width)["counts"].decode()}


def _rings(patch: Patch) -> list[np.ndarray]:
    """Return the corners of each part and each hole, along the pixels' edges."""
    # OpenCV traces pixels' centres. At twice the size, each traced centre lies beside one corner of the true pixels.
    doubled = cv2.resize(patch.pixels.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    rings = [(contour[:, 0] + 1) // 2 + (patch.x, patch.y) for contour in contours]
    return [ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)] for ring in rings]


def polygon(patch: Patch) -> np.ndarray:
    """Return the `[N, 2]` corners of one polygon that encloses exactly the pixels of a mask, which must have some.

    YOLO has one polygon for each object. So the line goes out to each further part or hole, around it, and back by
    the same way, which encloses nothing.
    """
    outline, *others = sorted(_rings(patch), key=cv2.contourArea, reverse=True)
    for ring in others:
        distances, nearest = KDTree(outline).query(ring)
        landing = distances.argmin()
        fork = nearest[landing]
        outline = np.concatenate([outline[: fork + 1], ring[landing:], ring[: landing + 1], outline[fork:]])
    return outline


def object_map(patches: Iterable[Patch], size: Size) -> np.ndarray:
    """Return an `[H, W]` map in which 0 is the background and the k-th mask is k. Earlier masks lie over later ones."""
    objects = np.zeros(size[::-1], np.uint16)
    for number, patch in enumerate(patches, start=1):
        within = objects[patch.place]
        within[patch.pixels & (within == 0)] = number
    return objects


def _voc_palette() -> bytes:
    """VOC deals a number's bits out to red, green and blue in turn, from each colour's highest bit down."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, count=9, bitorder="little")
    return np.packbits(bits.reshape(256, 3, 3), axis=1).tobytes()


def map_image(numbers: np.ndarray, highest: int) -> Image.Image:
    """Return a map of numbers up to `highest` with VOC's palette or, if they are too many for it, in 16-bit grey."""
    if highest > MOST_IN_A_PALETTE:
        return Image.fromarray(numbers)
    image = Image.fromarray(numbers.astype(np.uint8))
    image.putpalette(_voc_palette())
    return image

"""Ordering the boxes of several hierarchies, and dropping repeats."""

from collections.abc import Sequence

import numpy as np
from numba import njit


def rank(hierarchies: Sequence[np.ndarray]) -> np.ndarray:
    """Order boxes by (position from the top of their hierarchy) × a uniform number with a fixed seed."""
    positions = np.concatenate([np.arange(len(boxes), 0, -1) for boxes in hierarchies])
    priorities = positions * np.random.default_rng(0).random(len(positions))
    return np.concatenate(hierarchies)[priorities.argsort(kind="stable")]


@njit(cache=True, nogil=True, fastmath=True)
def distinct(boxes: np.ndarray, duplicate_iou: float, limit: int) -> np.ndarray:
    """Return the first `limit` boxes that have IoU < `duplicate_iou` with every box kept before them."""
    kept = np.empty((4, len(boxes)), np.float32)
    left, top, right, bottom = kept[0], kept[1], kept[2], kept[3]
    threshold, zero = np.float32(duplicate_iou), np.float32(0)
    count = 0
    for x1, y1, x2, y2 in boxes.astype(np.float32):
        if count == limit:
            break
        repeats = np.int32(0)
        for i in range(count):
            width = max(min(x2, right[i]) - max(x1, left[i]), zero)
            shared = width * (min(y2, bottom[i]) - max(y1, top[i]))
            union = (x2 - x1) * (y2 - y1) + (right[i] - left[i]) * (bottom[i] - top[i]) - shared
            repeats |= np.int32(shared >= threshold * union)
        if not repeats:
            left[count], top[count], right[count], bottom[count] = x1, y1, x2, y2
            count += 1
    return kept[:, :count].T.copy()

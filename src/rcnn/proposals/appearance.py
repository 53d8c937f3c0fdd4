"""Colour spaces, and the colour and texture histograms of regions."""

from collections.abc import Callable

import cv2
import numpy as np
from numba import njit

COLOUR_BINS, TEXTURE_BINS, DIRECTIONS = 25, 10, 8
COLOUR_LENGTH = 3 * COLOUR_BINS
HISTOGRAM_LENGTH = COLOUR_LENGTH + 3 * DIRECTIONS * TEXTURE_BINS
SAMPLE_STRIDE = 2
"""Histograms count every second pixel of every second row; regions have 50 pixels or more."""
_BINS_PER_LEVEL = 0.1  # of a derivative taken over two pixels


def _hsv(rgb: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV_FULL)


def _intensity(rgb: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def _rgi(rgb: np.ndarray) -> np.ndarray:
    total = rgb.sum(axis=2, keepdims=True, dtype=np.float32).clip(min=1)
    return np.dstack([(rgb[..., :2] / total * 255).astype(np.uint8), _intensity(rgb)])


COLOUR_SPACES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "hsv": _hsv,
    "lab": lambda rgb: cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab),
    "rgi": _rgi,
    "hue": lambda rgb: np.dstack([_hsv(rgb)[..., 0]] * 3),
    "intensity": lambda rgb: np.dstack([_intensity(rgb)] * 3),
}


def smooth_planes(image: np.ndarray, sigma: float) -> np.ndarray:
    """Return a uint8 `[H, W, 3]` image as blurred float32 planes, `[3, H, W]`."""
    planes = np.empty((3, *image.shape[:2]), np.float32)
    kernel = cv2.getGaussianKernel(2 * int(np.ceil(2.5 * sigma)) + 1, sigma, cv2.CV_32F)
    for plane, channel in zip(planes, cv2.split(image), strict=True):
        cv2.sepFilter2D(channel, cv2.CV_32F, kernel, kernel, dst=plane)
    return planes


@njit(cache=True, nogil=True, fastmath=True)
def pixel_bins(planes: np.ndarray) -> np.ndarray:
    """Return, as `[h, w, 15]`, each sampled pixel's and channel's colour bin and four texture bins.

    Of two opposite directions only one has a positive derivative, so four bins describe all eight.
    """
    _, height, width = planes.shape
    rows, columns = -(-height // SAMPLE_STRIDE), -(-width // SAMPLE_STRIDE)
    bins = np.empty((rows, columns, 15), np.uint16)
    for row in range(rows):
        y = row * SAMPLE_STRIDE
        for channel in range(3):
            above, here = planes[channel, max(y - 1, 0)], planes[channel, y]
            below = planes[channel, min(y + 1, height - 1)]
            texture = COLOUR_LENGTH + channel * DIRECTIONS * TEXTURE_BINS
            for column in range(columns):
                x = column * SAMPLE_STRIDE
                dx = (here[min(x + 1, width - 1)] - here[max(x - 1, 0)]) * _BINS_PER_LEVEL
                dy = (below[x] - above[x]) * _BINS_PER_LEVEL
                bins[row, column, 5 * channel] = channel * COLOUR_BINS + int(here[x] * (COLOUR_BINS / 256))
                slopes = (dx, dy, (dx + dy) * 0.7071, (dx - dy) * 0.7071)
                for axis in range(4):
                    direction = 2 * axis + (slopes[axis] < 0)
                    strength = min(int(abs(slopes[axis])), TEXTURE_BINS - 1)
                    bins[row, column, 5 * channel + 1 + axis] = texture + direction * TEXTURE_BINS + strength
    return bins


@njit(cache=True, nogil=True, fastmath=True)
def region_histograms(labels: np.ndarray, count: int, bins: np.ndarray) -> np.ndarray:
    """Return, as `[count, 315]`, each region's colour histogram, then its texture histogram; each sums to 1."""
    histograms = np.zeros((count, HISTOGRAM_LENGTH), np.float32)
    for row in range(bins.shape[0]):
        for column in range(bins.shape[1]):
            label = labels[row * SAMPLE_STRIDE, column * SAMPLE_STRIDE]
            for slot in range(15):
                histograms[label, bins[row, column, slot]] += np.float32(1)
    for histogram in histograms:
        samples = max(histogram[:COLOUR_BINS].sum(), 1)
        for start in range(COLOUR_LENGTH, HISTOGRAM_LENGTH, TEXTURE_BINS):
            histogram[start] = samples - histogram[start + 1 : start + TEXTURE_BINS].sum()
        for i in range(HISTOGRAM_LENGTH):
            histogram[i] /= samples * (3 if i < COLOUR_LENGTH else 3 * DIRECTIONS)
    return histograms

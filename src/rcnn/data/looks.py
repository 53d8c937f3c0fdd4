"""Telling which images look alike, though one may be mirrored, turned, relit, recompressed or a little cropped.

A coarse sketch of each image finds a few candidates cheaply. Each candidate is then laid over the image and compared.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from rcnn.data.images import load_image, open_image
from rcnn.progress import map_in_threads, track

_SIDE = 48
_PATCH = 4
_FREQUENCIES = 8
_SKETCH_LENGTH = 1000  # whole numbers this small multiply exactly in float32, so all machines find the same candidates
_MIN_PRODUCT = 0.68 * _SKETCH_LENGTH**2
_CANDIDATES = 5
_BUCKET = 4096
_ROUNDS = 4
_CHUNK = 256
_MAX_MOVE = 0.3
"""How far aligning may move a corner, as a fraction of the side."""
_ECC_STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-3)
_CORNERS = np.array([[0, 0, _SIDE, _SIDE], [0, _SIDE, 0, _SIDE], [1, 1, 1, 1]], np.float32)
_NO_WARP = np.eye(2, 3, dtype=np.float32)
_WINDOW = np.outer(*[np.sin(np.pi * (np.arange(_SIDE) + 0.5) / _SIDE) ** 0.5] * 2)
_INTERIOR = np.pad(np.ones((_SIDE - 4, _SIDE - 4), np.uint8), 2)


def _thumbnail(path: Path) -> np.ndarray:
    with open_image(path) as image:
        image.draft("L", (3 * _SIDE // 2, 3 * _SIDE // 2))
        grey = cv2.cvtColor(load_image(image), cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)


def _orientations(square: np.ndarray) -> list[np.ndarray]:
    """Return the eight ways to mirror and turn a square, starting with the square as it is."""
    return [turned[::down, ::across] for turned in (square, square.T) for down in (1, -1) for across in (1, -1)]


def _sketch(thumbnail: np.ndarray) -> np.ndarray:
    """Return the `[8, 64]` lowest frequencies of each orientation.

    The rim, which cropping changes most, counts least.
    """
    order = np.arange(_FREQUENCIES)
    spectrum = cv2.dct((thumbnail - np.average(thumbnail, weights=_WINDOW)) * _WINDOW)[:_FREQUENCIES, :_FREQUENCIES]
    spectrum *= np.hypot(order[:, None], order) ** 0.5  # or sky over ground would outweigh all else
    spectrum = np.round(spectrum * _SKETCH_LENGTH / max(np.linalg.norm(spectrum), 1))
    signs = (-1) ** order  # mirroring negates the odd frequencies
    mirrors = [1, signs, signs[:, None], signs[:, None] * signs]
    return np.array([(turned * mirror).ravel() for turned in (spectrum, spectrum.T) for mirror in mirrors], np.int16)


def _edges(thumbnail: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Return `[2, side, side]` brightness gradients.

    Unlike pixels, they differ between photos that only share a layout.
    """
    gradients = np.array(cv2.spatialGradient(thumbnail), np.float32) * inside
    typical = np.abs(gradients).sum() / (2 * max(int(inside.sum()), 1))
    return np.tanh(gradients / np.float32(2 * typical + 1))  # so that one strong edge is not everything


def _agreement(fixed: np.ndarray, moved: np.ndarray, warp: np.ndarray) -> float:
    """Return the correlation of two thumbnails' edges, where they overlap once the second is warped."""
    size, inverse = (_SIDE, _SIDE), cv2.WARP_INVERSE_MAP
    inside = cv2.warpAffine(_INTERIOR, warp, size, flags=cv2.INTER_NEAREST | inverse) * _INTERIOR
    warped = cv2.warpAffine(moved, warp, size, flags=cv2.INTER_CUBIC | inverse, borderMode=cv2.BORDER_REPLICATE)
    ours, theirs = _edges(fixed, inside), _edges(warped, inside)
    return float(np.vdot(ours, theirs) / max(np.linalg.norm(ours) * np.linalg.norm(theirs), 1e-6))


def _aligned(fixed: np.ndarray, moved: np.ndarray, start: np.ndarray, halvings: int) -> np.ndarray:
    """Return the affine warp that lays `moved` over `fixed`, or `start` if no mild one near it does."""
    for _ in range(halvings):
        fixed, moved = cv2.pyrDown(fixed), cv2.pyrDown(moved)
    scale = np.array([1, 1, 2**halvings], np.float32)
    try:
        _, warp = cv2.findTransformECC(
            fixed, moved, start / scale, cv2.MOTION_AFFINE, _ECC_STOP, np.ones_like(moved), 1
        )
    except cv2.error:  # OpenCV's way to say that it did not converge
        return start
    warp = warp * scale
    return warp if np.abs(warp @ _CORNERS - _CORNERS[:2]).max() <= _MAX_MOVE * _SIDE else start


def _shift(fixed: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Return the warp of a camera that has panned, if that is plainly what happened, and otherwise no warp."""
    (x, y), peak = cv2.phaseCorrelate(fixed.astype(np.float32), moved.astype(np.float32), _WINDOW.astype(np.float32))
    is_plain = peak > 0.3 and max(abs(x), abs(y)) <= _MAX_MOVE * _SIDE
    return np.array([[1, 0, x], [0, 1, y]], np.float32) if is_plain else _NO_WARP


def _similarity(fixed: np.ndarray, moved: np.ndarray) -> float:
    """Return the best agreement of two thumbnails. Each finer alignment is tried only if it could matter."""
    best = _agreement(fixed, moved, _NO_WARP)
    if best < 0.99:
        warp = _aligned(fixed, moved, _shift(fixed, moved), halvings=1)
        best = max(best, _agreement(fixed, moved, warp))
        if 0.35 < best < 0.95:
            best = max(best, _agreement(fixed, moved, _aligned(fixed, moved, warp, halvings=0)))
    return round(best, 3)  # coarser than the differences between machines


class Looks:
    """These are the looks of a list of images, which are named by their positions in it."""

    def __init__(self, paths: Sequence[Path]) -> None:
        thumbnails = map_in_threads(_thumbnail, paths, min(os.cpu_count() or 1, 8))
        self._thumbnails = list(track(thumbnails, "Looking at images", len(paths)))
        self._sketches = np.array([_sketch(thumbnail) for thumbnail in self._thumbnails])

    def similarity(self, first: int, second: int) -> float:
        """The similarity is about 0 for unrelated photos, and 1 for the same one."""
        return _similarity(*self._same_way_up(first, second))

    def greatest_change(self, first: int, second: int) -> float:
        """Return how much the edges differ in the small patch where they differ most.

        One moved object makes this large.
        """
        ours, theirs = (_edges(thumbnail, _INTERIOR) for thumbnail in self._same_way_up(first, second))
        return round(float(cv2.blur(np.square(ours - theirs).mean(axis=0), (_PATCH, _PATCH)).max()), 3)

    def _same_way_up(self, first: int, second: int) -> tuple[np.ndarray, np.ndarray]:
        products = self._sketches[second].astype(int) @ self._sketches[first, 0]
        # Where no orientation fits, the images may yet be frames of a camera that has panned.
        orientation = products.argmax() if products.max() >= _MIN_PRODUCT else 0
        return self._thumbnails[first], _orientations(self._thumbnails[second])[orientation].copy()

    def candidates(self) -> set[tuple[int, int]]:
        """Return pairs whose sketches are alike, a few for each image, with the lower position first."""
        found: list[list[tuple[float, int]]] = [[] for _ in self._sketches]
        for seed in range(_ROUNDS if len(found) > _BUCKET else 1):
            for bucket in self._buckets(np.arange(len(found)), np.random.RandomState(seed)):
                for image, other, product in self._nearest(bucket):
                    found[image].append((-product, other))
        nearest = (sorted(set(others))[:_CANDIDATES] for others in found)
        return {(min(image, other), max(image, other)) for image, others in enumerate(nearest) for _, other in others}

    def _buckets(self, images: np.ndarray, random: np.random.RandomState) -> Iterator[np.ndarray]:
        """Halve the images along random directions, so that each is compared with a bounded number of others."""
        if len(images) <= _BUCKET:
            yield images
            return
        sizes = np.abs(self._sketches[images, 0]) + np.abs(self._sketches[images, 4])  # the same in any orientation
        order = (sizes @ random.randint(-100, 101, sizes.shape[1])).argsort(kind="stable")
        for half in np.array_split(images[order], 2):
            yield from self._buckets(half, random)

    def _nearest(self, bucket: np.ndarray) -> Iterator[tuple[int, int, float]]:
        """Return each image with those in the bucket that are most like it, and the product of their sketches."""
        sketches = np.ascontiguousarray(self._sketches[bucket].transpose(1, 0, 2), np.float32)
        for start in range(0, len(bucket), _CHUNK):
            products = (sketches[0, start : start + _CHUNK] @ sketches.transpose(0, 2, 1)).max(axis=0)
            rows = np.arange(len(products))
            products[rows, start + rows] = 0
            for _ in range(_CANDIDATES):
                columns = products.argmax(axis=1)
                best = products[rows, columns]
                alike = best >= _MIN_PRODUCT
                pairs = bucket[start + rows[alike]].tolist(), bucket[columns[alike]].tolist(), best[alike].tolist()
                yield from zip(*pairs, strict=True)
                products[rows, columns] = 0

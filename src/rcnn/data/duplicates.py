"""Finding the same photo in two sets of images."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from rcnn.data.images import load_image, open_image
from rcnn.data.records import Record
from rcnn.progress import map_in_threads, track

MIN_SIMILARITY = 0.8
_SIDE = 32
_CHUNK = 512


class Duplicate(NamedTuple):
    first: Path
    second: Path
    evidence: str
    similarity: float


def describe(path: Path) -> np.ndarray:
    """A unit vector of the brightness gradients in a 32×32 thumbnail.

    A thumbnail survives rescaling and recompression. Its gradients, unlike its pixels, differ between
    two photos that merely share a layout, such as sky over ground.
    """
    with open_image(path) as image:
        image.draft("RGB", (8 * _SIDE, 8 * _SIDE))
        grey = cv2.cvtColor(load_image(image), cv2.COLOR_RGB2GRAY).astype(np.float32)
    thumbnail = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    gradients = np.concatenate([np.diff(thumbnail, axis=axis).ravel() for axis in (0, 1)])
    gradients = np.tanh(gradients / (2 * abs(gradients).mean() + 1))  # so that one strong edge is not everything
    return gradients / max(np.linalg.norm(gradients), 1e-6)


def describe_all(records: Sequence[Record]) -> np.ndarray:
    described = map_in_threads(describe, [record.file for record in records], min(os.cpu_count() or 1, 8))
    return np.stack(list(track(described, "Describing images", len(records))))


def _sharing(
    first: Sequence[Record], second: Sequence[Record], key: Callable[[Record], str | None]
) -> list[tuple[int, int]]:
    positions = defaultdict(list)
    for position, record in enumerate(second):
        positions[key(record)].append(position)
    return [(i, j) for i, record in enumerate(first) if key(record) for j in positions[key(record)]]


def find_duplicates(first: Sequence[Record], second: Sequence[Record]) -> list[Duplicate]:
    """Pairs that are the same file, have the same photo id, or look the same."""
    ours, theirs = describe_all(first), describe_all(second)
    evidence = defaultdict(list)
    for pair in _sharing(first, second, lambda record: record.digest):
        evidence[pair].append("same file")
    for pair in _sharing(first, second, lambda record: record.photo_id):
        evidence[pair].append("same photo id")
    for start in range(0, len(ours), _CHUNK):
        for i, j in np.argwhere(ours[start : start + _CHUNK] @ theirs.T >= MIN_SIMILARITY).tolist():
            evidence[start + i, j].append("looks the same")
    return [
        Duplicate(first[i].file, second[j].file, ", ".join(reasons), float(ours[i] @ theirs[j]))
        for (i, j), reasons in sorted(evidence.items())
    ]

"""Proposals that another program made."""

from functools import cached_property
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from rcnn.data.text import read_json
from rcnn.errors import RcnnError


def checked_boxes(boxes: ArrayLike, size: tuple[int, int], origin: str) -> np.ndarray:
    """A caller's xyxy boxes as float32, clipped to the image, less those that have no area in it."""
    array = np.asarray(boxes, np.float32)
    array = array if array.size else array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] != 4 or not np.isfinite(array).all():
        raise RcnnError(f"{origin}: expected finite [N, 4] boxes; got shape {list(array.shape)}")
    if (array[:, 2:] < array[:, :2]).any():
        raise RcnnError(f"{origin}: boxes must be x1, y1, x2, y2, with x1 ≤ x2 and y1 ≤ y2")
    array = array.clip(0, np.array(size * 2, np.float32))
    return array[(array[:, 2:] > array[:, :2]).all(axis=1)]


class StoredProposals:
    """A JSON object, or a NumPy .npz, that maps each image's stem to its ranked 0-based xyxy boxes."""

    def __init__(self, path: str | Path, limit: int | None = None) -> None:
        self.path, self.limit = Path(path).expanduser(), limit

    @cached_property
    def _boxes(self) -> dict[str, np.ndarray]:
        if self.path.suffix != ".npz":
            listed = read_json(self.path, dict[str, list[tuple[float, float, float, float]]])
            return {stem: np.array(boxes[: self.limit]) for stem, boxes in listed.items()}
        try:
            with np.load(self.path) as arrays:
                return {stem: arrays[stem][: self.limit] for stem in arrays}
        except (OSError, ValueError, BadZipFile) as error:
            raise RcnnError(f"{self.path}: not a readable .npz file ({error})") from error

    def of(self, image: Path, size: tuple[int, int]) -> np.ndarray:
        if image.stem not in self._boxes:
            raise RcnnError(f"{self.path} has no boxes for {image.stem}")
        return checked_boxes(self._boxes[image.stem], size, f"{self.path}, {image.stem}")

"""The one form that every data format is read into."""

import unicodedata
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from rcnn.patches import Mask


@dataclass(frozen=True, eq=False)
class Record:
    """A record is an image and its N objects. Boxes are float32 xyxy, 0-based, in the pixels of the upright image."""

    id: str | int
    """This is the file's stem, or the id that a COCO file gives it."""
    path: Path | None
    """The path is None where only the annotations were read."""
    size: tuple[int, int]
    boxes: np.ndarray
    labels: np.ndarray
    difficult: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray
    """COCO's size ranges use the mask's area where the file has it, else the box's."""
    digest: str = ""
    """This is a hash of the image file."""
    photo_id: str | None = None
    """This is the photo's id at its source, such as Flickr."""
    masks: tuple[Mask | None, ...] = ()
    """Each object has its mask, or None if it has only a box. This is empty where masks were not read."""
    void: Mask | None = None
    """These pixels count neither as an object's nor as background."""

    @property
    def has_masks(self) -> bool:
        return any(self.masks)

    def masks_of(self, is_kept: np.ndarray) -> tuple[Mask | None, ...]:
        return tuple(compress(self.masks, is_kept))

    @property
    def ignored(self) -> np.ndarray:
        """Return objects that count neither way."""
        return self.difficult | self.crowd

    @property
    def file(self) -> Path:
        assert self.path is not None, "only annotations were read"
        return self.path


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    splits: dict[str, list[Record]]
    category_ids: list[int | str]
    """This is each class's id in COCO files."""
    notes: list[str] = field(default_factory=list)
    """What was repaired, left out or is worth knowing."""
    origins: dict[str, str] = field(default_factory=dict)
    """This is where each split came from, once they have been renamed for training."""
    leaks: list[dict[str, str]] = field(default_factory=list)
    """These are the images that are, or nearly are, in an earlier split too. Each has its `image` and `split`, the
    `other_image` and `other_split`, and the `evidence`."""

    @property
    def is_cross_validated(self) -> bool:
        """In cross-validation the three splits are one list: each image is learned from, and also scored."""
        return self.splits["train"] is self.splits["test"]

    def object_counts(self, split: str) -> np.ndarray:
        """Count each class's objects, less the ignored ones."""
        labels = [record.labels[~record.ignored] for record in self.splits[split]]
        return np.bincount(np.concatenate([np.zeros(0, int), *labels]), minlength=len(self.classes))


def class_key(name: str) -> str:
    """Names with the same key are one class."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()

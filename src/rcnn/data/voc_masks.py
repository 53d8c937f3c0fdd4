"""VOC's masks: one PNG whose pixels are class numbers, and one whose pixels are object numbers.

Tools number classes and objects in their own ways. So each region of the PNGs goes to the object whose box it fits.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from rcnn.data.images import open_image
from rcnn.data.outlines import check_size, drawn
from rcnn.data.reader import Entry
from rcnn.data.records import class_key
from rcnn.errors import RcnnError
from rcnn.patches import Patch, filled_box

VOID = 255
"""A pixel with this number counts neither as an object nor as background."""
_VOID_COLOUR = 0xE0E0C0
_MIN_IOU = 0.05  # low, as a few stray pixels can stretch a region's box across the image


def _find(kind: str, label_file: Path, root: Path) -> Path | None:
    """Return the PNG that is to `SegmentationKIND` as the label file is to `Annotations`, or to its own folder."""
    folders = [folder for folder in label_file.parents if folder.is_relative_to(root)]
    for folder in folders:
        inner = label_file.relative_to(folder).with_suffix(".png")
        for name in (f"Segmentation{kind}", f"Segmentation{kind}PNG"):
            for path in (folder / name / inner, folder.joinpath(name, *inner.parts[1:-1], inner.name)):
                if path.is_file():
                    return path
    return None


def _numbers(path: Path) -> np.ndarray:
    """Return the number of each pixel, with −1 for void. In a PNG with no palette, each colour is a number."""
    with open_image(path) as picture:
        if picture.mode in ("1", "I", "I;16"):  # two values leave no room for void, and 16 bits need 255 as a number
            return np.array(picture).astype(np.int64)
        if Image.getmodebands(picture.mode) == 1:
            numbers, void = np.array(picture.getchannel(0)).astype(np.int64), VOID
        else:
            numbers, void = np.array(picture.convert("RGB")) @ np.array([1 << 16, 1 << 8, 1]), _VOID_COLOUR
    return np.where(numbers == void, -1, numbers)


def _regions(numbers: np.ndarray, path: Path, object_count: int) -> list[Patch]:
    from scipy.ndimage import find_objects  # slow to import, and only masks need it

    values = np.union1d(numbers, [0])
    if len(values) > VOID + 2 * object_count:
        raise RcnnError(f"{path} has {len(values)} colours; was it smoothed in resizing, or saved as a JPEG?")
    numbers = values.searchsorted(numbers)
    places = enumerate(find_objects(numbers), start=1)
    return [Patch(columns.start, rows.start, numbers[rows, columns] == number) for number, (rows, columns) in places]


def _pair_up(boxes: np.ndarray, regions: Sequence[Patch]) -> dict[int, int]:
    """Give each box the region that it fits, if there is one, so that the sum of their boxes' IoUs is greatest."""
    from scipy.optimize import linear_sum_assignment

    ours, theirs = boxes[:, None], np.array([region.box for region in regions]).reshape(1, -1, 4)
    shared = (np.minimum(ours, theirs)[..., 2:] - np.maximum(ours, theirs)[..., :2]).clip(min=0).prod(axis=2)
    ious = shared / (sum((own[..., 2:] - own[..., :2]).prod(axis=2) for own in (ours, theirs)) - shared)
    ious[ious < _MIN_IOU] = 0
    pairs = zip(*linear_sum_assignment(ious, maximize=True), strict=True)
    return {box: region for box, region in pairs if ious[box, region]}


def _split_classes(boxes: np.ndarray, names: np.ndarray, regions: Sequence[Patch]) -> dict[int, Patch]:
    """With no object numbers, an object is the pixels of its class that are in its box."""
    members = [(names == name).nonzero()[0] for name in np.unique(names)]
    extents = np.array([[*boxes[rows, :2].min(axis=0), *boxes[rows, 2:].max(axis=0)] for rows in members])
    pairs = _pair_up(extents.reshape(-1, 4), regions).items()
    return {row: regions[region].within(filled_box(boxes[row]).box) for name, region in pairs for row in members[name]}


def mask_files(label_file: Path, root: Path) -> dict[str, Path]:
    return {kind: path for kind in ("Class", "Object") if (path := _find(kind, label_file, root))}


def add_masks(entry: Entry, label_file: Path, root: Path) -> None:
    """Give an entry's objects their masks, if its image has PNGs. Pixels that no object accounts for are void."""
    paths = mask_files(label_file, root)
    if not paths:
        return
    pictures, path = list(map(_numbers, paths.values())), list(paths.values())[-1]
    classes, objects = pictures[0], pictures[-1]
    size = objects.shape[1], objects.shape[0]
    if classes.shape != objects.shape:
        for own, picture in zip(paths.values(), pictures, strict=True):
            check_size(own, picture.shape[::-1], entry.stated_size or size)
    is_void = (classes < 0) | (objects < 0)
    # Both numbers make a region, since some tools count each class's objects from 1.
    regions = _regions(np.where(is_void, 0, (classes << 32) + objects), path, len(entry.annotations))

    boxes = np.sort(np.array([item.box for item in entry.annotations], float).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    if "Object" in paths:
        patches = {row: regions[region] for row, region in _pair_up(boxes, regions).items()}
    else:
        patches = _split_classes(boxes, np.array([class_key(item.name) for item in entry.annotations]), regions)
    unclaimed = (classes != 0) | (objects != 0)
    for row, patch in patches.items():
        entry.annotations[row] = entry.annotations[row]._replace(outline=drawn(patch, path, size))
        unclaimed[patch.place] &= ~patch.pixels
    entry.void = drawn(Patch(0, 0, unclaimed), path, size)

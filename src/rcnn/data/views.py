"""A view is a part of an image that stands in for a whole one: a tile, or an augmented copy for training."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import cv2
import numpy as np
from pydantic import Field, NonNegativeInt

from rcnn.data.images import load_image, resize
from rcnn.data.records import Record
from rcnn.data.text import read_json
from rcnn.files import write_text
from rcnn.patches import Patch
from rcnn.ranges import Fraction, Side
from rcnn.tensors import digest

Window = tuple[int, int, int, int]

_GREY = (124, 116, 104)
_MIN_VISIBLE = 0.35
_ON_OBJECT = 0.75


@dataclass(frozen=True, eq=False, kw_only=True)
class View(Record):
    """A view's size and boxes are in its own pixels, and its digest covers how it was made."""

    render: partial[np.ndarray]
    working_side: int
    to_image: np.ndarray
    """This 3 × 3 matrix takes a point of the view to the image, in whose pixels the masks stay."""


@lru_cache(2)
def _decoded(path: Path, content: str) -> np.ndarray:
    """An image's views are made one after the other, so it is decoded once for all of them."""
    return load_image(path)


def image_of(record: Record) -> np.ndarray:
    if isinstance(record, View):
        return np.ascontiguousarray(record.render(_decoded(record.file, image_digest(record))))
    return load_image(record.file)


def _onto(box: Sequence[float] | np.ndarray, side: float) -> np.ndarray:
    """Return the 3 × 3 matrix that stretches a square with this side over a box."""
    x1, y1, x2, y2 = box
    return np.array([[(x2 - x1) / side, 0, x1], [0, (y2 - y1) / side, y1], [0, 0, 1]], float)


def mask_in_box(record: Record, patch: Patch, box: np.ndarray, side: int) -> np.ndarray:
    """Return `[side, side]` samples, from 0 to 1, of one of a record's masks over a box in the record's own pixels."""
    to_image = record.to_image if isinstance(record, View) else np.eye(3)
    matrix = to_image @ _onto(box, side)
    # The matrices take the corner of the first pixel as 0, and OpenCV its centre.
    first_sample = (matrix @ [0.5, 0.5, 1])[:2] - 0.5 - (patch.x, patch.y)
    pixels, matrix = np.ascontiguousarray(patch.pixels, np.uint8) * 255, np.column_stack([matrix[:2, :2], first_sample])
    samples = cv2.warpAffine(pixels, matrix, (side, side), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return samples.astype(np.float32) / 255


def _view(
    record: Record, boxes: np.ndarray, size: tuple[int, int], working_side: int, render: partial, to_image: np.ndarray
) -> View:
    """Clip the moved boxes to the view. An object of which little shows is neither learned from nor background."""
    clipped = boxes.clip(0, size * 2)
    sides = clipped[:, 2:] - clipped[:, :2]
    shown = sides.min(axis=1) >= 1
    is_sliver = sides.prod(axis=1) < _MIN_VISIBLE * (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return View(
        id=record.id,
        path=record.path,
        size=size,
        boxes=clipped[shown].astype(np.float32),
        labels=record.labels[shown],
        difficult=(record.difficult | is_sliver)[shown],
        crowd=record.crowd[shown],
        areas=sides[shown].prod(axis=1),
        digest=f"{record.digest}/{digest(render.args, working_side)}",
        render=render,
        working_side=working_side,
        masks=record.masks_of(shown),
        void=record.void,
        to_image=to_image,
    )


def _cut(window: Window, image: np.ndarray) -> np.ndarray:
    return image[window[1] : window[3], window[0] : window[2]]


def tile_of(record: Record, window: Window, working_side: int) -> View:
    x1, y1, x2, y2 = window
    boxes, to_image = record.boxes - [x1, y1, x1, y1], _onto((x1, y1, x1 + 1, y1 + 1), 1)
    return _view(record, boxes, (x2 - x1, y2 - y1), working_side, partial(_cut, window), to_image)


class _Changes(NamedTuple):
    """The `window` may reach outside the image. `colour` is the brightness, contrast, saturation and three tints."""

    window: Window
    side: int
    mirrored: bool
    quarter_turns: int
    colour: tuple[float, ...]


def _augmented(changes: _Changes, image: np.ndarray) -> np.ndarray:
    side, window = changes.side, np.array(changes.window)
    inside = window.clip(0, image.shape[1::-1] * 2)
    x1, y1, x2, y2 = (
        ((inside - np.tile(window[:2], 2)) * side / np.tile(window[2:] - window[:2], 2)).round().astype(int)
    )
    pixels = np.full((side, side, 3), _GREY, np.uint8)
    if x2 > x1 and y2 > y1:
        part = resize(_cut(tuple(inside), image), (x2 - x1, y2 - y1))
        brightness, contrast, saturation, *tint = changes.colour
        mixing = contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
        offset = np.full((3, 1), (1 - contrast) * part.mean())
        pixels[y1:y2, x1:x2] = cv2.transform(part, brightness * np.array(tint)[:, None] * np.hstack([mixing, offset]))
    return np.rot90(pixels[:, ::-1] if changes.mirrored else pixels, changes.quarter_turns)


@dataclass(frozen=True)
class Augmentation:
    count: NonNegativeInt | Literal["auto"]
    """Training sees this many augmented views in place of the images. `auto` follows the data's size, and 0 is none."""
    side: Side
    """A view is a square of this many working pixels, so a training step costs the same for any image."""
    zoom: Annotated[float, Field(ge=1, le=4)]
    """A view's scale varies by up to this factor either way."""
    stretch: Annotated[float, Field(ge=1, le=4)]
    """A view's aspect ratio varies by up to this factor either way."""
    colour: Annotated[float, Field(ge=0, lt=1)]
    """Brightness, contrast and saturation vary by up to this share. Hue hardly does, as it may tell classes apart."""
    mirror: bool
    """If true, half of the views are mirrored."""
    turns: Fraction | Literal["auto"]
    """This share of the views is turned by right angles. `auto` is 0.25 if the images need tiles, and otherwise 0."""

    def view(self, record: Record, scale: float, weights: np.ndarray, rng: np.random.Generator) -> View:
        """Draw a view. Most hold the centre of an object, which is chosen in proportion to its entry in `weights`."""
        zoom, stretch = np.array([self.zoom, self.stretch]) ** rng.uniform(-1, 1, 2)
        extent = (self.side / (scale * zoom * stretch ** np.array([0.5, -0.5]))).round().clip(min=1)
        slack = record.size - extent  # negative along a side on which the image is shorter than the view
        corner = rng.random(2) * slack
        if weights.sum() > 0 and rng.random() < _ON_OBJECT:
            box = record.boxes[rng.choice(len(weights), p=weights / weights.sum())]
            corner = (box[:2] + box[2:]) / 2 - rng.uniform(0.2, 0.8, 2) * extent
        corner = corner.clip(np.minimum(slack, 0), np.maximum(slack, 0)).round()
        x1, y1, x2, y2 = map(int, [*corner, *corner + extent])
        colour = 1 + rng.uniform(-self.colour, self.colour, 6) * [1, 1, 1, 0.2, 0.2, 0.2]
        mirrored = bool(rng.random() < 0.5 and self.mirror)
        turns = int(rng.integers(1, 4)) if self.turns != "auto" and rng.random() < self.turns else 0
        return _changed(record, _Changes((x1, y1, x2, y2), self.side, mirrored, turns, tuple(colour.tolist())))


def _changed(record: Record, changes: _Changes) -> View:
    (x1, y1, x2, y2), side = changes.window, changes.side
    boxes = (record.boxes - np.array([x1, y1, x1, y1], float)) * np.tile(side / np.array([x2 - x1, y2 - y1]), 2)
    to_image = _onto((x2, y1, x1, y2) if changes.mirrored else (x1, y1, x2, y2), side)
    if changes.mirrored:
        boxes = boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [side, 0, side, 0]
    for _ in range(changes.quarter_turns):
        boxes = boxes[:, [1, 2, 3, 0]] * [1, -1, 1, -1] + [0, side, 0, side]
        to_image = to_image @ [[0, -1, side], [1, 0, 0], [0, 0, 1]]
    return _view(record, boxes, (side, side), side, partial(_augmented, changes), to_image)


KeptViews = dict[str, list[_Changes]]
"""These say how each image's augmented views were made, by the image's digest."""


def image_digest(record: Record) -> str:
    """Return the digest of an image, or of the image that a view shows."""
    return record.digest.partition("/")[0]


def write_views(path: Path, records: Sequence[Record]) -> None:
    kept: KeptViews = defaultdict(list)
    for view in {record.digest: record for record in records}.values():
        if isinstance(view, View) and view.render.func is _augmented:
            kept[image_digest(view)].append(view.render.args[0])
    write_text(path, json.dumps(kept))


def read_views(path: Path) -> KeptViews:
    return read_json(path, KeptViews)


def kept_views(record: Record, kept: KeptViews) -> list[View]:
    """Return the views that an image had in an earlier run, with the labels that it has now."""
    return [_changed(record, changes) for changes in kept.get(record.digest, [])]

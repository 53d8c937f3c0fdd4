"""What `rcnn detect` hands to its writers, and the names that it gives to their files."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from rcnn.boxes import Size
from rcnn.data.images import Frame, is_video
from rcnn.masks import MaskedDetections
from rcnn.patches import Patch
from rcnn.regions import Detections, as_arrays


class Source(NamedTuple):
    """A source is an image file or a video file."""

    path: Path
    name: Path
    """This is a relative path with no extension, which no other source of its kind has."""
    image_id: int | str

    def frame_name(self, index: int) -> Path:
        """A video's frames have a folder of their own. Frame 12 of `clip.mp4` is `clip/clip_000012`."""
        return self.name / f"{self.name.name}_{index:06d}"

    def files_in(self, folder: Path, suffix: str) -> list[Path]:
        """Return the files to check before any work. A video's are its first frame's, and any others that exist."""
        if not is_video(self.path):
            return [output_file(folder, self.name, suffix)]
        first = output_file(folder, self.frame_name(0), suffix)
        return sorted({first, *first.parent.glob(f"{glob.escape(self.name.name)}_[0-9]*{suffix}")})


@dataclass
class Found:
    """These are the detections in an image, or in a frame of a video."""

    source: Source
    frame: Frame | None
    pixels: np.ndarray
    detections: Detections

    @property
    def name(self) -> Path:
        return self.source.frame_name(self.frame.index) if self.frame else self.source.name

    @property
    def image_id(self) -> int | str:
        return self.name.as_posix() if self.frame else self.source.image_id

    @property
    def origin(self) -> dict[str, Any]:
        """These are the first columns of a table, which say where the objects were found."""
        moment = {"frame": self.frame.index, "time": self.frame.time} if self.frame else {}
        return {"image": str(self.source.path), **moment}

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def has_masks(self) -> bool:
        return "masks" in self.detections

    def patches(self) -> Iterator[Patch]:
        return cast(MaskedDetections, self.detections).patches()

    @cached_property
    def areas(self) -> list[int]:
        return [patch.area for patch in self.patches()]

    def rows(self) -> Iterator[tuple[int, float, list[float]]]:
        labels, scores, boxes = as_arrays(self.detections)
        return zip(
            labels.tolist(),
            scores.astype(float).round(6).tolist(),
            boxes.astype(float).round(2).tolist(),
            strict=True,
        )


Writer = Callable[[Found], Any]
"""A writer takes one image or frame at a time, so that memory does not grow with their number."""


def distinct_names(paths: Sequence[Path]) -> list[Path]:
    """Name each file by its stem or, where that is shared, by its path below the common folder or its extension."""
    paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (resolve() would follow links)
    common = os.path.commonpath([path.parent for path in paths])
    names = [Path(path.stem) for path in paths]
    for longer in (
        lambda path, _: path.relative_to(common).with_suffix(""),
        lambda path, _: path.relative_to(common),
        lambda path, position: Path(f"{path.relative_to(common)}~{position}"),
    ):
        counts = Counter(str(name).casefold() for name in names)  # some file systems ignore case
        pairs = enumerate(zip(paths, names, strict=True))
        names = [longer(path, i) if counts[str(name).casefold()] > 1 else name for i, (path, name) in pairs]
    return names


def output_file(folder: Path, name: Path, suffix: str) -> Path:
    return folder / f"{name}{suffix}"

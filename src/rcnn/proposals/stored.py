"""Proposals that another program made."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from rcnn.boxes import Size
from rcnn.data.text import read_json
from rcnn.errors import RcnnError, refuse
from rcnn.parts import Maps
from rcnn.proposals.base import Proposer, checked_boxes
from rcnn.regions import Regions

CONVENTION = "Boxes must be 0-based x1, y1, x2, y2, in the pixels of the upright image"
_ENOUGH_TO_JUDGE = 10


@dataclass(eq=False)
class GivenProposals(Proposer):
    """This stands in for a proposer that a detector file cannot hold: a file of boxes, or the user's own code."""

    kind = "given"
    reads_maps = False

    origin: str = "a file"

    def forward(self, image: Tensor, maps: Maps) -> Regions:
        raise RcnnError(
            f"this detector was trained on proposals from {self.origin}, so it must be given proposals, "
            "or be loaded with Detector.load(path, proposer=...)"
        )


@dataclass
class ProposalsFile:
    path: str
    """This JSON object or `.npz` file maps each image's stem or relative path to its ranked, 0-based xyxy boxes."""
    limit: PositiveInt | None = None
    """This many of each image's first boxes are kept. Null keeps them all."""


class StoredProposals:
    """These are the boxes that a file has for some images.

    An image takes the key that matches most of the end of its path.
    """

    def __init__(self, file: ProposalsFile, images: Sequence[Path]) -> None:
        self.path = Path(file.path).expanduser()
        listed = {key.replace("\\", "/").removeprefix("./"): boxes for key, boxes in self._read().items()}
        users = defaultdict(list)
        for image in dict.fromkeys(images):
            users[next((key for key in _keys(image) if key in listed), None)].append(image)
        problems = [f"it has no boxes for {image}" for image in users.pop(None, [])[:20]]
        for key, (first, *others) in users.items():
            if others:
                problems.append(f"{key} could be {first} or {others[0]}; use relative paths as keys")
        refuse(problems, str(self.path))
        self.boxes = {image: listed[key][: file.limit] for key, (image,) in users.items() if key}

    def _read(self) -> dict[str, np.ndarray]:
        if self.path.suffix != ".npz":
            listed = read_json(self.path, dict[str, list[tuple[float, float, float, float]]])
            return {key: np.array(boxes) for key, boxes in listed.items()}
        try:
            with np.load(self.path) as arrays:
                return {key: np.array(arrays[key], np.float32, ndmin=1) for key in arrays}
        except (OSError, ValueError, BadZipFile) as error:
            raise RcnnError(f"{self.path}: not a readable .npz file ({error})") from error

    def of(self, image: Path, size: Size) -> Tensor:
        boxes, origin = self.boxes[image], f"{self.path}, {image.name}"
        checked = checked_boxes(boxes, size, origin)
        if len(boxes) >= _ENOUGH_TO_JUDGE and (misfit := _misfit(boxes, size)):
            raise RcnnError(f"{origin}: {misfit}. {CONVENTION}")
        return checked


def _keys(image: Path) -> list[str]:
    """List the keys that could name an image, the longest first."""
    whole = image.absolute()
    tails = [Path(*whole.parts[skipped:]) for skipped in range(len(whole.parts))]
    return [key.as_posix() for tail in tails for key in (tail, tail.with_suffix(""))]


def _misfit(boxes: np.ndarray, size: Size) -> str | None:
    """Say why these are plainly not the boxes of an image of this size, if they are not."""

    def reaching_past(limits: Size) -> float:
        return float((boxes[:, 2:] > 1.05 * np.array(limits) + 1).any(axis=1).mean())

    if boxes.max() <= 1 < min(size):
        return "the boxes are fractions of the image's size"
    if reaching_past(size) > 0.05 and not reaching_past(size[::-1]):
        return "the boxes fit the image only with y before x"
    if ((boxes[:, :2] + boxes[:, 2:]) / 2 > size).any(axis=1).mean() > 0.2:
        return "many boxes lie outside the image"
    return None

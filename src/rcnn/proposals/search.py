"""What the searches have in common."""

import threading
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from rcnn.boxes import Size
from rcnn.data.images import resize
from rcnn.parts import Maps
from rcnn.proposals.base import Proposer
from rcnn.proposals.ranking import distinct
from rcnn.ranges import Overlap, Positive, Side
from rcnn.regions import Regions

_MAX_ASPECT = 4


@dataclass(eq=False, kw_only=True)
class Search(Proposer):
    """A search works at a fixed size, answers in the image's own pixels, and gives the same boxes on every call."""

    reads_maps = False

    size: Side = 420
    """The image is searched with its longer side at this length, which is called the working size."""
    fixed_width: bool = False
    """If true, `size` is the width and not the longer side, as in the paper."""
    min_size: PositiveInt = 8
    """A box with a shorter side than this, at the working size, is dropped."""
    margin: Positive | None = None
    """Each side of a box moves out by this many working pixels, as regions stop a little short of an edge."""
    duplicate_iou: Overlap = 1.0
    """A box that overlaps a better-ranked one this much is dropped."""
    limit: PositiveInt | None = None
    """This many of the best-ranked boxes are kept. Null keeps them all."""

    def search(self, image: np.ndarray, threads: int) -> np.ndarray:
        """Return ranked boxes for an image at the working size, repeats included."""
        raise NotImplementedError

    def forward(self, image: Tensor, maps: Maps) -> Regions:
        return Regions(torch.from_numpy(self.boxes(image.cpu().numpy(), _threads()))).to(image.device)

    def working_size(self, size: Size) -> Size:
        width, height = size
        scale = self.size / max(width, height / _MAX_ASPECT if self.fixed_width else height)
        return max(round(width * scale), 2), max(round(height * scale), 2)

    def boxes(self, image: np.ndarray, threads: int = 1) -> np.ndarray:
        """Return ranked float32 `[N, 4]` xyxy boxes for a uint8 RGB image."""
        height, width = image.shape[:2]
        working = self.working_size((width, height))
        boxes = self.search(resize(image, working), threads)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= self.min_size]
        if self.margin:
            boxes = (boxes + self.margin * np.array([-1, -1, 1, 1])).clip(0, working * 2)
        boxes = distinct(boxes, self.duplicate_iou, self.limit or len(boxes))
        return (boxes.astype(np.float64) * ((width, height) * 2) / (working * 2)).astype(np.float32)


def _threads() -> int:
    """In a worker thread, other images are being searched on the other cores."""
    return torch.get_num_threads() if threading.current_thread() is threading.main_thread() else 1

"""What the searches have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from rcnn.data.images import resize
from rcnn.proposals.ranking import distinct

_MAX_ASPECT = 4


@dataclass(frozen=True, kw_only=True)
class Search(ABC):
    """A search at a fixed working size, answered in the image's own pixels.

    `size` is the working length of the longer side, or of the width with `fixed_width`. `min_size` is
    the shortest side that a box may have at that size. `limit` keeps the best-ranked boxes.

    `margin` widens every box by that many working pixels a side. Blurring turns an edge into a thin region
    of its own, so the regions on either side stop a pixel or two short of it.
    """

    size: int = 420
    fixed_width: bool = False
    min_size: int = 8
    margin: float | None = None
    duplicate_iou: float = 1.0
    limit: int | None = None

    @abstractmethod
    def search(self, image: np.ndarray, threads: int) -> np.ndarray:
        """Ranked boxes for an image at the working size, repeats included."""

    def __call__(self, image: np.ndarray, threads: int = 1) -> np.ndarray:
        """Ranked float32 `[N, 4]` xyxy boxes for a uint8 RGB image, the same on every call."""
        height, width = image.shape[:2]
        scale = self.size / max(width, height / _MAX_ASPECT if self.fixed_width else height)
        working = max(round(width * scale), 2), max(round(height * scale), 2)
        boxes = self.search(resize(image, working), threads)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= self.min_size]
        if self.margin:
            boxes = (boxes + self.margin * np.array([-1, -1, 1, 1])).clip(0, working * 2)
        boxes = distinct(boxes, self.duplicate_iou, self.limit or len(boxes))
        return (boxes.astype(np.float64) * ((width, height) * 2) / (working * 2)).astype(np.float32)

"""Selective search (Uijlings et al., 2013)."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np

from rcnn.data.images import ImageLike, load_image
from rcnn.errors import RcnnError
from rcnn.progress import map_in_threads
from rcnn.proposals.appearance import COLOUR_SPACES, pixel_bins, region_histograms, smooth_planes
from rcnn.proposals.grouping import group, region_layout
from rcnn.proposals.ranking import rank
from rcnn.proposals.search import Search
from rcnn.proposals.segmentation import segment, sorted_edges
from rcnn.ranges import Positive, one_of


class Strategies(NamedTuple):
    colour_spaces: tuple[str, ...]
    scales: tuple[int, ...]
    similarities: tuple[str, ...]  # sums of Colour, Texture, Size and Fill


class Hierarchy(NamedTuple):
    """`labels` numbers each pixel's first region. Each row of `merges` makes one more region of two earlier ones."""

    labels: np.ndarray
    boxes: np.ndarray
    merges: np.ndarray


MODES = {
    "single": Strategies(("hsv",), (100,), ("CTSF",)),
    "fast": Strategies(("hsv", "lab"), (50, 100), ("CTSF", "TSF")),
    "quality": Strategies(("hsv", "lab", "rgi", "hue", "intensity"), (50, 100, 150, 300), ("CTSF", "TSF", "F", "S")),
}


@dataclass(eq=False, kw_only=True)
class SelectiveSearch(Search):
    kind = "selective"

    mode: Annotated[str, one_of(MODES)] = "fast"
    """The mode is `single`, `fast` or `quality`, which combine 1, 8 and 80 strategies."""
    sigma: Positive = 0.8
    """The image is blurred by this much before it is segmented."""

    def search(self, image: np.ndarray, threads: int) -> np.ndarray:
        spaces = MODES[self.mode].colour_spaces
        found = map_in_threads(partial(self.hierarchies, image), spaces, threads)
        return rank([hierarchy.boxes for hierarchies in found for hierarchy in hierarchies])

    def hierarchies(self, image: np.ndarray, colour_space: str) -> list[Hierarchy]:
        planes = smooth_planes(COLOUR_SPACES[colour_space](image), self.sigma)
        edges, ends = sorted_edges(planes)
        bins = pixel_bins(planes)
        hierarchies = []
        for k in MODES[self.mode].scales:
            labels, count = segment(edges, ends, image.shape[0], image.shape[1], k)
            boxes, sizes, pairs = region_layout(labels, count)
            histograms = region_histograms(labels, count, bins)
            for similarity in MODES[self.mode].similarities:
                cues = np.array([cue in similarity for cue in "CTSF"])
                hierarchies.append(Hierarchy(labels, *group(boxes, sizes, pairs, histograms, cues)))
        return hierarchies


def selective_search(image: ImageLike, mode: str = "fast") -> np.ndarray:
    """Return ranked float32 `[N, 4]` xyxy boxes, the same on every call. `mode` is single, fast or quality."""
    if mode not in MODES:
        raise RcnnError(f"selective search has no mode {mode!r}; choose from {', '.join(MODES)}")
    return SelectiveSearch(mode=mode, margin=1.5).boxes(load_image(image))

"""OpenCV's selective search, in an order that can be reproduced."""

from dataclasses import dataclass

import cv2
import numpy as np

from rcnn.errors import RcnnError
from rcnn.proposals.ranking import rank
from rcnn.proposals.search import Search


def opencv_search(image: np.ndarray) -> np.ndarray:
    """Return the xyxy boxes of OpenCV's fast mode in its own order, which changes from call to call."""
    if not hasattr(getattr(cv2, "ximgproc", None), "segmentation"):
        raise RcnnError(
            "this OpenCV has no ximgproc, as another of its packages has replaced the contrib build. Use "
            "proposals=fast, or run: pip install --force-reinstall --no-deps opencv-contrib-python-headless"
        )
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    search.switchToSelectiveSearchFast()
    boxes = np.array(search.process(), np.int32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


@dataclass(eq=False, kw_only=True)
class OpenCVSearch(Search):
    """OpenCV hides its hierarchies, so a box's rank by area stands in for its position in them."""

    kind = "opencv"

    def search(self, image: np.ndarray, threads: int) -> np.ndarray:
        boxes = np.unique(opencv_search(image), axis=0)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        return rank([boxes[areas.argsort(kind="stable")]])

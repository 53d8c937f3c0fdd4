"""R-CNN: regions with CNN features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rcnn.errors import RcnnError

if TYPE_CHECKING:
    from rcnn.cli.train import train
    from rcnn.inference.video import read_video
    from rcnn.model.detector import Detector
    from rcnn.proposals.base import Proposer
    from rcnn.proposals.selective import selective_search
    from rcnn.regions import Regions

__all__ = ["Detector", "Proposer", "RcnnError", "Regions", "read_video", "selective_search", "train"]

# Imported on first use, so that `rcnn --help` does not wait for torch.
_HOMES = {
    "Detector": "rcnn.model.detector",
    "Proposer": "rcnn.proposals.base",
    "Regions": "rcnn.regions",
    "read_video": "rcnn.inference.video",
    "selective_search": "rcnn.proposals.selective",
    "train": "rcnn.cli.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rcnn' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

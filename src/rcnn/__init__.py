"""R-CNN: regions with CNN features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rcnn.errors import RcnnError

if TYPE_CHECKING:
    from rcnn.detector import Detector
    from rcnn.proposals.selective import selective_search

__all__ = ["Detector", "RcnnError", "selective_search"]

# Imported on first use, so that `rcnn --help` does not wait for torch.
_HOMES = {"Detector": "rcnn.detector", "selective_search": "rcnn.proposals.selective"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rcnn' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

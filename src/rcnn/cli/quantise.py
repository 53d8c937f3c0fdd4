"""rcnn quantise."""

from pathlib import Path

from rcnn.data.images import find_images
from rcnn.detector import Detector
from rcnn.errors import RcnnError

_IMAGES = 32


def quantise(detector: Path, folder: Path, out: Path) -> None:
    if out.exists():
        raise RcnnError(f"{out} exists; choose another name")
    images = find_images(folder)
    if not images:
        raise RcnnError(f"{folder} is not a folder of images")
    Detector.load(detector).quantise(images[:: max(len(images) // _IMAGES, 1)]).save(out)
    print(f"Wrote {out}. Check its accuracy with `rcnn evaluate`.")

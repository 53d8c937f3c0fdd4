"""rcnn quantise."""

from pathlib import Path

from rcnn.data.images import find_images
from rcnn.errors import RcnnError
from rcnn.model.detector import Detector
from rcnn.outputs import Outputs

_IMAGES = 32


def quantise(detector: Path, folder: Path, out: Path) -> None:
    outputs = Outputs("quantise")
    outputs.check([out], inputs=[detector])
    images = find_images(folder)
    if not images:
        raise RcnnError(f"{folder} is not a folder of images")
    quantised = Detector.load(detector).quantise(images[:: max(len(images) // _IMAGES, 1)])
    with outputs.writing(out):
        quantised.save(out)
    print(f"Wrote {out}. Check its accuracy with `rcnn evaluate`.")

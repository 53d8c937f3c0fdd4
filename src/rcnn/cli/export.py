"""rcnn export and rcnn quantise."""

import logging
from pathlib import Path

import numpy as np

from rcnn.data.demo import draw_scene
from rcnn.data.images import find_images, load_image
from rcnn.errors import RcnnError
from rcnn.files import atomic
from rcnn.inference.checking import check_export
from rcnn.inference.export import export as graph_of
from rcnn.model.detector import FILE_NAME, Detector
from rcnn.model.int8 import needs_examples
from rcnn.outputs import Outputs

log = logging.getLogger(__name__)

_CALIBRATION_IMAGES, _CHECKED_IMAGES = 32, 4


def _some_images(folder: Path, count: int) -> list[Path]:
    if not (images := find_images(folder)):
        raise RcnnError(f"{folder} is not a folder of images")
    return images[:: max(len(images) // count, 1)][:count]


def _quantise(detector: Detector, images: Path | None, hint: str) -> None:
    if images is None and not detector.encoder.is_int8 and needs_examples(detector.encoder.backbone.trunk):
        raise RcnnError(f"a convolutional trunk is quantised on a few typical images; give {hint}")
    detector.quantise(_some_images(images, _CALIBRATION_IMAGES) if images else [])


def quantise(source: Path, images: Path | None, out: Path) -> None:
    outputs = Outputs("quantise")
    outputs.check([out], inputs=[source])
    detector = Detector.load(source)
    _quantise(detector, images, "a folder of them after the detector")
    with outputs.writing(out):
        detector.save(out)
    log.info("Wrote %s. Check its accuracy with `rcnn evaluate`.", out)


def _images_to_check(source: Path, folder: Path | None) -> list[np.ndarray]:
    """These are the user's, or else the pictures that a run drew of its test images, or else generated scenes."""
    if folder is None and any((source / "pictures").glob("*.jpg")):
        folder = source / "pictures"
    if folder:
        return list(map(load_image, _some_images(folder, _CHECKED_IMAGES)))
    return [draw_scene(np.random.default_rng(seed))[0] for seed in range(_CHECKED_IMAGES)]


def export(source: Path, onnx: Path, *, int8: bool, min_score: float | None, images: Path | None) -> None:
    if onnx.suffix.lower() != ".onnx":
        raise RcnnError(f"the name of the file must end in .onnx; got {onnx}")
    outputs = Outputs("export")
    outputs.check([onnx], inputs=[source, source / FILE_NAME])
    detector, checked = Detector.load(source), _images_to_check(source, images)
    if min_score is not None:
        detector.min_scores.fill_(min_score)
    if int8 and not detector.encoder.is_int8:
        _quantise(detector, images, "--images FOLDER")
    log.info("Tracing the detector, which takes about a minute.")
    graph = graph_of(detector, int8=int8).SerializeToString()
    with outputs.writing(onnx), atomic(onnx) as unchecked:
        unchecked.write_bytes(graph)
        same, total = check_export(detector, unchecked, checked, int8=int8)
    log.info("On %d images, the graph gives %d of torch's %d best detections.", len(checked), same, total)
    log.info("Wrote %s (%.1f MB).", onnx, len(graph) / 1e6)

"""rcnn detect."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from rcnn.data.coco import image_ids_by_name
from rcnn.data.images import SUFFIXES, find_images, load_image
from rcnn.data.reader import some
from rcnn.data.text import read_lines
from rcnn.detector import Detector
from rcnn.errors import RcnnError, refuse
from rcnn.files import may_replace
from rcnn.progress import map_in_threads, track
from rcnn.proposals.stored import StoredProposals
from rcnn.reports import exports

log = logging.getLogger(__name__)


@dataclass
class Outputs:
    json: Path | None
    csv: Path | None
    coco: Path | None
    draw: Path | None
    voc: Path | None
    yolo: Path | None


def load_detector(path: Path, device: str | None) -> Detector:
    return Detector.load(path, device or ("cuda" if torch.cuda.is_available() else "cpu"))


def _inputs(paths: Sequence[Path], drawings: Path | None) -> list[Path]:
    found = []
    for path in paths:
        images = find_images(path) if path.is_dir() else [path]
        if drawings and path.is_dir() and path.resolve() in drawings.resolve().parents:
            images = [image for image in images if drawings.resolve() not in image.resolve().parents]
        if not images:
            raise RcnnError(f"{path} holds no images ({', '.join(sorted(SUFFIXES))})")
        found += images
    return list({image.absolute(): image for image in found}.values())


def _protect(outputs: Outputs, images: Sequence[Path], names: Sequence[Path], classes: Sequence[str]) -> None:
    """Refuse, before any work, to replace an input, a label, or any file that this command did not write."""
    problems, is_free = [], partial(may_replace, is_ours=exports.is_export)
    tables = [path for path in (outputs.json, outputs.csv, outputs.coco) if path]
    if len({path.resolve() for path in tables}) < len(tables):
        problems.append("two outputs are the same file")
    problems += [f"{path} exists, and is not an earlier result" for path in tables if not is_free(path)]
    if outputs.draw:
        inputs = {image.resolve() for image in images}
        files = [exports.output_file(outputs.draw, name, ".jpg") for name in names]
        if taken := [path for path in files if path.resolve() in inputs or not is_free(path)]:
            problems.append(f"{len(taken)} drawings would replace other images: {some(taken)}")
    for folder, suffix in (outputs.voc, ".xml"), (outputs.yolo, ".txt"):
        files = [exports.output_file(folder, name, suffix) for name in names] if folder else []
        if taken := [path for path in files if path.exists() or path.name == "classes.txt"]:
            problems.append(f"{len(taken)} label files exist already: {some(taken)}")
    listing = outputs.yolo and outputs.yolo / "classes.txt"
    if listing and listing.exists() and [line for _, line in read_lines(listing)] != exports.yolo_names(classes):
        problems.append(f"{listing} lists other classes than the detector's")
    refuse(problems, "the outputs (nothing was written; choose other places)")


def _writers(outputs: Outputs, detector: Detector, stack: ExitStack) -> list[exports.Writer]:
    classes = detector.classes
    writers = [
        outputs.json and stack.enter_context(exports.to_json(outputs.json, classes)),
        outputs.csv and stack.enter_context(exports.to_csv(outputs.csv, classes)),
        outputs.coco and stack.enter_context(exports.to_coco(outputs.coco, detector.category_ids)),
        outputs.draw and exports.to_drawings(outputs.draw, classes),
        outputs.voc and exports.to_voc(outputs.voc, classes),
        outputs.yolo and exports.to_yolo(outputs.yolo, classes),
    ]
    return [writer for writer in writers if writer] or [exports.to_terminal(classes)]


def _image_ids(images: Sequence[Path], names: Sequence[Path], listing: Path | None) -> list[int | str]:
    if listing is None:
        return [name.as_posix() for name in names]
    ids = image_ids_by_name(listing)
    refuse([f"it does not list {image.name}" for image in images if image.name not in ids], str(listing))
    return [ids[image.name] for image in images]


def detect(
    detector: Detector,
    paths: Sequence[Path],
    outputs: Outputs,
    min_score: float | None,
    proposals: Path | None,
    coco_images: Path | None,
) -> None:
    if detector.search is None and proposals is None:
        raise RcnnError("this detector was trained on proposals from a file; give these images' with --proposals")
    images = _inputs(paths, outputs.draw)
    names = exports.distinct_names(images)
    ids = _image_ids(images, names, coco_images)
    _protect(outputs, images, names, detector.classes)
    stored, failures = proposals and StoredProposals(proposals), []

    def prepare(path: Path) -> tuple[np.ndarray, torch.Tensor] | None:
        try:
            pixels = load_image(path)
            return detector.prepare(pixels, stored.of(path, (pixels.shape[1], pixels.shape[0])) if stored else None)
        except RcnnError as error:
            failures.append(str(error))
            return None

    with ExitStack() as stack:
        writers = _writers(outputs, detector, stack)
        prepared = track(map_in_threads(prepare, images, detector.feeder_threads), "Detecting", len(images))
        for path, name, image_id, ready in zip(images, names, ids, prepared, strict=True):
            if ready:
                pixels, boxes = ready
                found = exports.Found(path, name, image_id, pixels, detector(pixels, min_score, boxes))
                for write in writers:
                    write(found)
    written = [str(path) for path in vars(outputs).values() if path]
    if written:
        log.info("%d images done. Wrote %s", len(images) - len(failures), ", ".join(written))
    refuse(failures, "the images (the others are done)")

"""rcnn detect."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from rcnn.data.coco import image_ids_by_name
from rcnn.data.images import SUFFIXES, find_images, load_image
from rcnn.data.text import read_lines
from rcnn.errors import RcnnError, refuse
from rcnn.model.detector import Detector
from rcnn.outputs import Outputs
from rcnn.progress import map_in_threads, track
from rcnn.proposals.stored import GivenProposals, ProposalsFile, StoredProposals
from rcnn.regions import Regions
from rcnn.reports import exports

log = logging.getLogger(__name__)

_OUTPUTS = Outputs("detect")


@dataclass
class Destinations:
    """These are the output options of the command."""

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


def _check(to: Destinations, inputs: Sequence[Path], names: Sequence[Path], classes: Sequence[str]) -> None:
    def one_for_each_image(folder: Path | None, suffix: str) -> list[Path]:
        return [exports.output_file(folder, name, suffix) for name in names] if folder else []

    labels = one_for_each_image(to.voc, ".xml") + one_for_each_image(to.yolo, ".txt")
    if to.yolo:
        listing = to.yolo / "classes.txt"
        if listing in labels or not listing.exists():
            labels.append(listing)
        elif [line for _, line in read_lines(listing)] != exports.yolo_names(classes):
            raise RcnnError(f"{listing} lists other classes than the detector's; choose another folder")
    tables = [path for path in (to.json, to.csv, to.coco) if path]
    _OUTPUTS.check(tables + one_for_each_image(to.draw, ".jpg"), inputs=inputs, labels=labels)


def _writers(to: Destinations, detector: Detector, stack: ExitStack) -> list[exports.Writer]:
    classes = detector.classes
    for path in filter(None, (to.json, to.csv, to.coco)):
        stack.enter_context(_OUTPUTS.writing(path))
    writers = [
        to.json and stack.enter_context(exports.to_json(to.json, classes)),
        to.csv and stack.enter_context(exports.to_csv(to.csv, classes)),
        to.coco and stack.enter_context(exports.to_coco(to.coco, detector.category_ids)),
        to.draw and exports.to_drawings(to.draw, classes, _OUTPUTS),
        to.voc and exports.to_voc(to.voc, classes),
        to.yolo and exports.to_yolo(to.yolo, classes),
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
    to: Destinations,
    min_score: float | None,
    proposals: Path | None,
    coco_images: Path | None,
    tiles: str | None,
) -> None:
    tiling = detector.tiling.with_tiles(tiles)
    if isinstance(detector.proposer, GivenProposals) and proposals is None:
        origin = detector.proposer.origin
        raise RcnnError(f"this detector was trained on proposals from {origin}; give these images' with --proposals")
    images = _inputs(paths, to.draw)
    names = exports.distinct_names(images)
    ids = _image_ids(images, names, coco_images)
    _check(to, [*images, *filter(None, (proposals, coco_images))], names, detector.classes)
    stored, failures = proposals and StoredProposals(ProposalsFile(str(proposals)), images), []

    def prepare(path: Path) -> tuple[torch.Tensor, Regions | None] | None:
        try:
            pixels = load_image(path)
            return detector.prepare(
                pixels, stored.of(path, (pixels.shape[1], pixels.shape[0])) if stored else None, tiling
            )
        except RcnnError as error:
            failures.append(str(error))
            return None

    with ExitStack() as stack:
        writers = _writers(to, detector, stack)
        prepared = track(map_in_threads(prepare, images, detector.feeder_threads), "Detecting", len(images))
        for path, name, image_id, ready in zip(images, names, ids, prepared, strict=True):
            if ready:
                pixels, regions = ready
                found = exports.Found(
                    path, name, image_id, pixels.numpy(), detector.detect(pixels, regions, min_score, tiling)
                )
                for write in writers:
                    write(found)
    written = [str(path) for path in vars(to).values() if path]
    if written:
        log.info("%d images done. Wrote %s", len(images) - len(failures), ", ".join(written))
    refuse(failures, "the images (the others are done)")

"""rcnn detect."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import tee
from pathlib import Path

import torch

from rcnn.cli.destinations import Destinations, check, writers
from rcnn.cli.sources import Picture, expected_pictures, find_sources, pictures
from rcnn.data.images import is_video, load_image
from rcnn.errors import RcnnError, refuse
from rcnn.inference.onnx_detector import OnnxDetector
from rcnn.model.detector import Detector
from rcnn.model.interface import BaseDetector, Prepared
from rcnn.progress import map_in_threads, track
from rcnn.proposals.stored import GivenProposals, ProposalsFile, StoredProposals
from rcnn.reports.found import Found

log = logging.getLogger(__name__)


def load_detector(path: Path, device: str | None) -> BaseDetector:
    """Load a detector file, a run folder's, or an exported graph."""
    if path.suffix.lower() != ".onnx":
        return load_torch_detector(path, device)
    if device not in (None, "cpu"):
        raise RcnnError(f"rcnn runs an ONNX file on the CPU; for {device}, give the detector that it was made from")
    return OnnxDetector(path)


def load_torch_detector(path: Path, device: str | None) -> Detector:
    return Detector.load(path, device or ("cuda" if torch.cuda.is_available() else "cpu"))


def _stored_proposals(detector: BaseDetector, proposals: Path | None, files: Sequence[Path]) -> StoredProposals | None:
    if proposals:
        refuse([f"{path} is a video, whose frames it cannot list" for path in filter(is_video, files)], "--proposals")
        return StoredProposals(ProposalsFile(str(proposals)), files)
    if isinstance(detector.proposer, GivenProposals):
        origin = detector.proposer.origin
        raise RcnnError(f"this detector was trained on proposals from {origin}; give these images' with --proposals")
    return None


def detect(
    detector: BaseDetector,
    paths: Sequence[Path],
    to: Destinations,
    min_score: float | None,
    proposals: Path | None,
    coco_images: Path | None,
    tiles: str | None,
    every: int,
) -> None:
    tiling = detector.tiling.with_tiles(tiles)
    sources = find_sources(paths, to.picture_folders, coco_images)
    check(to, detector, sources, [path for path in (proposals, coco_images) if path])
    stored = _stored_proposals(detector, proposals, [source.path for source in sources])
    failures: list[str] = []
    done: Counter[str] = Counter()

    def prepare(picture: Picture) -> tuple[Picture, Prepared] | None:
        source, frame = picture
        try:
            pixels = load_image(frame or source.path)
            boxes = stored.of(source.path, (pixels.shape[1], pixels.shape[0])) if stored else None
            return picture, detector.prepare(pixels, boxes, tiling)
        except RcnnError as error:
            failures.append(str(error))
            return None

    prepared = map_in_threads(prepare, pictures(sources, every, failures), detector.feeder_threads)
    total = sum(expected_pictures(source, every) for source in sources)
    ready, to_detect = tee(filter(None, track(prepared, "Detecting", total)))
    results = detector.detect((image for _, image in to_detect), min_score, tiling)
    with writers(to, detector, sources) as outputs:
        for detections, ((source, frame), image) in zip(results, ready, strict=True):
            found = Found(source, frame, image.pixels.numpy(), detections)
            for write in outputs:
                write(found)
            done["frames" if frame else "images"] += 1
    if written := [str(path) for path in vars(to).values() if path]:
        amounts = " and ".join(f"{count} {kind}" for kind, count in done.items()) or "0 images"
        log.info("%s done. Wrote %s", amounts, ", ".join(written))
    refuse(failures, "the files (the rest is done)")

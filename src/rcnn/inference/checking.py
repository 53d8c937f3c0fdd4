"""Checking that an exported graph finds what its detector finds."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from rcnn.errors import RcnnError
from rcnn.inference.export import graph_tiling
from rcnn.inference.onnx_detector import OnnxDetector
from rcnn.model.detector import Detector
from rcnn.model.graphs import open_session, parse
from rcnn.proposals.selective import selective_search
from rcnn.proposals.stored import GivenProposals
from rcnn.regions import Detections

_BEST = 10
_PROPOSALS = 300
_LEAST_SHARE = 0.8


class Tolerance(NamedTuple):
    """Two detections of a class are the same if they overlap by `iou` and their scores differ by at most `score`."""

    iou: float
    score: float


FLOAT, INT8 = Tolerance(iou=0.9, score=0.03), Tolerance(iou=0.6, score=0.25)
"""int8 rounds coarsely, so a pixel that is resized one level differently changes the scores a little everywhere."""


def count_found(expected: Detections, found: Detections, tolerance: Tolerance, best: int | None) -> tuple[int, int]:
    """Return how many of the `best` expected detections are among those found, and how many were looked for."""
    boxes, scores, labels = expected["boxes"][:best], expected["scores"][:best], expected["labels"][:best]
    is_same = (box_iou(boxes, found["boxes"]) >= tolerance.iou) & (labels[:, None] == found["labels"])
    is_same &= (scores[:, None] - found["scores"]).abs() <= tolerance.score
    return int(is_same.any(dim=1).sum()), len(boxes)


def check_export(detector: Detector, path: Path, images: Sequence[np.ndarray], *, int8: bool) -> tuple[int, int]:
    """Return how many of torch's best detections in the images the file gives, and of how many. Refuse too few.

    The images may show nothing that passes the thresholds, so this compares with the thresholds taken away. The file
    is also run just as it is, and must then give the same as it does pass by pass.
    """
    reference, by_pass, whole = deepcopy(detector), OnnxDetector(path), open_session(parse(path.read_bytes()))
    reference.tiling = by_pass.tiling = graph_tiling(detector)
    reference.encoder.use_float32(keep_int8=int8)

    with_torch, with_itself = np.zeros(2, int), np.zeros(2, int)
    for image in images:
        proposals = _proposals(detector, image) if by_pass.metadata.search else None
        expected, found = (own(image, 0, proposals) for own in (reference, by_pass))
        with_torch += count_found(expected, found, INT8 if reference.encoder.is_int8 else FLOAT, _BEST)

        inputs = {"image": image} if proposals is None else {"image": image, "proposals": proposals}
        boxes, scores, labels = map(torch.from_numpy, whole.run(["boxes", "scores", "labels"], inputs))
        as_is, kept = Detections(boxes=boxes, scores=scores, labels=labels), by_pass(image, None, proposals)
        with_itself += np.add(count_found(kept, as_is, FLOAT, None), count_found(as_is, kept, FLOAT, None))
    for (same, total), what in ((with_torch, "torch's best detections"), (with_itself, "its own passes' detections")):
        if same < _LEAST_SHARE * total:
            advice = "Try other --images, or leave out --int8." if int8 else "Its backbone may not export correctly."
            raise RcnnError(f"the graph gives only {same} of {total} of {what}, so it was not kept. {advice}")
    return with_torch[0], with_torch[1]


def _proposals(detector: Detector, image: np.ndarray) -> np.ndarray:
    """Any boxes will do, and a few hundred keep the check short."""
    if isinstance(detector.proposer, GivenProposals):
        return np.asarray(selective_search(image))[:_PROPOSALS]
    return detector.proposer(torch.from_numpy(image), {}).boxes[:_PROPOSALS].numpy()

"""Ranking unlabelled images by how much a detector would learn from their labels."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torchvision.ops import nms

from rcnn.data.duplicates import find_links
from rcnn.data.groups import find_groups
from rcnn.data.records import Record
from rcnn.model.detector import Detector
from rcnn.progress import track
from rcnn.regions import Detections

_LEAST_PROBABILITY, _SAME_OBJECT_IOU = 0.1, 0.5


class Candidate(NamedTuple):
    path: Path
    score: float


def doubt(detections: Detections) -> float:
    """Return the entropy, in bits, of whether each detected object is right. One at a probability of 0.5 adds 1."""
    best = nms(detections["boxes"], detections["scores"], _SAME_OBJECT_IOU)
    right = detections["scores"][best]
    return float((torch.special.entr(right) + torch.special.entr(1 - right)).sum() / torch.tensor(2.0).log())


def rank_images(detector: Detector, records: Sequence[Record]) -> list[Candidate]:
    """Put the most doubtful images first. An image's score is halved for each near copy that comes before it."""
    doubts = {record: doubt(detector(record.file, _LEAST_PROBABILITY)) for record in track(records, "Detecting")}
    groups = find_groups(records, find_links(records))
    group_of = {record: number for number, group in enumerate(groups) for record in group.records}
    earlier_copies: Counter[int] = Counter()
    candidates = []
    for record in sorted(records, key=lambda record: -doubts[record]):
        candidates.append(Candidate(record.file, doubts[record] * 0.5 ** earlier_copies[group_of[record]]))
        earlier_copies[group_of[record]] += 1
    return sorted(candidates, key=lambda candidate: -candidate.score)

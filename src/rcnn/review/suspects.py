"""From a second opinion on each image to the labels that are probably wrong.

Each label is first paired with the detection of its object, if there is one. A label may then repeat another, differ
from its detection in class or place, or have nothing to show for it. A detection with no label is a missing object.
Every kind of suspicion runs from 0 to 1, so that all can stand in one list.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou, nms

from rcnn.boxes import covered_fraction
from rcnn.data.records import Record
from rcnn.data.shapes import Box

Kind = Literal["missing object", "wrong class", "badly placed", "box on nothing", "repeated box"]

_LEAST_PROBABILITY, _SAME_OBJECT_IOU = 0.02, 0.6
_LEAST_PAIRED_IOU = 0.25
_LEAST_SUSPICION = 0.1
# Each of these is where a suspicion starts, and where it is complete.
_MISPLACED_IOU = 0.75, 0.5
_REPEATED_IOU = 0.65, 0.85
_UNLABELLED_IOU = 0.5, 0.2
_NOTHING_LOG_CONFIDENCE = -1, -4


class Opinion(NamedTuple):
    """An opinion is what a detector says of one image: its detections, best first, and its view of each label."""

    boxes: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray
    confidences: np.ndarray
    """This is `[labelled objects, classes]`: the classifier's confidence when it is given each labelled box."""


@dataclass(frozen=True)
class Label:
    name: str
    box: Box


class Suspect(NamedTuple):
    """A missing object has no `label`, nor a `row` in its record. With no `suggestion`, the label should go."""

    score: float
    kind: Kind
    record: Record
    row: int | None
    label: Label | None
    suggestion: Label | None

    @property
    def subject(self) -> Label:
        subject = self.label or self.suggestion
        assert subject
        return subject


def _ramp(value: float, start: float, end: float) -> float:
    return float(np.clip((value - start) / (end - start), 0, 1))


def _ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return box_iou(torch.from_numpy(first), torch.from_numpy(second)).numpy()


class _Comparison:
    """This compares one image's labels with its detections, of which only the best on each object is kept."""

    def __init__(self, record: Record, opinion: Opinion, classes: Sequence[str]) -> None:
        self.record, self.confidences, self.classes = record, opinion.confidences, classes
        likely = (opinion.probabilities >= _LEAST_PROBABILITY).nonzero()[0]
        boxes, probabilities = (torch.from_numpy(own[likely]) for own in (opinion.boxes, opinion.probabilities))
        best = likely[nms(boxes, probabilities, _SAME_OBJECT_IOU).numpy()]
        self.boxes, self.labels, self.probabilities = (own[best] for own in opinion[:3])
        self.ious, self.among_labels = _ious(self.boxes, record.boxes), _ious(record.boxes, record.boxes)
        self.partners = self._pair_up()

    def _pair_up(self) -> dict[int, int]:
        """Give labels their detections, one each. The pairs that are surest and overlap most come first."""
        detections, rows = (self.ious >= _LEAST_PAIRED_IOU).nonzero()
        merits = self.ious[detections, rows] * np.sqrt(self.probabilities[detections])
        partners: dict[int, int] = {}
        for pair in np.argsort(-merits, kind="stable"):
            if rows[pair] not in partners and detections[pair] not in partners.values():
                partners[int(rows[pair])] = int(detections[pair])
        return partners

    def _label(self, label: int, box: np.ndarray) -> Label:
        x1, y1, x2, y2 = box.astype(float).round(2).tolist()
        return Label(self.classes[label], (x1, y1, x2, y2))

    def _doubts(self, row: int) -> Iterator[tuple[float, Kind, Label | None]]:
        """Yield each thing that may be wrong with a label, with its suspicion and its suggestion."""
        box, label, confidences = self.record.boxes[row], self.record.labels[row], self.confidences[row]
        partner = self.partners.get(row)
        found = 0 if partner is None else self.probabilities[partner]

        # Of two labels on one object, the one that stays is the one with the detection, or else the first.
        for other in (self.among_labels[row] > _REPEATED_IOU[0]).nonzero()[0]:
            if (other not in self.partners, other) < (partner is None, row):
                yield _ramp(self.among_labels[row, other], *_REPEATED_IOU) * (1 - found), "repeated box", None

        emptiness = _ramp(np.log10(max(confidences.sum(), 1e-9)), *_NOTHING_LOG_CONFIDENCE)
        yield emptiness * (1 - found), "box on nothing", None

        if partner is not None:
            its_label, its_box, iou = self.labels[partner], self.boxes[partner], self.ious[partner, row]
            share = confidences[label] / max(confidences.sum(), 1e-9)
            if its_label != label:
                yield np.sqrt(found) * (1 - share), "wrong class", self._label(its_label, box)
            else:
                yield found * _ramp(iou, *_MISPLACED_IOU), "badly placed", self._label(label, its_box)

    def _unlabelled(self) -> Iterator[Suspect]:
        record = self.record
        inside = covered_fraction(torch.from_numpy(self.boxes), torch.from_numpy(record.boxes[record.crowd])).numpy()
        overlaps = np.hstack([self.ious, inside]).max(axis=1, initial=0)
        for detection in set(range(len(self.boxes))) - set(self.partners.values()):
            score = self.probabilities[detection] * _ramp(overlaps[detection], *_UNLABELLED_IOU)
            suggestion = self._label(self.labels[detection], self.boxes[detection])
            yield Suspect(float(score), "missing object", record, None, None, suggestion)

    def suspects(self) -> Iterator[Suspect]:
        """A label is a suspect once at most. Difficult objects and crowds never are."""
        yield from self._unlabelled()
        for row in (~self.record.ignored).nonzero()[0].tolist():
            score, kind, suggestion = max(self._doubts(row), key=lambda doubt: doubt[0])
            label = self._label(self.record.labels[row], self.record.boxes[row])
            yield Suspect(float(score), kind, self.record, row, label, suggestion)


def find_suspects(opinions: Mapping[Record, Opinion], classes: Sequence[str]) -> list[Suspect]:
    """Return the suspects of all the images, the most suspect first."""
    comparisons = (_Comparison(record, opinion, classes) for record, opinion in opinions.items())
    suspects = [suspect for own in comparisons for suspect in own.suspects() if suspect.score >= _LEAST_SUSPICION]
    return sorted(suspects, key=lambda suspect: -suspect.score)

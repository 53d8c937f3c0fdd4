"""From a second opinion on each image to the labels that are probably wrong.

Each label is first paired with the detection of its object, if there is one. A label may then repeat another, differ
from its detection in class or place, or have nothing to show for it. A detection with no label is a missing object.

The *evidence* for each fault is a weighted sum that stands for log-odds, so that all kinds can be in one list. The
weights are rounded from logistic regressions that told planted faults from the other labels of three data sets.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy.special import expit, logit
from torchvision.ops import box_iou, nms

from rcnn.boxes import covered_fraction
from rcnn.data.records import Record
from rcnn.data.shapes import Box
from rcnn.review.signs import LabelOpinion, Signs, signs_of

Kind = Literal["missing object", "wrong class", "badly placed", "box on nothing", "repeated box"]

_LEAST_PROBABILITY, _SAME_OBJECT_IOU = 0.02, 0.6
_LEAST_PAIRED_IOU, _TOUCHING_IOU, _WELL_PLACED_IOU = 0.25, 0.1, 0.7
_LEAST_SUSPICION = 0.1


class Opinion(NamedTuple):
    """An opinion is what a detector says of one image: its detections, best first, and its view of each label."""

    boxes: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray
    on_labels: LabelOpinion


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


def _log_odds(probability: float) -> float:
    return float(logit(np.clip(probability, 0.01, 0.99)))


def _ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return box_iou(torch.from_numpy(first), torch.from_numpy(second)).numpy()


class _Comparison:
    """This compares one image's labels with its detections, of which only the best on each object is kept."""

    def __init__(self, record: Record, opinion: Opinion, classes: Sequence[str], signs: Sequence[Signs]) -> None:
        self.record, self.classes, self.signs = record, classes, signs
        self.confidences = opinion.on_labels.confidences
        likely = (opinion.probabilities >= _LEAST_PROBABILITY).nonzero()[0]
        boxes, probabilities = (torch.from_numpy(own[likely]) for own in (opinion.boxes, opinion.probabilities))
        best = likely[nms(boxes, probabilities, _SAME_OBJECT_IOU).numpy()]
        self.boxes, self.labels, self.probabilities = (own[best] for own in opinion[:3])
        self.ious, self.among_labels = _ious(self.boxes, record.boxes), _ious(record.boxes, record.boxes)
        self.partners = self._pair_up()
        self.found = np.zeros(len(record.labels))
        self.found[list(self.partners)] = self.probabilities[list(self.partners.values())]

    def _pair_up(self) -> dict[int, int]:
        """Give labels their detections, one each. The pairs that are surest and overlap most come first."""
        detections, rows = (self.ious >= _LEAST_PAIRED_IOU).nonzero()
        merits = self.ious[detections, rows] * np.sqrt(self.probabilities[detections])
        merits[self.labels[detections] != self.record.labels[rows]] *= 0.7
        partners: dict[int, int] = {}
        for pair in np.argsort(-merits, kind="stable"):
            if rows[pair] not in partners and detections[pair] not in partners.values():
                partners[int(rows[pair])] = int(detections[pair])
        return partners

    def _label(self, label: int, box: np.ndarray) -> Label:
        x1, y1, x2, y2 = box.astype(float).round(2).tolist()
        return Label(self.classes[label], (x1, y1, x2, y2))

    def _doubts(self, row: int) -> Iterator[tuple[float, Kind, Label | None]]:
        """Yield each thing that may be wrong with a label, with its evidence and its suggestion."""
        box, label, partner = self.record.boxes[row], self.record.labels[row], self.partners.get(row)
        signs, found = self.signs[row], _log_odds(self.found[row])

        nearby = _log_odds(self.probabilities[self.ious[:, row] > _TOUCHING_IOU].max(initial=0))
        evidence = -0.5 * (signs.confidence + nearby) - 9 * signs.steadiness - 8 * signs.likeness - 8.2
        yield evidence, "box on nothing", None

        if (likeliest := self.confidences[row].argmax()) != label:
            evidence = -0.4 * signs.share + 0.35 * found - 10 * signs.lead - 3.5
            yield evidence, "wrong class", self._label(likeliest, box)

        if partner is not None and (iou := self.ious[partner, row]) < _WELL_PLACED_IOU:
            apart = -16 * signs.steadiness - 17 * max(iou - 0.55, 0) - max(signs.confidence, -2)
            on_another = np.delete(self.ious[partner], row).max(initial=0)  # it may have taken two objects for one
            evidence = apart + 0.5 * (found + np.clip(signs.size, -2, 1)) - 5 * on_another - 6
            yield evidence, "badly placed", self._label(label, self.boxes[partner])

        # Of two labels on one object, the one that stays is the one with the detection, or else the first.
        for other in (self.among_labels[row] > _SAME_OBJECT_IOU).nonzero()[0]:
            if not self.record.ignored[other] and (-self.found[other], other) < (-self.found[row], row):
                yield 25 * (self.among_labels[row, other] - 0.7) - 4 * self.found[row], "repeated box", None

    def _unlabelled(self) -> Iterator[Suspect]:
        """A detection inside a label may be a part of it. Where many have no label, the detector may be confused."""
        record, rows = self.record, sorted(set(range(len(self.boxes))) - set(self.partners.values()))
        inside = covered_fraction(torch.from_numpy(self.boxes), torch.from_numpy(record.boxes)).numpy()
        weights = self.probabilities**2
        for row in rows:
            is_labelled = self.ious[row].max(initial=0) >= 0.5 or inside[row, record.crowd].max(initial=0) >= 0.5
            if not is_labelled:
                others = np.log1p(weights[rows].sum() - weights[row])
                evidence = 1.5 * (_log_odds(self.probabilities[row]) - others) - inside[row].max(initial=0) - 1.8
                suggestion = self._label(self.labels[row], self.boxes[row])
                yield Suspect(float(expit(evidence)), "missing object", record, None, None, suggestion)

    def suspects(self) -> Iterator[Suspect]:
        """A label is a suspect once at most. Difficult objects and crowds never are."""
        yield from self._unlabelled()
        for row in (~self.record.ignored).nonzero()[0].tolist():
            evidence, kind, suggestion = max(self._doubts(row), key=lambda doubt: doubt[0])
            label = self._label(self.record.labels[row], self.record.boxes[row])
            yield Suspect(float(expit(evidence)), kind, self.record, row, label, suggestion)


def find_suspects(opinions: Mapping[Record, Opinion], classes: Sequence[str]) -> list[Suspect]:
    """Return the suspects of all the images, the most suspect first."""
    signs = signs_of({record: opinion.on_labels for record, opinion in opinions.items()})
    comparisons = (_Comparison(record, opinion, classes, signs[record]) for record, opinion in opinions.items())
    suspects = [suspect for own in comparisons for suspect in own.suspects() if suspect.score >= _LEAST_SUSPICION]
    return sorted(suspects, key=lambda suspect: -suspect.score)

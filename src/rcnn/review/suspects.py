"""From a second opinion on each image to the labels that are probably wrong.

Each label is first paired with the detection of its object, if there is one. A label may then repeat another, differ
from its detection in class or place, or have nothing to show for it. A detection with no label is a missing object.

The *evidence* for each fault is a weighted sum that stands for log-odds, so that all kinds can be in one list. The
weights are rounded from logistic regressions that told planted faults from the other labels of the aquarium data.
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

Kind = Literal["missing object", "wrong class", "badly placed", "box on nothing", "repeated box"]

_LEAST_PROBABILITY, _SAME_OBJECT_IOU = 0.02, 0.6
_LEAST_PAIRED_IOU, _TOUCHING_IOU, _WELL_PLACED_IOU = 0.25, 0.1, 0.7
_LEAST_CONFIDENCE = 1e-5
_LEAST_SUSPICION = 0.1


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


def _log_odds(probability: float) -> float:
    return float(logit(np.clip(probability, 0.01, 0.99)))


def _signs(record: Record, opinion: Opinion) -> np.ndarray:
    """Return three logs for each label: the confidence in any object, its own class's share of that, and its size."""
    in_any = opinion.confidences.sum(axis=1) + _LEAST_CONFIDENCE
    share = opinion.confidences[np.arange(len(in_any)), record.labels] / in_any + _LEAST_CONFIDENCE
    size = np.sqrt((record.boxes[:, 2:] - record.boxes[:, :2]).prod(axis=1)) / max(record.size)
    return np.log(np.column_stack([in_any, share, size]))


def _usual_signs(opinions: Mapping[Record, Opinion], class_count: int) -> np.ndarray:
    """Return the signs of each class's better labels, since failing on a class that was not learned is no surprise."""
    signs = np.concatenate([_signs(record, opinion) for record, opinion in opinions.items()])
    labels, usual = np.concatenate([record.labels for record in opinions]), np.zeros((class_count, 3))
    for label in np.unique(labels):
        usual[label] = np.percentile(signs[labels == label], 75, axis=0)
    return usual


def _ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return box_iou(torch.from_numpy(first), torch.from_numpy(second)).numpy()


class _Comparison:
    """This compares one image's labels with its detections, of which only the best on each object is kept."""

    def __init__(self, record: Record, opinion: Opinion, classes: Sequence[str], usual_signs: np.ndarray) -> None:
        self.record, self.confidences, self.classes = record, opinion.confidences, classes
        self.signs = _signs(record, opinion) - usual_signs[record.labels]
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
        (confidence, share, size), found = self.signs[row], _log_odds(self.found[row])

        # A small object is easily overlooked, and the detector sees at least a part of a large one.
        nearby = _log_odds(self.probabilities[self.ious[:, row] > _TOUCHING_IOU].max(initial=0))
        yield -confidence - 0.8 * nearby + 1.2 * np.clip(size, -1.5, 0.5) - 4.7, "box on nothing", None

        if (likeliest := self.confidences[row].argmax()) != label:
            is_seconded = partner is not None and self.labels[partner] == likeliest
            evidence = -0.8 * share + 0.7 * confidence + (0.3 * found + 1.5 if is_seconded else 0) - 4
            yield evidence, "wrong class", self._label(likeliest, box)

        if partner is not None and (iou := self.ious[partner, row]) < _WELL_PLACED_IOU:
            elsewhere = (self.found.sum() - self.found[row] + 0.5) / len(self.found)  # low in a difficult image
            evidence = found - 8 * max(iou - 0.55, 0) - 2 * max(confidence, -2) + 2 * elsewhere - 3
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
                evidence = 1.7 * _log_odds(self.probabilities[row]) - inside[row].max(initial=0) - others - 1.5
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
    usual = _usual_signs(opinions, len(classes))
    comparisons = (_Comparison(record, opinion, classes, usual) for record, opinion in opinions.items())
    suspects = [suspect for own in comparisons for suspect in own.suspects() if suspect.score >= _LEAST_SUSPICION]
    return sorted(suspects, key=lambda suspect: -suspect.score)

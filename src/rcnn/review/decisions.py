"""The decisions that the page saves, and the memory of the suspects that a user has dismissed."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import TypeAdapter

from rcnn.data.records import Record, class_key
from rcnn.data.text import read_json
from rcnn.evaluation.voc import overlap_of
from rcnn.files import write_bytes
from rcnn.review.suspects import Kind, Label, Suspect
from rcnn.tensors import digest

DISMISSED = ".rcnn-dismissed.json"
"""A run's folder and a corrected copy each have a file of this name. It is hidden, so that it is not read as labels."""
_SAME_LABEL_IOU, _SAME_OBJECT_IOU = 0.9, 0.5


@dataclass(frozen=True)
class Question:
    """A question is a suspect in a form that outlasts the review."""

    path: str
    """This is the image's path from the data's folder."""
    image_digest: str
    labels_digest: str
    kind: Kind
    label: Label | None
    suggestion: Label | None

    @staticmethod
    def about(suspect: Suspect, classes: Sequence[str], root: Path) -> "Question":
        record = suspect.record
        digests = record.digest, labels_digest(record, classes)
        return Question(path_from(root, record), *digests, suspect.kind, suspect.label, suspect.suggestion)

    def __post_init__(self) -> None:
        if self.label is None and self.suggestion is None:
            raise ValueError("a decision needs a label or a suggestion")


@dataclass(frozen=True)
class Decision(Question):
    decision: Literal["accept", "dismiss"]


@dataclass
class _File:
    format: Literal[1]
    decisions: list[Decision]


def path_from(root: Path, record: Record) -> str:
    return Path(os.path.relpath(record.file, root)).as_posix()


def labels_digest(record: Record, classes: Sequence[str]) -> str:
    return digest(sorted(zip([classes[label] for label in record.labels], record.boxes.tolist(), strict=True)))


def read_decisions(path: Path) -> list[Decision]:
    return list(dict.fromkeys(read_json(path, _File).decisions))


def write_decisions(path: Path, decisions: Sequence[Decision]) -> None:
    write_bytes(path, TypeAdapter(_File).dump_json(_File(1, list(decisions)), indent=2))


def is_same_question(first: Question, second: Question) -> bool:
    """A label that was found right stays right for any reason. A later detector suggests a slightly different box."""
    if first.image_digest != second.image_digest or (first.label is None) != (second.label is None):
        return False
    one, other = first.label or first.suggestion, second.label or second.suggestion
    assert one and other
    iou = overlap_of(np.array([one.box]), np.array([other.box]), cover=False)[0]
    if first.label is None:
        return bool(iou >= _SAME_OBJECT_IOU)
    return bool(iou >= _SAME_LABEL_IOU) and class_key(one.name) == class_key(other.name)


def dismissed_in(folders: Iterable[Path]) -> list[Decision]:
    files = [folder / DISMISSED for folder in folders]
    return list(dict.fromkeys(decision for file in files if file.is_file() for decision in read_decisions(file)))


def still_dismissed(earlier: Sequence[Decision], new: Sequence[Decision]) -> list[Decision]:
    """Return the dismissals of both lists. A new decision replaces an earlier one on the same question."""
    kept = [old for old in earlier if not any(is_same_question(old, own) for own in new)]
    return [decision for decision in [*kept, *new] if decision.decision == "dismiss"]

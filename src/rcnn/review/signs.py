"""The signs of a label: a few numbers that say how well it agrees with the detector and with the other labels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from rcnn.boxes import paired_iou
from rcnn.data.records import Record
from rcnn.evaluation.voc import Objects

_LEAST_CONFIDENCE = 1e-5
_USUAL_PERCENTILE = 75
_MOST_COMPARED = 2000  # labels of each class, so that the time grows no faster than the number of labels
_BATCH = 4096


class LabelOpinion(NamedTuple):
    """This is what a detector says when it is given each of an image's N labelled boxes."""

    confidences: np.ndarray
    """This is `[N, classes]`: the classifier's confidence in each class."""
    moved: np.ndarray
    """This is `[N, 4]`: where the detector would put each box."""
    looks: np.ndarray
    """This is `[N, D]`: the trunk's features of each object, scaled to length 1."""


class Signs(NamedTuple):
    """Each sign is about 0 for a good label, and falls below 0 for a doubtful one."""

    confidence: float
    """This is the log of the confidence that the box holds an object of any class."""
    share: float
    """This is the log of the labelled class's share of that confidence."""
    steadiness: float
    """This is the IoU of the box with where the detector would move it."""
    size: float
    """This is the log of the box's size. It is no fault to be small, but the detector places small boxes less well."""
    likeness: float
    """This is the cosine between its looks and those of the most similar label of its class."""
    lead: float
    """This is its likeness, less the cosine with the most similar label of any class."""


def _nearest_of_each_class(looks: np.ndarray, labels: np.ndarray, images: np.ndarray, class_count: int) -> np.ndarray:
    """Return, as `[N, classes]`, each label's greatest cosine with a label of each class, and at least 0.

    Only the labels of other images count, because one mistake is often repeated all over an image.
    """
    nearest = np.zeros((len(labels), class_count), np.float32)
    for label in np.unique(labels):
        members = (labels == label).nonzero()[0]
        members = members[:: len(members) // _MOST_COMPARED + 1]
        for rows in np.array_split(np.arange(len(labels)), len(labels) // _BATCH + 1):
            cosines = looks[rows] @ looks[members].T
            nearest[rows, label] = cosines.max(axis=1, initial=0, where=images[rows, None] != images[members])
    return nearest


def signs_of(opinions: Mapping[Record, LabelOpinion]) -> dict[Record, list[Signs]]:
    """Return the signs of each image's labels.

    Each is measured from its usual value among the better labels of its class, because it is no surprise if the
    detector fails on a class that it has not learned.
    """
    confidences, moved, looks = map(np.concatenate, zip(*opinions.values(), strict=True))
    objects = Objects.of(list(opinions))
    boxes, labels, images = objects.boxes, objects.labels, objects.images
    own_class = np.arange(len(labels)), labels

    in_any = confidences.sum(axis=1) + _LEAST_CONFIDENCE
    share = confidences[own_class] / in_any + _LEAST_CONFIDENCE
    steadiness = paired_iou(torch.from_numpy(boxes), torch.from_numpy(moved)).numpy()
    longer_sides = np.array([max(record.size) for record in opinions])
    size = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) / longer_sides[images]
    nearest = _nearest_of_each_class(looks, labels, images, confidences.shape[1])
    lead = nearest[own_class] - nearest.max(axis=1)
    table = np.column_stack([np.log(in_any), np.log(share), steadiness, np.log(size), nearest[own_class], lead])
    for label in np.unique(labels):
        table[labels == label] -= np.percentile(table[labels == label], _USUAL_PERCENTILE, axis=0)

    rows = (Signs(*row) for row in table.tolist())
    return {record: [next(rows) for _ in record.labels] for record in opinions}

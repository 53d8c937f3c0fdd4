"""Folds: the images are divided into parts, and each part is scored by a detector that learned from the others."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rcnn.data.duplicates import Link
from rcnn.data.groups import Group, divide, find_groups
from rcnn.data.records import Dataset, Record
from rcnn.data.views import image_digest
from rcnn.errors import RcnnError
from rcnn.evaluation.voc import Results
from rcnn.pipeline.settings import Method
from rcnn.pipeline.views import Views
from rcnn.tensors import digest


class Fold(NamedTuple):
    """A fold's detector may learn from the `rest`, and is asked about the `held` images."""

    rest: list[Record]
    held: list[Record]


def _classes_in(group: Group) -> set[int]:
    return {label for record in group.records for label in record.labels[~record.ignored].tolist()}


def make_folds(records: Sequence[Record], links: Sequence[Link], count: int, seed: int) -> list[Fold]:
    """Hold out each image once, with its near copies. Each class is spread over the folds, the rarest first."""
    groups = find_groups(records, links)
    if len(groups) < count:
        raise RcnnError(
            f"{len(records)} images, in {len(groups)} groups of near copies, are too few for {count} folds; label more"
        )
    frequencies = Counter(label for group in groups for label in _classes_in(group))

    def rarest_class(group: Group) -> int:
        return min(sorted(_classes_in(group)), key=frequencies.__getitem__, default=-1)

    def turn(group: Group) -> tuple[int, int, str]:
        rarity = frequencies.get(rarest_class(group), len(groups))
        return rarity, -len(group.records), digest(seed, group.records[0].digest)

    held: list[list[Group]] = [[] for _ in range(count)]
    sizes, images_of_class = np.zeros(count, int), np.zeros((count, max(frequencies, default=0) + 2), int)
    for group in sorted(groups, key=turn):
        is_full = sizes >= len(records) / count
        fold = np.lexsort((sizes, images_of_class[:, rarest_class(group)], is_full, sizes > 0))[0]
        held[fold].append(group)
        sizes[fold] += len(group.records)
        images_of_class[fold, list(_classes_in(group))] += len(group.records)
    return [Fold(*divide(records, own)) for own in held]


def data_of(fold: Fold, views: Views) -> Dataset:
    """Return the views that a fold learns from, with its held images as the validation split."""
    allowed = {record.digest for record in fold.rest}
    training = [view for view in views.dataset.splits["train"] if image_digest(view) in allowed]
    held = [view for record in fold.held for view in views.passes[record].values()]
    data = replace(views.dataset, splits={"train": training, "val": held, "test": []})
    if not data.object_counts("train").any():
        raise RcnnError("one of the folds is left with no labelled object to learn from; label more images")
    return data


def without_validation(method: Method) -> Method:
    """A fold's held images are there to be judged, so no time goes into measuring a loss on them."""
    names = ("proposer_training", "finetune", "refiner_training")
    return replace(method, **{name: replace(getattr(method, name), val_batches=0) for name in names})


def join(records: Sequence[Record], folds: Sequence[Fold], found: Sequence[Results]) -> Results:
    """Put the detections on each fold's held images together, as those on `records`."""
    positions = {record: position for position, record in enumerate(records)}
    renumbered = [
        results._replace(images=np.array([positions[record] for record in fold.held])[results.images])
        for fold, results in zip(folds, found, strict=True)
    ]
    joined = Results(*map(np.concatenate, zip(*renumbered, strict=True)))
    return joined.select(joined.images.argsort(kind="stable"))

"""The step that chooses the working scale from the training objects, and cuts the images into views."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rcnn.data.records import Dataset, Record
from rcnn.data.views import Augmentation, KeptViews, kept_views, tile_of
from rcnn.model.tiling import LARGEST_PASS, ObjectSizes, Pass, Tiling
from rcnn.pipeline.settings import Method
from rcnn.tensors import digest

log = logging.getLogger(__name__)

_MAX_ENLARGEMENT = 2
_MEDIAN_OVER_SMALL = 1.75
_MIN_LOG_DEVIATION = 0.25
_SCALE_STEP = 2 ** (1 / 8)


class Views(NamedTuple):
    """`dataset` has what the network sees in place of the images, and `passes` has each image's tiles."""

    tiling: Tiling
    dataset: Dataset
    passes: dict[Record, dict[Pass, Record]]


def _sides(record: Record) -> np.ndarray:
    boxes = record.boxes[~record.ignored]
    return boxes[:, 2:] - boxes[:, :2]


def _sizes(record: Record) -> np.ndarray:
    return np.sqrt(_sides(record).prod(axis=1))


def choose_tiling(method: Method, dataset: Dataset) -> Tiling:
    """Choose the least scale at which the objects are large enough to be found."""
    records = [record for record in dataset.splits["train"] if len(_sizes(record))]
    longer_sides = np.array([max(record.size) for record in records])
    small_side, typical_side, large_side = np.percentile(longer_sides, [10, 50, 90]).tolist()
    # Are objects of one size in pixels, as from a satellite, or of one share of their image, as in photos?
    medians = np.array([np.median(_sizes(record)) for record in records])
    is_fixed = method.tiles != "off" and np.log(medians).std() < 0.8 * np.log(medians / longer_sides).std()
    is_fixed = is_fixed or isinstance(method.tiles, int)

    image_size, largest_pass = method.image_size, max(method.image_size, LARGEST_PASS)
    if method.min_object_size is not None:
        shares = [_sizes(record) / (typical_side if is_fixed else max(record.size)) for record in records]
        small, median = np.percentile(np.concatenate(shares), [10, 50])
        wanted = method.min_object_size * max(1 / small, _MEDIAN_OVER_SMALL / median)
        wanted = min(wanted, _MAX_ENLARGEMENT * typical_side, largest_pass if method.tiles == "off" else np.inf)
        # In steps, so that a few more labels leave the cache valid.
        image_size = round(image_size * _SCALE_STEP ** max(round(np.emath.logn(_SCALE_STEP, wanted / image_size)), 0))

    tiling = Tiling(method.tiles, image_size, largest_pass, typical_side=typical_side, large_side=large_side)
    if is_fixed:
        tiling = replace(tiling, min_scale=tiling.typical_scale, max_scale=tiling.typical_scale)
    elif image_size > largest_pass:  # where objects are this small, a smaller image is likely a part of the scene
        tiling = replace(tiling, max_scale=image_size / small_side)
    if method.min_object_size is not None or method.tiles != "off":
        rule = f"by {tiling.typical_scale:.2f}" if is_fixed else f"to a longer side of {image_size} px"
        log.info("  Scale: images are scaled %s, with tiles=%s.", rule, method.tiles)
    return replace(tiling, objects=_object_sizes(records, tiling, len(dataset.classes)))


def kept_tiling(earlier: Tiling, dataset: Dataset) -> Tiling:
    """Keep an earlier scale, and the overlap of its tiles. The sizes of the classes are measured again."""
    records = [record for record in dataset.splits["train"] if len(_sizes(record))]
    objects = _object_sizes(records, earlier, len(dataset.classes))
    if earlier.objects:
        longest_side = max(objects.longest_side, earlier.objects.longest_side)
        objects = replace(objects, common_side=earlier.objects.common_side, longest_side=longest_side)
    return replace(earlier, objects=objects)


def _object_sizes(records: list[Record], tiling: Tiling, class_count: int) -> ObjectSizes:
    sides = np.concatenate([_sides(record) * tiling.scale(record.size) for record in records])
    labels = np.concatenate([record.labels[~record.ignored] for record in records])
    log_sizes = np.log(sides).mean(axis=1)
    by_class = [
        log_sizes[labels == label] if (labels == label).sum() > 1 else log_sizes for label in range(class_count)
    ]
    return ObjectSizes(
        log_means=tuple(float(own.mean()) for own in by_class),
        log_deviations=tuple(max(float(own.std()), _MIN_LOG_DEVIATION) for own in by_class),
        common_side=float(np.percentile(sides.max(axis=1), 90)),
        longest_side=float(sides.max()),
        per_image=float(np.median([len(_sides(record)) for record in records])),
    )


def make_views(method: Method, dataset: Dataset) -> Views:
    return views_at(choose_tiling(method, dataset), method, dataset, kept={})


def views_at(tiling: Tiling, method: Method, dataset: Dataset, kept: KeptViews) -> Views:
    """An image that has `kept` views gets those again, and any other gets new ones."""
    training = set(dataset.splits["train"])

    def as_learned(record: Record) -> Record:
        is_changed = method.learn_difficult and record in training
        return replace(record, difficult=np.zeros_like(record.difficult)) if is_changed else record

    def passes_of(record: Record) -> dict[Pass, Record]:
        passes = tiling.passes(record.size)
        if passes == [Pass((0, 0, *record.size), tiling.image_size)]:
            return {passes[0]: record}
        return {one: tile_of(record, one.window, one.working_side) for one in passes}

    passes = {record: passes_of(as_learned(record)) for records in dataset.splits.values() for record in records}
    splits = {role: [view for r in records for view in passes[r].values()] for role, records in dataset.splits.items()}
    if method.views.count:
        augmentation = method.views
        if augmentation.turns == "auto":  # images that need tiles are mostly seen from above, and have no up and down
            augmentation = replace(augmentation, turns=0.25 if tiling.image_size > tiling.largest_pass else 0)
        splits["train"] = _augmented_views(
            list(map(as_learned, dataset.splits["train"])), tiling, augmentation, method.seed, kept
        )
        counts = len(splits["train"]), len(dataset.splits["train"]), 100 * float(augmentation.turns)
        log.info("  Views: %d augmented views of the %d training images, of which %.0f%% are turned.", *counts)
    return Views(tiling, replace(dataset, splits=splits), passes)


def _augmented_views(
    records: list[Record], tiling: Tiling, augmentation: Augmentation, seed: int, kept: KeptViews
) -> list[Record]:
    """Give each image views in proportion to its area at the working scale. Rare classes are looked at more often."""
    scales = [tiling.scale(record.size) for record in records]
    areas = np.array([np.prod(record.size) * scale**2 for record, scale in zip(records, scales, strict=True)])
    areas = np.maximum(areas / augmentation.side**2, 1)
    count = view_count(len(records), areas.sum()) if augmentation.count == "auto" else augmentation.count
    ends = (areas.cumsum() * count / areas.sum()).round().astype(int)
    frequencies = np.bincount(np.concatenate([record.labels for record in records]))

    views: list[Record] = []
    for record, scale, own_count in zip(records, scales, np.diff(ends, prepend=0), strict=True):
        weights = np.where(record.ignored, 0, frequencies[record.labels] ** -0.5)
        rng = np.random.default_rng([seed, int(digest(record.digest), 16)])
        views += kept_views(record, kept) or [augmentation.view(record, scale, weights, rng) for _ in range(own_count)]
    return views


def view_count(images: int, area: float) -> int:
    """Return the views for images that cover `area` views. A little data is seen many times over, and much twice."""
    return round(max(300, min(45 * area**0.5, 1200), 2 * images))

"""Scoring masks: the IoU of each class's pixels over a whole split, their mean (mIoU), and COCO's mask AP."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rcnn.data.records import Record
from rcnn.evaluation.coco import IOUS, Pairs, scores_of_pairs
from rcnn.evaluation.voc import Objects, Results
from rcnn.patches import Patch, filled_box

VOID = -1
_RESAMPLINGS = 200


def is_segmented(record: Record) -> bool:
    """An image is scored if it has masks, or if it has no objects and so is all background."""
    return record.has_masks or not len(record.labels)


def object_patches(record: Record) -> list[Patch]:
    """Return each object's mask or, if it has none, its filled box."""
    pairs = zip(record.masks, record.boxes, strict=True)
    return [mask.patch() if mask else filled_box(box) for mask, box in pairs]


def true_class_map(record: Record) -> np.ndarray:
    """Return an `[H, W]` map in which 0 is the background and class k is k + 1.

    Where masks overlap, the smaller is on top. The box of an object that has no mask is VOID, but for others' masks.
    """
    truth, patches = np.zeros(record.size[::-1], np.int32), object_patches(record)
    for row in sorted(range(len(patches)), key=lambda row: (record.masks[row] is not None, -patches[row].area)):
        truth[patches[row].place][patches[row].pixels] = record.labels[row] + 1 if record.masks[row] else VOID
    if record.void:
        void = record.void.patch()
        truth[void.place][void.pixels] = VOID
    return truth


def count_pixels(truth: np.ndarray, pasted: np.ndarray, class_count: int) -> np.ndarray:
    """Return, as `[2, C + 1]`, the intersection and the union of each class's pixels in two class maps."""
    truth, pasted = truth[truth != VOID], pasted[truth != VOID]
    both, true, found = (np.bincount(own, minlength=class_count + 1) for own in (truth[truth == pasted], truth, pasted))
    return np.stack([both, true + found - both])


def ious_of(counts: np.ndarray) -> dict[int, float]:
    """Return the IoU of each class that has a pixel in either map, from the sum of `count_pixels` over a split."""
    return {number: both / either for number, (both, either) in enumerate(counts.T.tolist()) if either}


def mean_iou(counts: np.ndarray) -> float:
    return float(np.mean(list(ious_of(counts).values()) or [0]))


class MaskedImage(NamedTuple):
    """This is all that the scores need of one image's masks, so that no mask has to be kept."""

    pixel_counts: np.ndarray
    detections: tuple[np.ndarray, np.ndarray, np.ndarray]
    """These are the labels, scores and boxes."""
    areas: np.ndarray
    object_areas: np.ndarray
    pairs: Pairs

    @staticmethod
    def of(
        record: Record,
        detections: tuple[np.ndarray, np.ndarray, np.ndarray],
        patches: Iterable[Patch],
        pasted: np.ndarray,
        class_count: int,
    ) -> "MaskedImage":
        """Compare an image's detections, their masks and the class map that was `pasted` with the truth."""
        objects, is_ignored = object_patches(record), _ignored(record)
        object_boxes = np.array([patch.box for patch in objects]).reshape(-1, 4)
        object_areas, areas, pairs = np.array([patch.area for patch in objects], int), [], []
        for row, (label, patch) in enumerate(zip(detections[0], patches, strict=True)):
            areas.append(patch.area)
            touches = (object_boxes[:, :2] < patch.box[2:]).all(axis=1) & (object_boxes[:, 2:] > patch.box[:2]).all(
                axis=1
            )
            for partner in (touches & (record.labels == label)).nonzero()[0]:
                shared = patch.shared_area(objects[partner])
                whole = areas[row] if is_ignored[partner] else areas[row] + object_areas[partner] - shared
                if shared and shared / whole >= IOUS[0]:
                    pairs.append((row, partner, shared / whole))
        rows, partners, overlaps = np.array(pairs).reshape(-1, 3).T
        counts = count_pixels(true_class_map(record), pasted, class_count)
        matches = Pairs(rows.astype(int), partners.astype(int), overlaps)
        return MaskedImage(counts, detections, np.array(areas, int), object_areas, matches)


def _ignored(record: Record) -> np.ndarray:
    """For mask AP, an object that has only a box counts neither way, as a crowd or a difficult object does."""
    return record.ignored | np.array([mask is None for mask in record.masks], bool)


@dataclass(frozen=True)
class MaskScores:
    images: int
    miou: float
    background_iou: float | None
    iou: dict[str, float]
    """Every class that has a true or a pasted pixel is here."""
    ap: dict[str, float]
    coco: dict[str, float | None]
    """These are COCO's twelve figures, with the IoU of masks in place of that of boxes."""
    resampled_miou: list[float]
    """This is the mIoU on resamplings of the images. Runs on one split share the resamplings, so they pair up."""

    def as_json(self) -> dict[str, Any]:
        ious = {"miou": self.miou, "iou": self.iou, "background_iou": self.background_iou}
        return ious | {"mask_ap": self.ap, "mask_coco": self.coco, "masked_images": self.images}


def score_masks(images: Sequence[MaskedImage], records: Sequence[Record], classes: Sequence[str]) -> MaskScores:
    objects = Objects.of(records)._replace(ignored=np.concatenate(list(map(_ignored, records))))
    first_rows = np.cumsum([0, *(len(image.areas) for image in images)])
    first_objects = np.cumsum([0, *(len(image.object_areas) for image in images)])
    pairs = Pairs(
        np.concatenate([image.pairs.rows + first_rows[index] for index, image in enumerate(images)]),
        np.concatenate([image.pairs.partners + first_objects[index] for index, image in enumerate(images)]),
        np.concatenate([image.pairs.overlaps for image in images]),
    )
    areas = np.concatenate([image.areas for image in images])
    object_areas = np.concatenate([image.object_areas for image in images])
    results = Results.of([image.detections for image in images])
    ap, coco = scores_of_pairs(results, objects, pairs, areas, object_areas, len(classes))

    counts, rng = np.stack([image.pixel_counts for image in images]), np.random.default_rng(0)
    resampled = [mean_iou(rng.choice(counts, len(counts)).sum(axis=0)) for _ in range(_RESAMPLINGS)]
    ious = ious_of(counts.sum(axis=0))
    return MaskScores(
        images=len(images),
        miou=mean_iou(counts.sum(axis=0)),
        background_iou=ious.get(0),
        iou={classes[number - 1]: iou for number, iou in ious.items() if number},
        ap={classes[label]: value for label, value in ap.items()},
        coco=coco,
        resampled_miou=resampled,
    )

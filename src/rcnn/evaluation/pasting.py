"""Pasting a detector's masks into class maps: judging the result, and choosing which scores are high enough."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch

from rcnn.boxes import match
from rcnn.data.records import Record
from rcnn.evaluation.segmentation import MaskedImage, count_pixels, mean_iou, true_class_map
from rcnn.masks import MaskedDetections, class_map
from rcnn.patches import Mask
from rcnn.regions import Detections, as_arrays

THRESHOLDS = [step / 20 for step in range(1, 20)]
_SAME_OBJECT_IOU = 0.5
_SAMPLES_A_SIDE = 256
_SMOOTHING = [1, 2, 3, 2, 1]


def judge_masks(record: Record, found: MaskedDetections, paste_threshold: float, class_count: int) -> MaskedImage:
    """Compare all of an image's detections with its objects, and the class map of the surer ones with its pixels."""
    pasted = class_map(found.select(found["scores"] >= paste_threshold))
    return MaskedImage.of(record, as_arrays(cast(Detections, found)), found.patches(), pasted, class_count)


def with_stand_in_masks(record: Record, found: MaskedDetections) -> Record:
    """Give each object that has only a box the mask of the detection that fits that box best, if one does.

    A threshold decides which detections are pasted, and boxes are enough to tell the right ones from the wrong.
    So every validation image can help to choose it, though few may have masks.
    """
    overlaps, rows = match(torch.from_numpy(record.boxes), found["boxes"])
    masks = list(record.masks)
    for index, mask in enumerate(record.masks):
        if mask is None and overlaps[index] >= _SAME_OBJECT_IOU:
            masks[index] = Mask.of(*found.select(rows[index, None]).patches())
    return replace(record, masks=tuple(masks))


def counts_by_threshold(record: Record, found: MaskedDetections, class_count: int) -> np.ndarray:
    """Return the image's `count_pixels` at each of the THRESHOLDS. Of a large image, only a sample is counted."""
    # Surer masks are on top, so a threshold only clears the pixels whose top mask is below it.
    passed = torch.bucketize(found["scores"], torch.tensor(THRESHOLDS), right=True)
    levels = class_map(replace(found, detections=found.detections | {"labels": passed - 1}))
    step = max(max(record.size) // _SAMPLES_A_SIDE, 1)
    maps = true_class_map(with_stand_in_masks(record, found)), class_map(found), levels
    truth, pasted, levels = (own[::step, ::step] for own in maps)
    kept = (np.where(levels > level, pasted, 0) for level in range(len(THRESHOLDS)))
    return step**2 * np.stack([count_pixels(truth, own, class_count) for own in kept])


def best_threshold(counts: np.ndarray) -> float:
    """Return the threshold with the best mIoU. Each is averaged with its neighbours, as one object can make a peak."""
    # A class that these images lack would add an IoU of 0 for one wrong pixel, and so drive the threshold up.
    is_found = counts[0, 0] > 0
    mious = np.pad(list(map(mean_iou, counts[:, :, is_found])), len(_SMOOTHING) // 2, mode="edge")
    return THRESHOLDS[np.convolve(mious, _SMOOTHING, mode="valid").argmax()]

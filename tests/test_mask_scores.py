"""mIoU and mask AP against other implementations, and the choice of the pasting threshold."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import random_boxes, record
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchmetrics.functional.classification import multiclass_jaccard_index

from rcnn.evaluation.pasting import THRESHOLDS, best_threshold, counts_by_threshold, judge_masks
from rcnn.evaluation.segmentation import VOID, score_masks, true_class_map
from rcnn.masks import MaskedDetections, class_map
from rcnn.patches import Mask, Patch

SIDE, CLASSES = 400, ["a", "b", "c", "unused"]


def masked(boxes, labels, scores, grids):
    fields = {"boxes": torch.tensor(boxes).float(), "scores": torch.tensor(scores).float()}
    return MaskedDetections(fields | {"labels": torch.tensor(labels)}, grids, (SIDE, SIDE))


def scene(rng):
    """Return an image of blobs, and detections that are those blobs, a little off and sometimes of the wrong class."""
    boxes, labels = random_boxes(rng, 6, SIDE), rng.integers(3, size=6)
    grids = F.interpolate(torch.tensor(rng.uniform(0.3, 1, (6, 1, 4, 4))).float(), 16, mode="bilinear")[:, 0]
    masks = tuple(map(Mask.of, masked(boxes, labels, np.ones(6), grids).patches()))
    void = Mask.of(Patch(100, 0, np.ones((SIDE, 30), bool)))
    image = replace(record(boxes, labels, crowd=[5], size=(SIDE, SIDE)), masks=masks, void=void)
    rows = rng.integers(6, size=12)
    moved = boxes[rows] + rng.normal(0, 0.05, (12, 4)) * np.tile(boxes[rows, 2:] - boxes[rows, :2], 2)
    return image, masked(moved, np.where(rng.random(12) < 0.8, labels[rows], 0), rng.random(12), grids[rows])


@pytest.fixture(scope="module")
def scenes():
    return [scene(np.random.default_rng(seed)) for seed in range(8)]


@pytest.fixture(scope="module")
def scores(scenes):
    judged = [judge_masks(image, found, 0.4, len(CLASSES)) for image, found in scenes]
    return score_masks(judged, [image for image, _ in scenes], CLASSES)


def test_miou_is_that_of_torchmetrics(scenes, scores):
    truth = torch.tensor(np.stack([true_class_map(image) for image, _ in scenes])).long()
    pasted = torch.tensor(np.stack([class_map(found.select(found["scores"] >= 0.4)) for _, found in scenes])).long()
    theirs = multiclass_jaccard_index(pasted, truth, 5, "none", ignore_index=VOID).tolist()
    assert [scores.background_iou, *scores.iou.values()] == pytest.approx(theirs[:4], abs=1e-6)
    assert scores.miou == pytest.approx(multiclass_jaccard_index(pasted, truth, 5, ignore_index=VOID).item(), abs=1e-6)
    assert 0.3 < scores.miou < 0.9 and min(scores.resampled_miou) < scores.miou < max(scores.resampled_miou)


def test_mask_ap_is_that_of_pycocotools(scenes, scores):
    def annotation(number, label, patch, **more):
        pixels = np.zeros((SIDE, SIDE), np.uint8, order="F")
        pixels[patch.place] = patch.pixels
        return {"image_id": number, "category_id": int(label), "segmentation": rle.encode(pixels)} | more

    objects, results = [], []
    for number, (image, found) in enumerate(scenes):
        for label, mask, crowd in zip(image.labels, image.masks, image.crowd, strict=True):
            facts = {"id": len(objects) + 1, "area": mask.patch().area, "iscrowd": int(crowd)}
            objects.append(annotation(number, label, mask.patch(), **facts))
        rows = zip(found["labels"], found.patches(), found["scores"].tolist(), strict=True)
        results += [annotation(number, label, patch, score=score) for label, patch, score in rows]
    truth = COCO()
    images = [{"id": number, "width": SIDE, "height": SIDE} for number in range(len(scenes))]
    truth.dataset = {"info": {}, "images": images, "categories": [{"id": n} for n in range(4)], "annotations": objects}
    truth.createIndex()
    theirs = COCOeval(truth, truth.loadRes(results), "segm")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert [-1 if value is None else value for value in scores.coco.values()] == pytest.approx(theirs.stats, abs=1e-9)
    assert 0.1 < scores.coco["ap"] < 0.9


def test_the_counts_at_each_threshold_are_those_of_pasting_at_it(scenes):
    image, found = scenes[0]
    counts = counts_by_threshold(image, found.select(found["scores"] >= THRESHOLDS[0]), len(CLASSES))
    for threshold, own in zip(THRESHOLDS, counts, strict=True):
        np.testing.assert_array_equal(own, judge_masks(image, found, threshold, len(CLASSES)).pixel_counts)


def test_images_with_boxes_alone_put_the_threshold_between_wrong_and_right_detections():
    boxes = np.array([[10, 10, 90, 90], [110, 110, 190, 190], [210, 210, 290, 290]])
    image = replace(record(boxes[:2], size=(SIDE, SIDE)), masks=(None, None))
    found = masked(boxes, [0, 0, 0], [0.9, 0.82, 0.58], torch.ones(3, 4, 4))
    assert best_threshold(counts_by_threshold(image, found, 1)) == 0.7


def test_a_speck_of_a_class_that_the_images_lack_does_not_raise_the_threshold():
    boxes = np.array([[10, 10, 190, 190], [200, 200, 280, 280], [300, 300, 303, 303]])
    image = replace(record(boxes[:2], size=(SIDE, SIDE)), masks=(None, None))
    found = masked(boxes, [0, 0, 1], [0.95, 0.32, 0.52], torch.ones(3, 4, 4))
    assert best_threshold(counts_by_threshold(image, found, 2)) <= 0.3

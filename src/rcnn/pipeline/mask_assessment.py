"""The last step of a run with a mask head: choose the pasting threshold, and score the masks."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch

from rcnn import ranks
from rcnn.cache.features import CachedEncoder, FeatureStore
from rcnn.data.records import Dataset, Record
from rcnn.evaluation.pasting import THRESHOLDS, best_threshold, counts_by_threshold, judge_masks
from rcnn.evaluation.segmentation import MaskScores, is_segmented, score_masks
from rcnn.masks import MaskedDetections, as_detections
from rcnn.model.detector import Detector
from rcnn.model.mask_head import MaskHead
from rcnn.pipeline.assessment import run_cached_pass
from rcnn.pipeline.views import Views
from rcnn.progress import track

_MOST_FOR_THRESHOLD = 500


@torch.no_grad()
def add_mask_head(
    detector: Detector, head: MaskHead, store: FeatureStore, views: Views, dataset: Dataset
) -> dict[str, MaskScores]:
    """Make the head the last stage of a calibrated detector, and return the scores of its masks by split."""
    detector.stages.append(head.to(detector.device).eval().requires_grad_(False))

    def detect(record: Record, min_score: float) -> MaskedDetections:
        run_pass = partial(run_cached_pass, detector, record, views, partial(CachedEncoder, store), min_score=min_score)
        found = views.tiling.detect(record.size, run_pass, keep=lambda own: own[own.scores >= min_score])
        return cast(MaskedDetections, as_detections(found, record.size))

    chosen = sorted(dataset.splits["val"], key=lambda record: (not record.has_masks, record.digest))
    counts = np.zeros((len(THRESHOLDS), 2, len(dataset.classes) + 1), int)
    for record in track(ranks.share(chosen[:_MOST_FOR_THRESHOLD]), "Pasting in val", show=ranks.is_first()):
        counts += counts_by_threshold(record, detect(record, THRESHOLDS[0]), len(dataset.classes))
    head.paste_threshold.fill_(best_threshold(np.sum(ranks.gather(counts), axis=0)))
    return score_splits(partial(detect, min_score=0), detector.paste_threshold, dataset)


def score_splits(
    detect: Callable[[Record], MaskedDetections], paste_threshold: float, dataset: Dataset
) -> dict[str, MaskScores]:
    """Score each held-out split that has masks. Each rank judges its own share of the images."""
    scores = {}
    for role in ("val", "test"):
        records = list(filter(is_segmented, dataset.splits[role]))
        if any(record.has_masks for record in records):
            mine = track(ranks.share(records), f"Scoring masks in {role}", show=ranks.is_first())
            judged = [judge_masks(record, detect(record), paste_threshold, len(dataset.classes)) for record in mine]
            scores[role] = ranks.on_first(
                partial(score_masks, ranks.reunite_on_first(judged), records, dataset.classes)
            )
    return scores

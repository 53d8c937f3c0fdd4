"""A run with `masks=regions`: the paper's semantic segmentation, which scores segments in place of boxes."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from rcnn import ranks
from rcnn.cache.entries import Key, Task
from rcnn.cache.segments import SegmentFeatures, cached_segments, segment_boxes
from rcnn.cache.sources import Sources
from rcnn.data.records import Dataset, Record
from rcnn.errors import RcnnError
from rcnn.evaluation.segmentation import is_segmented, object_patches
from rcnn.finetune.mask_batches import learned_masks
from rcnn.masks import MaskedDetections, as_detections, patch_of
from rcnn.model.packing import unpack
from rcnn.model.segments import EncodeSegments, PickSegments, crops_of
from rcnn.model.stages import Score
from rcnn.pipeline.assessment import Outcome, finished_detector, results_on_first
from rcnn.pipeline.encoding import build_encoder
from rcnn.pipeline.finetuning import finetune, region_classifier
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.linear import Svms
from rcnn.pipeline.mask_assessment import score_splits
from rcnn.pipeline.masking import masks_digest
from rcnn.pipeline.networks import AfterTraining, labels_digest
from rcnn.pipeline.proposing import report_recall
from rcnn.pipeline.result import Run
from rcnn.pipeline.settings import Method, SegmentSettings
from rcnn.pipeline.views import choose_tiling
from rcnn.progress import track
from rcnn.proposals.segments import SegmentSearch, as_segments
from rcnn.proposals.selective import SelectiveSearch
from rcnn.regions import Detections, Regions, as_arrays
from rcnn.solvers.svr import fit_svrs

log = logging.getLogger(__name__)


def train_segmenter(job: Job, method: Method, dataset: Dataset, parts: OwnParts) -> Run:
    """Run the method on the images that have masks. Every rank calls this."""
    dataset, settings = _with_masks_only(dataset), method.segments
    search, tiling = _segment_search(parts.proposer.value, settings), choose_tiling(method, dataset)
    encoder = build_encoder(method, dataset, tiling, job)
    module = region_classifier(method, dataset, encoder, parts.loss.value)
    layer, segments_of = Svms(method, module).layer, partial(cached_segments, job.cache, search)
    with job.timed("proposals"):
        records = [record for split in dataset.splits.values() for record in split]
        proposals = segment_boxes(job.cache, search, records, job.workers)
    recalls = report_recall(job, dataset, proposals)

    # The paper does not fine-tune here, which is finetune.steps=0. Callbacks then fit the SVRs to cached features.
    store = AfterTraining(lambda: SegmentFeatures(Sources(job.cache, encoder), layer))
    scoring = AfterTraining(lambda: _fit(job, settings, store.result, search, dataset))
    finetune(job, method, module, dataset, Sources(job.cache, encoder), proposals, parts, callbacks=[store, scoring])

    pick = PickSegments(method.postprocess.nms_iou)

    def detect(record: Record) -> MaskedDetections:
        """Run the detector's stages, and take from the cache what the search and the first stage would compute."""
        segments = segments_of(record)
        features = [unpack(*store.result.of(record, segments, crop)) for crop in crops_of(settings.features)]
        scored = scoring.result(segments.replace(features=torch.cat(features, dim=1)), {}, encoder)
        return cast(MaskedDetections, as_detections(pick(scored, {}, encoder), record.size))

    with job.timed("evaluation"):
        outcomes = {role: _outcome(detect, dataset, role, method.evaluation.metric) for role in ("val", "test")}
        object_count = int(dataset.object_counts("val").sum())
        threshold = ranks.on_first(lambda: threshold_for_count(outcomes["val"].results.scores, object_count))
        pick.paste_threshold.fill_(threshold)
        mask_scores = score_splits(detect, threshold, dataset)
    stages = [EncodeSegments(settings.features, layer), scoring.result, pick]
    detector = finished_detector(encoder, search, stages, threshold, dataset, tiling)
    return Run(detector, job.folder, dataset, proposals, outcomes, outcomes, recalls, [], job.seconds, mask_scores)


def _with_masks_only(dataset: Dataset) -> Dataset:
    """Leave out the images that have only boxes, unless those are all that a held-out split has."""
    splits = {
        role: list(filter(is_segmented, records)) if any(record.has_masks for record in records) else records
        for role, records in dataset.splits.items()
    }
    left_out = sum(len(records) - len(splits[role]) for role, records in dataset.splits.items())
    notes = [f"masks=regions leaves out the {left_out} images that have no masks"] if left_out else []
    for note in notes:
        log.warning("Note: %s", note)
    return replace(dataset, splits=splits, notes=[*dataset.notes, *notes])


def _segment_search(proposer: object, settings: SegmentSettings) -> SegmentSearch:
    if type(proposer) is not SelectiveSearch:
        raise RcnnError("masks=regions takes its segments from selective search; set proposals=fast, single or quality")
    limit = min(settings.count, proposer.limit or settings.count)
    own = {"limit": limit, "duplicate_iou": settings.duplicate_iou, "margin": None}
    return SegmentSearch.from_settings(proposer.settings() | own)


def class_overlaps(record: Record, segments: Regions, class_count: int) -> Tensor:
    """Return, as `[N, C]`, each segment's greatest IoU with the mask of any object of each class."""
    overlaps, objects = np.zeros((len(segments), class_count), np.float32), object_patches(record)
    areas = [patch.area for patch in objects]
    for row, (grid, box) in enumerate(zip(segments.masks.numpy(), segments.boxes.numpy(), strict=True)):
        segment = patch_of(grid, box, record.size)
        for patch, area, label in zip(objects, areas, record.labels, strict=True):
            if shared := segment.shared_area(patch):
                overlaps[row, label] = max(overlaps[row, label], shared / (segment.area + area - shared))
    return torch.from_numpy(overlaps)


def _fit(job: Job, settings: SegmentSettings, store: SegmentFeatures, search: SegmentSearch, dataset: Dataset) -> Score:
    """Fit the SVRs to every segment and every true mask. Each rank encodes some images, and fits some classes."""
    records, class_count, crops = dataset.splits["train"], len(dataset.classes), crops_of(settings.features)
    with job.timed("features"):
        examples = []
        for record in track(ranks.share(records), "Encoding segments", show=ranks.is_first()):
            objects = as_segments([mask.patch() for row in learned_masks(record) if (mask := record.masks[row])])
            segments = Regions.cat([objects, cached_segments(job.cache, search, record)])
            features = [store.of(record, segments, crop) for crop in crops]
            examples.append((class_overlaps(record, segments, class_count), *features))
        overlaps, *by_crop = zip(*ranks.reunite(examples), strict=True)
        packed = [(torch.cat([codes for codes, _ in own]), torch.cat([ranges for _, ranges in own])) for own in by_crop]

    def fit_mine() -> dict[str, Tensor]:
        weight, bias = fit_svrs(packed, torch.cat(overlaps)[:, labels], settings)
        return {"weight": weight, "bias": bias}

    with job.timed("svr"):
        labels = list(ranks.share(range(class_count)))
        inputs = store.digest, store.layer, repr(search), settings, labels_digest(dataset), masks_digest(records)
        fitted = job.cache.get(Task(Key.of("fits", *inputs, labels), fit_mine))
        weights, biases = (ranks.reunite(list(fitted[name].numpy())) for name in ("weight", "bias"))
    stage = Score(class_count, len(weights[0]))
    stage.weight[:], stage.bias[:] = torch.from_numpy(np.stack(weights)), torch.from_numpy(np.stack(biases))
    stage.learned[:] = torch.from_numpy(dataset.object_counts("train") > 0)
    return stage


def _outcome(detect: Callable[[Record], MaskedDetections], dataset: Dataset, role: str, metric: str) -> Outcome:
    records = dataset.splits[role]
    mine = track(ranks.share(records), f"Scoring segments in {role}", show=ranks.is_first())
    results = results_on_first([as_arrays(cast(Detections, detect(record))) for record in mine])
    return Outcome.of(results, records, dataset.classes, metric)


def threshold_for_count(scores: np.ndarray, object_count: int) -> float:
    """Return the threshold that keeps as many segments as there are objects. This is the rule of O2P."""
    return float(np.sort(scores)[::-1][: max(object_count, 1)].min(initial=1))

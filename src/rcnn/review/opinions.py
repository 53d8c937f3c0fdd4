"""A second opinion on every image, from a detector that did not learn from that image's labels.

A detector has learned its own training labels, mistakes included. So the images are divided into folds, and the parts
that name objects are trained again, briefly, for each fold. The edge refiner is kept: it only moves boxes a little,
knows no classes, and would take as long as all the rest.
"""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch

from rcnn.boxes import clip, covered_fraction
from rcnn.data.records import Dataset, Record
from rcnn.model.encoder import Encoder
from rcnn.model.refinement import RefineEdges
from rcnn.model.stages import MARGIN_LOG_ODDS
from rcnn.pipeline.assessment import calibrated, fit_calibration, raw_detections
from rcnn.pipeline.encoding import backbone_for
from rcnn.pipeline.fitting import Fitted, fit_parts
from rcnn.pipeline.folds import Fold, data_of, join, without_validation
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.settings import Method
from rcnn.pipeline.start import EarlierRun, Start, shortened
from rcnn.pipeline.views import Views
from rcnn.regions import Regions
from rcnn.review.suspects import Opinion

log = logging.getLogger(__name__)

FOLDS = 3
_SHARE_OF_STEPS = 0.4


def _learner(method: Method, run: EarlierRun, job: Job) -> tuple[Method, Encoder]:
    """Return the method and the encoder with which a fold starts. The encoder gives the maps that the run cached."""
    method, encoder = without_validation(method), deepcopy(run.detector.encoder)
    method = replace(method, proposer_training=shortened(method.proposer_training, _SHARE_OF_STEPS))
    if method.regions == "shared" and method.finetune.steps and not method.finetune.train_trunk:
        untrained = backbone_for(method)
        encoder.backbone.neck, encoder.backbone.head = untrained.neck, untrained.head
        return replace(method, finetune=shortened(method.finetune, _SHARE_OF_STEPS)), encoder.to(job.device)
    # A new network would have to encode every region again, so the folds share the run's and fit their own SVMs.
    encoder.backbone.head_is_pretrained = run.has_head
    svm = replace(method.svm, layer=method.svm.layer if method.classifier == "svm" else "fc7")
    return replace(method, classifier="svm", svm=svm, finetune=replace(method.finetune, steps=0)), encoder.to(
        job.device
    )


@torch.no_grad()
def _confidences(fitted: Fitted, views: Views, record: Record) -> np.ndarray:
    """Classify each labelled box, in the first of the image's passes that shows the most of it."""
    store, passes, boxes = fitted.store, views.passes[record], torch.from_numpy(record.boxes)
    encode, score = fitted.plain[:2]
    homes = covered_fraction(boxes, torch.tensor([one.window for one in passes]).float()).round(decimals=2).argmax(1)
    scores = torch.zeros(len(boxes), len(views.dataset.classes))
    for index, (one, view) in enumerate(passes.items()):
        if (is_here := homes == index).any():
            inside = clip(Regions(boxes[is_here]).shift(-one.window[0], -one.window[1]).boxes, view.size)
            regions, maps = Regions(inside.to(store.encoder.device)), store.maps(view)
            scores[is_here] = score(encode(regions, maps, store.encoder), maps, store.encoder).class_scores.cpu()
    return (MARGIN_LOG_ODDS * scores).sigmoid().numpy()


def second_opinions(
    job: Job, method: Method, parts: OwnParts, run: EarlierRun, dataset: Dataset, folds: Sequence[Fold]
) -> dict[Record, Opinion]:
    """Return an opinion on each image that the folds hold."""
    views, found = run.views(method, dataset), []
    confidences: dict[Record, np.ndarray] = {}
    refinement = [stage for stage in run.detector.stages if isinstance(stage, RefineEdges)]
    for number, fold in enumerate(folds, start=1):
        log.info("Fold %d of %d: learning without %d images, to judge them.", number, len(folds), len(fold.held))
        own_method, encoder = _learner(method, run, job)
        fitted = fit_parts(job, own_method, data_of(fold, views), encoder, parts, Start())
        found += raw_detections(fitted, views, [[*fitted.stages, *refinement]], fold.held, f"fold {number}")
        confidences |= {record: _confidences(fitted, views, record) for record in fold.held}

    records = list(confidences)
    raw = join(records, folds, found)
    results = calibrated(raw, fit_calibration(raw, records, len(dataset.classes), method.thresholds)[0])
    results = results.select(np.lexsort((-results.scores, results.images)))
    starts = results.images.searchsorted(np.arange(len(records) + 1))
    opinions = {}
    for record, start, end in zip(records, starts[:-1], starts[1:], strict=True):
        own = results.select(slice(start, end))
        opinions[record] = Opinion(own.boxes, own.labels, own.scores, confidences[record])
    return opinions

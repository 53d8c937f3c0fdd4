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
from rcnn.data.records import Record
from rcnn.evaluation.voc import Objects, Results, judge
from rcnn.model.detector import Detector
from rcnn.model.encoder import Encoder
from rcnn.model.refinement import RefineEdges
from rcnn.model.stages import MARGIN_LOG_ODDS, Calibrate, Encode
from rcnn.pipeline.assessment import _calibrated, _detect
from rcnn.pipeline.earlier import shortened, with_new_head
from rcnn.pipeline.fitting import Fitted, fit_parts
from rcnn.pipeline.folds import Fold, data_of, join
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.settings import Method
from rcnn.pipeline.views import Views
from rcnn.regions import Regions
from rcnn.review.suspects import Opinion
from rcnn.solvers.calibration import fit_sigmoids

log = logging.getLogger(__name__)

FOLDS = 3
_SHARE_OF_STEPS = 0.4


def _learner(method: Method, detector: Detector) -> tuple[Method, Encoder]:
    """Return the method and the encoder with which a fold starts."""
    method = replace(method, proposer_training=shortened(method.proposer_training, _SHARE_OF_STEPS))
    if method.regions == "shared" and method.finetune.steps and not method.finetune.train_trunk:
        head_training = shortened(method.finetune, _SHARE_OF_STEPS)
        return replace(method, finetune=head_training), with_new_head(detector.encoder, method)
    # A new network would have to encode every region again, so the folds share the run's and fit their own SVMs.
    encoder = deepcopy(detector.encoder)
    encoder.backbone.head_is_pretrained = True
    layer = next(part.layer for part in detector.modules() if isinstance(part, Encode))
    svm, untrained = replace(method.svm, layer=layer), replace(method.finetune, steps=0, val_batches=0)
    return replace(method, classifier="svm", svm=svm, finetune=untrained), encoder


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


def _as_probabilities(results: Results, records: Sequence[Record], class_count: int) -> Results:
    objects, stage = Objects.of(records), Calibrate(class_count)
    counts = np.bincount(objects.labels[~objects.ignored], minlength=class_count)
    stage.slopes[:], stage.offsets[:] = map(
        torch.from_numpy, fit_sigmoids(judge(results, objects, class_count), counts)
    )
    return _calibrated(results, stage)


def second_opinions(
    job: Job, method: Method, parts: OwnParts, detector: Detector, views: Views, folds: Sequence[Fold]
) -> dict[Record, Opinion]:
    """Return an opinion on each image that the folds hold. `detector` is the run's own."""
    classes, found, confidences = views.dataset.classes, [], {}
    refinement = [stage for stage in detector.stages if isinstance(stage, RefineEdges)]
    views = views._replace(tiling=replace(views.tiling, large_side=None))  # a labelled image is not a mosaic
    for number, fold in enumerate(folds, start=1):
        log.info("Fold %d of %d: learning without %d images, to judge them.", number, len(folds), len(fold.held))
        own_method, encoder = _learner(method, detector)
        fitted = fit_parts(job, own_method, data_of(fold, views), encoder, parts)
        judge_of_fold = Detector(encoder, fitted.proposer, [*fitted.stages, *refinement], classes, tiling=views.tiling)
        found += _detect(fitted.store, views, [judge_of_fold.to(job.device)], fold.held, f"fold {number}")
        confidences |= {record: _confidences(fitted, views, record) for record in fold.held}

    records = list(confidences)
    results = _as_probabilities(join(records, folds, found), records, len(classes))
    results = results.select(np.lexsort((-results.scores, results.images)))
    starts = results.images.searchsorted(np.arange(len(records) + 1))
    opinions = {}
    for record, start, end in zip(records, starts[:-1], starts[1:], strict=True):
        own = results.select(slice(start, end))
        opinions[record] = Opinion(own.boxes, own.labels, own.scores, confidences[record])
    return opinions

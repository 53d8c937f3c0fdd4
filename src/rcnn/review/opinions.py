"""A second opinion on every image, from a detector that did not learn from that image's labels.

A detector has learned its own training labels, mistakes included. So the images are divided into folds, and the parts
above the trunk are trained again, briefly, for each fold.
"""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcnn.boxes import centres_and_sizes, clip, covered_fraction, from_centres, size_of
from rcnn.data.records import Dataset, Record
from rcnn.model.encoder import Encoder
from rcnn.model.refinement import RefineEdges
from rcnn.model.stages import MARGIN_LOG_ODDS, Encode, Regress, Score, Stage
from rcnn.model.warp import Warp
from rcnn.parts import Maps
from rcnn.pipeline.assessment import calibrated, fit_calibration, raw_detections
from rcnn.pipeline.encoding import backbone_for
from rcnn.pipeline.fitting import Fitted, fit_parts
from rcnn.pipeline.folds import Fold, data_of, join, without_validation
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.settings import Method
from rcnn.pipeline.start import EarlierRun, Start, with_fewer_steps
from rcnn.pipeline.views import Views
from rcnn.regions import Regions
from rcnn.review.signs import LabelOpinion
from rcnn.review.suspects import Opinion

log = logging.getLogger(__name__)

FOLDS = 3
_SHARE_OF_STEPS = 0.3
_REFINER_PASSES = 2
_MIDDLE = 0.6


def _learner(method: Method, run: EarlierRun, job: Job) -> tuple[Method, Encoder]:
    """Return the method and the encoder with which a fold starts. The encoder gives the maps that the run cached."""
    method, encoder = without_validation(method), deepcopy(run.detector.encoder)
    method = with_fewer_steps(method, ["proposer_training", "refiner_training"], _SHARE_OF_STEPS)
    if method.regions == "shared" and method.finetune.steps and not method.finetune.train_trunk:
        untrained = backbone_for(method)
        encoder.backbone.neck, encoder.backbone.head = untrained.neck, untrained.head
        return with_fewer_steps(method, ["finetune"], _SHARE_OF_STEPS), encoder.to(job.device)
    # A new network would have to encode every region again, so the folds share the run's and fit their own SVMs.
    encoder.backbone.head_is_pretrained = run.has_head
    svm = replace(method.svm, layer=method.svm.layer if method.classifier == "svm" else "fc7")
    method = replace(method, classifier="svm", svm=svm, finetune=replace(method.finetune, steps=0))
    return method, encoder.to(job.device)


def _looks(regions: Regions, maps: Maps, encoder: Encoder) -> Tensor:
    """Describe each region by the mean of the trunk's map over its middle, or by its pool5 if there is no such map."""
    if "trunk" not in maps:
        return regions.pool5
    centres, sizes = centres_and_sizes(regions.boxes)
    middles = Warp(padding=0)(from_centres(centres, _MIDDLE * sizes), size_of(maps["image"]))
    return encoder.sample(maps["trunk"].float(), middles).mean(dim=(2, 3))


def _ask(stages: Sequence[Stage], labelled: Regions, maps: Maps, encoder: Encoder) -> Regions:
    """Give the labelled boxes of one pass to the stages that classify boxes and to those that move them."""
    regions = labelled
    for part in nn.ModuleList(stages).modules():
        if isinstance(part, Encode | Score | Regress):
            regions = part(regions, maps, encoder)
    moved = regions.class_boxes[torch.arange(len(labelled)), labelled.labels]
    if isinstance(refiner := stages[-1], RefineEdges):
        moved, _ = refiner.refine(moved, maps, encoder, _REFINER_PASSES)
    confidences = (MARGIN_LOG_ODDS * regions.class_scores).sigmoid()
    return Regions(moved, confidences=confidences, looks=F.normalize(_looks(regions, maps, encoder), dim=1))


@torch.no_grad()
def _on_labels(fitted: Fitted, views: Views, record: Record) -> LabelOpinion:
    """Judge each labelled box in the first of the image's passes that shows the most of it."""
    passes, boxes, encoder = views.passes[record], torch.from_numpy(record.boxes), fitted.store.encoder
    homes = covered_fraction(boxes, torch.tensor([one.window for one in passes]).float()).round(decimals=2).argmax(1)
    labelled, answers = Regions(boxes, labels=torch.from_numpy(record.labels)), []
    for index, (one, view) in enumerate(passes.items()):
        x, y = one.window[:2]
        here = labelled[homes == index].shift(-x, -y)
        here = here.replace(boxes=clip(here.boxes, view.size)).to(encoder.device)
        answers.append(_ask(fitted.stages, here, fitted.store.maps(view), encoder).shift(x, y).to("cpu"))
    answer = Regions.cat(answers)[homes.argsort(stable=True).argsort()]
    return LabelOpinion(answer.confidences.numpy(), answer.boxes.numpy(), answer.looks.numpy())


def second_opinions(
    job: Job, method: Method, parts: OwnParts, run: EarlierRun, dataset: Dataset, folds: Sequence[Fold]
) -> dict[Record, Opinion]:
    """Return an opinion on each image that the folds hold."""
    views, found = run.views(method, dataset), []
    on_labels: dict[Record, LabelOpinion] = {}
    for number, fold in enumerate(folds, start=1):
        log.info("Fold %d of %d: learning without %d images, to judge them.", number, len(folds), len(fold.held))
        own_method, encoder = _learner(method, run, job)
        fitted = fit_parts(job, own_method, data_of(fold, views), encoder, parts, Start())
        found += raw_detections(fitted, views, [fitted.stages], fold.held, f"fold {number}")
        on_labels |= {record: _on_labels(fitted, views, record) for record in fold.held}

    records = list(on_labels)
    raw = join(records, folds, found)
    results = calibrated(raw, fit_calibration(raw, records, len(dataset.classes), method.thresholds)[0])
    results = results.select(np.lexsort((-results.scores, results.images)))
    starts = results.images.searchsorted(np.arange(len(records) + 1))
    opinions = {}
    for record, start, end in zip(records, starts[:-1], starts[1:], strict=True):
        own = results.select(slice(start, end))
        opinions[record] = Opinion(own.boxes, own.labels, own.scores, on_labels[record])
    return opinions

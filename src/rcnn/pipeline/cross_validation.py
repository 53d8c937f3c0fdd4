"""A run with `data.folds=K`: every image is scored by a detector that did not see it, and the last one sees all."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from pytorch_lightning.loggers.logger import DummyLogger

from rcnn import ranks
from rcnn.cache.sources import Proposals
from rcnn.data.records import Dataset
from rcnn.pipeline.assessment import Outcome, calibrated, finished_detector, fit_calibration, raw_detections
from rcnn.pipeline.encoding import build_encoder
from rcnn.pipeline.fitting import Fitted, fit_parts
from rcnn.pipeline.folds import Fold, data_of, join, without_validation
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.proposing import of_whole_images, report_recall
from rcnn.pipeline.result import Run
from rcnn.pipeline.settings import Method
from rcnn.pipeline.start import Start
from rcnn.pipeline.views import make_views

log = logging.getLogger(__name__)


def cross_validate(job: Job, method: Method, dataset: Dataset, parts: OwnParts, folds: Sequence[Fold]) -> Run:
    """Run the whole method once for each fold, and once more on all the images. Every rank calls this."""
    views, records, classes = make_views(method, dataset), dataset.splits["train"], dataset.classes

    def learn(job: Job, method: Method, fold: Fold) -> Fitted:
        data, encoder = data_of(fold, views), build_encoder(method, dataset, views.tiling, job)
        return fit_parts(job, method, data, encoder, parts, Start())

    method, found = without_validation(method), []
    proposals: Proposals = {}
    for number, fold in enumerate(folds, start=1):
        log.info("Fold %d of %d: learning without %d images, to score them.", number, len(folds), len(fold.held))
        fitted = learn(replace(job, logger=DummyLogger()), method, fold)
        by_image = of_whole_images(views, fitted.proposals)
        proposals |= {record: by_image[record] for record in fold.held}
        with job.timed("evaluation"):
            found.append(raw_detections(fitted, views, [fitted.stages, fitted.plain], fold.held, f"fold {number}"))

    # The folds' detections give the scores, and also the probabilities and thresholds of the final detector.
    raw = [join(records, folds, variant) for variant in zip(*found, strict=True)]
    calibrate, thresholds = ranks.on_first(lambda: fit_calibration(raw[0], records, len(classes), method.thresholds))
    outcome, unrefined = (
        Outcome.of(calibrated(results, calibrate), records, classes, method.evaluation.metric) for results in raw
    )
    recalls = report_recall(job, replace(dataset, splits={"val": records, "test": records}), proposals)

    log.info("The final detector: learning from all %d images.", len(records))
    everything = Fold(rest=records, held=folds[0].held)  # the regressors measure the features' scale on held images
    fitted = learn(job, method, everything)
    learned, stages = replace(dataset, splits={"train": records, "val": [], "test": []}), [*fitted.stages, calibrate]
    detector = finished_detector(fitted.store.encoder, fitted.proposer, stages, thresholds, learned, views.tiling)
    refined, plain = [dict.fromkeys(("val", "test"), own) for own in (outcome, unrefined)]
    training = views.dataset.splits["train"]
    return Run(
        detector, job.folder, dataset, proposals, refined, plain, recalls, fitted.mining, job.seconds, {}, training
    )

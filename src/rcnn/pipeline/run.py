"""One run, from labelled images to a detector and its scores."""

from rcnn.cache.sources import Sources
from rcnn.data.records import Dataset
from rcnn.model.stages import Encode, Stage, TwoPasses
from rcnn.model.suppression import Suppress
from rcnn.pipeline.assessment import assess
from rcnn.pipeline.encoding import build_encoder
from rcnn.pipeline.finetuning import finetune, region_classifier
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.linear import CLASSIFIERS, cache_features, fit_box_regressors
from rcnn.pipeline.networks import AfterTraining
from rcnn.pipeline.proposing import propose, report_recall
from rcnn.pipeline.result import Run
from rcnn.pipeline.settings import Method


def train_detector(job: Job, method: Method, dataset: Dataset, parts: OwnParts) -> Run:
    """Run the method. Every rank calls this, and each step takes from the cache whatever it finds there."""
    encoder = build_encoder(method, dataset, job.cache).to(job.device)
    module = region_classifier(method, dataset, encoder, parts.loss.value)
    classifier = CLASSIFIERS[method.classifier](method, module)
    sources = Sources(job.cache, encoder)

    # Find the regions that may hold objects.
    proposer, proposals = propose(job, method, dataset, sources, parts.proposer)
    recalls = report_recall(job, dataset, proposals)

    # Fine-tune the network on them. Callbacks then encode every region, and fit the linear models to the features.
    store = AfterTraining(lambda: cache_features(job, method, dataset, encoder, proposals, classifier))
    scoring = AfterTraining(lambda: classifier.fit(job, store.result, dataset))
    regression = AfterTraining(lambda: fit_box_regressors(job, store.result, dataset, method.bbox))
    finetune(job, method, module, dataset, sources, proposals, parts, callbacks=[store, scoring, regression])
    score, mining = scoring.result

    # Put the stages in order.
    encode, suppress = Encode(classifier.layer), Suppress(method.postprocess)
    stages: list[Stage] = [encode, score, *regression.result]
    if method.bbox.enabled and method.postprocess.second_pass:
        stages = [TwoPasses(method.postprocess.second_pass).of(stages)]

    # Calibrate the detector on the validation images, and score it with and without regression.
    with job.timed("evaluation"):
        detector, outcomes, unrefined = assess(
            store.result, proposer, [*stages, suppress], [encode, score, suppress], dataset, method.evaluation.metric
        )
    return Run(detector, job.folder, dataset, proposals, outcomes, unrefined, recalls, mining, job.seconds)

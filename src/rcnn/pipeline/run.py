"""One run, from labelled images to a detector and its scores."""

from rcnn.cache.sources import Sources
from rcnn.data.records import Dataset
from rcnn.model.stages import Encode, Fuse, Stage, TwoPasses
from rcnn.model.suppression import Suppress
from rcnn.pipeline.assessment import assess
from rcnn.pipeline.encoding import build_encoder
from rcnn.pipeline.finetuning import finetune, region_classifier
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.linear import CLASSIFIERS, cache_features, fit_box_regressors
from rcnn.pipeline.mask_assessment import add_mask_head
from rcnn.pipeline.masking import train_mask_head
from rcnn.pipeline.networks import AfterTraining
from rcnn.pipeline.proposing import of_whole_images, propose, report_recall
from rcnn.pipeline.refining import train_refiner
from rcnn.pipeline.result import Run
from rcnn.pipeline.settings import Method
from rcnn.pipeline.views import make_views
from rcnn.proposals.learned import LearnedProposer


def train_detector(job: Job, method: Method, dataset: Dataset, parts: OwnParts) -> Run:
    """Run the method. Every rank calls this, and each step takes from the cache whatever it finds there."""
    # Choose the scale. From here on, the networks learn from `data`: the images, or tiles and augmented views of them.
    views = make_views(method, dataset)
    data, encoder = views.dataset, build_encoder(method, dataset, views.tiling, job)
    module = region_classifier(method, data, encoder, parts.loss.value)
    classifier = CLASSIFIERS[method.classifier](method, module)
    sources = Sources(job.cache, encoder)

    # Find the regions that may hold objects.
    proposer, proposals = propose(job, method, data, sources, parts.proposer)
    by_image = of_whole_images(views, proposals)
    recalls = report_recall(job, dataset, by_image)

    # Fine-tune the network on them. Callbacks then encode every region, and fit the linear models to the features.
    store = AfterTraining(lambda: cache_features(job, method, data, encoder, proposals, classifier))
    scoring = AfterTraining(lambda: classifier.fit(job, store.result, data))
    regression = AfterTraining(lambda: fit_box_regressors(job, store.result, data, method.bbox))
    finetune(job, method, module, data, sources, proposals, parts, callbacks=[store, scoring, regression])
    score, mining = scoring.result
    refinement = train_refiner(job, method, data, store.result.sources)

    # Put the stages in order.
    classify: list[Stage] = [Encode(classifier.layer), score]
    if isinstance(proposer, LearnedProposer):
        classify.append(Fuse(proposer.rules.score_share))
    locate, suppress = [*classify, *regression.result], Suppress(method.postprocess)
    if method.bbox.enabled and method.postprocess.second_pass:
        locate = [TwoPasses(method.postprocess.second_pass).of(locate)]

    # Calibrate the detector on the validation images, and score it with and without the stages that move boxes.
    with job.timed("evaluation"):
        stages, plain = [*locate, suppress, *refinement], [*classify, suppress]
        detector, outcomes, unrefined = assess(
            store.result, views, proposer, stages, plain, dataset, method.evaluation.metric
        )

    # Masks are drawn in the final boxes, and change nothing that comes before them.
    mask_scores = {}
    if method.masks == "head":
        head = train_mask_head(job, method, dataset, views.tiling, store.result.sources)
        with job.timed("mask_evaluation"):
            mask_scores = add_mask_head(detector, head, store.result, views, dataset)
    return Run(detector, job.folder, dataset, by_image, outcomes, unrefined, recalls, mining, job.seconds, mask_scores)

"""The steps that learn: the proposer, the fine-tuned network, the linear models and the refiner."""

from typing import NamedTuple

from rcnn.cache.features import FeatureStore
from rcnn.cache.sources import Proposals, Sources
from rcnn.data.records import Dataset
from rcnn.model.encoder import Encoder
from rcnn.model.stages import Encode, Fuse, Stage, TwoPasses
from rcnn.model.suppression import Suppress
from rcnn.pipeline.finetuning import finetune, region_classifier
from rcnn.pipeline.job import Job, OwnParts
from rcnn.pipeline.linear import CLASSIFIERS, cache_features, fit_box_regressors
from rcnn.pipeline.networks import AfterTraining
from rcnn.pipeline.proposing import propose
from rcnn.pipeline.refining import train_refiner
from rcnn.pipeline.settings import Method
from rcnn.pipeline.start import Start
from rcnn.proposals.base import Proposer
from rcnn.proposals.learned import LearnedProposer
from rcnn.solvers.svm import MiningRound


class Fitted(NamedTuple):
    """These are the parts of a detector, up to calibration. The `plain` stages leave the boxes as proposed."""

    store: FeatureStore
    proposer: Proposer
    proposals: Proposals
    stages: list[Stage]
    plain: list[Stage]
    mining: list[MiningRound]


def fit_parts(job: Job, method: Method, data: Dataset, encoder: Encoder, parts: OwnParts, start: Start) -> Fitted:
    """Learn from the training split of `data`. This trains the `encoder` in place."""
    module = region_classifier(method, data, encoder, parts.loss.value)
    start.give_weights(module, data.classes)
    classifier = CLASSIFIERS[method.classifier](method, module)
    sources = Sources(job.cache, encoder)

    # Find the regions that may hold objects.
    proposer, proposals = propose(job, method, data, sources, parts.proposer, start)

    # Fine-tune the network on them. Callbacks then encode every region, and fit the linear models to the features.
    store = AfterTraining(lambda: cache_features(job, method, data, encoder, proposals, classifier))
    scoring = AfterTraining(lambda: classifier.fit(job, store.result, data))
    regression = AfterTraining(lambda: fit_box_regressors(job, store.result, data, method.bbox))
    finetune(job, method, module, data, sources, proposals, parts, callbacks=[store, scoring, regression])
    score, mining = scoring.result

    # Learn to move the sides of the best boxes onto their objects' edges.
    refine = train_refiner(job, method, data, store.result.sources, start)

    # Put the stages in order.
    classify: list[Stage] = [Encode(classifier.layer), score]
    if isinstance(proposer, LearnedProposer):
        classify.append(Fuse(proposer.rules.score_share))
    locate, suppress = [*classify, *regression.result], Suppress(method.postprocess)
    if method.bbox.enabled and method.postprocess.second_pass:
        locate = [TwoPasses(method.postprocess.second_pass).of(locate)]
    return Fitted(store.result, proposer, proposals, [*locate, suppress, *refine], [*classify, suppress], mining)

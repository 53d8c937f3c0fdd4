"""The stages around fine-tuning, as plain functions. Every rank calls each of them."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rcnn.data.records import Record
from rcnn.model.quantise import Packed
from rcnn.training import ranks
from rcnn.training.cache import Key, digest
from rcnn.training.disk import SAMPLE_IMAGES, cache_bytes, require_space
from rcnn.training.experiment import Experiment
from rcnn.training.labels import svm_negatives, targets
from rcnn.training.ridge import Pairs, fit_regressors
from rcnn.training.store import fill, is_proposed, proposals_of, propose
from rcnn.training.svm import MiningRound, fit_svms

log = logging.getLogger(__name__)


def _feature_plan(experiment: Experiment) -> dict[str, bool]:
    """The splits whose features are read, and whether each is read as training images."""
    is_read = not experiment.softmax or (experiment.bbox.enabled and not experiment.store.shared)
    return {**({"train": True} if is_read else {}), "val": False, "test": False}


def _tuning_sources(experiment: Experiment) -> list[Record]:
    splits = experiment.dataset.splits
    return [] if experiment.trains_shared_map else splits["train"] + splits["val"]


def check_disk(experiment: Experiment, will_tune: bool) -> None:
    cache, store, records = experiment.cache, experiment.store, experiment.records
    sample = experiment.dataset.splits["train"][:SAMPLE_IMAGES]
    for record in records:
        if record in sample or is_proposed(cache, experiment.proposer, record):
            experiment.proposals[record] = proposals_of(cache, experiment.proposer, record)

    missing = {True: 0, False: 0}
    for split, training in _feature_plan(experiment).items():
        for record in experiment.dataset.splits[split]:
            known = not will_tune and record in experiment.proposals
            missing[training] += not (known and store.features_job(record, training)[0] in cache)
    sourced = records if store.shared else _tuning_sources(experiment) * will_tune
    maps_will_change = will_tune and experiment.trains_shared_map
    sources = sum(maps_will_change or store.source_job(record)[0] not in cache for record in sourced)

    weights = sum(value.nbytes for value in experiment.encoder.state_dict().values())
    trained = will_tune * sum(value.nbytes for value in experiment.encoder.parameters() if value.requires_grad)
    boxes = len(experiment.proposals[sample[0]]) * 16 * (len(records) - len(experiment.proposals))
    results = len(experiment.dataset.splits["test"]) * experiment.postprocess.max_detections * 160
    needs = {
        cache.root: cache_bytes(store, sample, sources, missing[True], missing[False]) + boxes + trained,
        # The detector, and two checkpoints with the optimiser's state while one replaces the other.
        experiment.run_dir: weights + 6 * trained + results,
    }
    log.info("Disk: %s.", require_space(needs))


def find_proposals(experiment: Experiment) -> None:
    experiment.proposals.update(propose(experiment.cache, experiment.proposer, experiment.records, experiment.workers))


def cache_sources(experiment: Experiment, local_rank: int) -> None:
    """Decoded images or frozen maps, which every rank's batches draw from."""
    jobs = [experiment.store.source_job(record) for record in _tuning_sources(experiment)]
    title = "Caching maps" if experiment.store.shared else "Decoding images"
    fill(experiment.cache, ranks.share(jobs), title, experiment.threads)
    # Where each node has a cache of its own, its ranks now fill in what the other nodes made.
    ranks_per_node = max(ranks.gather(local_rank)) + 1
    fill(experiment.cache, jobs[local_rank::ranks_per_node], title, experiment.threads)
    ranks.gather(None)


def cache_features(experiment: Experiment) -> None:
    splits, store = experiment.dataset.splits, experiment.store
    plan = _feature_plan(experiment).items()
    jobs = [store.features_job(record, training) for split, training in plan for record in ranks.share(splits[split])]
    computed = sum(ranks.gather(fill(experiment.cache, jobs, "Encoding regions", experiment.threads)))
    log.info("Features: %d images encoded, %d cached.", computed, sum(ranks.gather(len(jobs))) - computed)


def _cached_fit(experiment: Experiment, settings: object, fit: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    features = [experiment.store.features_job(record, True)[0] for record in experiment.dataset.splits["train"]]
    key = Key("fits", digest(features, experiment.labels_digest, settings))
    if stored := ranks.from_first(experiment.cache.read(key) if ranks.is_first() else None):
        return [stored[str(position)] for position in range(len(stored))]
    fitted = fit()
    if ranks.is_first():
        experiment.cache.write(key, {str(position): value for position, value in enumerate(fitted)})
    return fitted


class CachedTrainingImages:
    """The training split as `fit_svms` reads it."""

    def __init__(self, experiment: Experiment) -> None:
        self.store, self.records = experiment.store, experiment.dataset.splits["train"]
        self.class_count, self.negative_iou = len(experiment.dataset.classes), experiment.svm.negative_iou

    def __len__(self) -> int:
        return len(self.records)

    def features(self, image: int) -> Packed:
        return self.store.packed_scoring(self.records[image])

    def labels(self, image: int) -> Tensor:
        return targets(self.records[image])[1]

    def negatives(self, image: int) -> Tensor:
        record = self.records[image]
        return svm_negatives(record, self.store.regions(record, True), self.class_count, self.negative_iou)


def fit_scorers(experiment: Experiment) -> None:
    def fit() -> Sequence[Tensor]:
        rounds: list[MiningRound] = []
        images = CachedTrainingImages(experiment)
        return *fit_svms(images, images.class_count, experiment.svm, rounds.append), torch.tensor(rounds)

    linear = experiment.detector.linear
    linear.score_weight[:], linear.score_bias[:], rounds = _cached_fit(experiment, experiment.svm, fit)
    experiment.history.mining = [MiningRound(int(a), int(b), int(c), d) for a, b, c, d in rounds.tolist()]


def fit_box_regressors(experiment: Experiment) -> None:
    store, records, linear = experiment.store, experiment.dataset.splits["train"], experiment.detector.linear

    def fit() -> Sequence[Tensor]:
        pairs = Pairs.of(records, lambda record: store.regions(record, True), experiment.bbox.min_iou)
        class_count, _, width = linear.box_weight.shape
        return fit_regressors(
            pairs,
            lambda image, rows: store.pool5(records[image], rows),
            width,
            class_count,
            experiment.bbox,
        )

    linear.box_weight[:], linear.box_bias[:] = _cached_fit(experiment, experiment.bbox, fit)

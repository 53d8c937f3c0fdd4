"""The steps that fit linear models on the features: the classifier and the box regressors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rcnn import ranks
from rcnn.cache.entries import Key
from rcnn.cache.features import FeatureStore
from rcnn.cache.sources import Proposals, Sources
from rcnn.data.labels import svm_negatives, targets
from rcnn.data.records import Dataset, Record
from rcnn.errors import RcnnError
from rcnn.finetune.module import RegionClassifier
from rcnn.model.encoder import Encoder
from rcnn.model.packing import Packed
from rcnn.model.stages import Regress, Score, SoftmaxScore
from rcnn.pipeline.encoding import STORES
from rcnn.pipeline.job import Job
from rcnn.pipeline.networks import labels_digest
from rcnn.pipeline.settings import Method
from rcnn.solvers.ridge import Pairs, RegressionSettings, fit_regressors
from rcnn.solvers.svm import MiningRound, SvmSettings, fit_svms
from rcnn.tensors import Tensors

_NORM_IMAGES = 200


@dataclass
class CachedTrainingImages:
    """This is the training split as `fit_svms` reads it."""

    store: FeatureStore
    records: Sequence[Record]
    class_count: int
    negative_iou: float

    def __len__(self) -> int:
        return len(self.records)

    def features(self, image: int) -> Packed:
        return self.store.features(self.records[image])

    def labels(self, image: int) -> Tensor:
        return targets(self.records[image])[1]

    def negatives(self, image: int) -> Tensor:
        record = self.records[image]
        return svm_negatives(record, self.store.regions(record), self.class_count, self.negative_iou)


class Svms:
    """This classifier is the paper's: one SVM for each class, fitted to the features of every training image."""

    def __init__(self, method: Method, module: RegionClassifier) -> None:
        self.settings: SvmSettings = method.svm
        has_head = module.encoder.backbone.head_is_pretrained or method.finetune.steps != 0
        if self.settings.layer in ("fc6", "fc7") and not has_head:
            raise RcnnError(
                f"{method.backbone.name} has no trained {self.settings.layer}; "
                "choose svm.layer=pool5, finetune.steps above 0, or backbone=alexnet or vgg16"
            )
        self.layer = self.settings.layer.replace("auto", "fc7" if has_head else "pool5")

    def images_to_read(self, dataset: Dataset) -> list[Record]:
        return dataset.splits["train"]

    def fit(self, job: Job, store: FeatureStore, dataset: Dataset) -> tuple[Score, list[MiningRound]]:
        def compute() -> Tensors:
            rounds: list[MiningRound] = []
            images = CachedTrainingImages(
                store, dataset.splits["train"], len(dataset.classes), self.settings.negative_iou
            )
            weight, bias = fit_svms(images, len(dataset.classes), self.settings, rounds.append)
            return {"weight": weight, "bias": bias, "rounds": torch.tensor(rounds)}

        with job.timed("svm"):
            fitted = _cached_fit(store, dataset, self.settings, compute)
        rounds = [MiningRound(int(a), int(b), int(c), objective) for a, b, c, objective in fitted["rounds"].tolist()]
        for number, progress in enumerate(rounds, start=1):
            job.log({f"mining/{name}": value for name, value in {"round": number, **progress._asdict()}.items()})
        return _scorer(Score, fitted["weight"], fitted["bias"], dataset), rounds


class Softmax:
    """This classifier is the last layer that fine-tuning has trained, so it reads no features and mines nothing."""

    layer = "fc7"

    def __init__(self, method: Method, module: RegionClassifier) -> None:
        self.last_layer = module.classifier

    def images_to_read(self, dataset: Dataset) -> list[Record]:
        return []

    def fit(self, job: Job, store: FeatureStore, dataset: Dataset) -> tuple[Score, list[MiningRound]]:
        return _scorer(SoftmaxScore, self.last_layer.weight, self.last_layer.bias, dataset), []


CLASSIFIERS: dict[str, type[Svms | Softmax]] = {"svm": Svms, "softmax": Softmax}


def _scorer(kind: type[Score], weight: Tensor, bias: Tensor, dataset: Dataset) -> Score:
    stage = kind(len(dataset.classes), weight.shape[1])
    stage.load_state_dict({"weight": weight, "bias": bias, "learned": torch.tensor(dataset.object_counts("train") > 0)})
    return stage


def cache_features(
    job: Job, method: Method, dataset: Dataset, encoder: Encoder, proposals: Proposals, classifier: Svms | Softmax
) -> FeatureStore:
    """Encode every region that a later step reads. Each rank encodes the images that it will read itself."""
    store = STORES[type(encoder)](Sources(job.cache, encoder), proposals, classifier.layer, method.bbox.min_iou)
    scored, splits = ranks.share(classifier.images_to_read(dataset)), dataset.splits
    regressed = ranks.share(splits["train"]) if method.bbox.enabled else []
    with job.timed("features"):
        tasks = store.tasks(scored, regressed, [*ranks.share(splits["val"]), *ranks.share(splits["test"])])
        job.cache.fill(tasks, "Encoding regions", store.sources.threads)
    return store


def fit_box_regressors(job: Job, store: FeatureStore, dataset: Dataset, settings: RegressionSettings) -> list[Regress]:
    """Return the stage that regresses boxes, or no stage if regression is switched off."""
    if not settings.enabled:
        return []
    records, stage = dataset.splits["train"], Regress(len(dataset.classes), store.encoder.backbone.width("pool5"))

    def pool5(image: int, rows: Tensor) -> Tensor:
        return store.pool5(records[image], rows)

    def proposals_norm() -> float:
        """Only held-out images keep the pool5 of all their proposals."""
        sample = ranks.share(dataset.splits["val"][:_NORM_IMAGES])
        norms = [store.held_out(record, store.maps(record)).pool5.norm(dim=1).cpu().numpy() for record in sample]
        return float(np.concatenate(ranks.reunite(norms)).mean())

    def compute() -> Tensors:
        pairs = Pairs.of(records, store.regions, settings.min_iou)
        weight, bias = fit_regressors(pairs, pool5, stage.width, stage.class_count, settings, proposals_norm)
        return {"weight": weight, "bias": bias}

    with job.timed("regression"):
        stage.load_state_dict(_cached_fit(store, dataset, settings, compute))
    return [stage]


def _cached_fit(store: FeatureStore, dataset: Dataset, settings: object, compute: Callable[[], Tensors]) -> Tensors:
    """Every rank takes part in a fit, so the first decides for all whether it is cached."""
    proposals = (store.proposals[record] for record in dataset.splits["train"])
    key = Key.of("fits", store.digest, labels_digest(dataset), settings, *proposals)
    if stored := ranks.from_first(store.cache.read(key) if ranks.is_first() else None):
        return stored
    fitted = compute()
    if ranks.is_first():
        store.cache.write(key, fitted)
    return fitted

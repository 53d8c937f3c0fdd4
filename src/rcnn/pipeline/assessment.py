"""The last step: calibrate on the validation split, and score both held-out splits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple, cast

import numpy as np
import torch

from rcnn import ranks
from rcnn.cache.features import CachedEncoder, FeatureStore
from rcnn.cache.sources import pixels_of
from rcnn.data.records import Dataset, Record
from rcnn.data.views import tile_of
from rcnn.evaluation.scores import Scores, score
from rcnn.evaluation.voc import Objects, Results, judge
from rcnn.model.detector import Detector
from rcnn.model.encoder import Encoder
from rcnn.model.stages import Calibrate, Stage
from rcnn.model.tiling import Pass, Tiling
from rcnn.pipeline.fitting import Fitted
from rcnn.pipeline.settings import Method
from rcnn.pipeline.views import Views
from rcnn.progress import track
from rcnn.proposals.base import Proposer
from rcnn.regions import Regions
from rcnn.solvers.calibration import Thresholds, choose_thresholds, fit_sigmoids


class Outcome(NamedTuple):
    """An outcome is a detector's detections on a split, and their scores."""

    results: Results
    scores: Scores

    @staticmethod
    def of(results: Results, records: Sequence[Record], classes: Sequence[str], metric: str) -> "Outcome":
        """Score the first rank's detections. The other ranks get the figures, but no detections and no curves."""
        if not ranks.is_first():
            return Outcome(results, ranks.from_first(cast(Scores, None)))
        scores = score(results, records, classes, metric)
        ranks.from_first(replace(scores, curves={}))
        return Outcome(results, scores)


class Assessment(NamedTuple):
    """The outcomes are by split. The `unrefined` ones are those of the same detector with boxes left as proposed."""

    detector: Detector
    outcomes: dict[str, Outcome]
    unrefined: dict[str, Outcome]


def finished_detector(
    encoder: Encoder,
    proposer: Proposer,
    stages: Sequence[Stage],
    thresholds: torch.Tensor | float,
    dataset: Dataset,
    tiling: Tiling,
) -> Detector:
    """Put trained parts together as a detector, which remembers the classes and the images of each split."""
    images = {role: [record.digest for record in records] for role, records in dataset.splits.items()}
    detector = Detector(encoder, proposer, stages, dataset.classes, dataset.category_ids, images, tiling)
    detector.min_scores[:] = thresholds
    return detector.to(encoder.device).requires_grad_(False)


def assess(fitted: Fitted, views: Views, dataset: Dataset, method: Method) -> Assessment:
    """Finish the detector that has these parts, and score it."""
    store, classes, splits, metric = fitted.store, dataset.classes, dataset.splits, method.evaluation.metric
    raw = raw_detections(fitted, views, [fitted.stages, fitted.plain], splits["val"], "val")
    calibrate, thresholds = ranks.on_first(
        partial(fit_calibration, raw[0], splits["val"], len(classes), method.thresholds)
    )
    found = {"val": [calibrated(results, calibrate) for results in raw]}
    final = [
        finished_detector(store.encoder, fitted.proposer, [*stages, calibrate], thresholds, dataset, views.tiling)
        for stages in (fitted.stages, fitted.plain)
    ]
    found["test"] = _detect(store, views, final, splits["test"], "test")

    def outcomes(variant: int) -> dict[str, Outcome]:
        results = {role: variants[variant] for role, variants in found.items()}
        return {role: Outcome.of(own, splits[role], classes, metric) for role, own in results.items()}

    return Assessment(final[0], outcomes(0), outcomes(1))


def raw_detections(
    fitted: Fitted, views: Views, variants: Sequence[list[Stage]], records: list[Record], role: str
) -> list[Results]:
    """Detect in held-out images with each list of stages, before there is any calibration."""
    # Telling a mosaic from a photo takes probabilities, which do not exist yet.
    views, encoder = views._replace(tiling=replace(views.tiling, large_side=None)), fitted.store.encoder
    detectors = [
        Detector(encoder, fitted.proposer, own, views.dataset.classes, tiling=views.tiling) for own in variants
    ]
    return _detect(fitted.store, views, [detector.to(encoder.device) for detector in detectors], records, role)


@torch.no_grad()
def _detect(
    store: FeatureStore, views: Views, detectors: Sequence[Detector], records: list[Record], role: str
) -> list[Results]:
    """Return each detector's detections on the first rank. The other ranks find their shares, and keep none."""
    found = []
    for record in track(ranks.share(records), f"Detecting in {role}", show=ranks.is_first()):
        cached = lru_cache(1)(partial(CachedEncoder, store))  # so that the detectors share an image's features
        row = []
        for detector in detectors:
            regions = views.tiling.detect(record.size, partial(run_cached_pass, detector, record, views, cached)).to(
                "cpu"
            )
            row.append((regions.labels.numpy(), regions.scores.numpy(), regions.boxes.numpy()))
        found.append(row)
    return [results_on_first([row[column] for row in found]) for column in range(len(detectors))]


def results_on_first(mine: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Results:
    """Join the labels, scores and boxes of every rank's images on the first rank. The others' results are empty."""
    no_detections = np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros((0, 4), np.float32)
    return Results.of(ranks.reunite_on_first(mine) or [no_detections])


def run_cached_pass(
    detector: Detector,
    record: Record,
    views: Views,
    cached: Callable[[Record], CachedEncoder],
    one: Pass,
    min_score: float = 0,
) -> Regions:
    """Run the detector's own `forward`, and take from the cache what its encoder and a search would compute."""
    if one not in views.passes[record]:  # the image may be a mosaic
        tile = pixels_of(tile_of(record, one.window, one.working_side))
        return detector.forward(tile.to(detector.device), None, one.working_side, min_score)
    encoder = cached(views.passes[record][one])
    stages = cast(list[Stage], detector.stages)
    twin = Detector(cast(Encoder, encoder), detector.proposer, stages, detector.classes, tiling=detector.tiling)
    proposals = None if detector.proposer.reads_maps else Regions(encoder.proposals)
    return twin.forward(encoder.maps["image"], proposals, min_score=min_score)


def fit_calibration(
    results: Results, records: Sequence[Record], class_count: int, wanted: Thresholds
) -> tuple[Calibrate, torch.Tensor]:
    """Return the stage that turns raw scores into probabilities, and each class's display threshold."""
    objects, stage = Objects.of(records), Calibrate(class_count)
    counts = np.bincount(objects.labels[~objects.ignored], minlength=class_count)
    judged = judge(results, objects, class_count)
    stage.slopes[:], stage.offsets[:] = map(torch.from_numpy, fit_sigmoids(judged, counts))
    thresholds = choose_thresholds(judged, calibrated(judged.results, stage).scores, counts, wanted)
    return stage, torch.from_numpy(thresholds).float()  # not every device has float64


def calibrated(results: Results, stage: Calibrate) -> Results:
    probabilities = stage.probabilities(torch.from_numpy(results.scores), torch.from_numpy(results.labels))
    return results._replace(scores=probabilities.numpy())

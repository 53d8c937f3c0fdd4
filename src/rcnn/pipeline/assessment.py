"""The last step: calibrate on the validation split, and score both held-out splits."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from rcnn import ranks
from rcnn.cache.features import CachedEncoder, FeatureStore
from rcnn.data.records import Dataset, Record
from rcnn.evaluation.scores import Scores, score
from rcnn.evaluation.voc import Objects, Results, judge
from rcnn.model.detector import Detector
from rcnn.model.encoder import Encoder
from rcnn.model.stages import Calibrate, Stage
from rcnn.progress import track
from rcnn.proposals.base import Proposer
from rcnn.regions import Regions
from rcnn.solvers.calibration import choose_thresholds, fit_sigmoids


class Outcome(NamedTuple):
    """An outcome is a detector's detections on a split, and their scores."""

    results: Results
    scores: Scores


class Assessment(NamedTuple):
    """The outcomes are by split. The `unrefined` ones are those of the same detector with boxes left as proposed."""

    detector: Detector
    outcomes: dict[str, Outcome]
    unrefined: dict[str, Outcome]


def assess(
    store: FeatureStore, proposer: Proposer, stages: list[Stage], unrefined: list[Stage], dataset: Dataset, metric: str
) -> Assessment:
    """Finish the detector that has these stages, and score it."""
    encoder, classes, splits = store.encoder, dataset.classes, dataset.splits
    images = {role: [record.digest for record in records] for role, records in splits.items()}

    def detectors(*last: Stage) -> list[Detector]:
        return [
            Detector(encoder, proposer, [*own, *last], classes, dataset.category_ids, images).to(encoder.device)
            for own in (stages, unrefined)
        ]

    raw = _detect(store, detectors(), splits["val"], "val")
    calibrate, thresholds = _calibration(raw[0], dataset)
    found = {"val": [_calibrated(results, calibrate) for results in raw]}
    final = detectors(calibrate)
    final[0].min_scores[:] = thresholds
    found["test"] = _detect(store, final, splits["test"], "test")

    def outcomes(variant: int) -> dict[str, Outcome]:
        results = {role: variants[variant] for role, variants in found.items()}
        return {role: Outcome(own, score(own, splits[role], classes, metric)) for role, own in results.items()}

    return Assessment(final[0].requires_grad_(False), outcomes(0), outcomes(1))


def _detect(store: FeatureStore, detectors: Sequence[Detector], records: list[Record], role: str) -> list[Results]:
    """Run each detector on a split. Its proposals and their features come from the cache."""
    found = []
    for record in track(ranks.share(records), f"Detecting in {role}", show=ranks.is_first()):
        cached, row = CachedEncoder(store, record), []
        for detector in detectors:
            twin = Detector(
                cast(Encoder, cached), detector.proposer, cast(list[Stage], detector.stages), detector.classes
            )
            with torch.no_grad():
                regions = twin.forward(cached.maps["image"], Regions(cached.proposals)).to("cpu")
            row.append((regions.labels.numpy(), regions.scores.numpy(), regions.boxes.numpy()))
        found.append(row)
    return list(map(Results.of, zip(*ranks.reunite(found), strict=True)))


def _calibration(results: Results, dataset: Dataset) -> tuple[Calibrate, torch.Tensor]:
    counts, stage = dataset.object_counts("val"), Calibrate(len(dataset.classes))
    judged = judge(results, Objects.of(dataset.splits["val"]), len(dataset.classes))
    stage.slopes[:], stage.offsets[:] = map(torch.from_numpy, fit_sigmoids(judged, counts))
    return stage, torch.from_numpy(choose_thresholds(judged, _calibrated(judged.results, stage).scores, counts))


def _calibrated(results: Results, stage: Calibrate) -> Results:
    probabilities = stage.probabilities(torch.from_numpy(results.scores), torch.from_numpy(results.labels))
    return results._replace(scores=probabilities.numpy())

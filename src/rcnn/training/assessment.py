"""The last stage: calibrate on the validation split, score the test split, and write the run's results."""

from functools import partial

import torch

from rcnn.detector import FILE_NAME
from rcnn.evaluation.result_files import write_coco, write_comp4
from rcnn.evaluation.scores import score
from rcnn.evaluation.voc import Objects, Results, judge
from rcnn.files import write_json
from rcnn.model.postprocess import as_arrays
from rcnn.progress import track
from rcnn.training import ranks
from rcnn.training.calibration import choose_thresholds, fit_sigmoids
from rcnn.training.experiment import Experiment, Outcome

RUN_FORMAT = 1


def _detect(experiment: Experiment, split: str) -> tuple[Results, Results]:
    """Uncalibrated detections, with regression and without."""
    detector, store, found = experiment.detector, experiment.store, []
    for record in track(ranks.share(experiment.dataset.splits[split]), f"Detecting in {split}", show=ranks.is_first()):
        detect = partial(detector.detect, experiment.proposals[record], store.held_out_features(record), record.size)
        plain = as_arrays(detect())
        found.append((as_arrays(detect(partial(store.encode, record))) if experiment.bbox.enabled else plain, plain))
    refined, unrefined = zip(*ranks.reunite(found), strict=True)
    return Results.of(refined), Results.of(unrefined)


def _calibrated(experiment: Experiment, results: Results) -> Results:
    scores, labels = torch.from_numpy(results.scores), torch.from_numpy(results.labels)
    return results._replace(scores=experiment.detector.linear.probabilities(scores, labels).numpy())


def _calibrate(experiment: Experiment, results: Results) -> None:
    dataset, linear = experiment.dataset, experiment.detector.linear
    counts = dataset.object_counts("val")
    judged = judge(results, Objects.of(dataset.splits["val"]), len(dataset.classes))
    linear.slopes[:], linear.offsets[:] = map(torch.from_numpy, fit_sigmoids(judged, counts))
    probabilities = _calibrated(experiment, judged.results).scores
    linear.thresholds[:] = torch.from_numpy(choose_thresholds(judged, probabilities, counts))


def assess(experiment: Experiment) -> None:
    """Every rank detects. The first alone does the rest, which none waits for."""
    dataset, detector = experiment.dataset, experiment.detector
    detector.to(experiment.encoder.device)
    found = {split: _detect(experiment, split) for split in ("val", "test")}
    if not ranks.is_first():
        return
    _calibrate(experiment, found["val"][0])
    detector.images = {role: [record.digest for record in records] for role, records in dataset.splits.items()}
    detector.save(experiment.run_dir / FILE_NAME)
    for split, both in found.items():
        for outcomes, raw in zip((experiment.outcomes, experiment.unrefined), both, strict=True):
            results = _calibrated(experiment, raw)
            scores = score(results, dataset.splits[split], dataset.classes, experiment.metric)
            outcomes[split] = Outcome(results, scores)
    _write_results(experiment)


def _write_results(experiment: Experiment) -> None:
    dataset, folder = experiment.dataset, experiment.run_dir
    results, records = experiment.outcomes["test"].results, dataset.splits["test"]
    name = dataset.origins["test"]
    write_comp4(folder / "results", "test" if " " in name else name, results, records, experiment.detector.classes)
    write_coco(folder / "results/coco.json", results, records, dataset.category_ids)

    def figures(split: str) -> dict[str, object]:
        unrefined = experiment.unrefined[split].scores
        without = {"map_without_regression": unrefined.map, "ap_without_regression": unrefined.ap}
        return experiment.outcomes[split].scores.as_json() | without

    metrics = {**figures("test"), "val": figures("val"), "thresholds": experiment.detector.thresholds}
    write_json(folder / "metrics.json", {"format": RUN_FORMAT, **metrics})

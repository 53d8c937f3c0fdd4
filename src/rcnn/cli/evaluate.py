"""rcnn evaluate."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET
from rcnn.data.records import Dataset, class_key
from rcnn.data.split_names import usual_splits
from rcnn.data.voc import VocReader
from rcnn.errors import RcnnError
from rcnn.evaluation.result_files import comp4_files, read_coco, read_comp4, write_coco, write_comp4
from rcnn.evaluation.scores import score
from rcnn.evaluation.voc import Results
from rcnn.files import write_json
from rcnn.outputs import Outputs
from rcnn.progress import track
from rcnn.reports.tables import print_ap, print_notes


def _run_detector(
    source: Path, device: str | None, dataset: Dataset, split: str, proposals: Path | None
) -> tuple[Dataset, Results]:
    """The data set with the detector's other classes added, and the detections."""
    from rcnn.cli.detect import load_detector  # scoring a results file needs no torch
    from rcnn.model.postprocess import as_arrays
    from rcnn.proposals.stored import StoredProposals

    detector, known = load_detector(source, device), set(map(class_key, dataset.classes))
    if known and known.isdisjoint(map(class_key, detector.classes)):
        raise RcnnError(f"the detector's classes ({', '.join(detector.classes)}) are none of the data's")
    extra = {
        name: name if id in dataset.category_ids else id
        for name, id in zip(detector.classes, detector.category_ids, strict=True)
        if class_key(name) not in known
    }
    dataset = replace(
        dataset, classes=[*dataset.classes, *extra], category_ids=[*dataset.category_ids, *extra.values()]
    )
    labels = {class_key(name): label for label, name in enumerate(dataset.classes)}

    stored, records = proposals and StoredProposals(proposals), track(dataset.splits[split], "Detecting")
    results = Results.of(
        [as_arrays(detector(r.file, 0, stored.of(r.file, r.size) if stored else None)) for r in records]
    )
    results = results._replace(labels=np.array([labels[class_key(name)] for name in detector.classes])[results.labels])
    return dataset, results


def evaluate(
    source: Path,
    data: Path,
    format: str | None,
    split: str | None,
    metric: str,
    json: Path | None,
    results_dir: Path | None,
    proposals: Path | None,
    device: str | None,
) -> None:
    if not source.exists():
        raise RcnnError(f"there is nothing at {source}")
    outputs = Outputs("evaluate")
    outputs.check([path for path in (json, results_dir and results_dir / "coco.json") if path], inputs=[source])
    reader = open_data(data, format)
    split = split or usual_splits(reader.split_names())[2] or WHOLE_SET
    is_detector = (source / "detector.safetensors").exists() if source.is_dir() else source.suffix != ".json"
    if isinstance(reader, VocReader) and (results_dir or source.suffix == ".json"):
        # VOC has no category ids. They are counted over all its classes, so that every split has the same.
        whole = load_dataset(open_data(data, format), [WHOLE_SET], images=False, strict=False)
        reader.categories = dict(zip(whole.classes, whole.category_ids, strict=True))
    dataset = load_dataset(reader, [split], images=is_detector)
    records, has_labels = dataset.splits[split], dataset.object_counts(split).any()
    print_notes(dataset.notes)
    if not has_labels and not (is_detector and results_dir):
        raise RcnnError(f"the split {split!r} has no labels. With a detector, --results DIR writes files to submit.")

    if is_detector:
        dataset, results = _run_detector(source, device, dataset, split, proposals)
    elif source.is_dir():
        results = read_comp4(source, records, dataset.classes)
    else:
        results = read_coco(source, records, dataset.category_ids)
    if results_dir:
        with outputs.writing(*comp4_files(results_dir, split, dataset.classes), results_dir / "coco.json"):
            write_comp4(results_dir, split, results, records, dataset.classes)
            write_coco(results_dir / "coco.json", results, records, dataset.category_ids)
    scores = score(results, records, dataset.classes, metric)
    print_ap(dataset.classes, {"AP": scores})
    if json:
        with outputs.writing(json):
            write_json(json, scores.as_json())

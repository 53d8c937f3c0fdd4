"""rcnn evaluate."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from rcnn.cli.past_run import PastRun
from rcnn.cli.scored_images import ScoredImages
from rcnn.data.challenge import official_metric
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET
from rcnn.data.records import Dataset, Record, class_key
from rcnn.data.voc import VocReader
from rcnn.errors import RcnnError
from rcnn.evaluation.result_files import comp4_files, read_coco, read_comp4, write_coco, write_comp4
from rcnn.evaluation.scores import score
from rcnn.evaluation.segmentation import MaskScores, is_segmented, score_masks
from rcnn.evaluation.voc import Results
from rcnn.files import write_json
from rcnn.outputs import Outputs
from rcnn.progress import track
from rcnn.reports.tables import print_ap, print_mask_scores, print_notes

if TYPE_CHECKING:
    from rcnn.model.interface import BaseDetector


def _detector_at(source: Path, device: str | None) -> "BaseDetector | None":
    """The detector, unless `source` holds results. Scoring those needs no torch."""
    holds_results = not (source / "detector.safetensors").exists() if source.is_dir() else source.suffix == ".json"
    if holds_results:
        return None
    from rcnn.cli.detect import load_detector

    return load_detector(source, device)


def _with_classes_of(detector: "BaseDetector", dataset: Dataset) -> Dataset:
    """Return `dataset` with the detector's other classes added."""
    known = set(map(class_key, dataset.classes))
    if known and known.isdisjoint(map(class_key, detector.classes)):
        raise RcnnError(f"the detector's classes ({', '.join(detector.classes)}) are none of the data's")
    extra = {
        name: name if id in dataset.category_ids else id
        for name, id in zip(detector.classes, detector.category_ids, strict=True)
        if class_key(name) not in known
    }
    return replace(dataset, classes=[*dataset.classes, *extra], category_ids=[*dataset.category_ids, *extra.values()])


def _detect(
    detector: "BaseDetector", records: list[Record], classes: list[str], proposals: Path | None, limit: int | None
) -> tuple[Results, MaskScores | None]:
    """Return the detections, and the scores of their masks if both the detector and the images have masks."""
    import torch

    from rcnn.evaluation.pasting import judge_masks
    from rcnn.masks import MaskedDetections
    from rcnn.proposals.stored import ProposalsFile, StoredProposals
    from rcnn.regions import as_arrays

    stored = proposals and StoredProposals(ProposalsFile(str(proposals), limit), [record.file for record in records])
    labels = list(map(class_key, classes))
    relabelled = torch.tensor([labels.index(class_key(name)) for name in detector.classes])
    has_masks, rows, judged = any(record.has_masks for record in records), [], {}
    for record in track(records, "Detecting"):
        found = detector(record.file, 0, stored.of(record.file, record.size) if stored else None)
        found["labels"].copy_(relabelled[found["labels"]])
        rows.append(as_arrays(found))
        if has_masks and is_segmented(record):
            judged[record] = judge_masks(record, cast(MaskedDetections, found), detector.paste_threshold, len(classes))
    return Results.of(rows), score_masks(list(judged.values()), list(judged), classes) if judged else None


def evaluate(
    source: Path,
    data: Path,
    format: str | None,
    split: str | None,
    metric: str | None,
    json: Path | None,
    results_dir: Path | None,
    proposals: Path | None,
    device: str | None,
) -> None:
    if not source.exists():
        raise RcnnError(f"there is nothing at {source}")
    run, detector = PastRun.of(source), _detector_at(source, device)
    reader = open_data(data, format)
    reader.with_masks = detector is not None and detector.has_masks
    if isinstance(reader, VocReader) and (results_dir or source.suffix == ".json"):
        # VOC has no category ids. They are counted over all its classes, so that every split has the same.
        whole = load_dataset(open_data(data, format), [WHOLE_SET], classes=run.classes, images=False, strict=False)
        reader.categories = dict(zip(whole.classes, whole.category_ids, strict=True))
    chooser = ScoredImages(reader, lambda: open_data(data, format), run, detector.images if detector else {})
    split, dataset = chooser.load(split, decode=detector is not None)
    records = dataset.splits[split]
    print_notes(dataset.notes)
    if detector and not chooser.images:
        print_notes(["this detector does not record its training images, so make sure that none of these is one"])
    if not dataset.object_counts(split).any() and not (detector and results_dir):
        raise RcnnError(f"the split {split!r} has no labels. With a detector, --results DIR writes files to submit.")

    dataset = _with_classes_of(detector, dataset) if detector else dataset
    outputs = Outputs("evaluate")
    result_files = [*comp4_files(results_dir, split, dataset.classes), results_dir / "coco.json"] if results_dir else []
    inputs = [source, *source.glob("comp[34]*.txt")]
    outputs.check([*result_files, json] if json else result_files, inputs=inputs)

    masks = None
    if detector:
        results, masks = _detect(detector, records, dataset.classes, proposals, run.stored_proposal_limit)
    elif source.is_dir():
        results = read_comp4(source, records, dataset.classes)
    else:
        results = read_coco(source, records, dataset.category_ids)
    if results_dir:
        with outputs.writing(*result_files):
            write_comp4(results_dir, split, results, records, dataset.classes)
            write_coco(results_dir / "coco.json", results, records, dataset.category_ids)
    metric = metric or (run.metric if run.folder else official_metric(data))
    scores = score(results, records, dataset.classes, metric)
    print_ap(dataset.classes, {"AP": scores})
    if masks:
        print_mask_scores(dataset.classes, masks)
    if json:
        figures = scores.as_json() | (masks.as_json() if masks else {})
        with outputs.writing(json):
            write_json(json, figures | {"images": len(records), "notes": dataset.notes})

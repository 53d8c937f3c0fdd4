"""rcnn audit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from rcnn.cache.places import default_cache_dir
from rcnn.data.duplicates import find_duplicates
from rcnn.data.formats import open_data, recognised_formats
from rcnn.data.images import load_image, resize
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET, ImageFolderReader, Reader
from rcnn.data.records import Dataset, Record
from rcnn.data.splits import Splits, load_splits, seeded_sample
from rcnn.errors import RcnnError, refuse
from rcnn.evaluation.voc import Objects
from rcnn.files import safe_name, write_json
from rcnn.outputs import Outputs
from rcnn.reports.tables import print_notes, print_table

_OUTPUTS = Outputs("audit")
_DRAWN_FROM_EACH_SPLIT = 8
_DRAWING_SIDE = 1024


@dataclass
class _Findings:
    """These are the keys of the JSON file."""

    classes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    splits: dict[str, int] = field(default_factory=dict)
    per_class: dict[str, dict[str, Any]] = field(default_factory=dict)
    duplicates: list[dict[str, Any]] = field(default_factory=list)
    left_out: list[dict[str, str]] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)


def _other_images(path: Path, splits: Sequence[str]) -> tuple[dict[str, list[Record]], list[str]]:
    """Read a second data set, or a bare folder of images."""
    reader: Reader = ImageFolderReader(path)
    if reader.root.is_file() or recognised_formats(reader.inventory):
        reader = open_data(path)
    dataset = load_dataset(reader, splits or [WHOLE_SET], strict=False)
    return {f"{path}:{name}": records for name, records in dataset.splits.items()}, reader.problems


def _class_rows(dataset: Dataset, recall_images: int) -> dict[str, dict[str, Any]]:
    records = [record for split in dataset.splits.values() for record in split]
    if not records:
        return {}
    # Imported here, so that data which cannot be read at all is refused without waiting for torch.
    from rcnn.cache.entries import Cache
    from rcnn.cache.sources import collect_proposals, search_task
    from rcnn.evaluation.recall import Coverage
    from rcnn.proposals.selective import SelectiveSearch

    objects, sample = Objects.of(records), seeded_sample(records, recall_images, seed=0)
    sides = np.sqrt((objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1))
    search = SelectiveSearch(limit=2000)
    tasks = [search_task(search, repr(search), record) for record in sample]
    proposals = collect_proposals(Cache(default_cache_dir()), sample, tasks, os.cpu_count() or 1)
    coverage = Coverage.of(sample, list(proposals.values())) if sample else None
    counts = {split: dataset.object_counts(split).tolist() for split in dataset.splits}
    rows = {}
    for label, name in enumerate(dataset.classes):
        own = sides[objects.labels == label]
        spread = np.percentile(own, [0, 50, 100]).round().astype(int).tolist() if len(own) else [None] * 3
        rows[name] = {
            **{f"in {split}": count[label] for split, count in counts.items()},
            **dict(zip(("smallest px", "median px", "largest px"), spread, strict=True)),
            "proposal recall": coverage.recall(label=label) if coverage and label in coverage.labels else None,
        }
    return rows


def _described(record: Record, split: str, classes: Sequence[str]) -> dict[str, Any]:
    columns = record.labels.tolist(), record.boxes.astype(float).round(2).tolist(), record.ignored.tolist()
    objects = [
        {"class": classes[label], "box": box, "ignored": ignored} for label, box, ignored in zip(*columns, strict=True)
    ]
    return {"path": str(record.file), "split": split, "objects": objects}


def _worth_drawing(records: list[Record]) -> list[Record]:
    """Choose a few images at random, and then one for each class that they lack."""
    chosen = seeded_sample(records, _DRAWN_FROM_EACH_SPLIT, seed=0)
    shown = {label for record in chosen for label in record.labels.tolist()}
    for record in records:
        if not shown.issuperset(record.labels.tolist()):
            chosen.append(record)
            shown.update(record.labels.tolist())
    return chosen


def _draw(dataset: Dataset, folder: Path) -> None:
    from rcnn.reports.drawing import caption, class_colour, save

    chosen = [
        (folder / safe_name(split) / f"{position:02}-{record.file.stem}.jpg", record)
        for split, records in dataset.splits.items()
        for position, record in enumerate(_worth_drawing(records), start=1)
    ]
    _OUTPUTS.check([path for path, _ in chosen])
    for path, record in chosen:
        scale = _DRAWING_SIDE / max(record.size)
        width, height = (max(round(side * scale), 1) for side in record.size)
        picture = Image.fromarray(resize(load_image(record.file), (width, height)))
        canvas = ImageDraw.Draw(picture)
        objects = list(zip((record.boxes * scale).tolist(), record.labels.tolist(), record.ignored, strict=True))
        for box, label, ignored in objects:
            canvas.rectangle(box, outline=class_colour(label), width=1 if ignored else 3)
        for box, label, ignored in objects:
            name = " ".join(dataset.classes[label].split())
            caption(canvas, f"{name} (ignored)" if ignored else name, box[0], box[1], 16, class_colour(label))
        with _OUTPUTS.writing(path):
            save(picture, path)
    print(f"Drew {len(chosen)} images with their labels in {folder}")


def _read(reader: Reader, splits: Sequence[str], findings: _Findings) -> Dataset:
    dataset = load_dataset(reader, splits, strict=False) if splits else load_splits(reader, Splits(), strict=False)
    findings.classes, findings.notes = dataset.classes, dataset.notes
    findings.problems += reader.problems
    findings.left_out = [
        {"path": str(path), "reason": f"it is among the files that {why}"} for path, why in reader.left_out.items()
    ]
    for split, records in dataset.splits.items():
        findings.images += [_described(record, split, dataset.classes) for record in records]
    return dataset


def _summarise(dataset: Dataset, others: dict[str, list[Record]], recall_images: int, findings: _Findings) -> None:
    sets = {name: records for name, records in (dataset.splits | others).items() if records}
    findings.splits = {name: len(records) for name, records in sets.items()}
    rows = []
    for name, records in sets.items():
        empty = [record for record in records if not len(record.labels)]
        rows.append([name, dataset.origins.get(name, name), len(records), len(empty)])
    print_table(["split", "from", "images", "with no objects"], rows)

    findings.per_class = classes = _class_rows(dataset, recall_images)
    if classes:
        print_table(["class", *next(iter(classes.values()))], ([name, *row.values()] for name, row in classes.items()))
        print("A size is √(width × height).")
        if recall_images:
            print(f"Recall is that of 2,000 boxes of selective search, at IoU 0.5, on up to {recall_images} images.")
    print_notes(dataset.notes)

    for first, second in [*combinations(dataset.splits, 2), *product(dataset.splits, others)]:
        if first in sets and second in sets:
            found = find_duplicates(sets[first], sets[second])
            print(f"Duplicates between {first} and {second}: {len(found)}")
            if found:
                print_table([first, second, "evidence", "similarity"], found)
            findings.duplicates += [p._asdict() | {"first": str(p.first), "second": str(p.second)} for p in found]


def audit(
    data: Path,
    format: str | None,
    splits: Sequence[str],
    against: Path | None,
    against_splits: Sequence[str],
    recall_images: int,
    json: Path | None,
    draw: Path | None,
) -> None:
    _OUTPUTS.check([json] if json else [])
    findings = _Findings()
    try:
        reader = open_data(data, format)
        if draw and draw.resolve().is_relative_to(reader.root.resolve()):
            raise RcnnError(f"drawings in {draw} would become part of the data; choose a folder outside {reader.root}")
        dataset = _read(reader, splits, findings)
        others, other_problems = _other_images(against, against_splits) if against else ({}, [])
        findings.problems += other_problems
        if draw:
            _draw(dataset, draw)
        _summarise(dataset, others, recall_images, findings)
    except RcnnError as error:
        findings.problems.append(str(error))
    if json:
        with _OUTPUTS.writing(json):
            write_json(json, vars(findings))
    refuse(findings.problems, "the data")

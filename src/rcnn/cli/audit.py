"""rcnn audit."""

import os
from collections.abc import Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np

from rcnn.cli.places import default_cache_dir
from rcnn.data.duplicates import find_duplicates
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET, ImageFolderReader, Reader
from rcnn.data.records import Dataset, Record
from rcnn.data.split_names import usual_splits
from rcnn.data.splits import seeded_sample
from rcnn.errors import RcnnError, refuse
from rcnn.evaluation.voc import Objects
from rcnn.files import find_files, may_replace, write_json
from rcnn.reports.tables import print_notes, print_table


def _read(reader: Reader, splits: Sequence[str]) -> Dataset:
    names = splits or [name for name in usual_splits(reader.split_names()) if name] or reader.split_names()
    return load_dataset(reader, names, strict=False)


def _other_images(path: Path, splits: Sequence[str]) -> tuple[dict[str, list[Record]], list[str]]:
    """A second data set, or a bare folder of images."""
    is_labelled = path.is_file() or find_files(path, {".xml", ".json", ".yaml", ".yml"})
    reader = open_data(path) if is_labelled else ImageFolderReader(path)
    dataset = _read(reader, splits or [WHOLE_SET] * (WHOLE_SET in reader.split_names()))
    return {f"{path}:{name}": records for name, records in dataset.splits.items()}, reader.problems


def _class_rows(dataset: Dataset, recall_images: int) -> dict[str, dict[str, Any]]:
    records = [record for split in dataset.splits.values() for record in split]
    if not records:
        return {}
    # Imported here, so that data which cannot be read at all is refused without waiting for torch.
    from rcnn.evaluation.recall import Coverage
    from rcnn.proposals.selective import SelectiveSearch
    from rcnn.training.cache import Cache
    from rcnn.training.store import propose

    objects, sample = Objects.of(records), seeded_sample(records, recall_images, seed=0)
    sides = np.sqrt((objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1))
    proposals = propose(Cache(default_cache_dir()), SelectiveSearch(limit=2000), sample, os.cpu_count() or 1)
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


def audit(
    data: Path,
    format: str | None,
    splits: Sequence[str],
    against: Path | None,
    against_splits: Sequence[str],
    recall_images: int,
    json: Path | None,
) -> None:
    if json and not may_replace(json, lambda start: start.startswith(b'{\n  "images": {')):
        raise RcnnError(f"{json} exists, and is not an earlier audit; choose another name")
    reader = open_data(data, format)
    dataset = _read(reader, splits)
    others, other_problems = _other_images(against, against_splits) if against else ({}, [])
    sets = {name: records for name, records in (dataset.splits | others).items() if records}
    print_table(
        ["split", "images", "with no objects"],
        ([n, len(rs), sum(not len(r.labels) for r in rs)] for n, rs in sets.items()),
    )

    classes = _class_rows(dataset, recall_images)
    if classes:
        print_table(["class", *next(iter(classes.values()))], ([name, *row.values()] for name, row in classes.items()))
        print(
            f"A size is √(width × height). Recall is at IoU 0.5, with 2,000 proposals, on up to {recall_images} images."
        )
    print_notes(dataset.notes)

    duplicates = []
    for first, second in [*combinations(dataset.splits, 2), *product(dataset.splits, others)]:
        found = find_duplicates(sets[first], sets[second]) if first in sets and second in sets else []
        print(f"Duplicates between {first} and {second}: {len(found)}")
        if found:
            print_table([first, second, "evidence", "similarity"], found)
        duplicates += [pair._asdict() | {"first": str(pair.first), "second": str(pair.second)} for pair in found]

    problems = reader.problems + other_problems
    if json:
        images = {name: len(records) for name, records in sets.items()}
        write_json(
            json,
            {
                "images": images,
                "classes": classes,
                "notes": dataset.notes,
                "duplicates": duplicates,
                "problems": problems,
            },
        )
    refuse(problems, "the data")

"""Dividing a data set into the images that are fitted, validated on and tested on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import xxhash

from rcnn.data.loading import load_dataset
from rcnn.data.reader import Reader, some
from rcnn.data.records import Dataset, Record
from rcnn.data.split_names import choose_splits
from rcnn.errors import RcnnError


@dataclass
class Splits:
    """A split left as None is chosen by its usual name or, failing that, held out of the training split."""

    train_split: str | None = None
    val_split: str | None = None
    test_split: str | None = None
    val_fraction: float = 0.1
    test_fraction: float = 0.2
    train_images: int | None = None
    test_images: int | None = None
    split_seed: int = 0
    classes: list[str] | None = None
    check_sizes: bool = True


def _shuffled(records: Sequence[Record], seed: int) -> list[Record]:
    """By a hash of the name, so that a new image does not move the others to another split."""
    return sorted(records, key=lambda record: xxhash.xxh3_64_intdigest(record.file.stem.encode(), seed))


def seeded_sample(records: list[Record], count: int | None, seed: int) -> list[Record]:
    chosen = set(_shuffled(records, seed)[:count])
    return [record for record in records if record in chosen]


def hold_out(records: list[Record], fraction: float, seed: int) -> tuple[list[Record], list[Record]]:
    """The rest and the held-out part. A class's last image stays, and so do images that have a copy."""
    copies = Counter(record.digest for record in records)
    remaining = Counter(label for record in records for label in set(record.labels[~record.ignored]))
    held: set[Record] = set()
    for record in _shuffled(records, seed):
        labels = set(record.labels[~record.ignored])
        wanted = len(held) < max(round(fraction * len(records)), 1)
        if wanted and copies[record.digest] == 1 and all(remaining[label] > 1 for label in labels):
            held.add(record)
            remaining.subtract(labels)
    if len(held) == len(records):
        held = set()
    return [record for record in records if record not in held], [record for record in records if record in held]


def _warnings(dataset: Dataset) -> list[str]:
    notes = []
    seen: set[str] = set()
    for role, records in dataset.splits.items():
        if repeated := [record.file.name for record in records if record.digest in seen]:
            notes.append(
                f"{len(repeated)} {role} images are also training images, which flatters the score: {some(repeated)}"
            )
        seen |= {record.digest for record in records}
    trained, tested = dataset.object_counts("train") > 0, dataset.object_counts("test") > 0
    if dataset.splits["test"] and not tested.any():
        notes.append("the test split has no labels, so its detections are written but not scored")
    for affected, consequence in [
        (~trained & tested, "have no train objects, so they cannot be learned and their AP is 0"),
        (~trained & ~tested, "have no train objects and no test objects, and so no AP"),
        (trained & ~tested & tested.any(), "have no test objects, and so no AP"),
    ]:
        if names := [name for name, is_affected in zip(dataset.classes, affected, strict=True) if is_affected]:
            notes.append(f"{len(names)} classes {consequence}: {', '.join(names)}")
    return notes


def load_splits(reader: Reader, splits: Splits, *, strict: bool = True) -> Dataset:
    """The data set with the splits "train", "val" and "test".

    With `strict` off, faults stay in `reader.problems`, and a split that cannot be held out is empty.
    """
    train, val, test = choose_splits(reader, splits.train_split, splits.val_split, splits.test_split)
    names = [name for name in (train, val, test) if name]
    dataset = load_dataset(reader, names, classes=splits.classes, check_sizes=splits.check_sizes, strict=strict)
    seed, training = splits.split_seed, dataset.splits[train]
    if not dataset.object_counts(train).any():
        reader.problems.append(f"the training split {train!r} has no labelled objects")
        if strict:
            raise RcnnError(reader.problems[-1])
    training, testing = (training, dataset.splits[test]) if test else hold_out(training, splits.test_fraction, seed)
    training = seeded_sample(training, splits.train_images, seed + 1)
    training, validation = (training, dataset.splits[val]) if val else hold_out(training, splits.val_fraction, seed)
    notes = list(dataset.notes)
    if not (test or testing) or not (val or validation):
        notes.append(f"{len(dataset.splits[train])} training images are too few to hold some out; label more")
        if strict:
            raise RcnnError(notes[-1])
        training, testing = (training, testing) if test else (training + testing, [])

    roles = {
        "train": training,
        "val": validation,
        "test": seeded_sample(testing, splits.test_images, seed + 1),
    }
    origins = {"train": train, "val": val, "test": test}
    dataset = replace(dataset, splits=roles, origins={k: v or f"held out of {train}" for k, v in origins.items()})
    return replace(dataset, notes=notes + _warnings(dataset))

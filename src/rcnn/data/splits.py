"""Dividing a data set into the images that are fitted, validated on and tested on."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import xxhash
from pydantic import Field

from rcnn.data import names
from rcnn.data.duplicates import Evidence, Link, connected, find_links, links_across, sharing
from rcnn.data.groups import Group, divide, find_groups
from rcnn.data.loading import load_dataset
from rcnn.data.reader import Reader, some
from rcnn.data.records import Dataset, Record
from rcnn.data.split_names import choose_splits
from rcnn.errors import RcnnError


@dataclass
class Splits:
    """A split left as None is chosen by its usual name or, failing that, held out of the training split."""

    train_split: str | None = None
    """The run trains on the split of this name. By default that is `train`, `trainval` or the whole folder."""
    val_split: str | None = None
    """The split of this name sets the calibration and the display thresholds."""
    test_split: str | None = None
    """The run is scored on the split of this name."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """This share of the training images is held out for validation, if there is no validation split."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """This share of the training images is held out for testing, if there is no test split."""
    train_images: Annotated[int | None, Field(gt=0)] = None
    """Only this many of the training images are used, counting those that are held out for validation."""
    test_images: Annotated[int | None, Field(gt=0)] = None
    """Only this many of the test images are scored."""
    split_seed: Annotated[int, Field(ge=0)] = 0
    """This seed chooses the images that are held out or sampled."""
    group: str | None = None
    """Images whose paths give the same match of this regular expression stay on one side of a split."""
    folds: Annotated[int | None, Field(ge=2)] = None
    """All the labelled images are scored by cross-validation in this many folds, and the detector learns from all."""
    classes: list[str] | None = None
    """Only the objects of these classes are kept. By default all are."""
    check_sizes: bool = True
    """An image is refused if its annotation states another size, because its boxes may then be turned or scaled."""


def _place(record: Record, seed: int) -> int:
    """Shuffle by a hash of the name, so that a new image does not move the others to another split."""
    return xxhash.xxh3_64_intdigest(record.file.stem.encode(), seed)


def seeded_sample(records: list[Record], count: int | None, seed: int) -> list[Record]:
    chosen = set(sorted(records, key=lambda record: _place(record, seed))[:count])
    return [record for record in records if record in chosen]


def _images_per_class(records: Iterable[Record]) -> Counter[int]:
    return Counter(label for record in records for label in set(record.labels[~record.ignored]))


def hold_out(
    records: list[Record], groups: Sequence[Group], fraction: float, seed: int
) -> tuple[list[Record], list[Record]]:
    """Return the rest, and whole groups that make up about `fraction` of `records`.

    A class's last image stays in the rest.

    The groups may hold other images too, which are passed over. If no group can be spared, the second list is empty.
    """
    rest, remaining = set(records), _images_per_class(records)

    def taken_by(group: Group) -> list[Record]:
        return [record for record in group.records + group.gap if record in rest]

    def can_spare(group: Group) -> bool:
        losses = _images_per_class(taken_by(group)).items()
        return len(taken_by(group)) < len(rest) and all(remaining[label] > lost for label, lost in losses)

    groups = [replace(group, records=own) for group in groups if (own := [r for r in group.records if r in rest])]
    groups.sort(key=lambda group: _place(group.records[0], seed))
    held, wanted = [], max(round(fraction * len(records)), 1)
    for group in groups:
        if len(group.records) < 2 * wanted and can_spare(group):  # so it brings the count nearer to the one wanted
            held.append(group)
            wanted -= len(group.records)
            remaining.subtract(_images_per_class(taken_by(group)))
            rest.difference_update(taken_by(group))
    smallest = held or sorted(filter(can_spare, groups), key=lambda group: len(group.records))[:1]
    return divide(records, smallest)


def _user_links(records: Sequence[Record], pattern: str, root: Path) -> tuple[list[Link], list[str]]:
    """Return the links that `data.group` asks for, and a note on any images that it does not match."""
    keys = names.matches(pattern, [record.file for record in records], root if root.is_dir() else root.parent)
    missed = [record.file.name for record, key in zip(records, keys, strict=True) if not key]
    notes = [f"data.group does not match {len(missed)} images: {some(missed)}"] if missed else []
    return sharing(records, keys, Evidence.GROUP), notes


def links_among(records: Sequence[Record], pattern: str | None, root: Path) -> tuple[list[Link], list[str]]:
    """Return the links between near copies and those of `data.group`, if it is set, with any notes."""
    links, notes = _user_links(records, pattern, root) if pattern else ([], [])
    return links + find_links(records), notes


def _leaks(roles: dict[str, list[Record]], links: Sequence[Link]) -> list[dict[str, str]]:
    return [
        {
            "image": str(link.second.file),
            "split": role,
            "other_image": str(link.first.file),
            "other_split": other,
            "evidence": str(link.evidence),
        }
        for other, role in [("train", "test"), ("train", "val"), ("val", "test")]
        for link in links_across(roles[other], roles[role], links)
    ]


def _leak_notes(leaks: Sequence[dict[str, str]]) -> list[str]:
    notes = []
    for other, role in dict.fromkeys((leak["other_split"], leak["split"]) for leak in leaks):
        pairs = [
            f"{Path(leak['image']).name} ({Path(leak['other_image']).name}: {leak['evidence']})"
            for leak in leaks
            if (leak["other_split"], leak["split"]) == (other, role)
        ]
        notes.append(
            f"{len(pairs)} {role} images are also in the {other} split, as they are or nearly so, "
            f"which flatters the {role} score: {some(pairs, 3)}"
        )
    return notes


def _class_notes(dataset: Dataset) -> list[str]:
    notes = []
    trained, tested = dataset.object_counts("train") > 0, dataset.object_counts("test") > 0
    if dataset.splits["test"] and not tested.any():
        notes.append("the test split has no labels, so its detections are written but not scored")
    for affected, consequence in [
        (~trained & tested, "have no train objects, so they cannot be learned and their AP is 0"),
        (~trained & ~tested, "have no train objects and no test objects, and so no AP"),
        (trained & ~tested & tested.any(), "have no test objects, and so no AP"),
    ]:
        if classes := [name for name, is_affected in zip(dataset.classes, affected, strict=True) if is_affected]:
            notes.append(f"{len(classes)} classes {consequence}: {', '.join(classes)}")
    return notes


def _complete(
    given: dict[str, list[Record]], links: Sequence[Link], splits: Splits, learned: Collection[str]
) -> tuple[dict[str, list[Record]], list[str]]:
    """Return all three roles, with those that are not `given` held out of the training images, and notes on that."""
    roles, seed = dict(given), splits.split_seed
    groups = find_groups(given["train"], links)
    unseen = [own for own in groups if not any(record.digest in learned for record in own.records + own.gap)]

    def fill(role: str, fraction: float) -> int:
        """Hold `role` out if need be, and count the frames that this leaves in gaps."""
        if role in given:
            return 0
        before = roles["train"]
        roles["train"], roles[role] = hold_out(before, unseen, fraction, seed)
        return len(before) - len(roles["train"]) - len(roles[role])

    gaps = fill("test", splits.test_fraction)
    roles["train"] = seeded_sample(roles["train"], splits.train_images, seed + 1)
    gaps += fill("val", splits.val_fraction)
    roles["test"] = seeded_sample(roles["test"], splits.test_images, seed + 1)

    notes = []
    if len(given) < 3 and (sizes := [len(group.records) for group in groups if len(group.records) > 1]):
        notes.append(
            f"{sum(sizes)} images are in {len(sizes)} groups of copies, repeated shots, video frames or data.group "
            "matches, and each group stays on one side of the split"
        )
    if gaps:
        notes.append(f"{gaps} frames lie in the gaps beside held-out blocks of video, and are not used")
    return {role: roles[role] for role in ("train", "val", "test")}, notes


def _pooled(dataset: Dataset, splits: Splits) -> Dataset:
    """Give every labelled image all three roles, for cross-validation."""
    labelled = [name for name in dataset.splits if dataset.object_counts(name).any()]
    by_file = {record.file: record for name in labelled for record in dataset.splits[name]}
    records, scored = (
        seeded_sample(list(by_file.values()), splits.train_images, splits.split_seed + 1),
        "the same images",
    )
    origins = {"train": " and ".join(labelled)} | dict.fromkeys(("val", "test"), f"{scored}, in {splits.folds} folds")
    notes = [f"the split {name!r} has no labels, and is not used" for name in dataset.splits if name not in labelled]
    return replace(dataset, splits=dict.fromkeys(origins, records), origins=origins, notes=[*dataset.notes, *notes])


def _without_learned(
    given: dict[str, list[Record]], learned: Collection[str]
) -> tuple[dict[str, list[Record]], list[str]]:
    """Take the `learned` images out of the held-out splits. A split that has no others is then made afresh."""
    kept, notes = {"train": given["train"]}, []
    for role in sorted(given.keys() - {"train"}):
        if unseen := [record for record in given[role] if record.digest not in learned]:
            kept[role] = unseen
        if lost := len(given[role]) - len(unseen):
            notes.append(f"{lost} {role} images are left out, as the earlier detector was trained on them")
    return kept, notes


def load_splits(reader: Reader, splits: Splits, *, strict: bool = True, learned: Collection[str] = ()) -> Dataset:
    """Return the data set with the splits "train", "val" and "test".

    With `strict` off, faults stay in `reader.problems`, and a set that is too small to divide stays in "train".
    `learned` has the digests of images that an earlier detector was trained on, which are never held out.
    """
    train, val, test = choose_splits(reader, splits.train_split, splits.val_split, splits.test_split)
    named = {role: name for role, name in {"train": train, "val": val, "test": test}.items() if name}
    dataset = load_dataset(
        reader, list(named.values()), classes=splits.classes, check_sizes=splits.check_sizes, strict=strict
    )
    if not dataset.object_counts(train).any():
        reader.problems.append(f"the training split {train!r} has no labelled objects")
        if strict:
            raise RcnnError(reader.problems[-1])
    if splits.folds:
        return _pooled(dataset, splits)

    # Each role gets records of its own, so that an image which has two roles is linked with itself.
    given = {role: [replace(record) for record in dataset.splits[name]] for role, name in named.items()}
    given, left_out = _without_learned(given, learned)
    records = [record for part in given.values() for record in part]
    links, notes = links_among(records, splits.group, reader.root)
    roles, how_divided = _complete(given, links, splits, learned)
    if not all(roles[role] for role in roles.keys() - given.keys()):
        count = len(connected(given["train"], links))
        grouped = f", in {count} groups that must stay together," if count < len(given["train"]) else ""
        how_divided = [f"{len(given['train'])} training images{grouped} are too few to hold some out; label more"]
        if learned:
            how_divided = ["too few images are new to the earlier detector to score this one; label more, or drop init"]
        if strict:
            raise RcnnError(how_divided[0])
        roles = {role: given.get(role, []) for role in roles}

    origins = {role: named[role] if role in given else f"held out of {train}" for role in roles}
    dataset = replace(dataset, splits=roles, origins=origins, leaks=_leaks(roles, links))
    notes = [*dataset.notes, *_leak_notes(dataset.leaks), *left_out, *notes, *how_divided, *_class_notes(dataset)]
    return replace(dataset, notes=notes)

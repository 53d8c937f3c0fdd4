"""Checking what a reader found, and turning it into clean records."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from rcnn.data.images import check_image
from rcnn.data.outlines import Outline, unite
from rcnn.data.reader import Annotation, Entry, Reader, some
from rcnn.data.records import Dataset, Record, class_key
from rcnn.errors import RcnnError, refuse
from rcnn.patches import Mask
from rcnn.progress import map_in_threads, track

_PLACEHOLDER = re.compile(r"_+(background|ignore)_+")
_IGNORE = "__ignore__"  # LabelMe's name for void
_FILES_NAMED = 8


class _ImageFacts(NamedTuple):
    size: tuple[int, int]
    digest: str


def _inspect(entry: Entry, check_sizes: bool) -> _ImageFacts:
    if entry.image is None:
        raise RcnnError(f"{entry.origin}: its image is missing")
    size, turned = check_image(entry.image)
    if check_sizes and entry.stated_size and entry.stated_size != size:
        turned = turned and entry.stated_size == size[::-1]
        cause = "its EXIF orientation was ignored in labelling" if turned else "was it resized after labelling?"
        raise RcnnError(
            "{}: says {}×{}, but {} is {}×{} upright ({}). ".format(
                entry.origin, *entry.stated_size, entry.image.name, *size, cause
            )
            + "If the boxes do fit the upright image, set data.check_sizes=false"
        )
    return _ImageFacts(size, xxhash.xxh3_128_hexdigest(entry.image.read_bytes()))


class _Cleaner:
    """Makes records, and keeps count of each repair."""

    def __init__(self, classes: Sequence[str], *, with_masks: bool) -> None:
        self.with_masks = with_masks
        self.labels = {class_key(name): label for label, name in enumerate(classes)}
        self.repairs: dict[str, list[str | int]] = defaultdict(list)
        self._box_count = 0
        self._misplaced: list[str] = []
        self._mask_faults: list[str] = []

    def record(self, entry: Entry, facts: _ImageFacts) -> Record:
        annotations = [annotation for annotation in entry.annotations if class_key(annotation.name) in self.labels]
        corners = np.array([annotation.box for annotation in annotations], float).reshape(-1, 2, 2)
        for remark in entry.remarks:
            self.repairs[remark].append(entry.id)
        for annotation in entry.annotations:
            if _PLACEHOLDER.fullmatch(annotation.name):
                self.repairs[f"boxes are labelled {annotation.name}, which is no class, and are left out"].append(
                    entry.id
                )
        if entry.in_fractions:
            corners = corners * facts.size
        ordered = np.sort(corners, axis=1).round(2)
        clipped = ordered.clip(0, facts.size if all(facts.size) else None)
        sides = clipped[:, 1] - clipped[:, 0]
        kept = (sides.min(axis=1) > 0) & (sides.max(axis=1) > 1)
        for repair, affected in {
            "boxes had min and max swapped, and were put in order": (corners[:, 0] > corners[:, 1]).any(axis=1),
            "boxes reached outside the image, and were clipped": kept & (abs(clipped - ordered) > 1).any(axis=(1, 2)),
            "boxes have no area, and are left out": ~kept,
        }.items():
            self.repairs[repair] += [entry.id] * affected.sum()

        is_far_out = (abs(clipped - ordered) > 0.05 * max(facts.size)).any(axis=(1, 2))
        self._misplaced += [entry.origin] * (is_far_out | ~kept).sum()
        self._box_count += len(annotations)

        annotations = [annotation for annotation, keep in zip(annotations, kept, strict=True) if keep]
        areas = zip(annotations, sides[kept].prod(axis=1), strict=True)
        record = Record(
            id=entry.id,
            path=entry.image,
            size=facts.size,
            boxes=clipped[kept].reshape(-1, 4).astype(np.float32),
            labels=np.array([self.labels[class_key(annotation.name)] for annotation in annotations], np.int64),
            difficult=np.array([annotation.difficult for annotation in annotations], bool),
            crowd=np.array([annotation.crowd for annotation in annotations], bool),
            areas=np.array([annotation.area or box_area for annotation, box_area in areas], float),
            digest=facts.digest,
            photo_id=entry.photo_id,
        )
        return self._masked(record, entry, annotations) if self.with_masks else record

    def _masked(self, record: Record, entry: Entry, annotations: Sequence[Annotation]) -> Record:
        def mask_of(*outlines: Outline | None) -> Mask | None:
            return Mask.of(unite(list(filter(None, outlines)), record.size))

        ignored = [item.outline for item in entry.annotations if item.name == _IGNORE]
        try:
            masks, void = tuple(mask_of(item.outline) for item in annotations), mask_of(entry.void, *ignored)
        except RcnnError as error:
            self._mask_faults.append(f"{entry.origin}: {error}")
            return record
        if any(masks):
            self.repairs["objects have no mask, though others in their image do"] += [entry.id] * masks.count(None)
        return replace(record, masks=masks, void=void)

    def problems(self) -> list[str]:
        """A few bad boxes are slips, and are repaired. If most are bad, the numbers mean something else."""
        if len(self._misplaced) < max(self._box_count / 2, 10):
            return self._mask_faults
        return [
            *self._mask_faults,
            f"{len(self._misplaced)} of {self._box_count} boxes have no area or reach far outside their image, as in "
            f"{self._misplaced[0]}. Are they in this format's units and order, and were the images resized?",
        ]

    def notes(self) -> list[str]:
        repairs = ((repair, ids) for repair, ids in self.repairs.items() if ids)
        return [f"{len(ids)} {repair}: in {some(list(dict.fromkeys(ids)))}" for repair, ids in repairs]


def _class_names(reader: Reader, entries: Sequence[Entry], wanted: Sequence[str] | None) -> list[str]:
    """Return the classes in the files' own order, or else sorted. The commonest spelling names a class."""
    counts = Counter(annotation.name.strip() for entry in entries for annotation in entry.annotations)
    spellings = defaultdict(list)
    for name in dict.fromkeys([*map(str.strip, reader.categories), *sorted(counts, key=class_key)]):
        is_unused_background = class_key(name) == "background" and not counts[name]
        if not _PLACEHOLDER.fullmatch(name) and not is_unused_background:
            spellings[class_key(name)].append(name)
    reader.notes += [f"{' and '.join(map(repr, names))} are one class" for names in spellings.values() if names[1:]]
    classes = {key: max(names, key=lambda name: counts[name]) for key, names in spellings.items()}
    unusable = [name for key, name in classes.items() if not key or re.search(r"[\x00-\x1f]", key)]
    reader.problems += [f"the class name {name!r} is empty or has control characters" for name in unusable]
    if wanted is None:
        return list(classes.values())
    if unknown := [name for name in wanted if class_key(name) not in classes]:
        reader.problems.append(f"there is no class {some(unknown)}; the data has {', '.join(classes.values())}")
    return list({class_key(name): classes.get(class_key(name), name) for name in wanted}.values())


def _read_split(reader: Reader, split: str) -> list[Entry]:
    if split not in reader.split_names():
        raise RcnnError(f"there is no split {split!r}; choose from {some(reader.split_names(), 12)}")
    entries = reader.read(split)
    distinct = {(entry.origin, entry.id): entry for entry in entries}
    if repeats := len(entries) - len(distinct):
        reader.notes.append(f"{split}: {repeats} images are listed twice, and are used once")
    id_counts = Counter(entry.id for entry in distinct.values())
    for entry in distinct.values():
        if id_counts[entry.id] > 1 and entry.image:  # one stem in several folders
            entry.id = Path(os.path.relpath(entry.image, reader.root)).as_posix()
    if not entries and not reader.problems:
        raise RcnnError(f"the split {split!r} has no images")
    return sorted(distinct.values(), key=lambda entry: entry.image.stem if entry.image else str(entry.id))


def _category_ids(reader: Reader, names: Sequence[str]) -> list[int | str]:
    """Keep each class's declared id. A class with none, or with another's, gets the next free number."""
    declared = {class_key(name): category for name, category in reader.categories.items()}
    reserved = set(map(str, declared.values()))
    ids: dict[str, int | str] = {}
    for label, name in enumerate(names):
        category = declared.get(class_key(name))
        if category is None or str(category) in ids:
            category = next(n for n in count(label + 1) if str(n) not in reserved and str(n) not in ids)
        ids[str(category)] = category
    return list(ids.values())


def _left_out_notes(reader: Reader) -> list[str]:
    """Say why files are unused. Each folder has a file named before any has two."""
    by_reason: dict[str, dict[tuple[str, ...], list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path, reason in reader.left_out.items():
        by_reason[reason][path.parts[:-1]].append(path)
    notes = []
    for reason, folders in by_reason.items():
        paths = [path for turn in zip_longest(*folders.values()) for path in turn if path]
        names = some([reader.inventory.short(path) for path in paths[: _FILES_NAMED + 1]], _FILES_NAMED)
        notes.append(f"{len(paths)} files are left out, as they {reason}: {names}")
    return notes


def _never_counted(names: Sequence[str], records: Sequence[Record]) -> list[str]:
    """Name the classes that have objects, but none that is learned or scored."""
    present = {label for record in records for label in record.labels.tolist()}
    counted = {label for record in records for label in record.labels[~record.ignored].tolist()}
    return [
        f"every {names[label]} is marked as a crowd or as difficult, so the class is neither learned nor scored"
        for label in sorted(present - counted)
    ]


def load_dataset(
    reader: Reader,
    splits: Sequence[str],
    *,
    classes: Sequence[str] | None = None,
    images: bool = True,
    check_sizes: bool = True,
    strict: bool = True,
) -> Dataset:
    """Read and check `splits`, and raise one error that lists every problem.

    With `images` off, only annotations are needed. With `strict` off, faulty images are left out and
    the problems stay in `reader.problems`. `classes` keeps only those objects.
    """
    reader.split_names()  # a folder that cannot be read at all is one error, not one for each split
    entries: dict[str, list[Entry]] = {split: [] for split in splits}
    for split in entries:
        with reader.collecting_problems():
            entries[split] = _read_split(reader, split)
    names = _class_names(reader, [entry for split in entries.values() for entry in split], classes)

    def facts_of(entry: Entry) -> _ImageFacts | RcnnError:
        try:
            if images or entry.in_fractions:
                return _inspect(entry, check_sizes)
            return _ImageFacts(entry.stated_size or (0, 0), "")
        except RcnnError as error:
            return error

    cleaner = _Cleaner(names, with_masks=reader.with_masks and images)
    records: dict[str, list[Record]] = {split: [] for split in splits}
    for split, listed in entries.items():
        inspected = map_in_threads(facts_of, listed, min(os.cpu_count() or 1, 8) if images else 1)
        for entry, facts in zip(listed, track(inspected, f"Checking {split}", len(listed)), strict=True):
            if isinstance(facts, RcnnError):
                reader.problems.append(str(facts))
            else:
                records[split].append(cleaner.record(entry, facts))
    reader.problems = list(dict.fromkeys(reader.problems + cleaner.problems()))
    if strict:
        refuse(reader.problems, str(reader.root))

    reader.left_out = reader.unused_files(entries)
    notes = reader.notes + _left_out_notes(reader) + cleaner.notes()
    notes += _never_counted(names, [record for split in records.values() for record in split])
    return Dataset(names, records, _category_ids(reader, names), list(dict.fromkeys(notes)))

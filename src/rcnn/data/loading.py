"""Checking what a reader found, and turning it into clean records."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from rcnn.data.images import check_image
from rcnn.data.reader import Entry, Reader, some
from rcnn.data.records import Dataset, Record, class_key
from rcnn.errors import RcnnError, refuse
from rcnn.progress import map_in_threads, track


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

    def __init__(self, classes: Sequence[str]) -> None:
        self.labels = {class_key(name): label for label, name in enumerate(classes)}
        self.repairs: dict[str, list[str | int]] = defaultdict(list)

    def record(self, entry: Entry, facts: _ImageFacts) -> Record:
        annotations = [annotation for annotation in entry.annotations if class_key(annotation.name) in self.labels]
        corners = np.array([annotation.box for annotation in annotations], float).reshape(-1, 2, 2)
        if entry.in_fractions:
            corners = corners * facts.size
        ordered = np.sort(corners, axis=1).round(2)
        clipped = ordered.clip(0, facts.size if all(facts.size) else None)
        sides = clipped[:, 1] - clipped[:, 0]
        kept = (sides.min(axis=1) > 0) & (sides.max(axis=1) > 1)
        for repair, affected in {
            "had min and max swapped, and were put in order": (corners[:, 0] > corners[:, 1]).any(axis=1),
            "reached outside the image, and were clipped": kept & (abs(clipped - ordered) > 1).any(axis=(1, 2)),
            "have no area, and are left out": ~kept,
        }.items():
            self.repairs[repair] += [entry.id] * affected.sum()

        annotations = [annotation for annotation, keep in zip(annotations, kept, strict=True) if keep]
        areas = zip(annotations, sides[kept].prod(axis=1), strict=True)
        return Record(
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

    def notes(self) -> list[str]:
        repairs = ((repair, ids) for repair, ids in self.repairs.items() if ids)
        return [f"{len(ids)} boxes {repair}: in {some(list(dict.fromkeys(ids)))}" for repair, ids in repairs]


def _class_names(reader: Reader, entries: Sequence[Entry], wanted: Sequence[str] | None) -> list[str]:
    """In the files' own order if they have one, else sorted. The commonest spelling names a class."""
    counts = Counter(annotation.name.strip() for entry in entries for annotation in entry.annotations)
    spellings = defaultdict(list)
    for name in dict.fromkeys([*map(str.strip, reader.categories), *sorted(counts, key=class_key)]):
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

    cleaner = _Cleaner(names)
    records: dict[str, list[Record]] = {split: [] for split in splits}
    for split, listed in entries.items():
        inspected = map_in_threads(facts_of, listed, min(os.cpu_count() or 1, 8) if images else 1)
        for entry, facts in zip(listed, track(inspected, f"Checking {split}", len(listed)), strict=True):
            if isinstance(facts, RcnnError):
                reader.problems.append(str(facts))
            else:
                records[split].append(cleaner.record(entry, facts))
    reader.problems = list(dict.fromkeys(reader.problems))
    if strict:
        refuse(reader.problems, str(reader.root))

    ids = {class_key(name): category for name, category in reader.categories.items()}
    category_ids = [ids.get(class_key(name), label + 1) for label, name in enumerate(names)]
    return Dataset(names, records, category_ids, list(dict.fromkeys(reader.notes + cleaner.notes())))

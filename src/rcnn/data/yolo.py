"""YOLO labels, as Ultralytics, Darknet, LabelImg, CVAT, Roboflow, Label Studio and makesense write them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from rcnn.data.images import UNREAD_SUFFIXES, find_images
from rcnn.data.inventory import Inventory, stated_path
from rcnn.data.layout import Split, union
from rcnn.data.naming import role_of
from rcnn.data.outlines import fill_fractions
from rcnn.data.pairing import Sample
from rcnn.data.per_image import PerImageReader
from rcnn.data.reader import Annotation, Entry, some
from rcnn.data.shapes import Box, centred_box, enclosing_box
from rcnn.data.text import number, read_lines, read_start
from rcnn.data.yolo_names import ClassNames, is_name_list
from rcnn.data.yolo_yaml import Description, find_descriptions
from rcnn.errors import RcnnError

_LABEL_ROW = re.compile(r"^\s*\d+(\.0*)?([ \t,;]+[-+.\d]\S*?){4}", re.MULTILINE)
_BACKGROUND_FOLDER = re.compile(r"(background|negative|empty)s?", re.IGNORECASE)


def _has_key_points(values: Sequence[float]) -> bool:
    """Tell a box that is followed by (x, y, visibility) triples from a polygon."""
    flags = values[6::3]
    if len(values) < 7 or (len(values) - 4) % 3 or not set(flags) <= {0, 1, 2}:
        return False
    if 2 in flags or len(values) % 2:
        return True
    # A polygon along the image's edge can have 0 and 1 in those places too.
    x1, y1, x2, y2 = centred_box(*values[:4])
    points = zip(values[4::3], values[5::3], flags, strict=True)
    fits = min(x1, y1) > -0.01 and max(x2, y2) < 1.01
    return fits and all(x1 <= x <= x2 and y1 <= y <= y2 if seen else x == y == 0 for x, y, seen in points)


def is_polygon(values: Sequence[float], *, key_points: bool) -> bool:
    return len(values) >= 6 and len(values) % 2 == 0 and not key_points and not _has_key_points(values)


def _box(values: Sequence[float], where: str, *, key_points: bool) -> Box:
    if len(values) == 5 and not (0 <= values[4] <= 1 or values[4].is_integer()):
        raise RcnnError(f"{where}: {values[4]:g} is no confidence or track id; write a rotated box as its 4 corners")
    if is_polygon(values, key_points=key_points):
        box = enclosing_box(list(zip(values[::2], values[1::2], strict=True)))
    elif len(values) in (4, 5) or (key_points and len(values) > 5) or _has_key_points(values):
        box = centred_box(*values[:4])
    else:
        raise RcnnError(f"{where}: expected a class and a box or polygon, found {len(values) + 1} numbers")
    if max(map(abs, box)) > 2:
        raise RcnnError(f"{where}: coordinates must be fractions of the image's size, not pixels")
    return box


def _outside_sample(image: Path) -> Sample:
    """Label an image from outside the data folder as Ultralytics would: in the twin of `images`, or beside it."""
    twins = [f.parent / "labels" / image.relative_to(f) for f in image.parents if f.name.lower() == "images"]
    labels = [path.with_suffix(".txt") for path in (*twins, image.parent / "labels" / image.name, image)]
    return Sample(image, next(filter(Path.is_file, labels), None))


class YoloReader(PerImageReader):
    """This reader reads a text file for each image. An image with none, among labelled ones, is background."""

    title, suffix = "YOLO", ".txt"

    @staticmethod
    def looks_like_label(path: Path) -> bool:
        return bool(_LABEL_ROW.search(read_start(path)))

    @classmethod
    def recognises(cls, inventory: Inventory) -> bool:
        paired = (path for path in inventory.having(".txt") if inventory.image_index.named(path.stem))
        has_names = any(map(is_name_list, inventory.having(".txt", ".names", ".labels")))
        return any(has_names or cls.looks_like_label(path) for path in paired)

    def label_files(self) -> list[Path]:
        return [path for path in super().label_files() if not is_name_list(path) or self.looks_like_label(path)]

    @cached_property
    def _descriptions(self) -> list[Description]:
        return find_descriptions(self.inventory, self.named_file)

    @cached_property
    def class_names(self) -> ClassNames:
        return ClassNames(self.inventory, self._descriptions)

    @cached_property
    def whole_set(self) -> list[Sample]:
        """A folder with no labels at all, such as Kaggle's `test` or Ultralytics' `runs`, is not background."""
        samples = self.pairing.samples

        def branch(image: Path) -> tuple[str, ...]:
            folders = self.inventory.folders(image)
            return (*folders[:1], *filter(role_of, folders))

        labelled = {branch(sample.image) for sample in samples if sample.image and sample.label}

        def is_background(image: Path) -> bool:
            is_named_so = any(map(_BACKGROUND_FOLDER.fullmatch, self.inventory.folders(image)))
            return image.suffix.lower() not in UNREAD_SUFFIXES and (branch(image) in labelled or is_named_so)

        return [sample for sample in samples if sample.image and (sample.label or is_background(sample.image))]

    def declared_splits(self) -> dict[str, Split]:
        parts: dict[str, list[Split]] = {}
        missing = {}
        for description in self._descriptions:
            for name, locations in description.locations(self.root).items():
                for stated, found in locations.items():
                    if found:
                        parts.setdefault(name, []).append(partial(self._samples_at, found))
                    else:
                        missing[f"{description.file}: the {name} split is said to be at {stated}, which is missing"] = (
                            name
                        )
        splits = {name: union(locations) for name, locations in parts.items()}
        # Roboflow names splits that it did not write. But if labelled images are left over, a name was mistyped.
        is_mistyped = bool(splits and missing and self.undeclared(splits))
        for message, name in missing.items():
            if is_mistyped or name in parts or (splits and role_of(name) == "train"):
                fault = [Sample(None, None, fault=message)]
                splits[name] = union([splits.get(name, list), fault.copy])
            else:
                self.notes.append(message)
        splits = {name: split for name, split in splits.items() if split()} or super().declared_splits()
        if not self.whole_set and not any(sample.label for split in splits.values() for sample in split()):
            labels = [self.inventory.short(path) for path in self.label_files()]
            cause = f"no image has the name of a label file ({some(labels)})" if labels else "it has no .txt labels"
            raise RcnnError(f"{self.root} is not YOLO data: {cause}. Export the images with YOLO, COCO or VOC labels")
        return splits

    def _samples_at(self, location: Path) -> list[Sample]:
        if not location.is_dir():
            return self.listed_in(location)
        images = [path for path in find_images(location) if path not in self.inventory.derived_images]
        samples = [self.sample_of.get(image) or _outside_sample(image) for image in images]
        return [s for s in samples if s.label or (s.image and s.image.suffix.lower() not in UNREAD_SUFFIXES)]

    def named_in(self, listing: Path, line: str) -> Sample | None:
        sample = super().named_in(listing, line)
        if sample and sample.image:
            return sample
        outside = listing.parent / stated_path(line)
        return _outside_sample(outside) if outside.is_file() else None

    def without_label(self, sample: Sample, listing: Path) -> Sample:
        return sample

    def read(self, split: str) -> list[Entry]:
        names = self.class_names
        entries = super().read(split)
        self.categories |= names.categories()
        if not names.files:
            used = {annotation.name for entry in entries for annotation in entry.annotations} | set(self.categories)
            self.categories = {name: int(name) for name in sorted(used, key=int)}
            self.notes.append("the classes are called by their numbers; to name them, add classes.txt or data.yaml")
        self._report(split, self._splits[split]())
        return entries

    def _report(self, split: str, samples: Sequence[Sample]) -> None:
        if background := [sample.image for sample in samples if sample.image and not sample.label]:
            named = some([self.inventory.short(image) for image in background[:6]])
            unlabelled = f"{split}: {len(background)} images have no label file"
            orphans = [sample.label for sample in self.pairing.samples if sample.label and not sample.image]
            if len(samples) / 2 < len(background) <= 2 * len(orphans):  # most of a split is not background by design
                self.problems.append(
                    f"{unlabelled} ({named}), and {len(orphans)} label files have no image ({some(orphans)}); "
                    "give each label file its image's name"
                )
            else:
                self.notes.append(f"{unlabelled}, and count as background: {named}")
        if outside := [
            sample.image.parent for sample in samples if sample.image and sample.image not in self.sample_of
        ]:
            folders = some(list(dict.fromkeys(outside)))
            self.notes.append(f"{split}: {len(outside)} images come from outside {self.root}: in {folders}")

    def entry(self, sample: Sample) -> Entry:
        return replace(super().entry(sample), in_fractions=True)

    def read_label(self, path: Path, image: Path | None) -> Entry:
        entry = Entry((image or path).stem, image, str(path))
        names = self.class_names.for_folder(path.parent, (image or path).parent)
        for line_number, line in read_lines(path):
            with self.collecting_problems():
                where = f"{path}, line {line_number}"
                label, *values = (number(word, where) for word in line.split())
                box = _box(values, where, key_points=names.key_points)
                has_mask = self.with_masks and is_polygon(values, key_points=names.key_points)
                outline = partial(fill_fractions, values) if has_mask else None
                entry.annotations.append(Annotation(names.name_of(label, where), box, outline=outline))
        return entry

    def reasons(self) -> dict[Path, str]:
        return super().reasons() | dict.fromkeys(self.class_names.files, "")


def yolo_line(label: int, box: Iterable[float], size: tuple[int, int]) -> str:
    (x1, y1, x2, y2), (width, height) = box, size
    values = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
    return " ".join([str(label), *(f"{value:.8f}" for value in values)]) + "\n"

"""Writing a corrected copy of a data set. The user's own files are only read."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn.cache.disk import require_space
from rcnn.data.inventory import ARCHIVE_SUFFIXES, Inventory
from rcnn.data.layout import LayoutReader
from rcnn.data.pairing import Sample
from rcnn.data.reader import Entry, Reader
from rcnn.data.records import Record, class_key
from rcnn.errors import RcnnError, refuse
from rcnn.files import write_bytes
from rcnn.review.decisions import Decision, labels_digest, path_from
from rcnn.review.editors import EDITORS, Editor, NeedsAPerson
from rcnn.review.suspects import Label

_ROUNDING = 0.1
"""A label's box in a decision is within this many pixels of the box in its file."""


class LabelFiles:
    """This class knows which files hold each image's labels."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    @cached_property
    def samples(self) -> dict[Path | None, list[Sample]]:
        samples = defaultdict(list)
        for sample in self.reader.whole_set if isinstance(self.reader, LayoutReader) else []:
            samples[sample.image].append(sample)
        return dict(samples)

    def of(self, record: Record) -> list[Path]:
        return [sample.label for sample in self.samples.get(record.file, []) if sample.label]

    def new_file(self, record: Record) -> Path:
        """A YOLO image may have no label file. Its new one goes where those of the images beside it are."""
        for image, (sample, *_) in self.samples.items():
            if image and sample.label and image.parent == record.file.parent:
                return sample.label.with_stem(record.file.stem)
        raise NeedsAPerson("no image in its folder has a label file")


class Mended(NamedTuple):
    """`files` has the new content of each changed file. `left` says which accepted suggestions were not applied."""

    files: dict[Path, bytes]
    left: list[str]


def _position(label: Label, entry: Entry, size: tuple[int, int], taken: set[int]) -> int:
    """Find a label among its image's annotations. Of equal ones the last is taken, so that the first stays."""
    for position, annotation in reversed(list(enumerate(entry.annotations))):
        corners = np.reshape(annotation.box, (2, 2)) * (size if entry.in_fractions else 1)
        distance = abs(np.sort(corners, axis=0).clip(0, size).ravel() - label.box).max()
        is_counted = not (annotation.difficult or annotation.crowd)
        is_alike = distance <= _ROUNDING and class_key(annotation.name) == class_key(label.name)
        if is_alike and is_counted and position not in taken:
            taken.add(position)
            return position
    raise RcnnError(f"{entry.origin} has no {label.name} at {list(label.box)}, so the decisions do not fit it")


def _edit(editor: Editor, entry: Entry, size: tuple[int, int], decisions: Sequence[Decision]) -> list[str]:
    """Apply one image's decisions, and return a sentence on each that could not be applied."""
    places, left = editor.places(entry), []
    taken: set[int] = set()
    for decision in decisions:
        old, new = decision.label, decision.suggestion
        place = places[_position(old, entry, size, taken)] if old else None
        try:
            if new is None:
                editor.remove(place)
            elif old is None:
                editor.add(entry, new.name, new.box, size)
            elif new.name != old.name:
                editor.rename(place, entry, new.name)
            else:
                editor.move(place, new.box, size)
        except NeedsAPerson as reason:
            left.append(f"{decision.path} ({decision.kind}): {reason}")
    return left


def _by_record(
    accepted: Sequence[Decision], records: Iterable[Record], classes: Sequence[str], root: Path
) -> dict[Record, list[Decision]]:
    """Refuse all the decisions if any is about an image, or labels, that have changed since the review."""
    by_path, found, problems = {path_from(root, record): record for record in records}, defaultdict(list), []
    for decision in accepted:
        record = by_path.get(decision.path)
        if record is None or record.digest != decision.image_digest:
            problems.append(f"{decision.path} is not in {root}, or is another image now")
        elif labels_digest(record, classes) != decision.labels_digest:
            problems.append(f"the labels of {decision.path} have changed since the review")
        elif decision.suggestion and decision.suggestion.name not in classes:
            problems.append(f"the data has no class {decision.suggestion.name!r}")
        else:
            found[record].append(decision)
    refuse(list(dict.fromkeys(problems)), "the decisions, which do not fit these labels (review them again)")
    return found


def mend(reader: Reader, records: Iterable[Record], classes: Sequence[str], decisions: Sequence[Decision]) -> Mended:
    """Work out the accepted edits, without writing anything."""
    if type(reader) not in EDITORS or not isinstance(reader, LayoutReader):
        raise RcnnError(f"{type(reader).__name__}'s labels cannot be written; VOC, COCO, YOLO, LabelMe and CVAT can")
    accepted = [decision for decision in decisions if decision.decision == "accept"]
    files, left = LabelFiles(reader), []
    editors: dict[Path, Editor] = {}
    for record, own in _by_record(accepted, records, classes, reader.root).items():
        if record.file not in files.samples:
            raise RcnnError(f"{record.file} is outside {reader.root}; name a folder that holds it, with --data")
        for sample in files.samples[record.file]:
            try:
                path = sample.label or files.new_file(record)
            except NeedsAPerson as reason:
                left += [f"{decision.path} ({decision.kind}): {reason}" for decision in own]
                continue
            if path not in editors:
                editors[path] = EDITORS[type(reader)](path, reader)
            left += _edit(editors[path], reader.entry(sample), record.size, own)
    return Mended({path: editor.content() for path, editor in editors.items()}, list(dict.fromkeys(left)))


def write_copy(reader: Reader, changed: dict[Path, bytes], out: Path) -> None:
    """Copy the images and labels into `out`, with the `changed` files in place of the user's."""
    root = reader.root
    sources = [path for path in reader.inventory.files if path.suffix.lower() not in ARCHIVE_SUFFIXES]
    names = {path.relative_to(root).parts[0] for path in [*sources, *changed]}
    if out.resolve().is_relative_to(root.resolve()):
        raise RcnnError(f"{out} is inside the data, where a copy would be read as more data. Choose another --out.")
    if out.is_file() or Inventory(out).images or any((out / name).exists() for name in names):
        raise RcnnError(f"{out} holds images or labels already, and those are never replaced. Choose a new folder.")
    require_space({out: sum(path.stat().st_size for path in sources)})

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:  # so that no half of a copy is ever trained on
        for path in sources:
            copy = Path(scratch, path.relative_to(root))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        for path, content in changed.items():
            write_bytes(Path(scratch, path.relative_to(root)), content)
        for name in names:
            Path(scratch, name).rename(out / name)

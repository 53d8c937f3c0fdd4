"""Telling a data set's format from its files."""

from pathlib import Path

import numpy as np

from rcnn.data.coco import CocoReader
from rcnn.data.cvat import CvatReader
from rcnn.data.inventory import ARCHIVE_SUFFIXES, LABEL_SUFFIXES, Inventory
from rcnn.data.labelme import LabelMeReader
from rcnn.data.layout import LayoutReader
from rcnn.data.loading import load_dataset
from rcnn.data.naming import role_of
from rcnn.data.reader import WHOLE_SET, Reader, data_path, some
from rcnn.data.records import Dataset, class_key
from rcnn.data.voc import VocReader
from rcnn.data.yolo import YoloReader
from rcnn.data.yolo_yaml import YAML_SUFFIXES, find_descriptions
from rcnn.errors import RcnnError

READERS: dict[str, type[Reader]] = {
    "voc": VocReader,
    "coco": CocoReader,
    "labelme": LabelMeReader,
    "cvat": CvatReader,
    "yolo": YoloReader,
}
_ROUNDING = 2
"""A conversion to another format may move a box's side by this many pixels."""


def open_data(root: str | Path, format: str | None = None) -> Reader:
    """Open a folder, or an annotation file in it. With no `format`, that is recognised from the files."""
    path = data_path(root)
    if format is not None:
        if format not in READERS:
            raise RcnnError(f"there is no data format {format!r}; choose from {', '.join(READERS)}")
        return READERS[format](path)
    if path.is_file():
        return _open_file(path)

    inventory = Inventory(path)
    formats = recognised_formats(inventory)
    if not formats:
        raise RcnnError(_no_labels(inventory))

    def opened(name: str) -> Reader:
        reader = READERS[name](path)
        reader.inventory = inventory
        return reader

    return opened(formats[0] if len(formats) == 1 else _fullest_format({name: opened(name) for name in formats}))


def recognised_formats(inventory: Inventory) -> list[str]:
    formats = [name for name, reader in READERS.items() if reader.recognises(inventory)]
    if formats:
        return formats
    # A YAML file may point at other folders, and labels may have lost their images.
    is_yolo = find_descriptions(inventory, None) or any(map(YoloReader.looks_like_label, inventory.having(".txt")))
    return ["yolo"] if is_yolo else []


def _open_file(path: Path) -> Reader:
    suffix = path.suffix.lower()
    if suffix in YAML_SUFFIXES:
        return YoloReader(path)
    for reader in (CocoReader, CvatReader):
        if suffix == reader.suffix and reader.looks_like_table(path):
            return reader(path)
    folder = LayoutReader.folder_of(path)
    raise RcnnError(f"{path} is not a COCO, CVAT or YOLO YAML file; name the data's folder, such as {folder}")


def _no_labels(inventory: Inventory) -> str:
    message = f"{inventory.root} has {len(inventory.images)} images, and no labels in a format that can be read."
    if archives := inventory.having(*ARCHIVE_SUFFIXES):
        return f"{message} Unzip {some(list(map(inventory.short, archives)))} first."
    if others := inventory.having(*LABEL_SUFFIXES):
        names = some(list(map(inventory.short, others)))
        return f"{message} Export them as COCO, VOC, YOLO, LabelMe or CVAT for images; these files are none: {names}"
    return f"{message} Name the folder that holds both the images and their labels."


def _fullest_format(readers: dict[str, Reader]) -> str:
    """Choose among several formats in one folder, if the others are only conversions of it or of a part of it."""
    datasets, ranks = {}, {}
    for name, reader in readers.items():
        with reader.collecting_problems():
            datasets[name] = load_dataset(reader, [WHOLE_SET], images=False, strict=False)
            labelled = sum(1 for record in datasets[name].splits[WHOLE_SET] if record.path and len(record.labels))
            ranks[name] = labelled, len(set(map(role_of, reader.split_names())))
    chosen = max(readers, key=lambda name: ranks.get(name, ()))
    for name, dataset in datasets.items():
        if differing := _differing_images(datasets[chosen], dataset):
            root, inventory = readers[name].root, readers[name].inventory
            sources = [
                next((entry.origin for entry in readers[key].read(WHOLE_SET) if entry.image == differing[0]), "nothing")
                for key in (chosen, name)
            ]
            raise RcnnError(
                f"{root} has both {chosen} and {name} labels, which differ on "
                f"{some(list(map(inventory.short, differing)))} (compare {sources[0]} with {sources[1]}). "
                f"Choose with data={chosen} or data={name}; for `rcnn audit` and `evaluate`, with --format"
            )
    return chosen


def _differing_images(chosen: Dataset, other: Dataset) -> list[Path]:
    """List the images on which `other` has objects that are not those of `chosen`."""
    ours = {record.path: record for record in chosen.splits[WHOLE_SET]}
    our_names, their_names = ([class_key(name) for name in dataset.classes] for dataset in (chosen, other))
    differing = []
    for record in other.splits[WHOLE_SET]:
        if record.path is None or not len(record.labels):
            continue
        twin = ours.get(record.path)
        if twin is None or len(twin.labels) != len(record.labels):
            differing.append(record.path)
            continue
        matches = abs(record.boxes[:, None] - twin.boxes).max(axis=2) <= _ROUNDING
        if not set(our_names).isdisjoint(their_names):  # else one of them has only numbers
            matches &= np.array(their_names)[record.labels, None] == np.array(our_names)[twin.labels]
        if not matches.any(axis=1).all():
            differing.append(record.path)
    return differing

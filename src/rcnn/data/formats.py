"""Telling a data set's format from its files."""

from pathlib import Path

from rcnn.data.coco import CocoReader
from rcnn.data.reader import Reader
from rcnn.data.voc import VocReader
from rcnn.data.yolo import NAME_LISTS, YoloReader
from rcnn.errors import RcnnError
from rcnn.files import find_files

READERS: dict[str, type[Reader]] = {"voc": VocReader, "coco": CocoReader, "yolo": YoloReader}


def open_data(root: Path, format: str | None = None) -> Reader:
    if format is None:
        files = [root] if root.is_file() else find_files(root, {".xml", ".json", ".yaml", ".yml", ".txt", ".names"})
        marks = {path.suffix.lower() for path in files} | {path.name for path in files}
        is_yolo = marks & {".yaml", ".yml", *NAME_LISTS}
        format = "voc" if ".xml" in marks else "yolo" if is_yolo else "coco" if ".json" in marks else "voc"
    if format not in READERS:
        raise RcnnError(f"there is no data format {format!r}; choose from {', '.join(READERS)}")
    return READERS[format](root)

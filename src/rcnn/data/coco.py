"""COCO instances files, as COCO itself, CVAT, Roboflow and Label Studio lay them out."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import FiniteFloat

from rcnn.data.reader import WHOLE_SET, Annotation, Entry, Reader, stated_path
from rcnn.data.text import read_json
from rcnn.errors import RcnnError
from rcnn.files import find_files

Xywh = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
_FLICKR_PHOTO = re.compile(r"/(\d+)_[^/]*$")
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "labels_")


@dataclass(slots=True)
class _Image:
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None
    flickr_url: str | None = None


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    category_id: int | str
    bbox: Xywh
    iscrowd: bool | None = False
    area: float | None = None


@dataclass(slots=True)
class _Category:
    id: int | str
    name: str | int


@dataclass
class _Instances:
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = field(default_factory=list)


def image_ids_by_name(path: Path) -> dict[str, int | str]:
    return {stated_path(image.file_name).name: image.id for image in read_json(path, _Instances).images}


class CocoReader(Reader):
    """A split is a file: `instances_NAME.json`, `NAME/_annotations.coco.json` or `NAME.json`."""

    def __init__(self, root: str | Path) -> None:
        super().__init__(root)
        if self.root.is_file():
            files, folder = [self.root], self.root.absolute().parent
            self.root = folder.parent if folder.name == "annotations" else folder
        else:
            files = [path for path in find_files(self.root, {".json"}) if not path.name.startswith(_OTHER_TASKS)]
        if not files:
            raise RcnnError(f"{self.root} has no COCO annotations (.json files); is it VOC or YOLO data?")
        stems = [path.stem.removeprefix("instances_") for path in files]
        self._files = {
            path.parent.name if stem.startswith("_annotations") or stems.count(stem) > 1 else stem: path
            for stem, path in zip(stems, files, strict=True)
        }

    def split_names(self) -> list[str]:
        return [*self._files, WHOLE_SET] if len(self._files) == 1 else list(self._files)

    def read(self, split: str) -> list[Entry]:
        path = self._files.get(split) or next(iter(self._files.values()))
        document = read_json(path, _Instances)
        # Ids are compared as text: some tools quote them in one table and not in another.
        names = {str(category.id): str(category.name) for category in document.categories}
        used = {str(annotation.category_id) for annotation in document.annotations}
        for category in document.categories:
            if str(category.id) in used or str(category.name) not in self.categories:
                self.categories[str(category.name)] = category.id

        entries: dict[str, Entry] = {}
        for image in document.images:
            if str(image.id) in entries:
                self.problems.append(f"{path}: two images have the id {image.id}")
            entries[str(image.id)] = self._entry(image, path, split)
        for index, annotation in enumerate(document.annotations):
            image_id, category_id = str(annotation.image_id), str(annotation.category_id)
            if image_id in entries and category_id in names:
                x, y, width, height = annotation.bbox
                box, crowd = (x, y, x + width, y + height), bool(annotation.iscrowd)
                entries[image_id].annotations.append(Annotation(names[category_id], box, False, crowd, annotation.area))
            else:
                unknown = f"category {category_id}" if image_id in entries else f"image {image_id}"
                self.problems.append(f"{path}: annotation {index} names {unknown}, which the file does not list")
        return list(entries.values())

    def _entry(self, image: _Image, path: Path, split: str) -> Entry:
        stated = stated_path(image.file_name)
        entry = Entry(image.id, None, f"{path}, image {image.file_name}")
        with self.collecting_problems():
            entry.image = self.images.find(stated.stem, [split, *stated.parts[:-1]], stated.suffix)
        if image.width and image.height:
            entry.stated_size = round(image.width), round(image.height)
        if photo := _FLICKR_PHOTO.search(image.flickr_url or ""):
            entry.photo_id = photo[1]
        return entry

"""The inputs of `rcnn detect`: the images and videos among the user's paths, and the frames of the videos."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import rcnn
from rcnn.data.coco import image_ids_by_name
from rcnn.data.images import SUFFIXES, UNREAD_SUFFIXES, VIDEO_SUFFIXES, Frame, is_video
from rcnn.errors import RcnnError, refuse
from rcnn.files import find_files
from rcnn.reports.found import Source, distinct_names

Picture = tuple[Source, Frame | None]
"""A picture is a frame of a video, or an image file, which is yet to be read."""


def _files_in(folder: Path, picture_folders: Sequence[Path]) -> list[Path]:
    files = find_files(folder, SUFFIXES | UNREAD_SUFFIXES | VIDEO_SUFFIXES)
    for ours in map(Path.resolve, picture_folders):
        if folder.resolve() in ours.parents:
            files = [path for path in files if ours not in path.resolve().parents]
    if not files:
        images, videos = ", ".join(sorted(SUFFIXES)), ", ".join(sorted(VIDEO_SUFFIXES))
        raise RcnnError(f"{folder} holds no images ({images}) and no videos ({videos})")
    return files


def find_sources(paths: Sequence[Path], picture_folders: Sequence[Path], coco_images: Path | None) -> list[Source]:
    """Return each file once. The search of a folder passes over the `picture_folders` inside it."""
    found = (file for path in paths for file in (_files_in(path, picture_folders) if path.is_dir() else [path]))
    files = list({path.absolute(): path for path in found}.values())
    # A phone saves a.mov beside a.jpg. Their outputs cannot collide, so the photo's labels keep its name.
    names: dict[Path, Path] = {}
    for kind in filter(None, ([path for path in files if not is_video(path)], list(filter(is_video, files)))):
        names |= zip(kind, distinct_names(kind), strict=True)
    if coco_images is None:
        return [Source(path, names[path], names[path].as_posix()) for path in files]
    ids = image_ids_by_name(coco_images)
    refuse([f"it does not list {path.name}" for path in files if path.name not in ids], str(coco_images))
    return [Source(path, names[path], ids[path.name]) for path in files]


def pictures(sources: Sequence[Source], every: int, failures: list[str]) -> Iterator[Picture]:
    """Yield the images, and `every`-th frames. A video's fault is added to `failures`, and ends that video alone."""
    for source in sources:
        if not is_video(source.path):
            yield source, None
            continue
        try:
            for frame in rcnn.read_video(source.path, every):
                yield source, frame
        except RcnnError as error:
            failures.append(str(error))


def expected_pictures(source: Source, every: int) -> int:
    if not is_video(source.path):
        return 1
    from rcnn.inference.video import expected_frames  # FFmpeg is loaded only for videos

    return math.ceil(expected_frames(source.path) / every)

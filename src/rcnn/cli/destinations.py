"""The outputs of `rcnn detect`: which files they are, whether they may be written, and their writers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rcnn.data.images import is_video
from rcnn.data.text import read_lines
from rcnn.errors import RcnnError
from rcnn.model.interface import BaseDetector
from rcnn.outputs import Outputs
from rcnn.reports import exports, image_files
from rcnn.reports.found import Source, Writer, output_file

_OUTPUTS = Outputs("detect")


@dataclass
class Destinations:
    """These are the output options of the command."""

    json: Path | None
    csv: Path | None
    counts: Path | None
    coco: Path | None
    draw: Path | None
    voc: Path | None
    yolo: Path | None
    masks: Path | None

    @property
    def tables(self) -> list[Path]:
        return [path for path in (self.json, self.csv, self.counts, self.coco) if path]

    @property
    def label_folders(self) -> list[Path]:
        return list({folder.resolve(): folder for folder in (self.voc, self.yolo) if folder}.values())

    @property
    def map_folders(self) -> list[Path]:
        return [self.masks / image_files.CLASS_MAPS, self.masks / image_files.OBJECT_MAPS] if self.masks else []

    @property
    def picture_folders(self) -> list[Path]:
        """What an earlier run drew into these folders is not to be taken for input."""
        return [self.draw, *self.map_folders] if self.draw else self.map_folders


def _label_files(to: Destinations, sources: Sequence[Source], classes: Sequence[str]) -> list[Path]:
    labels = []
    for folder, suffix in (to.voc, ".xml"), (to.yolo, ".txt"):
        if folder:
            labels += [path for source in sources for path in source.files_in(folder, suffix)]
    if to.yolo:
        listing = to.yolo / "classes.txt"
        if listing in labels or not listing.exists():
            labels.append(listing)
        elif [line for _, line in read_lines(listing)] != image_files.yolo_names(classes):
            raise RcnnError(f"{listing} lists other classes than the detector's; choose another folder")
    return labels


def _pictures(to: Destinations, source: Source) -> list[Path]:
    pictures = [path for folder in to.map_folders for path in source.files_in(folder, ".png")]
    if to.draw:
        pictures.append(output_file(to.draw, source.name, ".mp4" if is_video(source.path) else ".jpg"))
    if is_video(source.path):
        pictures += [path for folder in to.label_folders for path in source.files_in(folder, ".jpg")]
    return pictures


def check(to: Destinations, detector: BaseDetector, sources: Sequence[Source], other_inputs: Sequence[Path]) -> None:
    """Refuse, before any work, the outputs that the detector cannot give or that would replace a user's file."""
    if to.masks and not detector.has_masks:
        raise RcnnError("--masks needs a detector with masks; train one with masks=head")
    _OUTPUTS.check(
        to.tables + [path for source in sources for path in _pictures(to, source)],
        inputs=[*(source.path for source in sources), *other_inputs],
        labels=_label_files(to, sources, detector.classes),
    )


@contextmanager
def writers(to: Destinations, detector: BaseDetector, sources: Sequence[Source]) -> Iterator[list[Writer]]:
    """Yield a writer for each output, or one for the terminal. Tables and videos are complete when the block ends."""
    classes, has_videos = detector.classes, any(is_video(source.path) for source in sources)
    columns = exports.FRAME_COLUMNS if has_videos else exports.IMAGE_COLUMNS
    with ExitStack() as stack:
        enter = stack.enter_context
        for path in to.tables:
            enter(_OUTPUTS.writing(path))
        wanted = [
            to.json and enter(exports.to_json(to.json, classes)),
            to.csv and enter(exports.to_csv(to.csv, classes, columns, with_areas=detector.has_masks)),
            to.counts and enter(exports.to_counts(to.counts, classes, columns)),
            to.coco and enter(exports.to_coco(to.coco, detector.category_ids)),
            to.draw and image_files.to_drawings(to.draw, classes, _OUTPUTS),
            *(image_files.to_frames(folder, _OUTPUTS) for folder in to.label_folders),
            to.voc and image_files.to_voc(to.voc, classes),
            to.yolo and image_files.to_yolo(to.yolo, classes),
            to.masks and image_files.to_maps(to.masks, classes, _OUTPUTS),
        ]
        if to.draw and has_videos:
            from rcnn.reports.drawn_video import to_drawn_videos  # FFmpeg is loaded only for videos

            wanted.append(enter(to_drawn_videos(to.draw, classes, _OUTPUTS)))
        yield [writer for writer in wanted if callable(writer)] or [exports.to_terminal(classes)]

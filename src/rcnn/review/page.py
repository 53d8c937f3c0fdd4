"""The review's page: one file that opens offline, and saves the user's decisions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from rcnn.data.images import load_image, resize
from rcnn.data.records import Record
from rcnn.reports.drawing import jpeg_url
from rcnn.review.decisions import Question
from rcnn.review.mending import LabelFiles
from rcnn.review.suspects import Suspect
from rcnn.tensors import digest

_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("rcnn.review", ""), autoescape=True, trim_blocks=True)
_CONTEXT, _LEAST_WINDOW, _CROP_SIDE = 2.2, 96, 360


class Crop(NamedTuple):
    """A crop is a JPEG, as a URL, of the window of an image that starts at `x` and `y`."""

    url: str
    x: int
    y: int
    width: int
    height: int


def crop_around(suspect: Suspect, image: np.ndarray) -> Crop:
    boxes = np.array([own.box for own in (suspect.label, suspect.suggestion) if own])
    low, high, size = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0), np.array(suspect.record.size)
    extent = np.minimum(max(_CONTEXT * (high - low).max(), _LEAST_WINDOW), size).astype(int)
    x, y = ((low + high - extent) / 2).clip(0, size - extent).astype(int).tolist()
    width, height = extent.tolist()
    shown = (extent * _CROP_SIDE / extent.max()).round().clip(min=1).astype(int).tolist()
    picture = Image.fromarray(resize(np.ascontiguousarray(image[y : y + height, x : x + width]), tuple(shown)))
    return Crop(jpeg_url(picture), x, y, width, height)


def _other_boxes(suspect: Suspect, crop: Crop) -> list[list[float]]:
    """Return the image's other labels that show in the crop."""
    boxes = np.delete(suspect.record.boxes, [] if suspect.row is None else [suspect.row], axis=0).astype(float)
    low, high = (crop.x, crop.y), (crop.x + crop.width, crop.y + crop.height)
    return boxes[((boxes[:, :2] < high) & (boxes[:, 2:] > low)).all(axis=1)].round(1).tolist()


def as_json(suspect: Suspect, split: str, label_files: LabelFiles) -> dict[str, Any]:
    """`class` and `box` are the label's. A missing object has no label, so they are then the suggestion's."""
    subject, suggestion = suspect.subject, suspect.suggestion
    return {
        "path": str(suspect.record.file),
        "kind": suspect.kind,
        "class": subject.name,
        "box": subject.box,
        "score": round(suspect.score, 4),
        "suggestion": suggestion and {"class": suggestion.name, "box": suggestion.box},
        "split": split,
        "label_file": next(map(str, label_files.of(suspect.record)), None),
    }


def render_page(
    run: Path, questions: Mapping[Suspect, Question], splits: Mapping[Record, str], label_files: LabelFiles
) -> str:
    suspects = list(questions)
    crops: dict[Suspect, Crop] = {}
    for record in dict.fromkeys(suspect.record for suspect in suspects):
        image = load_image(record.file)
        crops |= {suspect: crop_around(suspect, image) for suspect in suspects if suspect.record is record}
    cards = [
        {
            "suspect": suspect,
            "crop": crops[suspect],
            "others": _other_boxes(suspect, crops[suspect]),
            "classes": _classes(suspect),
            "facts": as_json(suspect, splits[suspect.record], label_files),
            "question": asdict(question),
        }
        for suspect, question in questions.items()
    ]
    return _PAGES.get_template("review.html.jinja").render(
        run=run,
        image_count=len(splits),
        cards=cards,
        kinds=Counter(suspect.kind for suspect in suspects).most_common(),
        classes=sorted(Counter(name for suspect in suspects for name in _classes(suspect)).items()),
        identity=digest(*questions.values()),
        script=files("rcnn.review").joinpath("review.js").read_text("utf-8"),
    )


def _classes(suspect: Suspect) -> Sequence[str]:
    return sorted({own.name for own in (suspect.label, suspect.suggestion) if own})

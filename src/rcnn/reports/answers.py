"""The first part of the report, which answers: is it good enough, what does it miss, and what should I do next?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from rcnn.data.images import load_image, resize
from rcnn.data.records import Dataset, Record
from rcnn.evaluation.counts import Counts
from rcnn.evaluation.voc import Objects, Results
from rcnn.reports.drawing import caption, jpeg_url

HEADER = ("class", "objects", "precision", "recall", "F1", "count error", "count bias")
_WORST_IMAGES, _SIDE = 6, 640
_MOST_CAPTIONS = 12
_RIGHT, _MISSED, _WRONG = (255, 255, 255), (255, 193, 7), (255, 110, 199)


def rows_of(counts: Counts, classes: Sequence[str]) -> list[list[object]]:
    """Return the figures under `HEADER` for each class, and then for all the objects together."""
    named = [*((name, counts.figures(label)) for label, name in enumerate(classes)), ("all objects", counts.figures())]
    return [[name, *figures.values()] for name, figures in named]


def with_mistakes(counts: Counts, image: int, record: Record, classes: Sequence[str]) -> Image.Image:
    """Draw an image's right detections, missed objects and wrong detections, each in a colour of its own."""
    scale = _SIDE / max(record.size)
    width, height = (max(round(side * scale), 1) for side in record.size)
    picture = Image.fromarray(resize(load_image(record.file), (width, height)))
    canvas, found, truth = ImageDraw.Draw(picture), counts.judged.results, counts.truth
    for box in found.boxes[(found.images == image) & counts.judged.correct] * scale:
        canvas.rectangle(box.tolist(), outline=_RIGHT)
    kinds: list[tuple[str, tuple[int, ...], Objects | Results, np.ndarray]] = [
        ("missed", _MISSED, truth, counts.is_missed & (truth.images == image)),
        ("wrong", _WRONG, found, ~counts.judged.correct & (found.images == image)),
    ]
    for word, colour, rows, is_shown in kinds:
        for box, label in zip((rows.boxes[is_shown] * scale).tolist(), rows.labels[is_shown], strict=True):
            canvas.rectangle(box, outline=colour, width=2)
            if counts.mistakes[image].sum() <= _MOST_CAPTIONS:  # more would hide the image
                caption(canvas, f"{word} {' '.join(classes[label].split())}", box[0], box[1], 12, colour)
    return picture


def _worst_images(counts: Counts, dataset: Dataset) -> list[tuple[str, str]]:
    totals, pictures = counts.mistakes.sum(axis=1), []
    for image in np.argsort(-totals, kind="stable")[: min(_WORST_IMAGES, np.count_nonzero(totals))]:
        record, (missed, wrong) = dataset.splits["test"][image], counts.mistakes[image]
        picture = with_mistakes(counts, image, record, dataset.classes)
        pictures.append((jpeg_url(picture), f"{record.file.name}: {missed} missed, {wrong} wrong"))
    return pictures


def answers(counts: Counts, dataset: Dataset) -> dict[str, Any]:
    """Return what the page shows. The confusion matrix leaves out the classes that have nothing in it."""
    names, matrix = np.array([*dataset.classes, "background"]), counts.confusion
    is_used = np.append((matrix + matrix.T)[:-1].any(axis=1), values=True)  # the background always is
    return {
        "overall": counts.figures(),
        "intervals": counts.intervals,
        "header": HEADER,
        "rows": rows_of(counts, dataset.classes),
        "confusion": list(zip(names[is_used].tolist(), matrix[is_used][:, is_used].tolist(), strict=True)),
        "worst_images": _worst_images(counts, dataset),
    }

"""The writers of `rcnn detect` that put all images and frames into one table or list."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rcnn.evaluation.result_files import coco_rows
from rcnn.evaluation.voc import Results
from rcnn.files import atomic, csv_rows
from rcnn.regions import as_arrays
from rcnn.reports.found import Found, Writer
from rcnn.reports.mask_formats import run_lengths

IMAGE_COLUMNS = ("image",)
FRAME_COLUMNS = ("image", "frame", "time")


@contextmanager
def _json_list(path: Path) -> Iterator[Callable[[Any], None]]:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as stream:
        separators = chain(["\n"], repeat(",\n"))
        stream.write("[")
        yield lambda item: print(next(separators), json.dumps(item), sep="", end="", file=stream)
        stream.write("\n]\n")


@contextmanager
def to_json(path: Path, classes: Sequence[str]) -> Iterator[Writer]:
    def item(found: Found) -> dict[str, Any]:
        detections = [{"class": classes[label], "score": score, "box": box} for label, score, box in found.rows()]
        if found.has_masks:
            detections = [{**one, "area": area} for one, area in zip(detections, found.areas, strict=True)]
        return {**found.origin, "width": found.size[0], "height": found.size[1], "detections": detections}

    with _json_list(path) as append:
        yield lambda found: append(item(found))


@contextmanager
def to_coco(path: Path, category_ids: Sequence[int | str]) -> Iterator[Writer]:
    def write(found: Found) -> None:
        rows = coco_rows(Results.of([as_arrays(found.detections)]), [found.image_id], category_ids)
        if found.has_masks:
            for row, patch in zip(rows, found.patches(), strict=True):
                row["segmentation"] = run_lengths(patch, found.size)
        for row in rows:
            append(row)

    with _json_list(path) as append:
        yield write


@contextmanager
def to_csv(path: Path, classes: Sequence[str], first_columns: Sequence[str], *, with_areas: bool) -> Iterator[Writer]:
    def write(found: Found) -> None:
        origin = [found.origin.get(column) for column in first_columns]
        for position, (label, score, box) in enumerate(found.rows()):
            row = [*origin, classes[label], score, *box]
            append([*row, found.areas[position]] if with_areas else row)

    header = [*first_columns, "class", "score", "x1", "y1", "x2", "y2"]
    with csv_rows(path) as append:
        append([*header, "area"] if with_areas else header)
        yield write


def _count_column(name: str, classes: Sequence[str]) -> str:
    """A class that has the name of one of the first columns gets another, such as `frame (class)`."""
    if name.casefold() in FRAME_COLUMNS:
        while name in classes:
            name += " (class)"
    return name


@contextmanager
def to_counts(path: Path, classes: Sequence[str], first_columns: Sequence[str]) -> Iterator[Writer]:
    def write(found: Found) -> None:
        counts = Counter(found.detections["labels"].tolist())
        append([*map(found.origin.get, first_columns), *(counts[label] for label in range(len(classes)))])

    with csv_rows(path) as append:
        append([*first_columns, *(_count_column(name, classes) for name in classes)])
        yield write


def to_terminal(classes: Sequence[str]) -> Writer:
    def write(found: Found) -> None:
        lines = [f"  {classes[label]} {score:.2f} {[round(x) for x in box]}" for label, score, box in found.rows()]
        moment = f", frame {found.frame.index} at {found.frame.time:.2f} s" if found.frame else ""
        tqdm.write("\n".join([f"{found.source.path}{moment}: {len(lines)} found", *lines]))

    return write

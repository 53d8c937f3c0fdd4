"""Tables in the terminal."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rcnn.evaluation.scores import Scores
from rcnn.evaluation.segmentation import MaskScores

COCO_TITLES = {
    "ap": "COCO AP",
    "ap50": "COCO AP50",
    "ap75": "COCO AP75",
    "ap_small": "COCO AP small",
    "ap_medium": "COCO AP medium",
    "ap_large": "COCO AP large",
}


def cell(value: object) -> str:
    return "–" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell(value)) for value in row))  # Text, or rich would read [brackets] as markup
    console = Console()
    console.width = console.width if console.is_terminal else 1000
    console.print(table)


def ap_rows(classes: Sequence[str], columns: Iterable[Scores]) -> list[list[object]]:
    """Return a row for each class, one for mAP, and one for each of COCO's APs."""
    columns = list(columns)
    rows: list[list[object]] = [[name, *(scores.ap.get(name) for scores in columns)] for name in classes]
    rows.append(["mAP", *(scores.map for scores in columns)])
    rows.extend([title, *(scores.coco[key] for scores in columns)] for key, title in COCO_TITLES.items())
    return rows


def print_ap(classes: Sequence[str], columns: Mapping[str, Scores]) -> None:
    first = next(iter(columns.values()))
    print_table([f"class ({first.metric})", *columns], ap_rows(classes, columns.values()))


def mask_rows(classes: Sequence[str], scores: MaskScores) -> list[list[object]]:
    """Return the IoU and the mask AP of the background and of each class, and then their means."""
    rows: list[list[object]] = [["background", scores.background_iou, None]]
    rows.extend([name, scores.iou.get(name), scores.ap.get(name)] for name in classes)
    rows.append(["mIoU", scores.miou, None])
    rows.extend([title, None, scores.coco[key]] for key, title in COCO_TITLES.items())
    return rows


def print_mask_scores(classes: Sequence[str], scores: MaskScores) -> None:
    print_table([f"masks ({scores.images} images)", "IoU", "mask AP"], mask_rows(classes, scores))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        logging.getLogger(__name__).warning("Note: %s", note)

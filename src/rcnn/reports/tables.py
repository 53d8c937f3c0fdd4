"""Tables in the terminal."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rcnn.evaluation.scores import Scores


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
    columns = list(columns)
    rows: list[list[object]] = [[name, *(scores.ap.get(name) for scores in columns)] for name in classes]
    return [*rows, ["mAP", *(scores.map for scores in columns)]]


def print_ap(classes: Sequence[str], columns: Mapping[str, Scores]) -> None:
    first = next(iter(columns.values()))
    summary = [[f"COCO {name}", *(scores.coco[name] for scores in columns.values())] for name in first.coco]
    print_table([f"class ({first.metric})", *columns], ap_rows(classes, columns.values()) + summary)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        logging.getLogger(__name__).warning("Note: %s", note)

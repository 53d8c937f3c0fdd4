"""rcnn units."""

import re
from collections.abc import Sequence
from pathlib import Path

from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET, ImageFolderReader
from rcnn.errors import RcnnError
from rcnn.model.detector import Detector
from rcnn.outputs import Outputs
from rcnn.reports.drawing import save
from rcnn.reports.units import Unit, pick_units, top_responses, unit_grid


def _unit(text: str) -> Unit:
    if not re.fullmatch(r"\d+,\d+,\d+", text):
        raise RcnnError(f"a unit is ROW,COLUMN,CHANNEL, as in 3,3,42; got {text!r}")
    return Unit(*map(int, text.split(",")))


def show_units(
    detector: Detector, data: Path, split: str | None, chosen: Sequence[str], count: int, top: int, out: Path
) -> None:
    if out.suffix.lower() not in (".jpg", ".jpeg"):
        raise RcnnError(f"{out}: the picture's name must end in .jpg")
    outputs = Outputs("units")
    outputs.check([out])
    reader, split = (open_data(data), split) if split else (ImageFolderReader(data), WHOLE_SET)
    paths = [record.file for record in load_dataset(reader, [split]).splits[split]]
    responses = top_responses(detector, paths, list(map(_unit, chosen)), top)
    grid = unit_grid(detector.encoder, responses if chosen else pick_units(responses, count))
    with outputs.writing(out):
        save(grid, out)
    print(f"Wrote {out}")

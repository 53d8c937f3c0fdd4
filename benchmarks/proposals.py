"""Our selective search against OpenCV's, both in fast mode on one thread."""

from pathlib import Path

import cv2
import numpy as np
import torch
import typer
from common import records_of, timed

from rcnn import selective_search
from rcnn.data.images import load_image
from rcnn.evaluation.recall import Coverage
from rcnn.progress import track
from rcnn.proposals.opencv import opencv_search
from rcnn.reports.tables import print_table


def main(data: Path, split: str = "minival") -> None:
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    records, searches = records_of(data, split), {"rcnn": selective_search, "OpenCV": opencv_search}
    selective_search(records[0].file)  # loads the compiled code
    runs = {name: [] for name in searches}
    for record in track(records, "Searching"):
        image = load_image(record.file)
        for name, search in searches.items():
            runs[name].append(timed(search, image))

    rows = []
    for name, outcomes in runs.items():
        seconds, boxes = zip(*outcomes, strict=True)
        coverage = Coverage.of(records, [torch.from_numpy(found).float() for found in boxes])
        quality = coverage.mabo(2000), coverage.recall(2000), coverage.mabo(300), coverage.recall(300)
        rows.append([name, np.mean(seconds), round(np.mean(list(map(len, boxes)))), *quality])
    print_table(["", "seconds", "boxes", "MABO@2000", "recall@2000", "MABO@300", "recall@300"], rows)
    print(f"{rows[1][1] / rows[0][1]:.1f} times quicker, on {len(records)} images")


if __name__ == "__main__":
    typer.run(main)

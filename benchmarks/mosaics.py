"""Does a detector, with no option, treat a mosaic as its parts and an enlarged photo as the original?"""

import resource
import sys
from pathlib import Path

import cv2
import numpy as np
import typer
from common import timed

from rcnn import Detector
from rcnn.data.formats import open_data
from rcnn.data.images import load_image
from rcnn.data.splits import Splits, load_splits
from rcnn.evaluation.scores import score
from rcnn.evaluation.voc import Results
from rcnn.regions import as_arrays
from rcnn.reports.tables import print_table

app = typer.Typer()


def test_images(data: Path):
    dataset = load_splits(open_data(data), Splits())
    return dataset.classes, dataset.splits["test"]


def mosaic(images: list[np.ndarray], side: int) -> np.ndarray:
    """Lay images out in a square, repeating them as needed, each cut to the size of the smallest."""
    height, width, _ = np.min([image.shape for image in images], axis=0)
    parts = [images[index % len(images)][:height, :width] for index in range(side**2)]
    return np.vstack([np.hstack(parts[row * side : (row + 1) * side]) for row in range(side)])


@app.command()
def compare(run: Path, data: Path, images: int = 72) -> None:
    """Count the objects of 3×3 mosaics of the test images, and score the images enlarged to 12 megapixels."""
    detector, (classes, records) = Detector.load(run), test_images(data)
    rows, records = [], records[:images]
    for start in range(0, len(records) - 8, 9):
        whole = mosaic([load_image(record.file) for record in records[start : start + 9]], 3)
        parts = [part for strip in np.vsplit(whole, 3) for part in np.hsplit(strip, 3)]
        in_parts, in_whole = sum(len(found["boxes"]) for found in detector(parts)), len(detector(whole)["boxes"])
        rows.append([in_parts, in_whole, in_whole / in_parts])
    print_table(["objects in the parts", "in the mosaic", "ratio"], rows)

    rows = []
    for name, pixels in {"as they are": None, "at 12 megapixels": 12e6}.items():
        found, seconds = [], 0
        for record in records:
            image = load_image(record.file)
            factor = (pixels / np.prod(record.size)) ** 0.5 if pixels else 1
            spent, detections = timed(detector, cv2.resize(image, None, fx=factor, fy=factor), 0)
            found.append(as_arrays(detections | {"boxes": detections["boxes"] / factor}))
            seconds += spent / len(records)
        coco = score(Results.of(found), records, classes).coco
        rows.append([name, coco["ap50"], coco["ap"], seconds])
    print_table(["images", "AP50", "AP", "seconds"], rows)


@app.command()
def write(data: Path, out: Path, megapixels: float = 100) -> None:
    """Write one large mosaic of the test images."""
    images = [load_image(record.file) for record in test_images(data)[1]]
    side = int(np.ceil((megapixels * 1e6 / np.prod(images[0].shape[:2])) ** 0.5))
    cv2.imwrite(str(out), mosaic(images, side)[..., ::-1])


@app.command()
def memory(run: Path, image: Path) -> None:
    """Detect in one image, and print the peak memory of this process."""
    seconds, found = timed(Detector.load(run), image)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{len(found['boxes'])} objects in {seconds:.0f} s, with a peak of {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    app()

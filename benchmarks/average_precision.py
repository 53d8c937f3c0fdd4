"""VOC AP of a folder of comp4 files, against a loop over the detections."""

from pathlib import Path

import numpy as np
import typer
from common import print_ratio, side_by_side

from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.evaluation.result_files import read_comp4
from rcnn.evaluation.scores import score
from rcnn.evaluation.voc import Curve


def looped_map(results, records, class_count: int) -> float:
    """One detection at a time, as the devkit does it."""
    aps = []
    for label in range(class_count):
        images, _, scores, boxes = results.select(results.labels == label)
        truth = [(r.boxes[r.labels == label], r.ignored[r.labels == label]) for r in records]
        taken, correct = set(), []
        for row in np.argsort(-scores, kind="stable"):
            (objects, ignored), box = truth[images[row]], boxes[row]
            if not len(objects):
                correct.append(False)
                continue
            shared = (np.minimum(objects[:, 2:], box[2:]) - np.maximum(objects[:, :2], box[:2])).clip(0).prod(1)
            overlaps = shared / ((objects[:, 2:] - objects[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared)
            best = overlaps.argmax()
            if overlaps[best] < 0.5:
                correct.append(False)
            elif not ignored[best]:
                correct.append((images[row], best) not in taken)
                taken.add((images[row], best))
        count = sum((~ignored).sum() for _, ignored in truth)
        aps.append(Curve.of(np.array(correct), count).average_precision("voc07"))
    return float(np.mean(aps))


def main(results: Path, data: Path, split: str = "test") -> None:
    dataset = load_dataset(open_data(data), [split], images=False)
    records, classes = dataset.splits[split], dataset.classes
    found = read_comp4(results, records, classes)
    contenders = {
        "rcnn": lambda _: print(f"rcnn: mAP {score(found, records, classes).map:.6f}"),
        "the loop": lambda _: print(f"the loop: mAP {looped_map(found, records, len(classes)):.6f}"),
    }
    print_ratio(side_by_side(contenders, range(2)))


if __name__ == "__main__":
    typer.run(main)

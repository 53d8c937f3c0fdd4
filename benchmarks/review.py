"""Plant faults in a data set's labels, train on them, and count the faults among the review's first suspects.

    python benchmarks/review.py DATA/domains/aquarium --out runs/review-aquarium

If cleanlab is installed, its object-detection scores are given the same predictions. A run that is already in the
output folder is not trained again. Times are the CPU's, in this process.
"""

import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import typer
from planting import Fault, is_at, plant, write_coco

import rcnn
from rcnn.cli.review import open_subject
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET
from rcnn.data.records import Record
from rcnn.data.splits import seeded_sample
from rcnn.reports.tables import print_table
from rcnn.review.suspects import Opinion, find_suspects

Ranking = list[tuple[str, Sequence[float]]]
"""A ranking has each suspect's image and box, the most suspect first."""


def place_of(fault: Fault, ranking: Ranking) -> int | None:
    return next((place for place, suspect in enumerate(ranking, start=1) if is_at(fault, *suspect)), None)


def cleanlab_places(opinions: Mapping[Record, Opinion], class_count: int, faults: list[Fault]) -> dict[str, list]:
    """cleanlab ranks images. Its three scores for boxes are also put into one list, which is what we do."""
    from cleanlab.object_detection import rank

    labels = [{"bboxes": record.boxes, "labels": record.labels} for record in opinions]
    predictions = []
    for opinion in opinions.values():
        rows = np.column_stack([opinion.boxes, opinion.probabilities])
        predictions.append(np.empty(class_count, object))
        predictions[-1][:] = [rows[opinion.labels == label] for label in range(class_count)]
    names, given = [record.file.name for record in opinions], {"labels": labels, "predictions": predictions}
    images = [names[index] for index in rank.get_label_quality_scores(labels, predictions, verbose=False).argsort()]

    detected = [np.concatenate(list(by_class))[:, :4] for by_class in predictions]
    labelled, scored = [record.boxes for record in opinions], []
    for compute, boxes in [
        (rank.compute_overlooked_box_scores, detected),
        (rank.compute_badloc_box_scores, labelled),
        (rank.compute_swap_box_scores, labelled),
    ]:
        for name, scores, own in zip(names, compute(**given), boxes, strict=True):
            scored += [(score, name, tuple(box)) for score, box in zip(scores, own, strict=True) if score < 1]
    ranking = list(dict.fromkeys((name, box) for _, name, box in sorted(scored)))
    return {
        "cleanlab, boxes": [place_of(fault, ranking) for fault in faults],
        "cleanlab, images": [images.index(fault.image) + 1 for fault in faults],
    }


def print_places(opinions: Mapping[Record, Opinion], classes: list[str], faults: list[Fault]) -> None:
    ranking: Ranking = [(own.record.file.name, own.subject.box) for own in find_suspects(opinions, classes)]
    places = {"rcnn review": [place_of(fault, ranking) for fault in faults]}
    if find_spec("cleanlab"):
        places |= cleanlab_places(opinions, len(classes), faults)
    first = 2 * len(faults)
    totals = [sum(1 for place in own if place and place <= first) for own in places.values()]
    rows = [
        *zip([fault.kind for fault in faults], *places.values(), strict=True),
        [f"among the first {first}", *totals],
    ]
    print_table(["place of the fault", *places], rows)


def main(data: Path, out: Path = Path("runs/review"), images: int = 200, faults: int = 12, seed: int = 0) -> None:
    dataset = load_dataset(open_data(data), [WHOLE_SET])
    records, planted = plant(seeded_sample(dataset.splits[WHOLE_SET], images, seed), len(dataset.classes), faults, seed)
    if not (out / "data").exists():
        write_coco(records, dataset.classes, out / "data")
    if not (out / "run/metrics.json").exists():
        start = time.process_time()
        rcnn.train("experiment=fast", data={"root": out / "data"}, run_dir=out / "run", cache_dir=out / "cache")
        print(f"Training took {time.process_time() - start:.0f} s.")
    start = time.process_time()
    opinions = open_subject(out / "run", out / "data").opinions()
    print(f"The folds took {time.process_time() - start:.0f} s.")
    print_places(opinions, dataset.classes, planted)


if __name__ == "__main__":
    typer.run(main)

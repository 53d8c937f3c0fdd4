import json

import numpy as np
import pytest
import torch
from helpers import DATA, needs_data, random_boxes, rcnn, record, write
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou

from rcnn import RcnnError
from rcnn.evaluation import mistakes
from rcnn.evaluation.result_files import read_comp4, write_comp4
from rcnn.evaluation.scores import bootstrap_map, score
from rcnn.evaluation.voc import Curve, Objects, Results, judge


def on_one_image(boxes, labels=None):
    """Detections in order of falling score."""
    labels = np.array(labels or [0] * len(boxes))
    return Results.of([(labels, np.linspace(0.9, 0.1, len(boxes)), np.array(boxes, float))])


@given(st.integers(0, 10_000))
def test_matching_is_the_devkits_loop(seed):
    rng = np.random.default_rng(seed)
    records = [record(random_boxes(rng, 4), rng.integers(2, size=4), difficult=[0]) for _ in range(3)]
    results = Results.of(
        [
            (rng.integers(2, size=20), rng.random(20), r.boxes.repeat(5, 0) + rng.uniform(-1, 1, (20, 4)))
            for r in records
        ]
    )
    expected, taken = [], set()
    for image, label, _, box in sorted(zip(*results, strict=True), key=lambda row: (row[1], -row[2])):
        truth = records[image]
        overlaps = box_iou(torch.tensor(box)[None], torch.tensor(truth.boxes).double())[0].numpy() * (
            truth.labels == label
        )
        best = overlaps.argmax()
        if overlaps[best] < 0.5:
            expected.append(False)
        elif not truth.difficult[best]:
            expected.append((image, best) not in taken)
            taken.add((image, best))
    assert judge(results, Objects.of(records), 2).correct.tolist() == expected


def test_an_iou_of_one_half_is_right():
    objects = Objects.of([record([[0, 0, 100, 100]])])
    assert judge(on_one_image([[0, 0, 49.9, 100], [0, 0, 50, 100]]), objects, 1).correct.tolist() == [
        False,
        True,
    ]


def test_both_average_precisions_by_hand():
    curve = Curve.of(np.array([True, False, False, True, True]), 4)
    assert curve.average_precision("voc12") == pytest.approx(0.25 + 0.5 * 0.6)
    assert curve.average_precision("voc07") == pytest.approx((3 + 5 * 0.6) / 11)


def test_crowds_count_neither_way_and_absent_classes_have_no_ap():
    image = record([[0, 0, 50, 50], [60, 60, 90, 90], [0, 60, 9, 90]], [0, 0, 2], crowd=[0])
    results = on_one_image([[5, 5, 15, 15], [60, 60, 90, 90]])
    assert score(results, [image], ["a", "b", "c"]).ap == {"a": 1, "c": 0}


def test_a_class_with_no_detections_counts_as_0_in_the_intervals():
    image = record([[0, 0, 50, 50], [60, 60, 90, 90]], [0, 1])
    assert set(bootstrap_map(on_one_image([[0, 0, 50, 50]]), [image], 2, "voc12")) == {0.5}


def pycocotools_figures(results, records, class_count):
    """Return the twelve figures, with None for its −1, and the AP of each label that has objects."""

    def index(rows):
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(records))],
            "categories": [{"id": label} for label in range(class_count)],
            "annotations": [row | {"id": n} for n, row in enumerate(rows, start=1)],
        }
        coco.createIndex()
        return coco

    def row(image, label, box, **more):
        x1, y1, x2, y2 = box.tolist()
        place = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        return {"image_id": int(image), "category_id": int(label), **place, **more}

    objects = zip(*Objects.of(records), strict=True)
    truth = index(row(image, label, box, iscrowd=int(ignored)) for image, label, box, ignored, _ in objects)
    found = index(row(image, label, box, score=value) for image, label, value, box in zip(*results, strict=True))
    evaluation = COCOeval(truth, found, "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    ap = evaluation.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    return [value if value >= 0 else None for value in evaluation.stats], ap[ap >= 0].tolist()


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 10_000), st.sampled_from([0, 8, 40, 250]))
def test_coco_figures_are_those_of_pycocotools_with_ties_crowds_and_every_size(seed, count):
    rng = np.random.default_rng(seed)

    def on_a_grid(count):  # so that overlaps tie, and areas fall on the bounds of the sizes
        corners = 8.0 * rng.integers(3, size=(count, 2))
        return np.hstack([corners, corners + rng.choice([24, 32, 40, 96, 104], (count, 1))])

    records = [record(on_a_grid(n), rng.integers(2, size=n), difficult=[5], crowd=[7]) for n in (9, 0, 5)]
    results = Results(rng.integers(3, size=count), rng.integers(3, size=count), rng.random(count), on_a_grid(count))
    results.scores.round(1, out=results.scores)
    results.boxes[::2] += rng.integers(-4, 5, results.boxes[::2].shape)
    results.images[100:], results.labels[100:] = 0, 0  # past the limit of 100
    figures, ap = pycocotools_figures(results, records, 3)
    by_coco, by_voc = (score(results, records, ["a", "b", "c"], metric) for metric in ("coco", "voc07"))
    assert list(by_coco.coco.values()) == pytest.approx(figures, abs=1e-9)
    assert list(by_coco.ap.values()) == pytest.approx(ap, abs=1e-9)
    assert by_voc.coco == by_coco.coco


@pytest.mark.parametrize(
    ("count", "wrong", "ap"),
    [(100, 0, 1), (100, 100, 0), (101, 202, 1 / 3), (101, 303, 0), (400, 0, 1)],
)
def test_the_limit_on_detections_grows_only_past_100_objects_of_a_class(count, wrong, ap):
    boxes = [[10 * n, 0, 10 * n + 8, 8] for n in range(count)]
    image = record([*boxes, [0, 20, 8, 28]], [0] * count + [1])
    results = on_one_image([[0, 50, 8, 58]] * wrong + boxes)
    assert score(results, [image], ["a", "b"], "coco").ap == {"a": pytest.approx(ap), "b": 0}


def test_a_split_with_no_labels_has_no_coco_figures():
    figures = score(on_one_image([[0, 0, 9, 9]]), [record([])], ["a"]).coco
    assert len(figures) == 12 and set(figures.values()) == {None}


def test_each_kind_of_mistake():
    places = [[x, 0, x + 10, 10] for x in range(0, 160, 20)]
    classes, objects = ["cat", "dog", "car"], Objects.of([record(places, [0] * 6 + [1, 2])])
    boxes = [places[0], places[0], [26, 0, 36, 10], places[6], places[7], [0, 50, 9, 59], places[2]]
    judged = judge(on_one_image(boxes), objects, 3)
    wrong = mistakes.false_positives(judged, objects, classes, [["Cat", "dog"]])["cat"]
    assert wrong == {"localisation": 2, "similar class": 1, "other class": 1, "background": 1}
    missed = mistakes.misses(judged, objects, classes, np.full(3, 0.2), np.array([1, 1, 1, 0.4, 0, 1, 1, 1]))["cat"]
    assert missed == {"never proposed": 2, "scored too low": 2, "badly placed": 1}


def test_comp4_files_round_trip_with_any_names(tmp_path):
    classes, records = ["light", "traffic_light", "../a/b", "猫 1"], [record([], id="my photo #1")]
    results = on_one_image([[0, 1, 2, 3.5]] * 4, [0, 1, 2, 3])
    write_comp4(tmp_path / "out", "test", results, records, classes)
    assert (tmp_path / "out/comp4_det_test_light.txt").read_text().split()[2:] == [
        "1.000",
        "2.000",
        "2.000",
        "3.500",
    ]
    again = read_comp4(tmp_path / "out", records, classes)
    for ours, theirs in zip(again.select(again.labels.argsort()), results, strict=True):
        np.testing.assert_allclose(ours, theirs)


@pytest.mark.parametrize(
    ("line", "cause"), [("other 1 1 1 5 5", "split lacks: other"), ("image 1 1 1 5", "expected rows")]
)
def test_bad_comp4_rows_are_named(tmp_path, line, cause):
    write(tmp_path / "comp4_det_test_a.txt", line)
    with pytest.raises(RcnnError, match=cause):
        read_comp4(tmp_path, [record([])], ["a"])


@needs_data
def test_published_voc_figures_are_reproduced(tmp_path):
    root = DATA / "voc07-results"
    assert rcnn("evaluate", root / "results", "--data", root, "--split", "test", "--json", "ap.json") == 0
    expected = json.loads((root / "expected_ap.json").read_text())["ap"]
    assert json.loads((tmp_path / "ap.json").read_text())["ap"] == pytest.approx(expected, abs=1e-4)


@needs_data
def test_coco_figures_are_those_of_pycocotools_on_the_original_files(tmp_path):
    truth, rng = COCO(DATA / "tiny-coco/annotations/instances_val2017.json"), np.random.default_rng(0)
    rows = [
        {"image_id": a["image_id"], "category_id": a["category_id"], "score": rng.random()}
        | {"bbox": (a["bbox"] + rng.normal(0, 0.08, 4) * (a["bbox"][2:] * 2)).tolist()}
        for a in [*truth.anns.values()] * 2
    ]
    write(tmp_path / "theirs.json", json.dumps(rows))
    arguments = "--data", DATA / "tiny-coco", "--metric", "coco", "--json", "scores.json", "--results", "out"
    assert rcnn("evaluate", "theirs.json", *arguments) == 0
    evaluation = COCOeval(truth, truth.loadRes("out/coco.json"), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    ours = json.loads((tmp_path / "scores.json").read_text())
    assert 0.1 < ours["map"] == pytest.approx(evaluation.stats[0], abs=1e-4)
    assert list(ours["coco"].values()) == pytest.approx(evaluation.stats, abs=1e-4)

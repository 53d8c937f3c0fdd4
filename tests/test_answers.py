"""The figures at the display thresholds, what the thresholds aim for, and the advice."""

import numpy as np
import pytest
from helpers import metrics, random_boxes, record
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix, precision_recall_curve, precision_recall_fscore_support

from rcnn.data.records import Dataset
from rcnn.evaluation.counts import Counts
from rcnn.evaluation.voc import Judged, Results
from rcnn.reports.advice import advise
from rcnn.solvers.calibration import BEST_F1, Thresholds, choose_thresholds

BACKGROUND = 3


def counts_of(true, said, score=0.9):
    """Each image has one place, with an object of the class `true` and a detection of the class `said`, or none."""
    box, images = [10, 10, 50, 50], (said != BACKGROUND).nonzero()[0]
    records = [record([]) if label == BACKGROUND else record([box], [label]) for label in true]
    results = Results(images, said[images], np.full(len(images), score), np.tile(box, (len(images), 1)))
    return Counts(results, records, np.full(3, 0.5)), records


def test_the_figures_are_scikit_learns_where_detection_is_classification():
    true, said = np.random.default_rng(0).integers(0, 4, (2, 300))
    counts, _ = counts_of(true, said)
    expected = confusion_matrix(true, said)
    expected[BACKGROUND, BACKGROUND] = 0
    np.testing.assert_array_equal(counts.confusion, expected)
    for label, own in enumerate(np.transpose(precision_recall_fscore_support(true, said, labels=range(3)))):
        figures = counts.figures(label)
        assert [figures[key] for key in ("precision", "recall", "f1", "objects")] == pytest.approx(own)
        assert figures["count_error"] == pytest.approx(((true == label) != (said == label)).mean())
        assert figures["count_bias"] == pytest.approx((said == label).sum() / (true == label).sum() - 1)
    pooled = precision_recall_fscore_support(true, said, labels=range(3), average="micro")
    assert [counts.figures()[key] for key in ("precision", "recall", "f1")] == pytest.approx(pooled[:3])


@given(st.integers(0, 1000))
def test_the_confusion_matrix_counts_each_object_and_each_detection_once(seed):
    rng = np.random.default_rng(seed)
    records = [record(random_boxes(rng, 6), rng.integers(0, 3, 6), difficult=[0]) for _ in range(3)]
    images, rows = rng.integers(0, 3, 30), rng.integers(0, 6, 30)
    boxes = np.array([own.boxes for own in records])[images, rows] + rng.uniform(-1, 1, (30, 4))
    counts = Counts(Results(images, rng.integers(0, 3, 30), rng.random(30), boxes), records, np.full(3, 0.3))
    assert counts.confusion.min() >= 0 and counts.confusion[:-1].sum() == 15
    assert counts.confusion[:, :-1].sum() == len(counts.judged.correct)
    assert counts.confusion.trace() == counts.judged.correct.sum()


def test_each_aim_is_met_by_the_best_threshold_that_meets_it():
    rng = np.random.default_rng(1)
    scores = rng.random(400)
    correct = rng.random(400) < scores
    judged = Judged(Results(*np.zeros((2, 400), int), scores, np.zeros((400, 4))), correct, scores, scores)
    (precisions, recalls, _), true_count = precision_recall_curve(correct, scores), correct.sum()

    def at(aim, level=0.8, objects=true_count):
        shown = scores >= choose_thresholds(judged, scores, np.array([objects]), Thresholds(aim, level))[0]
        return correct[shown].mean(), correct[shown].sum() / correct.sum(), shown.sum()

    assert at("recall")[0] == precisions[recalls == recalls[recalls >= 0.8].min()].max() and at("recall")[1] >= 0.8
    assert at("precision")[0] >= 0.8 and at("precision")[1] == recalls[precisions >= 0.8].max()
    assert at("counts")[2] == correct.sum()
    assert at("recall", level=1, objects=1000)[1] == 1  # out of reach, so as near as can be


def advice_on(true, said, aim=BEST_F1, score=0.9):
    counts, records = counts_of(np.array(true), np.array(said), score)
    dataset = Dataset(["cat", "dog", "owl"], {"train": records[:], "test": records}, [1, 2, 3])
    missed = {"all": {"never proposed": 0, "scored too low": int(counts.is_missed.sum()), "badly placed": 0}}
    return " ".join(advise(dataset, counts, missed, aim))


def test_advice_is_given_only_where_the_figures_call_for_it():
    right = [0, 1, 2] * 40
    assert advice_on(right, right) == ""
    assert "too few to judge owl." in advice_on([0, 1] * 40 + [2], [0, 1] * 40 + [2])
    assert "40 of the 40 objects of dog were taken for cat" in advice_on(right, [0, 0, 2] * 40)
    assert "20 sure detections" in advice_on(right + [BACKGROUND] * 20, right + [0] * 20)
    assert "17% too high" in advice_on(right + [BACKGROUND] * 20, right + [0] * 20, score=0.6)
    assert "recall of 90%, but the test images give 0%" in advice_on(right, right, Thresholds("recall"), score=0.1)


def test_a_run_stores_its_precision_and_recall(run_dir):
    figures = metrics(run_dir)
    classes = figures["by_class"].values()
    assert figures["by_class"].keys() == figures["thresholds"].keys() == figures["val"]["by_class"].keys()
    found = sum(own["objects"] * (own["recall"] or 0) for own in classes)
    assert figures["recall"] == pytest.approx(found / figures["objects"])

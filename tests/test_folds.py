from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import record, train
from hypothesis import given
from hypothesis import strategies as st

from rcnn import Detector
from rcnn.data.duplicates import Evidence, Link
from rcnn.errors import RcnnError
from rcnn.pipeline.fitting import fit_parts
from rcnn.pipeline.folds import make_folds


def images(labels):
    return [replace(record([[0, 0, 9, 9]] * len(own), own), digest=str(n)) for n, own in enumerate(labels)]


@given(
    st.lists(st.lists(st.integers(0, 3), max_size=2), min_size=10, max_size=30), st.integers(2, 5), st.integers(0, 9)
)
def test_each_image_is_held_once_with_its_copies(labels, count, seed):
    records = images(labels)
    links = [Link(*pair, Evidence.FILE) for pair in pairwise(records[:3])]
    folds = make_folds(records, links, count, seed)
    assert sorted(int(own.digest) for fold in folds for own in fold.held) == list(range(len(records)))
    for rest, held in folds:
        assert 0 < len(held) < len(records) / count + 3 and set(rest) == set(records) - set(held)
        assert len(set(records[:3]) & set(held)) in (0, 3)


def test_a_rare_class_is_spread_over_the_folds():
    folds = make_folds(images([[0, 1]] * 3 + [[0]] * 27), [], 3, seed=0)
    assert [(len(held), sum(1 in own.labels for own in held)) for _, held in folds] == [(10, 1)] * 3


def test_too_few_images_for_the_folds_are_refused():
    with pytest.raises(RcnnError, match="too few for 3 folds"):
        make_folds(images([[0], [0]]), [], 3, seed=0)


def test_cross_validation_scores_every_image_unseen_and_then_learns_from_all(learns, blocks, monkeypatch, capsys):
    seen = []

    def spy(job, method, data, *others):
        seen.append({role: {own.digest for own in records} for role, records in data.splits.items()})
        return fit_parts(job, method, data, *others)

    monkeypatch.setattr("rcnn.pipeline.cross_validation.fit_parts", spy)
    overrides = ["data.folds=2", "data.train_images=20", "finetune.steps=0", "thresholds.aim=counts"]
    figures = train(Path("run"), *overrides, base=learns)
    first, second, final = seen
    assert first["train"] == second["val"] and second["train"] == first["val"] and not first["train"] & first["val"]
    assert final["train"] == first["train"] | first["val"] == set(Detector.load("run").images["train"])
    assert figures["objects"] == 60 and figures["map"] > 0.8 and figures["count_bias"] == 0
    assert "counts that are right in total" in capsys.readouterr().out

    # The final detector shows about as much as the folds did.
    assert 2 <= len(Detector.load("run")(blocks / "test/test-a0x.png")["labels"]) <= 4

from dataclasses import replace
from itertools import pairwise

import pytest
from helpers import record
from hypothesis import given
from hypothesis import strategies as st

from rcnn.data.duplicates import Evidence, Link
from rcnn.errors import RcnnError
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

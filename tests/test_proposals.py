import numpy as np
import pytest
import torch
from helpers import DATA, needs_data, random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, nms

import rcnn
from rcnn.data.demo import draw_scene
from rcnn.data.images import load_image, resize
from rcnn.data.loading import load_dataset
from rcnn.data.voc import VocReader
from rcnn.evaluation.recall import Coverage
from rcnn.proposals.appearance import COLOUR_LENGTH, pixel_bins, region_histograms
from rcnn.proposals.grouping import group, region_layout
from rcnn.proposals.opencv import OpenCVSearch
from rcnn.proposals.ranking import distinct
from rcnn.proposals.segmentation import STEPS_PER_LEVEL, segment, sorted_edges
from rcnn.proposals.selective import SelectiveSearch

seeds = st.integers(0, 10_000)
SCENE, OBJECTS = draw_scene(np.random.default_rng(0))


def noise(seed, height=14, width=17):
    return np.random.default_rng(seed).uniform(0, 40, (3, height, width)).astype(np.float32)


def segmented(planes, k):
    return segment(*sorted_edges(planes), *planes.shape[1:], k)


def plain_segmentation(planes, k):
    """Felzenszwalb and Huttenlocher's algorithm, with no care for speed."""
    _, height, width = planes.shape
    pixels, labels = planes.reshape(3, -1), np.arange(height * width)
    edges = [(p, p + 1) for p in labels if (p + 1) % width] + [(p, p + width) for p in labels[:-width]]
    weights = {(p, q): int(np.linalg.norm(pixels[:, p] - pixels[:, q]) * STEPS_PER_LEVEL + 0.5) for p, q in edges}
    edges.sort(key=weights.get)
    inner = np.zeros(len(labels))
    for p, q in edges:
        a, b = labels[p], labels[q]
        if a != b and all(weights[p, q] <= inner[r] + k * STEPS_PER_LEVEL / (labels == r).sum() for r in (a, b)):
            labels[labels == b], inner[a] = a, weights[p, q]
    for p, q in edges:
        if min((labels == labels[p]).sum(), (labels == labels[q]).sum()) < k:
            labels[labels == labels[q]] = labels[p]
    return labels


@pytest.mark.parametrize(("seed", "k"), [(0, 5), (1, 10), (2, 20), (3, 8)])
def test_segmentation_is_felzenszwalbs(seed, k):
    (ours, count), expected = segmented(noise(seed), k), plain_segmentation(noise(seed), k)
    assert 1 < count == len(set(expected)) == len(set(zip(ours.ravel(), expected, strict=True)))


@given(seeds)
def test_layout_has_every_box_size_and_contact(seed):
    labels, count = segmented(noise(seed), 4)
    boxes, sizes, pairs = region_layout(labels, count)
    for label in range(count):
        ys, xs = (labels == label).nonzero()
        assert [*boxes[label], sizes[label]] == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1, len(xs)]
    touching = [
        *zip(labels[1:].flat, labels[:-1].flat, strict=True),
        *zip(labels[:, 1:].flat, labels[:, :-1].flat, strict=True),
    ]
    assert set(map(tuple, pairs)) == {(min(pair), max(pair)) for pair in touching if pair[0] != pair[1]}


@pytest.mark.parametrize("seed", range(3))
def test_grouping_always_merges_the_most_similar_neighbours(seed):
    planes = noise(seed, 24, 24) * 6
    labels, count = segmented(planes, 12)
    boxes, sizes, pairs = region_layout(labels, count)
    histograms = region_histograms(labels, count, pixel_bins(planes))
    assert np.median(histograms[:, :COLOUR_LENGTH].sum(axis=1)) == pytest.approx(1)
    np.testing.assert_allclose(histograms[:, COLOUR_LENGTH:].sum(axis=1), 1, atol=1e-5)

    regions, links = list(zip(boxes, sizes, histograms, strict=True)), set(map(frozenset, pairs))

    def joined(a, b):
        (box, size, histogram), (other_box, other_size, other_histogram) = regions[a], regions[b]
        union, total = (
            np.r_[np.minimum(box, other_box)[:2], np.maximum(box, other_box)[2:]],
            size + other_size,
        )
        fill = 1 - ((union[2:] - union[:2]).prod() - total) / labels.size
        similarity = np.minimum(histogram, other_histogram).sum() + 1 - total / labels.size + fill
        return similarity, (union, total, (size * histogram + other_size * other_histogram) / total)

    while links:
        best = max(links, key=lambda link: joined(*link)[0])
        regions.append(joined(*best)[1])
        links = {link - best | {len(regions) - 1} if link & best else link for link in links - {best}}
    assert count > 5
    grouped, _ = group(boxes, sizes, pairs, histograms, np.ones(4, bool))
    assert grouped.tolist() == [list(box) for box, _, _ in regions]


@given(seeds, st.floats(0.1, 0.9))
def test_dropping_near_duplicates_is_nms_by_rank(seed, iou):
    boxes = random_boxes(np.random.default_rng(seed), 60)
    kept = nms(torch.from_numpy(boxes), -torch.arange(60.0), iou).numpy()
    assert np.array_equal(distinct(boxes, iou, 50), boxes[kept[:50]])


def test_modes_are_repeatable_distinct_and_ever_larger():
    found = [rcnn.selective_search(SCENE, mode) for mode in ("single", "fast", "quality")]
    assert len(found[0]) < len(found[1]) < len(found[2])
    assert np.array_equal(found[1], SelectiveSearch(margin=1.5).boxes(SCENE, threads=2))
    assert len(np.unique(found[1], axis=0)) == len(found[1])
    objects = torch.tensor([annotation.box for annotation in OBJECTS], dtype=torch.float32)
    assert box_iou(objects, torch.from_numpy(found[1][:300])).amax(dim=1).min() > 0.7


def test_opencv_is_repeatable():
    search = OpenCVSearch(size=128).boxes
    assert len(search(SCENE)) > 20 and np.array_equal(search(SCENE), search(SCENE))


def test_a_large_photo_is_searched_at_the_working_size_and_answered_in_its_own_pixels():
    small = resize(SCENE, (500, 375))
    search = SelectiveSearch(size=500).boxes
    np.testing.assert_allclose(search(small.repeat(8, 0).repeat(8, 1)), search(small) * 8)


@pytest.mark.parametrize("fixed_width", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (8, 2000), (2000, 8), (300, 300)])
def test_odd_images_give_boxes_inside_them(shape, fixed_width):
    boxes = SelectiveSearch(fixed_width=fixed_width).boxes(np.full((*shape, 3), 90, np.uint8))
    assert boxes.shape[1] == 4 and (boxes >= 0).all() and (boxes[:, 2:] <= shape[::-1]).all()


def test_an_opencv_without_its_contrib_modules_says_what_to_do(monkeypatch):
    monkeypatch.delattr("cv2.ximgproc")
    with pytest.raises(rcnn.RcnnError, match="opencv-contrib-python-headless"):
        OpenCVSearch().boxes(SCENE)


@needs_data
def test_fast_mode_reaches_the_published_quality():
    records = load_dataset(VocReader(DATA / "VOCdevkit"), ["minival"]).splits["minival"][:100]
    coverage = Coverage.of(records, [torch.from_numpy(rcnn.selective_search(load_image(r.path))) for r in records])
    assert coverage.mabo(2000) == pytest.approx(0.804, abs=0.02) and coverage.recall(2000) > 0.95

import numpy as np
import pytest
import torch
from helpers import random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, nms

from rcnn import Regions
from rcnn.model.stages import MARGIN_LOG_ODDS, Calibrate, SoftmaxScore
from rcnn.model.suppression import Suppress, Suppression

seeds = st.integers(0, 10_000)


def suppressed(proposals, class_boxes, class_scores, **rules):
    regions = Regions(proposals, class_boxes=class_boxes, class_scores=class_scores)
    return Suppress(Suppression(**rules))(regions, {}, None)


def test_regions_keep_every_field_through_indexing_and_joining():
    regions = Regions(torch.arange(12.0).view(3, 4), scores=torch.tensor([0.1, 0.9, 0.5]), own=torch.tensor([7, 8, 9]))
    assert Regions.cat([regions.best_first()[:2], regions[regions.scores < 0.2]]).own.tolist() == [8, 9, 7]
    with pytest.raises(AttributeError, match="no labels; they have boxes, scores, own"):
        regions.labels  # noqa: B018


@given(seeds, st.sampled_from([0.1, 0.3, 0.6]))
def test_suppression_is_torchvisions_for_each_class_alone(seed, iou):
    rng = np.random.default_rng(seed)
    boxes = torch.from_numpy(random_boxes(rng, 180, side=40)).view(60, 3, 4)
    scores = torch.from_numpy(rng.permutation(180)).float().view(60, 3)
    found = suppressed(boxes[:, 0], boxes, scores, nms_iou=iou)
    assert len(found) < 180 and (found.scores.diff() < 0).all()
    for label in range(3):
        expected = boxes[:, label][nms(boxes[:, label], scores[:, label], iou)]
        assert torch.equal(found[found.labels == label].boxes, expected)


@given(seeds)
def test_a_voted_box_is_the_weighted_mean_of_its_classs_near_boxes(seed):
    rng = np.random.default_rng(seed)
    boxes = torch.from_numpy(random_boxes(rng, 120, side=20)).view(60, 2, 4)
    scores = torch.from_numpy(rng.normal(size=(60, 2))).float()
    plain, voted = (suppressed(boxes[:, 0], boxes, scores, vote_iou=iou) for iou in (None, 0.4))
    for box, label, moved in zip(plain.boxes, plain.labels, voted.boxes, strict=True):
        votes = (box_iou(box[None], boxes[:, label])[0] >= 0.4) * (3 * scores[:, label]).sigmoid()
        torch.testing.assert_close(moved, votes @ boxes[:, label] / votes.sum(), atol=1e-4, rtol=0)


def test_refining_before_or_after_suppression():
    proposals = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10]])
    refined, scores = torch.tensor([[[10.0, 0, 20, 10]], [[12, 0, 22, 10]]]), torch.tensor([[5.0], [4.9]])
    assert suppressed(proposals, refined, scores).boxes.tolist() == [[10, 0, 20, 10]]
    assert torch.equal(suppressed(proposals, refined, scores, refine_first=False).boxes, refined[:, 0])


def test_soft_suppression_and_support_scale_the_confidence():
    boxes = torch.tensor([[0.0, 0, 14, 10], [6, 0, 20, 10], [50, 0, 60, 10], [50, 0, 60, 10]])  # IoU 0.4, and twins
    scores = torch.tensor([[1.0], [0.5], [0], [0]])

    def confidences(**rules):
        return (3 * suppressed(boxes, boxes[:, None], scores, nms_iou=0.5, **rules).scores).sigmoid()

    first, second, twin = confidences().tolist()
    assert confidences(soft_nms=0.8).tolist() == pytest.approx([first, second * np.exp(-0.16 / 0.8), twin])
    supported = confidences(vote_iou=0.9, support=1) * 200
    assert supported.tolist() == pytest.approx([first**2, second**2, twin * 2 * twin], rel=1e-4)


@given(seeds, st.sampled_from([1, 5]))
def test_the_softmax_gives_log_odds_even_where_float32_rounds_a_probability_to_1(seed, spread):
    stage, logits = SoftmaxScore(3, 4), spread * torch.randn(20, 4, generator=torch.Generator().manual_seed(seed))
    stage.weight[:] = torch.eye(4)
    expected = logits.double().softmax(dim=1).logit()[:, :3] / MARGIN_LOG_ODDS
    torch.testing.assert_close(stage.scores(logits), expected.float(), atol=1e-3, rtol=0)


def test_probabilities_keep_the_order_even_of_very_sure_scores():
    stage, scores = Calibrate(1), torch.linspace(-4, 4, 400)
    stage.slopes[:] = 12
    probabilities = stage.probabilities(scores, torch.zeros(400, dtype=torch.long))
    assert (probabilities.diff() > 0).all() and probabilities[-1] < 1
    torch.testing.assert_close(probabilities[:220], (12 * scores[:220]).sigmoid())

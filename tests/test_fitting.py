from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import random_boxes, record
from hypothesis import given
from hypothesis import strategies as st
from sklearn.svm import LinearSVC

from rcnn import Regions
from rcnn.cli.launch import compose
from rcnn.data import labels
from rcnn.data.records import Dataset
from rcnn.evaluation.voc import Judged, Results
from rcnn.finetune.module import RegionClassifier
from rcnn.finetune.sampler import RegionSampler
from rcnn.model.backbone import Architecture
from rcnn.model.encoder import CropEncoder, Encoding
from rcnn.model.packing import pack, unpack
from rcnn.model.suppression import Suppress
from rcnn.model.zoo import build_backbone
from rcnn.pipeline.views import make_views
from rcnn.solvers import hinge, ridge, svm
from rcnn.solvers.calibration import choose_thresholds, fit_sigmoids

PAPER = compose(["experiment=paper"])
OBJECT = [0, 0, 100, 100]


def at_ious(*widths):
    """Boxes whose IoU with OBJECT is width / 100."""
    return torch.tensor([[0, 0, width, 100] for width in widths], dtype=torch.float32)


def test_finetuning_positives_start_at_the_threshold_and_take_their_best_match():
    image = record([OBJECT, [0, 0, 20, 100]], [3, 1])
    assert labels.finetune_labels(image, at_ious(50, 49.9, 22), 0.5)[0].tolist() == [3, labels.BACKGROUND, 1]


def test_soft_targets_share_a_region_between_its_best_match_and_the_background():
    targets = labels.soft_targets(record([OBJECT], [1]), at_ious(20, 30, 45, 50, 70, 90), 2, 0.5, 0.2)
    shares = torch.tensor([0, 0, 0.375, 0.5, 1, 1])
    torch.testing.assert_close(targets, torch.column_stack([0 * shares, shares, 1 - shares]))
    assert labels.soft_targets(record([]), at_ious(50), 2, 0.1, 0.5).tolist() == [[0, 0, 1]]


def test_svm_negatives_end_below_the_threshold_and_are_per_class():
    negatives = labels.svm_negatives(record([OBJECT], [1]), at_ious(29.9, 30, 100), 2, 0.3)
    assert negatives.tolist() == [[True, True], [True, False], [True, False]]


def test_regression_pairs_start_above_the_threshold():
    rows, matched = labels.regression_pairs(record([[200, 0, 300, 9], OBJECT]), at_ious(60, 60.1), 0.6)
    assert (rows.tolist(), matched.tolist()) == ([1], [1])


@pytest.mark.parametrize(("flag", "width"), [("difficult", 90), ("crowd", 5)])
def test_difficult_objects_and_crowds_are_neither_positive_nor_negative(flag, width):
    image, regions = record([OBJECT], **{flag: [0]}), at_ious(width)
    assert len(labels.targets(image)[0]) == len(labels.regression_pairs(image, regions, 0.01)[0]) == 0
    assert labels.finetune_labels(image, regions, 0.5)[0].tolist() == [labels.IGNORED]
    assert not labels.svm_negatives(image, regions, 1, 0.3).any()


def sampler(**changes):
    rng = np.random.default_rng(0)
    records = [record(random_boxes(rng, count), rng.integers(3, size=count)) for count in (0, 1, 2, 9, 20)]
    proposals = {image: torch.from_numpy(random_boxes(rng, 50 * (n + 1))) for n, image in enumerate(records)}
    return RegionSampler(records, proposals, replace(PAPER.finetune, **changes), seed=0)


@given(st.integers(0, 10**6), st.sampled_from([None, 1, 3]), st.sampled_from([0, 0.5]), st.integers(1, 5))
def test_every_batch_is_32_and_96_and_the_ranks_divide_it(step, images, hard, rank_count):
    batches = sampler(images_per_batch=images, hard_fraction=hard)
    draw = batches[step]
    assert ((draw.labels >= 0).sum(), (draw.labels == labels.BACKGROUND).sum()) == (32, 96)
    shares = [batches.share(step, rank, rank_count) for rank in range(rank_count)]
    assert sorted(row for share in shares for row in zip(*share, strict=True)) == sorted(zip(*draw, strict=True))


def test_regions_are_drawn_uniformly_over_the_whole_set():
    batches = sampler()
    draws = [batches[step] for step in range(300)]
    for pool, part in (batches.positives, np.s_[:32]), (batches.negatives, np.s_[32:]):
        seen = np.bincount(np.concatenate([draw.images[part] for draw in draws]), minlength=5)
        np.testing.assert_allclose(seen / seen.sum(), pool.counts / pool.counts.sum(), atol=0.015)


def rates(settings):
    optimizer = settings.build_optimizer([torch.zeros(1, requires_grad=True)], None)
    scheduler = settings.build_scheduler(optimizer, settings.steps)
    optimizer.step()
    for _ in range(settings.steps):
        yield optimizer.param_groups[0]["lr"]
        scheduler.step()


def test_the_papers_schedule_and_the_cosine():
    paper = list(rates(PAPER.finetune))
    assert [paper[step] for step in (0, 19_999, 20_000, 69_999)] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-6])
    steps = np.arange(40)
    expected = 1e-3 * ((steps + 1) / 5).clip(max=1) * (1 + np.cos(np.pi * steps / 40)) / 2
    np.testing.assert_allclose(list(rates(replace(PAPER.finetune, steps=40, warmup=5, schedule="cosine"))), expected)


def test_the_papers_rates_are_the_released_codes():
    encoder = CropEncoder(build_backbone(Architecture("test_resnet", 32), "random"), Encoding("region"))
    module = RegionClassifier(encoder, ["a", "background"], None, PAPER.finetune, 128, seed=0)
    groups = PAPER.finetune.build_optimizer(module.parameter_groups(), module).param_groups
    rules = {parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}
    for name, parameter in module.named_parameters():
        lr = 0.01 if name.startswith("classifier.") else 0.001
        assert rules[parameter] == pytest.approx((2 * lr, 0) if name.endswith("bias") else (lr, 0.0005))
    assert PAPER.precision == "float32"


def test_the_paper_learns_from_difficult_objects_but_is_not_scored_on_them():
    splits = {role: [record([OBJECT, [0, 0, 9, 9]], difficult=[1])] for role in ("train", "val", "test")}
    for config, positives in (PAPER, 2), (compose([]), 1):
        seen = make_views(config, Dataset(["a"], splits, [1])).dataset
        assert [seen.object_counts(role)[0] for role in splits] == [positives, 1, 1]


def test_the_paper_suppresses_among_each_classs_best_100():
    boxes = torch.tensor([[10.0 * n, 0, 10 * n + 9, 9] for n in range(150)])
    scores = torch.stack([torch.arange(150.0), 1000 - torch.arange(150.0)], dim=1)
    found = Suppress(PAPER.postprocess)(
        Regions(boxes, class_boxes=boxes[:, None].expand(-1, 2, 4), class_scores=scores), {}, None
    )
    assert found.scores.tolist() == [*range(1000, 900, -1), *range(149, 49, -1)]


class Blobs:
    """Images of 200 regions each; the first three are objects of classes 0, 1 and 2. Class 3 has none."""

    def __init__(self, count):
        generator = torch.Generator().manual_seed(0)
        exact = torch.randn(count, 200, 24, generator=generator)
        exact[:, :3] += torch.randn(3, 24, generator=generator) * 0.8
        self.packed = [pack(regions.relu() - 0.1) for regions in exact]

    def __len__(self):
        return len(self.packed)

    def features(self, image):
        return self.packed[image]

    def labels(self, image):
        return torch.arange(3)

    def negatives(self, image):
        return ~torch.eye(200, 4, dtype=torch.bool)


@pytest.mark.parametrize("solver", hinge.SOLVERS)
def test_mining_reaches_the_objective_of_a_fit_on_all_negatives(solver):
    images, settings, rounds = Blobs(150), replace(PAPER.svm, additions=200, solver=solver), []
    weights, biases = svm.fit_svms(images, 4, settings, rounds.append)
    features = torch.cat([unpack(*packed) for packed in images.packed]).double().numpy()
    scale = 20 / np.linalg.norm(features, axis=1).mean()
    features *= scale
    for label in range(3):
        signs = np.where(np.arange(len(features)) % 200 == label, 1, -1)
        full = LinearSVC(
            C=0.001, loss="hinge", class_weight={1: 2}, intercept_scaling=10, max_iter=10**5, random_state=0
        )
        full.fit(features, signs)
        mined, best = (
            (w @ w + (b / 10) ** 2) / 2
            + 0.001 * (np.where(signs > 0, 2, 1) * (1 - signs * (features @ w + b)).clip(0)).sum()
            for w, b in [
                (weights[label].numpy() / scale, biases[label].item()),
                (full.coef_[0], full.intercept_[0]),
            ]
        )
        assert mined == pytest.approx(best, rel=0.01)
    assert not weights[3].any()
    assert max(step.negatives for step in rounds) < 3 * len(features) / 10


@given(st.integers(0, 1000), st.sampled_from([0.001, 0.03, 1]))
def test_the_solver_brackets_liblinears_minimum_also_from_an_earlier_solution(seed, c):
    rng = np.random.default_rng(seed)
    signs = np.where(np.arange(80) % 5, -1, 1)
    codes, ranges = pack(torch.from_numpy(rng.normal(size=(80, 9)) + 0.5 * signs[:, None]).float())
    x = np.column_stack([unpack(codes, ranges), np.full(80, 2.0)])
    alphas, w = np.zeros(80), np.zeros(10, np.float32)
    for count in (30, 80):
        problem = hinge.Problem(
            codes[:count].numpy(), ranges[:count].numpy(), signs[:count], np.full(count, c * 1.0), 2.0
        )
        margins, bound = hinge.solve(problem, alphas[:count], w, 1e-3)
    reference = LinearSVC(C=c, loss="hinge", fit_intercept=False, tol=1e-5, max_iter=10**6).fit(x, signs).coef_[0]
    ours, minimum = (v @ v / 2 + c * (1 - signs * (x @ v)).clip(0).sum() for v in (w, reference))
    assert bound <= minimum * 1.0001 and ours <= minimum * 1.002
    np.testing.assert_allclose(margins, signs * (x @ w), atol=1e-4)


def closed_form(features, targets, ridge_lambda, mean_norm):
    """The released code's steps: scale, centre and whiten, solve, and undo the whitening."""
    x = features * 20 / mean_norm
    values, vectors = np.linalg.eigh(np.cov(targets.T))
    whiten = vectors @ np.diag(values**-0.5) @ vectors.T
    x = x - x.mean(axis=0)
    weights = np.linalg.solve(
        x.T @ x + ridge_lambda * np.eye(x.shape[1]), x.T @ (targets - targets.mean(axis=0)) @ whiten
    )
    return x @ weights @ np.linalg.inv(whiten) + targets.mean(axis=0)


@pytest.mark.parametrize("width", [10, 300])
@pytest.mark.parametrize("one_scale", [True, False])
def test_regressors_equal_the_closed_form(width, one_scale):
    generator = torch.Generator().manual_seed(0)
    features, deltas = torch.rand(20, 6, width, generator=generator), torch.randn(120, 4, generator=generator)
    rows = torch.arange(120)
    pairs = ridge.Pairs(rows // 6, rows % 6, rows % 2, deltas)
    settings = PAPER.bbox if one_scale else replace(PAPER.bbox, one_scale=False)
    weights, biases = ridge.fit_regressors(
        pairs, lambda image, rows: features[image, rows], width, 3, settings, lambda: 0.7
    )
    for label in range(2):
        own = features.flatten(0, 1)[label::2]
        expected = closed_form(
            own.double().numpy(),
            deltas[label::2].double().numpy(),
            1000,
            0.7 if one_scale else float(own.norm(dim=1).mean()),
        )
        np.testing.assert_allclose(own @ weights[label].T + biases[label], expected, atol=1e-4)
    assert not weights[2].any() and not biases[2].any()


def judged_of(labels, scores, correct):
    order = np.lexsort((-scores, labels))
    return Judged(
        Results(labels * 0, labels, scores, np.zeros((len(labels), 4))).select(order),
        correct[order],
        None,
        None,
    )


def test_calibration_recovers_each_classs_curve_and_a_class_with_no_data_takes_the_common_one():
    rng = np.random.default_rng(0)
    classes, scores = rng.integers(2, size=20_000), rng.normal(size=20_000)
    correct = rng.random(20_000) < 1 / (1 + np.exp(-np.where(classes, 4 * scores - 1, 2 * scores + 1)))
    slopes, offsets = fit_sigmoids(judged_of(classes, scores, correct), np.array([5000, 5000, 0]))
    np.testing.assert_allclose([slopes, offsets], [[2, 4, 3], [1, -1, 0]], atol=0.2)


def test_thresholds_maximise_f1():
    scores = np.linspace(0.99, 0.01, 50)
    judged = judged_of(np.zeros(50, int), scores, np.isin(np.arange(50), [*range(12), 40]))
    assert choose_thresholds(judged, scores, np.array([13, 0])) == pytest.approx([scores[11:13].mean()] * 2)

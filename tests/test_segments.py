"""The paper's semantic segmentation: segments, their crops, the SVRs and the study."""

import re

import numpy as np
import pytest
import torch
from helpers import TINY, assert_saved_as_scored, cached, rcnn, train
from sklearn.svm import LinearSVR

from rcnn import Detector
from rcnn.data.demo import draw_scene
from rcnn.errors import RcnnError
from rcnn.masks import as_detections
from rcnn.model.packing import pack, unpack
from rcnn.model.segments import sample_segments
from rcnn.proposals.segments import SegmentSearch, as_segments
from rcnn.solvers.svr import SvrSettings, fit_svrs

SCENE, OBJECTS = draw_scene(np.random.default_rng(0))
SIZE = SCENE.shape[1::-1]


def whole_masks(segments):
    zeros = torch.zeros(len(segments))
    return as_detections(segments.replace(scores=zeros, labels=zeros.long()), SIZE)["masks"].flatten(1).float()


def test_segments_have_the_searchs_boxes_and_the_shapes_of_objects():
    search = SegmentSearch(size=256, mode="single", duplicate_iou=0.9)
    segments = search(torch.from_numpy(SCENE), {})
    boxes = {tuple(box) for hierarchy in search.hierarchies(SCENE, "hsv") for box in hierarchy.boxes.tolist()}
    assert set(map(tuple, segments.boxes.tolist())) <= boxes
    found, true = whole_masks(segments), whole_masks(as_segments([item.outline(SIZE) for item in OBJECTS]))
    shared = true @ found.T
    assert (shared / (true.sum(dim=1, keepdim=True) + found.sum(dim=1) - shared)).amax(dim=1).mean() > 0.7


def test_an_fg_crop_is_the_full_crop_of_an_image_that_is_the_mean_outside_the_segment(detector):
    encoder, patch = detector.encoder, OBJECTS[0].outline(SIZE)
    alone = np.full_like(SCENE, encoder.encoding.mean)
    alone[patch.place][patch.pixels] = SCENE[patch.place][patch.pixels]
    fg, full, expected = (
        sample_segments(encoder, encoder(torch.from_numpy(image)), as_segments([patch]), crop)
        for image, crop in ((SCENE, "fg"), (SCENE, "full"), (alone, "full"))
    )
    assert (fg - expected).abs().mean() < 0.05 * (full - expected).abs().mean()


def test_mining_reaches_the_objective_of_one_fit_to_every_segment():
    torch.manual_seed(0)
    features = [pack(torch.randn(3000, 10).relu()) for _ in range(2)]
    plain = torch.cat([unpack(*part) for part in features], dim=1)
    overlaps = (0.4 * plain[:, [0, 15]] - 0.2 + 0.15 * torch.randn(3000, 2)).clamp(0, 1)
    weight, bias = fit_svrs(features, overlaps, SvrSettings(c=0.3, epsilon=0.25, feature_norm=2))
    scale = 2 / plain.norm(dim=1).mean()

    def objective(w, b, wanted):
        return float((w @ w + b**2) / 2 + 0.3 * ((scale * plain @ w + b - wanted).abs() - 0.25).clamp(min=0).sum())

    for label, wanted in enumerate(overlaps.T):
        svr = LinearSVR(C=0.3, epsilon=0.25, max_iter=100_000, random_state=0).fit(scale * plain, wanted)
        best = objective(torch.tensor(svr.coef_).float(), svr.intercept_[0], wanted)
        assert objective(weight[label] / scale, bias[label], wanted) == pytest.approx(best, rel=0.01)


def test_a_network_that_is_not_fine_tuned_segments_the_shapes(run_dir, shapes, tmp_path):
    figures = train(tmp_path / "run", "masks=regions", "finetune.steps=0")
    assert figures["miou"] > 0.25  # pasting nothing gives under 0.2
    assert_saved_as_scored(tmp_path / "run", shapes)
    with pytest.raises(RcnnError, match="scores its own segments"):
        Detector.load(tmp_path / "run")(SCENE, proposals=np.array([[0, 0, 50, 50]]))


def test_the_study_encodes_each_crop_once_and_ends_in_the_papers_table(run_dir, cache_dir, capsys):
    before = cached(cache_dir, "features")
    small = ["backbone=resnet18", "finetune.steps=2", "segments.count=8", "precision=float32", "report.pictures=0"]
    assert rcnn("train", "study=segmentation", *TINY, *small, "segments.features=full,full+fg") == 0
    assert len(cached(cache_dir, "features").keys() - before.keys()) == 2 * 30
    printed = capsys.readouterr().out
    assert re.search(r"full\+fg +0\.\d+ +0\.\d+ +0\.479 +0\.\d+ +0\.\d+ +0\.458", printed)
    assert re.search(r"full\+fg fc6 over full fc6 .* 0\.049", printed)

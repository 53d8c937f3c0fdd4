"""Runs with masks=head."""

import json
import shutil

import numpy as np
import pytest
import spy
import torch
from helpers import QUICK, TINY, cached, metrics, rcnn, train
from PIL import Image
from torchmetrics.functional.classification import multiclass_jaccard_index
from torchvision.ops import box_area, masks_to_boxes

from rcnn import Detector
from rcnn.data.images import load_image
from rcnn.errors import RcnnError
from rcnn.masks import as_detections
from rcnn.model.mask_head import MaskNetwork
from rcnn.regions import Regions

HEAD = ["masks=head", "mask_head.width=16", "mask_training.lr=0.01", "mask_training.val_batches=1"]


@pytest.fixture(scope="module")
def head_run(run_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    train(folder, *HEAD, "mask_training.steps=80")
    return folder


@pytest.fixture(scope="module")
def masking(head_run):
    return Detector.load(head_run)


def test_the_head_changes_no_box_and_is_reported(head_run, run_dir):
    assert (head_run / "results/coco.json").read_text() == (run_dir / "results/coco.json").read_text()
    assert "miou" not in metrics(run_dir)
    assert f"mIoU {metrics(head_run)['miou']:.3f}" in (head_run / "report.html").read_text()


def test_the_stored_detector_gives_the_runs_figures(head_run, masking, shapes, tmp_path):
    figures, names = metrics(head_run), [path.stem for path in shapes.glob("JPEGImages/test*")]
    pasted = torch.stack([masking.segment(shapes / f"JPEGImages/{name}.jpg") for name in names])
    truth = np.stack([Image.open(shapes / f"SegmentationClass/{name}.png") for name in names])
    assert multiclass_jaccard_index(pasted, torch.tensor(truth).long(), 5) == pytest.approx(figures["miou"], abs=1e-3)
    assert rcnn("evaluate", head_run, "--data", shapes, "--json", "scores.json") == 0
    again = json.loads((tmp_path / "scores.json").read_text())
    for name in ("miou", "iou", "mask_ap", "mask_coco"):
        assert again[name] == pytest.approx(figures[name], abs=1e-3)


def test_the_head_learns_masks_that_fit_better_than_filled_boxes(masking, shapes):
    ious, filled = [], []
    for path in shapes.glob("JPEGImages/test*"):
        numbers = torch.tensor(np.array(Image.open(shapes / f"SegmentationObject/{path.stem}.png")))
        truth = numbers == numbers.unique()[1:, None, None]
        boxes, ones = masks_to_boxes(truth) + torch.tensor([0, 0, 1, 1]), torch.ones(len(truth))
        regions = Regions(boxes, scores=ones, labels=ones.long(), is_wanted=ones.bool())
        maps = masking.encoder(torch.from_numpy(load_image(path)))
        masks = as_detections(masking.stages[-1](regions, maps, masking.encoder), numbers.shape[::-1])["masks"]
        ious += ((masks & truth).sum(dim=(1, 2)) / (masks | truth).sum(dim=(1, 2))).tolist()
        filled += (truth.sum(dim=(1, 2)) / box_area(boxes)).tolist()
    assert np.mean(ious) > np.mean(filled) + 0.1


@pytest.mark.parametrize("tiles", [None, 160])
def test_only_detections_that_are_kept_cost_a_mask_and_a_threshold_changes_no_mask(masking, shapes, tiles, monkeypatch):
    image, batches, forward = shapes / "JPEGImages/test0000.jpg", [], MaskNetwork.forward
    monkeypatch.setattr(MaskNetwork, "forward", lambda *own: batches.append(own[-1].shape[1] - 1) or forward(*own))
    every = masking(image, min_score=0, tiles=tiles)
    all_count, batches[:] = sum(batches), []
    best = masking(image, min_score=every["scores"][2].item(), tiles=tiles)
    assert len(best["boxes"]) == 3 <= sum(batches) < all_count / 4
    torch.testing.assert_close(best.grids, every.grids[:3], atol=1e-4, rtol=0)
    assert best["masks"].shape == (3, 192, 256) and best["masks"].flatten(1).any(dim=1).all()
    assert masking(image, min_score=1, tiles=tiles)["masks"].shape == (0, 192, 256)


def test_a_changed_mask_trains_the_head_again_and_nothing_else(run_dir, shapes, cache_dir, tmp_path):
    shutil.copytree(shapes, "data")
    for path in tmp_path.glob("data/Segmentation*/test*"):
        path.unlink()

    def new_entries(name):
        before = cached(cache_dir, "weights", "features", "images")
        figures = train(tmp_path / name, *HEAD, "mask_training.steps=2", "data.root=data", base=[*QUICK, "data=voc"])
        assert figures["miou"] is None and figures["val"]["miou"] > 0
        return [path.parts[-3] for path in cached(cache_dir, "weights", "features", "images").keys() - before.keys()]

    new_entries("first")
    stem = json.loads((tmp_path / "first/splits.json").read_text())["train"][0]
    for path in tmp_path.glob(f"data/Segmentation*/{stem}.png"):
        Image.fromarray(np.roll(Image.open(path), 1, axis=1)).save(path)
    assert new_entries("second") == ["weights"]


@pytest.mark.parametrize(
    "overrides",
    [[*HEAD, "mask_training.steps=6", "tiles=192"], ["masks=regions", "segments.count=20"]],
    ids=["head", "regions"],
)
def test_two_ranks_report_the_figures_of_the_detector_that_they_store(overrides, tmp_path, cache_dir):
    small = ["finetune.steps=0", "data.train_images=8", "data.test_images=3", "report.pictures=0", "run_dir=run"]
    codes, errors = spy.run(["train", *TINY, *small, *overrides, "trainer=ddp"], spy.tasks(2), [])
    assert not any(codes), errors
    assert rcnn("evaluate", "run", "--data", cache_dir / "data/shapes-21-9", "--json", "scores.json") == 0
    figures, again = metrics(tmp_path / "run"), json.loads((tmp_path / "scores.json").read_text())
    for name in ("masked_images", "miou", "mask_coco"):
        assert again[name] == pytest.approx(figures[name], abs=1e-3)


@pytest.mark.parametrize("kind", ["head", "regions"])
def test_data_with_no_masks_is_refused_before_any_work(kind, learns, tmp_path, capsys):
    assert rcnn("train", *learns, f"masks={kind}", "cache_dir=cache", "run_dir=run") == 1
    assert f"masks={kind} needs masks" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_settings_and_calls_that_need_masks_say_so(detector, capsys):
    assert rcnn("train", *TINY, "mask_head.width=8") == 1
    assert "it needs masks=head" in capsys.readouterr().err
    with pytest.raises(RcnnError, match="has no masks"):
        detector.segment(np.zeros((40, 40, 3), np.uint8))

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import (
    DATA,
    QUICK,
    SMALL_BACKBONE,
    TINY,
    cached,
    metrics,
    needs_data,
    rcnn,
    rewrite,
    train,
    write_crops,
)
from PIL import Image

from rcnn import Detector
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset

HEAVY = ("proposals", "images", "maps", "weights", "features")


def test_a_run_leaves_its_files(run_dir):
    result = metrics(run_dir)
    assert result["map"] == pytest.approx(np.mean(list(result["ap"].values())))
    assert {path.name for path in run_dir.iterdir()} >= {"config.yaml", "detector.safetensors", "report.html"}
    assert len(list(run_dir.glob("pictures/*.jpg"))) == 1
    splits = json.loads((run_dir / "splits.json").read_text())
    assert len({*splits["train"], *splits["val"], *splits["test"]}) == 30 and splits["val"][0].startswith("train")


def test_new_thresholds_recompute_nothing_heavy_and_new_padding_reuses_proposals(run_dir, cache_dir, tmp_path):
    before, proposals = cached(cache_dir, *HEAVY), cached(cache_dir, "proposals")
    assert train(tmp_path / "a", "svm.negative_iou=0.1", "bbox.min_iou=0.5") != metrics(run_dir)
    assert cached(cache_dir, *HEAVY) == before
    train(tmp_path / "b", "padding=0", "finetune.steps=0")
    assert cached(cache_dir, "proposals") == proposals and len(cached(cache_dir, *HEAVY)) == len(before) + 30


@pytest.mark.parametrize("damage", ["cut off", "flipped"])
def test_damaged_cache_entries_are_recomputed(run_dir, cache_dir, tmp_path, damage):
    own = Path(shutil.copytree(cache_dir, tmp_path / "cache"))
    for kind in (*HEAVY, "fits"):
        for path in sorted(cached(own, kind))[:: 1 if kind in ("weights", "fits") else 3]:
            content = path.read_bytes()
            path.write_bytes(
                content[:-9] if damage == "cut off" else content[:-40] + bytes(255 - byte for byte in content[-40:])
            )
    assert train(tmp_path / "run", f"cache_dir={own}") == metrics(run_dir)


def test_edits_never_give_a_stale_result(shapes, tmp_path):
    shutil.copytree(shapes, "data")
    settings = "data=voc", "data.root=data", "finetune.steps=4"
    first = train(tmp_path / "run", *settings, base=QUICK)
    for path in tmp_path.glob("data/Annotations/train000[0-5].xml"):
        path.write_text(path.read_text().replace("star", "disc"))
    Image.open("data/JPEGImages/test0000.jpg").rotate(180).save("data/JPEGImages/test0000.jpg")
    edited = train(tmp_path / "run", *settings, base=QUICK)
    assert first != edited == train(tmp_path / "fresh", *settings, "cache_dir=empty", base=QUICK)


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_every_format_gives_the_same_result(run_dir, shapes, tmp_path, format):
    rewrite(load_dataset(open_data(shapes), ["train", "test"]), format, tmp_path / "data")
    settings = "data.root=data", "data.val_fraction=0.15", "proposals.duplicate_iou=0.85"
    assert train(tmp_path / "run", *settings, base=QUICK) == metrics(run_dir)


@needs_data
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_tiny_sets_train_with_absent_classes(tmp_path, format, capsys):
    result = train(tmp_path, f"data={format}", f"data.root={DATA}/tiny-{format}", "proposals.limit=20", base=QUICK)
    detector = Detector.load(tmp_path)
    assert len(detector.classes) == 80 and "person" in result["ap"]
    learned = dict(zip(detector.classes, detector.stages[1].learned, strict=True))
    assert {ap for name, ap in result["ap"].items() if not learned[name]} == {0}
    assert "have no train objects" in capsys.readouterr().out


@needs_data
def test_the_papers_recipe_runs_through_every_stage(tmp_path):
    torch.save(torchvision.models.alexnet().state_dict(), "alexnet.pth")
    data = "data=voc", f"data.root={DATA}/VOCdevkit", "data.train_split=minitrain", "data.test_split=minival"
    small = (
        "data.train_images=8",
        "data.test_images=3",
        "finetune.steps=1",
        "finetune.val_batches=0",
        "proposals.limit=20",
    )
    train(
        tmp_path / "run",
        "experiment=paper",
        "backbone.weights=alexnet.pth",
        "cache_dir=cache",
        *data,
        *small,
        base=[],
    )
    _, score, regress, _, _ = Detector.load("run").stages
    assert score.weight.shape == (20, 4096) and regress.weight.shape == (20, 4, 9216)
    assert score.weight[score.learned].any(dim=1).all() and regress.weight.any()


def test_a_diverging_loss_is_an_error_and_stores_no_weights(cache_dir, capsys):
    before = cached(cache_dir, "weights")
    assert rcnn("train", *TINY, "finetune.optimizer=sgd", "finetune.lr=1e12") == 1
    assert "diverged" in capsys.readouterr().err and cached(cache_dir, "weights") == before


def test_too_little_disk_stops_the_run_before_it_starts(monkeypatch, tmp_path, capsys):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert rcnn("train", *TINY, "cache_dir=cache") == 1
    assert "this run needs about" in capsys.readouterr().err and not cached(tmp_path / "cache", "images", "features")


def test_a_disk_that_fills_leaves_earlier_files_whole(run_dir, tmp_path, monkeypatch, capsys):
    shutil.copytree(run_dir, "run")
    write_bytes = Path.write_bytes

    def write_some(path, content):
        write_bytes(path, content[:100_000])
        if len(content) > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_some)
    assert rcnn("train", *TINY, "run_dir=run") == 1
    assert "No space left" in capsys.readouterr().err and not list(tmp_path.rglob("*.partial"))
    assert (tmp_path / "run/detector.safetensors").read_bytes() == (run_dir / "detector.safetensors").read_bytes()


def test_a_run_inside_its_data_folder_is_not_read_as_data(shapes, tmp_path):
    rewrite(load_dataset(open_data(shapes), ["train"]), "yolo", tmp_path)
    settings = "data=yolo", "data.root=.", "data.train_split=all", "finetune.steps=0"
    assert train(tmp_path / "run", *settings, base=QUICK) == train(tmp_path / "run", *settings, base=QUICK)
    assert sum(map(len, json.loads((tmp_path / "run/splits.json").read_text()).values())) == 21


def test_pretraining_learns_and_fine_tuning_starts_from_it(shapes, tmp_path):
    write_crops(shapes, tmp_path / "crops")
    schedule = "pretrain.steps=40", "pretrain.optimizer=adamw", "pretrain.lr=0.002", "batch_size=32"
    assert rcnn("pretrain", "root=crops", "run_dir=pre", *schedule, *SMALL_BACKBONE) == 0
    losses = np.genfromtxt("pre/logs/version_0/metrics.csv", delimiter=",", names=True)["trainloss"]
    losses = losses[~np.isnan(losses)]
    assert losses[-1] < 0.8 * losses[0]
    train(tmp_path / "run", "backbone.weights=pre/backbone.safetensors", "finetune.steps=0")
    assert Detector.load("run").stages[0].layer == "fc7"


def test_eight_bit_features_score_as_exact_ones(tmp_path, monkeypatch):
    def exactly(rows):
        return rows.clone(), torch.tensor([[0.0, 1]]).repeat(len(rows), 1)

    rounded = train(tmp_path / "rounded", "finetune.steps=0")
    for module in ("rcnn.model.encoder", "rcnn.cache.features"):
        monkeypatch.setattr(f"{module}.pack", exactly)
    exact = train(tmp_path / "exact", "finetune.steps=0", "cache_dir=cache")
    assert exact != rounded and exact["map"] == pytest.approx(rounded["map"], abs=0.01)

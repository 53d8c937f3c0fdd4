import errno
import json
import shutil
import tarfile
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import torch
import torchvision
from helpers import DATA, QUICK, TINY, cached, metrics, needs_data, rcnn, rewrite, train, write, write_crops
from PIL import Image
from torchvision.datasets.utils import calculate_md5

from rcnn import Detector, RcnnError, selective_search
from rcnn.data import download
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset

HEAVY = ("proposals", "images", "maps", "weights", "features")


def test_a_run_learns_and_leaves_its_files(run_dir):
    result = metrics(run_dir)
    assert result["map"] == pytest.approx(np.mean(list(result["ap"].values()))) and result["map"] > 0.1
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


def test_cut_off_cache_entries_are_recomputed(run_dir, cache_dir, tmp_path):
    own = Path(shutil.copytree(cache_dir, tmp_path / "cache"))
    for kind in (*HEAVY, "fits"):
        for path in sorted(cached(own, kind))[:: 1 if kind in ("weights", "fits") else 3]:
            path.write_bytes(path.read_bytes()[:-9])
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


@pytest.mark.parametrize(
    "overrides",
    [
        "finetune.steps=0 warp=isotropic mean=region proposals=single",
        "classifier=softmax bbox.enabled=false finetune.steps=50 finetune.lr=0.003 finetune.soft_labels=0.1",
        "svm.layer=fc6 backbone.neck_width=32 postprocess.refine_first=false evaluation.metric=coco",
        "regions=shared image_size=192 postprocess.vote_iou=0.5 postprocess.second_pass=20 bbox.shared_lambda=100",
        "regions=shared image_size=192 finetune.steps=0 warp=isotropic_context backbone.neck_width=8",
        "regions=shared image_size=128 finetune.train_trunk=true finetune.images_per_batch=2",
        "experiment=fast image_size=196 min_object_size=null finetune.steps=30",
    ],
)
def test_each_variant_learns_and_its_detector_scores_the_same(shapes, tmp_path, overrides):
    result = train(tmp_path, *overrides.split())
    assert result["map"] > 0.08
    assert rcnn("evaluate", tmp_path, "--data", shapes, "--metric", result["metric"], "--json", "again.json") == 0
    assert json.loads((tmp_path / "again.json").read_text())["ap"] == pytest.approx(result["ap"], abs=1e-6)


def test_proposals_from_a_file(shapes, tmp_path):
    np.savez("p.npz", **{path.stem: selective_search(path, "single") for path in shapes.glob("JPEGImages/*")})
    assert train(tmp_path / "run", "proposals=file", "proposals.path=p.npz", "finetune.steps=0")["map"] > 0.2
    photo = shapes / "JPEGImages/test0000.jpg"
    assert (rcnn("detect", "run", photo), rcnn("detect", "run", photo, "--proposals", "p.npz")) == (1, 0)


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_every_format_gives_the_same_result(run_dir, shapes, tmp_path, format):
    rewrite(load_dataset(open_data(shapes), ["train", "test"]), format, tmp_path / "data")
    settings = f"data={format}", "data.root=data", "data.val_fraction=0.15", "proposals.duplicate_iou=0.85"
    assert train(tmp_path / "run", *settings, base=QUICK) == metrics(run_dir)


@needs_data
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_tiny_sets_train_with_absent_classes(tmp_path, format, capsys):
    result = train(tmp_path, f"data={format}", f"data.root={DATA}/tiny-{format}", "proposals.limit=20", base=QUICK)
    detector = Detector.load(tmp_path)
    assert len(detector.classes) == 80 and "person" in result["ap"]
    assert {ap for name, ap in result["ap"].items() if name not in detector.learned_classes} == {0}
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
    linear = Detector.load("run").linear
    assert linear.score_weight.shape == (20, 4096) and linear.box_weight.shape == (20, 4, 9216)
    assert linear.score_weight[linear.learned].any(dim=1).all() and linear.box_weight.any()


def test_a_run_dir_with_other_settings_or_other_files_is_left_alone(run_dir, tmp_path, capsys):
    before = metrics(run_dir)
    assert rcnn("train", *TINY, f"run_dir={run_dir}", "padding=8") == 1
    assert "padding=16.0 (now 8.0)" in capsys.readouterr().err
    mine = write(tmp_path / "metrics.json", "mine")
    assert rcnn("train", *TINY, "run_dir=.") == 1
    assert mine.read_text() == "mine" and train(run_dir, "workers=1") == before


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


def test_voc_is_fetched_once_and_a_failure_says_what_to_do(shapes, tmp_path, monkeypatch):
    shutil.copytree(shapes, "VOC2012")
    shutil.copy("VOC2012/ImageSets/Main/train.txt", "VOC2012/ImageSets/Main/trainval.txt")
    with tarfile.open("remote.tar", "w") as archive:
        archive.add("VOC2012", "VOCdevkit/VOC2012")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        source = {"url": f"{url}/absent.tar", "filename": "voc.tar", "md5": calculate_md5("remote.tar")}
        monkeypatch.setitem(download.DATASET_YEAR_DICT, "2012", source)
        with pytest.raises(RcnnError, match=r"Put voc\.tar in"):
            download.fetch_voc("root", "2012")
        source["url"] = f"{url}/remote.tar"
        assert rcnn("fetch", "data=voc2012", "data.root=root", "data.test_split=test") == 0
        server.shutdown()
    (tmp_path / "root/voc.tar").unlink()
    assert len(download.fetch_voc("root", "2012").read("test")) == 9


def test_a_run_inside_its_data_folder_is_not_read_as_data(shapes, tmp_path):
    rewrite(load_dataset(open_data(shapes), ["train"]), "yolo", tmp_path)
    settings = "data=yolo", "data.root=.", "data.train_split=all", "finetune.steps=0"
    assert train(tmp_path / "run", *settings, base=QUICK) == train(tmp_path / "run", *settings, base=QUICK)
    assert sum(map(len, json.loads((tmp_path / "run/splits.json").read_text()).values())) == 21


def test_small_objects_raise_the_image_size(shapes, tmp_path):
    train(tmp_path, "regions=shared", "image_size=128", "min_object_size=36", "finetune.steps=0")
    records = load_dataset(open_data(shapes), ["train"]).splits["train"]
    sides = [np.concatenate([r.areas[r.labels == label] for r in records]) ** 0.5 for label in range(4)]
    scale = Detector.load(tmp_path).encoder.encoding.image_size / 256
    assert min(map(np.median, sides)) * scale == pytest.approx(36, rel=0.15)


def test_pretraining_learns_and_fine_tuning_starts_from_it(shapes, tmp_path):
    write_crops(shapes, tmp_path / "crops")
    backbone = [setting for setting in QUICK if setting.startswith("backbone.")]
    schedule = "pretrain.steps=40", "pretrain.optimizer=adamw", "pretrain.lr=0.002", "batch_size=32"
    assert rcnn("pretrain", "root=crops", "run_dir=pre", *schedule, *backbone) == 0
    losses = np.genfromtxt("pre/logs/version_0/metrics.csv", delimiter=",", names=True)["trainloss"]
    assert losses[-1] < 0.8 * losses[0]
    train(tmp_path / "run", "backbone.weights=pre/backbone.safetensors", "finetune.steps=0")
    assert Detector.load("run").linear.layer == "fc7"


def test_eight_bit_features_score_as_exact_ones(tmp_path, monkeypatch):
    def exactly(rows):
        return rows.clone(), torch.tensor([[0.0, 1]]).repeat(len(rows), 1)

    rounded = train(tmp_path / "rounded", "finetune.steps=0")
    for module in ("rcnn.model.encoder", "rcnn.training.store"):
        monkeypatch.setattr(f"{module}.pack", exactly)
    exact = train(tmp_path / "exact", "finetune.steps=0", "cache_dir=cache")
    assert exact != rounded and exact["map"] == pytest.approx(rounded["map"], abs=0.01)

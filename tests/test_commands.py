import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, QUICK, cached, metrics, needs_data, rcnn, rewrite, save_image, train, write
from PIL import Image
from pycocotools.coco import COCO

from rcnn import Detector
from rcnn.cache.entries import Cache, Key
from rcnn.data.duplicates import find_duplicates
from rcnn.data.formats import open_data
from rcnn.data.images import load_image
from rcnn.data.loading import load_dataset
from rcnn.data.reader import ImageFolderReader
from rcnn.reports.units import Unit, top_responses

HOSTILE = ["=1+1", "<b>x</b>", "a,b/猫", "[red]$x_$"]


@pytest.fixture
def photos(shapes, tmp_path):
    for number, name in enumerate(["a/x.jpg", "b/x.jpg", "b/x.png", "é.JPG"]):
        write(tmp_path / "in" / name, (shapes / f"JPEGImages/test000{number}.jpg").read_bytes())
    return tmp_path / "in"


def test_every_output_agrees_and_same_names_do_not_collide(run_dir, photos, tmp_path):
    detector = Detector.load(run_dir)
    detector.classes = HOSTILE
    detector.save("d.safetensors")
    outputs = "--json", "o.json", "--csv", "o.csv", "--coco", "c.json", "--draw", "drawn"
    assert rcnn("detect", "d.safetensors", "in", *outputs) == 0
    listed = json.loads((tmp_path / "o.json").read_text())
    found = [detection for image in listed for detection in image["detections"]]
    expected = [detector(image["image"]) for image in listed]
    np.testing.assert_allclose([d["box"] for d in found], np.concatenate([e["boxes"] for e in expected]), atol=0.01)
    with (tmp_path / "o.csv").open(encoding="utf-8-sig") as stream:
        assert [row["class"] for row in csv.DictReader(stream)] == [d["class"].replace("=", "'=") for d in found]
    assert len(json.loads((tmp_path / "c.json").read_text())) == len(found) > 0
    assert len(list((tmp_path / "drawn").rglob("*.jpg"))) == len(listed) == 4


@pytest.mark.parametrize("format", ["voc", "yolo"])
def test_labels_load_back_and_are_never_overwritten(run_dir, detector, shapes, tmp_path, format, capsys):
    photo = write(tmp_path / "in/a.jpg", (shapes / "JPEGImages/test0000.jpg").read_bytes())
    assert rcnn("detect", run_dir, "in", f"--{format}", "in") == 0
    dataset, found = load_dataset(open_data(tmp_path / "in"), ["all"]), detector(photo)
    np.testing.assert_allclose(dataset.splits["all"][0].boxes, found["boxes"], atol=0.51)
    assert [dataset.classes[n] for n in dataset.splits["all"][0].labels] == [
        detector.classes[n] for n in found["labels"]
    ]
    assert rcnn("detect", run_dir, "in", f"--{format}", "in") == 1
    assert "exist already" in capsys.readouterr().err


@pytest.mark.parametrize("output", [("--draw", "in"), ("--json", "in/a/x.jpg"), ("--coco", "in/labels.json")])
def test_no_input_is_overwritten(run_dir, photos, output):
    write(photos / "labels.json", '{"images": []}')
    before = {path: path.read_bytes() for path in photos.rglob("*.*")}
    assert rcnn("detect", run_dir, "in", *output) == 1
    assert {path: path.read_bytes() for path in photos.rglob("*.*")} == before


def test_one_unreadable_file_does_not_stop_the_rest(run_dir, photos, tmp_path, capsys):
    write(photos / "a/broken.jpg", "not an image")
    assert rcnn("detect", run_dir, "in", "--json", "o.json") == 1
    assert "broken.jpg" in capsys.readouterr().err
    assert len(json.loads((tmp_path / "o.json").read_text())) == 4


def test_pycocotools_loads_what_detect_writes(run_dir, shapes, tmp_path):
    truth = rewrite(load_dataset(open_data(shapes), ["test"]), "coco", tmp_path) / "annotations/instances_test.json"
    assert rcnn("detect", run_dir, "images", "--coco", "c.json", "--coco-images", truth, "--min-score", 0) == 0
    assert len(COCO(truth).loadRes("c.json").anns) > 9


@pytest.mark.parametrize("source", ["detector.safetensors", "results", "results/coco.json"])
def test_evaluate_gives_the_runs_figures(run_dir, shapes, tmp_path, source):
    assert rcnn("evaluate", run_dir / source, "--data", shapes, "--split", "test", "--json", "s.json") == 0
    assert json.loads((tmp_path / "s.json").read_text())["ap"] == pytest.approx(metrics(run_dir)["ap"], abs=1e-6)


@pytest.fixture(scope="module")
def flat_run(shapes, tmp_path_factory):
    """A run with settings of its own, on a folder that has no splits."""
    folder = tmp_path_factory.mktemp("flat")
    shutil.copytree(shapes, folder / "data", ignore=shutil.ignore_patterns("ImageSets"))
    settings = "data.classes=[star,disc]", "data.test_images=4", "evaluation.metric=coco", "finetune.steps=0"
    settings += (r"data.group='(\d+)\.jpg'",)
    train(folder / "run", "data=voc", f"data.root={folder / 'data'}", *settings, base=QUICK)
    return folder / "run", folder / "data"


def evaluated(*arguments):
    assert rcnn("evaluate", *arguments, "--json", "scores.json") == 0
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize("source", ["", "detector.safetensors", "results", "results/coco.json"])
def test_evaluate_gives_the_runs_figures_on_an_unsplit_folder(flat_run, source):
    run, data = flat_run
    assert evaluated(run / source, "--data", data)["ap"] == pytest.approx(metrics(run)["ap"], abs=1e-6)


def test_a_run_of_an_earlier_release_is_scored_by_its_list_of_splits(flat_run):
    run, data = flat_run
    detector = Detector.load(shutil.copytree(run, "old"))
    detector.images = {}
    detector.save("old/detector.safetensors")
    assert evaluated("old", "--data", data)["ap"] == pytest.approx(metrics(run)["ap"], abs=1e-6)


def test_a_lone_detector_file_finds_its_test_images_under_other_split_names(run_dir, shapes):
    shutil.copy(run_dir / "detector.safetensors", "lone.safetensors")
    shutil.copytree(shapes, "data")
    Path("data/ImageSets/Main/test.txt").rename("data/ImageSets/Main/night.txt")
    assert evaluated("lone.safetensors", "--data", "data")["ap"] == pytest.approx(metrics(run_dir)["ap"], abs=1e-6)


def test_training_images_are_scored_only_when_asked_for_and_then_it_says_so(flat_run, capsys):
    run, data = flat_run
    splits = json.loads((run / "splits.json").read_text())
    assert evaluated(run, "--data", data, "--split", "all")["images"] == 30
    assert f"{len(splits['train'])} of the 30 scored images are training images" in capsys.readouterr().out
    shutil.copytree(data, "fewer", ignore=shutil.ignore_patterns(f"{splits['test'][0]}.*"))
    assert evaluated(run, "--data", "fewer")["images"] == 29 - len(splits["train"]) - len(splits["val"])


def test_a_class_that_the_detector_never_learned_scores_0(run_dir, shapes):
    shutil.copytree(shapes, "data")
    for path in Path("data").glob("Annotations/test*"):
        path.write_text(path.read_text().replace("star", "comet"))
    scores = evaluated(run_dir, "--data", "data", "--metric", "coco")
    assert scores["ap"]["comet"] == 0
    assert scores["coco"]["ap"] == pytest.approx(sum(scores["ap"].values()) / 4)


def test_a_split_with_no_labels_gets_comp4_files(run_dir, shapes, tmp_path):
    shutil.copytree(shapes, "data", ignore=shutil.ignore_patterns("test*.xml"))
    assert rcnn("evaluate", run_dir, "--data", "data", "--split", "test", "--results", "out") == 0
    assert train(tmp_path / "run", "data=voc", "data.root=data", "finetune.steps=0", base=QUICK)["map"] is None
    for folder in ("out", "run/results"):
        assert [path.stat().st_size > 0 for path in (tmp_path / folder).glob("comp4_det_test_*.txt")] == [True] * 4


def test_the_same_photo_id_is_a_duplicate(tmp_path):
    for seed, split in enumerate(["train", "test"]):
        save_image(tmp_path / split / "a.jpg", seed=seed)
        write(tmp_path / split / "a.xml", "<annotation><source><flickrid>42</flickrid></source></annotation>")
    (pair,) = find_duplicates(*load_dataset(open_data(tmp_path), ["train", "test"]).splits.values())
    assert pair.evidence == "same photo id"


@needs_data
def test_rescaled_photos_are_found_and_nothing_else(tmp_path):
    records = load_dataset(open_data(DATA / "VOCdevkit"), ["minival"]).splits["minival"]
    for n, item in enumerate(records[:20]):
        scale = 0.3 + n / 15
        Image.open(item.path).resize([round(side * scale) for side in item.size]).save(item.path.name, quality=30 + n)
    pairs = find_duplicates(records, load_dataset(ImageFolderReader(tmp_path), ["all"]).splits["all"])
    assert [(pair.first.name, pair.second.name) for pair in pairs] == [(item.path.name,) * 2 for item in records[:20]]


def test_pruning_takes_old_entries_and_nothing_foreign(tmp_path):
    cache, keys = Cache(tmp_path), [Key.of("maps", n) for n in range(3)]
    for age, key in enumerate(keys):
        cache.write(key, {})
        used = cache.path(key).stat().st_mtime - age * 86400
        os.utime(cache.path(key), (used, used))
    foreign = write(tmp_path / "maps/ab/mine.txt", "")
    assert rcnn("cache", "--cache-dir", tmp_path, "--max-gb", 0, "--dry-run") == 0
    assert rcnn("cache", "--cache-dir", tmp_path, "--older-than", 1.5) == 0
    assert [key in cache for key in keys] == [True, True, False]
    assert rcnn("cache", "--cache-dir", tmp_path, "--max-gb", 0) == 0
    assert list(cached(tmp_path, "maps")) == [foreign]


def test_units_are_the_strongest_regions_and_are_drawn(run_dir, detector, shapes, tmp_path):
    paths, unit = sorted(shapes.glob("JPEGImages/test*")), Unit(1, 2, 5)
    strongest = []
    for path in paths:
        pixels = load_image(path)
        pool5 = detector.encoder.pool5_of(*detector.propose(pixels), (256, 192))
        strongest.append(pool5.unflatten(1, (4, 4, -1))[:, 1, 2, 5].max().item())
    best = top_responses(detector, paths, [unit], 3)[unit]
    assert best[0].activation == pytest.approx(max(strongest)) and best[2].activation >= sorted(strongest)[-3] - 1e-5
    assert rcnn("units", run_dir, "--data", shapes, "--split", "test", "--count", 2, "--top", 3) == 0
    assert Image.open(tmp_path / "units.jpg").height == 260

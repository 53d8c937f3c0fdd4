import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from blocks import write_blocks
from helpers import cached, rcnn, record, save_image
from playwright.sync_api import sync_playwright
from test_report import BROWSER
from torchvision.ops import box_convert, box_iou

from rcnn.data.reader import ImageFolderReader
from rcnn.review.decisions import Question, read_decisions
from rcnn.review.mending import LabelFiles
from rcnn.review.page import render_page
from rcnn.review.signs import LabelOpinion, signs_of
from rcnn.review.suspects import Label, Opinion, Suspect, find_suspects
from rcnn.review.unlabelled import doubt

needs_browser = pytest.mark.skipif(not BROWSER, reason="no Chromium on the PATH")
CAT, DOG, SLIPPED, EMPTY = [10, 10, 30, 30], [50, 50, 90, 90], [60, 58, 100, 98], [60, 5, 80, 25]
# What the detector says of a labelled box: its confidence in a cat and in a dog, where it belongs, and how it looks.
SEES_CAT, SEES_DOG = ([0.9, 0.01], CAT, [1, 0, 0]), ([0.01, 0.9], DOG, [0, 1, 0])
SEES_PART_OF_DOG, SEES_NOTHING = ([0.01, 0.2], DOG, [0, 0.8, 0.6]), ([1e-5, 1e-5], [64, 5, 82, 22], [0, 0, 1])


def on_labels(answers):
    columns = ([answer[column] for answer in answers] for column in range(3))
    return LabelOpinion(*(np.float32(own).reshape(-1, width) for own, width in zip(columns, (2, 4, 3), strict=True)))


def suspects_in(image, answers):
    """The detector is sure of one cat and one dog, in this image and in three that are labelled rightly."""
    detections = np.float32([CAT, DOG]), np.array([0, 1]), np.float32([0.95, 0.9])
    opinions = {record([CAT, DOG], [0, 1]): Opinion(*detections, on_labels([SEES_CAT, SEES_DOG])) for _ in range(3)}
    opinions[image] = Opinion(*detections, on_labels(answers))
    suspects = find_suspects(opinions, ["cat", "dog"])
    return [(own.kind, own.row, own.suggestion) for own in suspects]


@pytest.mark.parametrize(
    ("image", "answers", "expected"),
    [
        (record([CAT, DOG], [0, 1]), [SEES_CAT, SEES_DOG], []),
        (record([CAT], [0]), [SEES_CAT], [("missing object", None, Label("dog", tuple(DOG)))]),
        (record([CAT, DOG], [0, 0]), [SEES_CAT, SEES_DOG], [("wrong class", 1, Label("dog", tuple(DOG)))]),
        (record([CAT, SLIPPED], [0, 1]), [SEES_CAT, SEES_PART_OF_DOG], [("badly placed", 1, Label("dog", tuple(DOG)))]),
        (record([CAT, DOG, EMPTY], [0, 1, 0]), [SEES_CAT, SEES_DOG, SEES_NOTHING], [("box on nothing", 2, None)]),
        (record([CAT, DOG, DOG], [0, 1, 1]), [SEES_CAT, SEES_DOG, SEES_DOG], [("repeated box", 2, None)]),
        (record([CAT, DOG, EMPTY], [0, 0, 0], difficult=[1, 2]), [SEES_CAT, SEES_DOG, SEES_NOTHING], []),
        (record([CAT, [35, 0, 100, 100]], [0, 1], crowd=[1]), [SEES_CAT, SEES_NOTHING], []),
    ],
)
def test_one_fault_gives_one_suspect_of_its_kind(image, answers, expected):
    assert suspects_in(image, answers) == expected


def test_a_class_that_the_detector_never_knows_is_not_called_wrong():
    owl, boxes, sure = record([CAT, DOG], [0, 2]), np.float32([CAT, DOG]), np.eye(3, dtype=np.float32)[:2]
    opinion = Opinion(boxes, np.array([0, 1]), np.float32([0.9, 0.5]), LabelOpinion(0.9 * sure, boxes, sure))
    assert find_suspects({owl: opinion}, ["cat", "dog", "owl"]) == []


def test_a_mistake_that_is_repeated_in_one_image_does_not_vouch_for_itself():
    opinions = {record([CAT, DOG], [0, 1]): on_labels([SEES_CAT, SEES_DOG]) for _ in range(4)}
    two_dogs_as_cats = record([DOG, DOG], [0, 0])
    signs = signs_of(opinions | {two_dogs_as_cats: on_labels([SEES_DOG, SEES_DOG])})
    assert [(own.likeness, own.lead) for own in signs.pop(two_dogs_as_cats)] == [(-1, -1), (-1, -1)]
    assert {(own.likeness, own.lead, own.steadiness) for image in signs.values() for own in image} == {(0, 0, 0)}


def test_an_image_with_no_labels_misses_its_objects_the_surest_first():
    assert [suggestion.name for _, _, suggestion in suspects_in(record([]), [])] == ["cat", "dog"]


def test_doubt_is_the_entropy_of_each_object_once():
    boxes = torch.tensor([CAT, CAT, DOG]).float()
    assert doubt({"boxes": boxes, "scores": torch.tensor([0.5, 0.4, 0.25])}) == pytest.approx(1 + 0.8113, abs=1e-4)


@pytest.fixture
def page():
    """A page of the browser, which must log no error and ask for nothing but files."""
    requests, messages = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(error))
        yield page
    assert not messages and all(url.startswith(("data:", "file:", "blob:")) for url in requests)


def saved(page):
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(download.value.suggested_filename)
    return Path(download.value.suggested_filename)


@needs_browser
def test_the_page_keeps_names_as_text_filters_and_remembers(page, tmp_path):
    names = ["<b>", "=1+1", "</script>'\"", "猫" * 60, *(f"class {number}" for number in range(76))]
    image = replace(record([CAT, DOG]), path=save_image(tmp_path / "<b>'.png", (100, 100)))
    labels = [Label(name, tuple(CAT)) for name in names]
    suspects = [Suspect(0.9, "wrong class", image, 0, labels[0], labels[1])]
    suspects += [Suspect(0.5, "box on nothing", image, 0, label, None) for label in labels[1:]]
    questions = {suspect: Question.about(suspect, names, tmp_path) for suspect in suspects}
    html = render_page(Path("<b>"), questions, {image: "train"}, LabelFiles(ImageFolderReader(tmp_path)))
    Path("review.html").write_text(html, "utf-8")

    page.goto((tmp_path / "review.html").as_uri())
    assert set(page.locator("figcaption strong").all_inner_texts()) == set(names) and not page.locator("b").count()
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.select_option("#class", "=1+1")
    assert page.locator("article:visible").count() == 2
    page.select_option("#kind", "box on nothing")
    page.keyboard.press("d")
    page.select_option("#class", names[2])
    for key in "dua":
        page.keyboard.press(key)
    page.reload()
    decisions = read_decisions(saved(page))
    assert [(own.label.name, own.decision) for own in decisions] == [("=1+1", "dismiss"), (names[2], "accept")]
    assert decisions[0].path == "<b>'.png"


def plant_faults(file):
    """Spoil the first block of each of five images. Return the right labels, and the kind of fault in each image."""
    document = json.loads(file.read_text())
    right, annotations = json.loads(file.read_text())["annotations"], document["annotations"]
    missing, wrong, loose, twice, beside = annotations[0:15:3]
    wrong["category_id"] = (wrong["category_id"] + 1) % 3
    x, y, width, height = loose["bbox"]
    loose["bbox"] = [x + 0.25 * width, y + 0.15 * height, width, height]
    annotations += [twice.copy(), beside | {"bbox": [58, 42, 12, 11]}]  # the blocks keep out of the middle
    annotations.remove(missing)
    file.write_text(json.dumps(document))
    kinds = ["missing object", "wrong class", "badly placed", "repeated box", "box on nothing"]
    return right, {image["file_name"]: kind for image, kind in zip(document["images"], kinds, strict=False)}


def by_image(annotations):
    ordered = sorted(annotations, key=lambda own: (own["image_id"], own["category_id"]))
    boxes = box_convert(torch.tensor([own["bbox"] for own in ordered]).float(), "xywh", "xyxy")
    return [(own["image_id"], own["category_id"]) for own in ordered], boxes


@needs_browser
def test_planted_faults_are_found_accepted_in_the_browser_and_mended(learned_run, blocks, cache_dir, page, tmp_path):
    config = shutil.copytree(learned_run, tmp_path / "run") / "config.yaml"
    # A fold gets only a part of these steps, and needs enough to tell the grey blocks from the objects.
    config.write_text(config.read_text().replace("steps: 40\n", "steps: 300\n").replace("steps: 150\n", "steps: 400\n"))
    labels = shutil.copytree(blocks, tmp_path / "data") / "train/_annotations.coco.json"
    right, planted = plant_faults(labels)
    spoiled, review = labels.read_bytes(), ["review", "run", "--data", "data"]
    assert rcnn(*review, "--out", "out", "--json", "suspects.json") == 0
    suspects = json.loads(Path("suspects.json").read_text())
    found = [(Path(own["path"]).name, own["kind"]) for own in suspects]
    places = sorted(map(found.index, planted.items()))
    assert places[-1] < 10 and suspects[0]["label_file"].endswith("_annotations.coco.json")

    page.goto((tmp_path / "out/review.html").as_uri())
    for place in range(places[-1] + 1):
        page.keyboard.press("a" if place in places else "d")
    assert rcnn(*review, "--apply", saved(page), "--out", "mended") == 0
    (keys, boxes), (right_keys, right_boxes) = map(
        by_image, [json.loads(Path("mended/train", labels.name).read_text())["annotations"], right]
    )
    assert keys == right_keys and box_iou(boxes, right_boxes).diagonal().min() > 0.7
    assert (boxes != right_boxes).any(dim=1).sum() <= 2 and labels.read_bytes() == spoiled
    assert rcnn("review", "run", "--data", "mended", "--apply", "decisions.json", "--out", "twice") == 1

    # A second review trains nothing, and leaves out what was dismissed.
    decisions = json.loads(Path("decisions.json").read_text())
    decisions["decisions"][0]["decision"] = "dismiss"
    Path("decisions.json").write_text(json.dumps(decisions))
    assert rcnn(*review, "--apply", "decisions.json", "--out", "other") == 0
    weights = cached(cache_dir, "weights", "maps")
    assert rcnn(*review, "--out", "out", "--json", "suspects.json") == 0
    assert json.loads(Path("suspects.json").read_text())[:4] == [suspects[place] for place in places[1:]]
    assert cached(cache_dir, "weights", "maps") == weights


def test_a_run_on_crops_is_reviewed_in_every_split(run_dir, shapes):
    shutil.copytree(shapes, "data")
    for name in ("train0000", "test0000"):
        labels = Path(f"data/Annotations/{name}.xml")
        labels.write_text(re.sub(r"<object>.*?</object>", r"\g<0>\g<0>", labels.read_text(), count=1, flags=re.DOTALL))
    background = Path("data/Annotations/train0001.xml")
    background.write_text(re.sub(r"<object>.*</object>", "", background.read_text(), flags=re.DOTALL))
    before = sorted(run_dir.rglob("*"))
    assert rcnn("review", run_dir, "--data", "data", "--out", "out", "--json", "out/suspects.json") == 0
    suspects = json.loads(Path("out/suspects.json").read_text())
    assert [own["score"] for own in suspects] == sorted((own["score"] for own in suspects), reverse=True)
    first = {(Path(own["path"]).stem, own["kind"], own["split"]) for own in suspects[:2]}
    assert first == {("train0000", "repeated box", "train"), ("test0000", "repeated box", "test")}
    assert sorted(run_dir.rglob("*")) == before


def test_unlabelled_images_are_ranked_without_the_runs_own(learned_run, blocks, capsys):
    write_blocks(Path("new"), first=0, second=0, third=0, fourth=3)
    shutil.copy(next(blocks.glob("train/*.png")), "new/known.png")
    shutil.copy("new/fourth/fourth-a0x.png", "new/twin.png")
    Path("new/broken.png").write_bytes(b"no image")
    assert rcnn("review", learned_run, "--unlabelled", "new", "--out", "out", "--json", "ranking.json") == 1
    scores = {Path(own["path"]).name: own["score"] for own in json.loads(Path("ranking.json").read_text())}
    assert len(scores) == 4 and list(scores.values()) == sorted(scores.values(), reverse=True)
    assert 0 < scores["twin.png"] <= scores["fourth-a0x.png"] / 2 + 0.001
    assert "broken.png" in capsys.readouterr().err and Path("out/to-label.csv").is_file()


def test_a_folder_that_is_no_run_and_data_that_has_moved_are_explained(run_dir, capsys):
    assert rcnn("review", ".", "--out", "out") == 1
    assert rcnn("review", run_dir, "--data", "gone", "--out", "out") == 1
    errors = capsys.readouterr().err
    assert "not a run's folder" in errors and "gone" in errors and not Path("out").exists()


@pytest.mark.parametrize(
    "loss",
    [
        {"_target_": "torch.nn.CrossEntropyLoss", "_args_": [{"_target_": "os.mkdir", "path": "ran"}]},
        {"_target_": "torch.nn.CrossEntropyLoss", "weight": "${oc.create:{_target_:os.mkdir,path:ran}}"},
    ],
)
def test_a_run_folder_runs_code_only_if_it_is_trusted(run_dir, loss, monkeypatch, capsys):
    config = shutil.copytree(run_dir, Path("run")) / "config.yaml"
    settings = yaml.safe_load(config.read_text())
    settings["finetune"]["loss"] = loss
    config.write_text(yaml.safe_dump(settings))
    assert rcnn("review", "run", "--out", "out") == 1
    assert "--trust" in capsys.readouterr().err and not Path("ran").exists()
    monkeypatch.setattr("rcnn.review.subject.second_opinions", lambda *arguments: sys.exit(0))
    assert rcnn("review", "run", "--out", "out", "--trust") == 0 and Path("ran").exists()

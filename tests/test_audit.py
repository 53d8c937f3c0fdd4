import json
from pathlib import Path

import numpy as np
from helpers import rcnn, save_image, write
from PIL import Image

from rcnn.data.demo import demo_data
from rcnn.data.formats import open_data
from rcnn.data.splits import Splits, load_splits

ROW = "0 0.5 0.5 0.5 0.5"


def audit(*arguments):
    code = rcnn("audit", *arguments, "--json", "audit.json")
    return code, json.loads(Path("audit.json").read_text())


def flat_folder(count):
    for n in range(count):
        save_image(Path(f"data/{n}.png"), seed=n), write(Path(f"data/{n}.txt"), ROW)
    write(Path("data/classes.txt"), "cat")


def test_each_image_has_its_objects_and_the_split_that_training_gives_it():
    flat_folder(10)
    write(Path("data/stray.txt"), ROW)
    code, found = audit("data", "--recall-images", 0)
    splits = load_splits(open_data("data"), Splits()).splits
    assert (code, found["classes"], found["problems"]) == (0, ["cat"], [])
    assert [(image["path"], image["split"]) for image in found["images"]] == [
        (str(record.path), split) for split, records in splits.items() for record in records
    ]
    assert found["splits"] == {"train": 7, "val": 1, "test": 2}
    assert found["images"][0]["objects"] == [{"class": "cat", "box": [15, 10, 45, 30], "ignored": False}]
    assert [file["path"] for file in found["left_out"]] == ["data/stray.txt"]


def test_counts_recall_duplicates_and_problems_are_all_written():
    root = demo_data("sets", 8, 3).root
    Image.open(root / "JPEGImages/train0003.jpg").resize((128, 96)).save(root / "JPEGImages/test0001.jpg")
    write(root / "Annotations/test0001.xml", "<annotation/>")
    write(root / "JPEGImages/test0002.jpg", "")
    code, found = audit(root, "--split", "train", "--split", "test")
    stars = sum(path.read_text().count("star") for path in root.glob("Annotations/train*"))
    assert found["per_class"]["star"]["in train"] == stars and found["per_class"]["star"]["proposal recall"] > 0.8
    assert [(Path(p["first"]).stem, Path(p["second"]).stem) for p in found["duplicates"]] == [("train0003", "test0001")]
    assert (code, len(found["images"]), len(found["problems"])) == (1, 10, 1) and "test0002" in found["problems"][0]


def test_data_that_cannot_be_read_still_gives_a_file_but_never_replaces_the_users():
    code, found = audit("nowhere")
    assert (code, found["classes"], found["images"], found["problems"]) == (1, [], [], ["there is no data at nowhere"])
    write(Path("audit.json"), '"mine"')
    assert audit("nowhere") == (1, "mine")


def test_drawings_show_the_boxes_and_stay_out_of_the_data():
    flat_folder(1)
    Image.new("RGB", (64, 32)).save("data/0.png")
    for _ in range(2):  # the second run replaces the first one's drawing
        assert audit("data", "--recall-images", 0, "--draw", "drawn")[0] == 0
    (drawing,) = Path("drawn").rglob("*.jpg")
    is_lit = np.array(Image.open(drawing).convert("L")) > 100
    assert np.flatnonzero(is_lit[256])[[0, -1]].tolist() == [256, 768]
    assert np.flatnonzero(is_lit[:, 512])[[0, -1]].tolist() == [128, 384]
    assert audit("data", "--draw", "data/drawn")[0] == 1 and not Path("data/drawn").exists()

"""Folders as labelling tools and people really lay them out. Each image is used or named, with its own labels."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import save_image, write
from hypothesis import given
from hypothesis import strategies as st

from rcnn import RcnnError
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.split_names import choose_splits

IMAGE = object()
BOX = [10, 5, 30, 25]
CAT, DOG = [("cat", BOX)], [("dog", BOX)]
ROW_0, ROW_1 = (f"{label} 0.333333 0.375 0.333333 0.5\n" for label in (0, 1))


def xml(name="cat", extra="", shape="<bndbox><xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>25</ymax></bndbox>"):
    return f"<annotation>{extra}<object><name>{name}</name>{shape}</object></annotation>"


def coco(*files, name="cat", categories=None, **annotation):
    annotations = [{"image_id": n, "category_id": 1, "bbox": [10, 5, 20, 20]} | annotation for n in range(len(files))]
    images = [{"id": n, "file_name": file} for n, file in enumerate(files)]
    categories = categories or [{"id": 1, "name": name}]
    return json.dumps({"categories": categories, "images": images, "annotations": annotations})


def labelme(*shapes):
    shapes = [{"label": "cat", "shape_type": kind, "points": points, **more} for kind, points, more in shapes]
    return json.dumps({"version": "5", "shapes": shapes, "imagePath": "..\\old.jpg", "imageData": None})


def cvat(*images, shape='<box label="cat" xtl="10" ytl="5" xbr="30" ybr="25"/>'):
    rows = "".join(f'<image name="{name}" subset="{subset}">{shape}</image>' for name, subset in images)
    return f"<annotations><version>1.1</version>{rows}</annotations>"


def pair(image, label, content):
    return {image: IMAGE, label: content}


def voc(stem, name="cat"):
    return pair(f"{stem}.jpg", f"{stem}.xml", xml(name))


def yolo(stem, row=ROW_0):
    return pair(f"{stem}.jpg", f"{stem.replace('images', 'labels')}.txt", row)


def build(files, root=Path("data")):
    for seed, (name, content) in enumerate(files.items()):
        save_image(root / name, seed=seed) if content is IMAGE else write(root / name, content)
    return root


def read(root, train=None, test=None):
    """The data set, and each image's role and objects, under the splits that training would choose."""
    reader = open_data(root)
    names = dict(zip(("train", "val", "test"), choose_splits(reader, train, None, test), strict=True))
    dataset = load_dataset(reader, [name for name in names.values() if name])
    found = {}
    for role, name in names.items():
        for record in dataset.splits.get(name, []):
            path = record.path.as_posix().removeprefix("data/")
            assert path not in found
            objects = zip(record.labels, record.boxes.round().tolist(), strict=True)
            found[path] = role, [(dataset.classes[label], box) for label, box in objects]
    return dataset, found


TRAIN, VAL, TEST = ("train", CAT), ("val", CAT), ("test", CAT)
NAMES = {"classes.txt": "cat\ndog"}
ROBOFLOW_YAML = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat]"
LISTS = {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b"}

# Each case gives the files, every image that is used, and then the words that the notes must have.
READ = {
    "CVAT YOLO 1.1": (
        yolo("obj_Train_data/a")
        | yolo("obj_Validation_data/a")
        | yolo("obj_Test_data/a")
        | {"obj.names": "cat"}
        | {f"{name}.txt": f"data/obj_{name}_data/a.jpg" for name in ("Train", "Validation", "Test")},
        {"obj_Train_data/a.jpg": TRAIN, "obj_Validation_data/a.jpg": VAL, "obj_Test_data/a.jpg": TEST},
    ),
    "CVAT Ultralytics keys": (
        yolo("images/Train/a")
        | yolo("images/Test/b")
        | {"Train.txt": "data/images/Train/a.jpg", "Test.txt": "data/images/Test/b.jpg"}
        | {"data.yaml": "Train: Train.txt\nTest: Test.txt\nnames: {0: cat}\npath: ."},
        {"images/Train/a.jpg": TRAIN, "images/Test/b.jpg": TEST},
    ),
    "CVAT for images": (
        {
            "images/x/a.png": IMAGE,
            "images/b.png": IMAGE,
            "annotations.xml": cvat(("x/a.png", "Train"), ("b.png", "Test")),
        },
        {"images/x/a.png": TRAIN, "images/b.png": TEST},
    ),
    "CVAT COCO, with a default subset and other tasks' files": (
        pair("images/default/a.jpg", "annotations/instances_default.json", coco("a.jpg"))
        | pair("images/Test/a.jpg", "annotations/instances_Test.json", coco("a.jpg"))
        | {"annotations/person_keypoints_default.json": coco("a.jpg", name="dog")},
        {"images/default/a.jpg": TRAIN, "images/Test/a.jpg": TEST},
        "person_keypoints_default.json",
    ),
    "two CVAT tasks": (
        pair("one/images/a.jpg", "one/annotations/instances_default.json", coco("a.jpg"))
        | pair("two/images/a.jpg", "two/annotations/instances_default.json", coco("a.jpg", name="dog")),
        {"one/images/a.jpg": TRAIN, "two/images/a.jpg": ("train", DOG)},
    ),
    "a CVAT mask": (
        pair("a.jpg", "a.json", coco("a.jpg", iscrowd=1, attributes={"occluded": False})),
        {"a.jpg": TRAIN},
        "read as single objects",
    ),
    "a class of crowds": (pair("a.jpg", "a.json", coco("a.jpg", iscrowd=1)), {"a.jpg": TRAIN}, "every cat", "crowd"),
    "FiftyOne COCO": (
        pair("train/data/a.jpg", "train/labels.json", coco("a.jpg"))
        | pair("validation/data/a.jpg", "validation/labels.json", coco("a.jpg", name="dog")),
        {"train/data/a.jpg": TRAIN, "validation/data/a.jpg": ("test", DOG)},
    ),
    "one COCO file for two folders": (
        {"train/a.jpg": IMAGE, "test/a.jpg": IMAGE, "x.jpg": IMAGE, "c.json": coco("train/a.jpg", "test/a.jpg")},
        {"train/a.jpg": TRAIN, "test/a.jpg": TEST},
        "x.jpg",
    ),
    "COCO files beside the one that they were cut from": (
        {"i/a.jpg": IMAGE, "i/b.jpg": IMAGE, "full.json": coco("a.jpg", "b.jpg")}
        | {"pets_train.json": coco("a.jpg"), "pets_test.json": coco("b.jpg")},
        {"i/a.jpg": TRAIN, "i/b.jpg": TEST},
        "full.json",
    ),
    "makesense COCO, with a list of classes": (
        pair("a.jpg", "labels_x_2026.json", coco("a.jpg")) | NAMES,
        {"a.jpg": TRAIN},
    ),
    "makesense YOLO, with no names": (
        pair("images/a.jpg", "labels_my-project_2026/a.txt", ROW_1),
        {"images/a.jpg": ("train", [("1", BOX)])},
        "classes.txt",
    ),
    "Label Studio's ids, prefixes and key points": (
        pair("images/a b.jpg", "labels/0a1b2c3d-a%20b.txt", ROW_1.strip() + " .2 .2 2 0 0 0")
        | NAMES
        | {"notes.json": json.dumps({"categories": [{"id": 1, "name": "cat"}, {"id": 0, "name": "dog"}]})},
        {"images/a b.jpg": TRAIN},
    ),
    "LabelImg, with a list of classes for each folder": (
        yolo("train/a") | yolo("test/a", ROW_1) | {"train/classes.txt": "cat\ndog", "test/classes.txt": "dog\ncat"},
        {"train/a.jpg": TRAIN, "test/a.jpg": TEST},
    ),
    "Roboflow with no valid or test, beside an older export": (
        yolo("train/images/a") | yolo("../train/images/b") | yolo("../valid/images/c") | {"data.yaml": ROBOFLOW_YAML},
        {"train/images/a.jpg": TRAIN},
        "../valid/images",
    ),
    "two Roboflow exports in one folder": (
        yolo("x/train/images/a")
        | yolo("y/train/images/a")
        | {"x/data.yaml": ROBOFLOW_YAML, "y/data.yaml": ROBOFLOW_YAML.replace("cat", "dog")},
        {"x/train/images/a.jpg": TRAIN, "y/train/images/a.jpg": ("train", DOG)},
    ),
    "a YAML file that points outside": (
        yolo("images/a") | yolo("../more/images/b") | {"d.yaml": "train: [images, ../more/images]\nnames: [cat]"},
        {"images/a.jpg": TRAIN, "more/images/b.jpg": TRAIN},
        "from outside",
    ),
    "Ultralytics, with its runs and a test folder that it does not name": (
        yolo("images/train/a")
        | yolo("images/val/b")
        | yolo("images/test/c")
        | {"runs/detect/train/batch0.jpg": IMAGE, "runs/detect/train/args.yaml": "name: train"}
        | {"d.yaml": "path: /content/pets\ntrain: Images/Train\nval: images/val\ntest:\nnames: [cat]"},
        {"images/train/a.jpg": TRAIN, "images/val/b.jpg": VAL, "images/test/c.jpg": TEST},
        "batch0.jpg",
    ),
    "a YAML file with old paths and old line ends": (
        yolo("images/train/a")
        | yolo("images/val/b")
        | {"d.yaml": "train: train/images\rval: val/images\rnames: [cat]"},
        {"images/train/a.jpg": TRAIN, "images/val/b.jpg": TEST},
        "train/images",
    ),
    "Darknet lists from another machine": (
        pair("Images/a.jpg", "Labels/a.txt", ROW_0)
        | pair("Images/b.avif", "Labels/B.txt", ROW_0)
        | {"cfg/pets.names": "cat", "train.txt": "D:\\x\\Images\\a.jpg", "valid.txt": "D:\\x\\Images\\b.avif"},
        {"Images/a.jpg": TRAIN, "Images/b.avif": TEST},
    ),
    "Kaggle, with an unlabelled test folder and old labels": (
        pair("train_images/a.jpg", "train_labels/a.jpg.txt", ROW_0)
        | NAMES
        | {"train_images/b.jpg": IMAGE, "test_images/c.jpg": IMAGE, "old/a.txt": ROW_1, "old/b.txt": ROW_1},
        {"train_images/a.jpg": TRAIN, "train_images/b.jpg": ("train", [])},
        "test_images/c.jpg",
        "old/b.txt",
        "background",
    ),
    "a YOLO label whose own image is missing": (
        yolo("day1/a") | yolo("day2/a") | {"day1/b.jpg": IMAGE, "day2/b.txt": ROW_0} | NAMES,
        {"day1/a.jpg": TRAIN, "day2/a.jpg": TRAIN, "day1/b.jpg": ("train", [])},
        "day2/b.txt",
    ),
    "flat labels for split images": (
        pair("images/training/a.jpg", "xmls/a.xml", xml()) | pair("images/testing/b.jpg", "xmls/b.xml", xml()),
        {"images/training/a.jpg": TRAIN, "images/testing/b.jpg": TEST},
    ),
    "batches": (
        voc("train1/a") | voc("train2/a") | voc("val/a"),
        {"train1/a.jpg": TRAIN, "train2/a.jpg": TRAIN, "val/a.jpg": TEST},
    ),
    "folders that only look like splits": (
        voc("test_export/train/valves/a") | voc("test_export/val/train/a"),
        {"test_export/train/valves/a.jpg": TRAIN, "test_export/val/train/a.jpg": TEST},
    ),
    "labelled after the lists were written": (
        voc("a") | voc("b") | voc("late") | LISTS,
        {"a.jpg": TRAIN, "b.jpg": TEST},
        "late.jpg",
        "late.xml",
    ),
    "LabelMe's VOC export, and a phone's originals": (
        pair("JPEGImages/a.jpg", "Annotations/a.xml", xml())
        | {"AnnotationsVisualization/a.jpg": IMAGE, "JPEGImages/a.heic": "x", "class_names.txt": "_background_\ncat"},
        {"JPEGImages/a.jpg": TRAIN},
        "AnnotationsVisualization/a.jpg",
        "a.heic",
    ),
    "photos of masks": (voc("masks/a") | voc("faces/a", "dog"), {"masks/a.jpg": TRAIN, "faces/a.jpg": ("train", DOG)}),
    "a stem with two extensions": (
        {"a.jpg": IMAGE, "a.png": IMAGE, "a.xml": xml(extra="<filename>a.png</filename>")},
        {"a.png": TRAIN},
        "a.jpg",
    ),
    "a conversion beside its original": (
        voc("a") | voc("b") | {"labels/a.txt": ROW_0} | NAMES,
        {"a.jpg": TRAIN, "b.jpg": TRAIN},
        "labels/a.txt",
    ),
}


@pytest.mark.parametrize("case", READ)
def test_layouts_that_are_read(case):
    files, expected, *words = READ[case]
    dataset, found = read(build(files))
    assert found == expected
    assert [word for word in words if word not in " ".join(dataset.notes)] == []


REFUSED = {
    "another day's image": (voc("day1/a") | voc("day2/a") | {"day1/b.jpg": IMAGE, "day2/b.xml": xml()}, "day2/b.xml"),
    "another split's image": (
        {"train/a.jpg": IMAGE, "val/b.jpg": IMAGE, "train.json": coco("a.jpg", "b.jpg"), "val.json": coco("b.jpg")},
        "train.json, image b.jpg: its image is missing",
    ),
    "a listed image of another folder": (
        yolo("x/a") | yolo("y/b") | NAMES | {"train.txt": "x/a.jpg\nx/b.jpg"},
        "x/b.jpg",
    ),
    "two images for a label": (yolo("a") | {"a.png": IMAGE} | NAMES, "a.jpg", "a.png"),
    "two labels for an image": (yolo("images/a") | {"images/a.txt": ROW_1} | NAMES, "images/a.txt", "labels/a.txt"),
    "two tables for an image": (
        {"a.jpg": IMAGE, "v1.json": coco("a.jpg"), "v2.json": coco("a.jpg", name="dog")},
        "v1.json",
        "v2.json",
    ),
    "two lists of classes": (yolo("a") | NAMES | {"d.yaml": "names: [dog, cat]"}, "d.yaml", "classes.txt"),
    "two formats": (voc("a") | yolo("b") | NAMES, "voc", "yolo", "b.txt"),
    "a mistyped split": (
        yolo("images/train/a")
        | yolo("images/test/b")
        | {"d.yaml": "train: images/train\ntest: images/tset\nnames: [cat]"},
        "tset",
    ),
    "labels under other names": ({"a.jpg": IMAGE, "b.jpg": IMAGE, "img_a.txt": ROW_0} | yolo("c") | NAMES, "img_a.txt"),
    "an angle after a box": (yolo("a", ROW_0.strip() + " -0.7") | NAMES, "4 corners"),
    "fractions in a COCO file": (
        {f"{n}.jpg": IMAGE for n in range(10)} | {"c.json": coco(*(f"{n}.jpg" for n in range(10)), bbox=[0.1] * 4)},
        "10 of 10 boxes",
    ),
    "a labelled HEIC photo": (voc("a") | {"b.heic": "x", "b.xml": xml()}, "b.heic", "convert"),
    "an emptied table": ({"a.jpg": IMAGE, "train.json": coco("a.jpg"), "test.json": ""}, "test.json: Invalid JSON"),
    "CVAT for video": ({"annotations.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
    "another format": ({"a.jpg": IMAGE, "_annotations.csv": "a.jpg,cat"}, "_annotations.csv", "Export them as COCO"),
    "an archive in a folder": ({"export.zip": "PK"}, "Unzip export.zip"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_layouts_that_are_refused_with_the_cause(case):
    files, *words = REFUSED[case]
    with pytest.raises(RcnnError) as error:
        read(build(files))
    assert [word for word in words if word not in str(error.value)] == []


def test_a_root_may_be_text_with_a_tilde_but_not_a_zip(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    build(voc("a") | {"../data.zip": "PK"})
    assert len(load_dataset(open_data("~/data"), ["all"]).splits["all"]) == 1
    with pytest.raises(RcnnError, match="unzip it"):
        open_data("data.zip")


TURNED = [15, 10, 25, 30]  # a box of 20×10 about (20, 20), on its side
CORNERS = "<xmin>11</xmin><ymin>16</ymin><xmax>30</xmax><ymax>25</ymax>"
ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
OUTLINE = "<pt><x>15</x><y>10</y></pt><pt><x>25</x><y>12</y></pt><pt><x>20</x><y>30</y></pt>"
SHAPES = [
    ("a.json", coco("a.jpg", bbox=[10, 15, 20, 10], attributes={"rotation": 270})),
    ("a.xml", xml(shape=f"<bndbox>{CORNERS}</bndbox>{ROTATION}")),
    ("a.xml", xml(shape=f"<robndbox><cx>20</cx><cy>20</cy><w>20</w><h>10</h><angle>{math.pi / 2}</angle></robndbox>")),
    ("a.xml", xml(shape=f"<polygon>{OUTLINE}</polygon>")),
    ("a.xml", cvat(("a.jpg", ""), shape='<box label="cat" xtl="10" ytl="15" xbr="30" ybr="25" rotation="90"/>')),
    ("a.xml", cvat(("a.jpg", ""), shape='<ellipse label="cat" cx="20" cy="20" rx="10" ry="5" rotation="90"/>')),
    ("a.xml", cvat(("a.jpg", ""), shape='<polygon label="cat" points="15,10;25,12;20,30"/><tag label="day"/>')),
    ("a.xml", cvat(("a.jpg", ""), shape='<mask label="cat" left="15" top="10" width="10" height="20"/>')),
    ("a.json", labelme(("rectangle", [[25, 30], [15, 10]], {}), ("point", [[1, 1]], {"label": "nose"}))),
    (
        "a.json",
        labelme(("circle", [[20, 15], [23, 19]], {"group_id": 0}), ("polygon", [[20, 30]] * 3, {"group_id": 0})),
    ),
]


@pytest.mark.parametrize(("name", "content"), SHAPES, ids=range(len(SHAPES)))
def test_each_shape_gives_its_enclosing_box(name, content):
    dataset, found = read(build(pair("a.jpg", name, content)))
    assert (dataset.classes, found) == (["cat"], {"a.jpg": ("train", [("cat", TURNED)])})


@given(degrees=st.floats(-360, 360))
def test_a_rotated_box_gives_the_hull_of_its_corners(tmp_path_factory, degrees):
    files = pair("a.jpg", "a.json", coco("a.jpg", bbox=[20, 15, 20, 10], attributes={"rotation": degrees}))
    (record,) = load_dataset(open_data(build(files, tmp_path_factory.mktemp("turned"))), ["all"]).splits["all"]
    corners = np.array([10 + 5j, 10 - 5j, -10 + 5j, -10 - 5j]) * np.exp(1j * np.radians(degrees)) + (30 + 20j)
    hull = corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()
    np.testing.assert_allclose(record.boxes, [hull], atol=0.01)


def test_placeholders_are_not_classes_and_ids_stay_distinct():
    parent = {"id": 0, "name": "pets", "supercategory": "none"}
    categories = [parent, {"id": 1, "name": "cat", "supercategory": "pets"}, {"id": 2, "name": "_background_"}]
    files = pair("train/a.jpg", "train/a.json", coco("a.jpg", categories=categories))
    dataset, _ = read(build(files | pair("val/b.jpg", "val/b.json", coco("b.jpg", name="dog"))))
    assert (dataset.classes, dataset.category_ids) == (["cat", "dog"], [1, 3])


@given(st.sets(st.tuples(st.sampled_from(["day1", "day2"]), st.sampled_from("abc"), st.sampled_from(["jpg", "txt"]))))
def test_whatever_is_missing_no_label_moves_and_no_file_goes_unnamed(tmp_path_factory, present):
    files = yolo("day1/z") | yolo("day2/z", ROW_1)
    for day, stem, suffix in present:
        files[f"{day}/{stem}.{suffix}"] = IMAGE if suffix == "jpg" else files[f"{day}/z.txt"]
    root = build(files | NAMES, tmp_path_factory.mktemp("days"))
    reader = open_data(root)
    used = set()
    for record in load_dataset(reader, ["all"], strict=False).splits["all"]:
        own = record.path.with_suffix(".txt")
        assert record.labels.tolist() == ([int(own.read_text()[0])] if own.exists() else [])
        used |= {record.path, own}
    assert {root / name for name in files} - used == set(reader.left_out)
    shutil.rmtree(root)


@pytest.mark.parametrize(
    ("lists", "named", "expected"),
    [
        ({"train": "a", "val": "b", "trainval": "ab"}, ("trainval", None, None), ("trainval", None, None)),
        ({"train": "a", "val": "b", "trainval": "ab"}, (None, None, None), ("train", None, "val")),
        ({"train": "a", "val": "b", "big": "abc"}, ("big", None, None), ("big", None, None)),
        ({"train": "a", "val": "b", "test": "c", "big": "ac"}, ("big", None, None), ("big", None, "val")),
        ({"train": "a", "val": "b", "test": "c"}, ("all", None, None), ("all", None, None)),
        ({"train": "abc", "val": "b"}, (None, None, None), ("train", None, None)),
        ({"train": "a", "val": "b", "test": "b"}, (None, None, None), ("train", None, "test")),
        ({"train": "a", "val": "b", "trainval": "ab", "test": "c"}, (None, None, "val"), ("train", None, "val")),
        ({"train": "a", "val": "b", "trainval": "ab", "test": "c"}, (None, "val", None), ("train", "val", "test")),
    ],
)
def test_no_split_chosen_by_default_is_part_of_another(lists, named, expected):
    files = {f"ImageSets/Main/{name}.txt": "\n".join(stems) for name, stems in lists.items()}
    assert choose_splits(open_data(build(voc("a") | voc("b") | voc("c") | files)), *named) == expected


def test_the_whole_folder_is_not_trained_on_when_a_part_of_it_is_the_test_split():
    with pytest.raises(RcnnError, match=r"set data\.train_split .* apart from 'day2'"):
        choose_splits(open_data(build(voc("day1/a") | voc("day2/b"))), None, None, "day2")

import codecs
import json

import numpy as np
import pytest
from helpers import DATA, needs_data, rewrite, save_image, write
from PIL import Image

from rcnn import RcnnError
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.splits import Splits, load_splits

BOX = [[10, 5, 30, 25]]


def voc_object(name="cat", box=(11, 6, 30, 25), extra=""):
    corners = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object>{extra}<name>{name}</name><bndbox>{corners}</bndbox></object>"


def voc(root, *parts, stem="a", seed=0):
    save_image(root / f"JPEGImages/{stem}.jpg", seed=seed)
    return write(root / f"Annotations/{stem}.xml", f"<annotation>\n{''.join(parts)}\n</annotation>")


def coco(file_name="a.jpg", **changes):
    document = {
        "images": [{"id": 1, "file_name": file_name, "width": 60, "height": 40}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 5, 20, 20]}],
    }
    return json.dumps(document | changes)


YOLO_ROW = "0 0.333333 0.375 0.333333 0.5\n"
XML = f"<annotation>{voc_object()}</annotation>"


def load(root, split="all", **options):
    dataset = load_dataset(open_data(root), [split], **options)
    return dataset, dataset.splits[split]


@pytest.mark.parametrize(
    "parts",
    [
        [voc_object()],
        ["<size><width>0</width><height>0</height><depth/></size>", voc_object()],
        [
            "<size><width>60.0</width><height> 40 </height><depth></depth></size>",
            voc_object(extra="<difficult/>"),
        ],
        [voc_object(extra=voc_object("head", (1, 1, 5, 5)).replace("object", "part"))],
        [r"<filename>other.png</filename><path>C:\Users\x\other.png</path>", voc_object()],
        [voc_object(" cat ", (" 11.0 ", "\n6\n", 30, "25.00"))],
    ],
)
def test_ordinary_voc_files_read_as_the_clean_one(tmp_path, parts):
    voc(tmp_path, *parts)
    dataset, (image,) = load(tmp_path)
    assert (dataset.classes, image.boxes.tolist(), image.size, dataset.notes) == (["cat"], BOX, (60, 40), [])


def test_boxes_are_floats_clipped_ordered_or_left_out_and_counted(tmp_path):
    boxes = [
        (11.5, 6, 45.7, 25),
        (0, 0, 60, 40),
        (50, 30, 64, 43),
        (30, 25, 11, 6),
        (9, 9, 9, 9),
        (9, 9, 9, 20),
    ]
    voc(tmp_path, *(voc_object(box=box) for box in boxes))
    dataset, (image,) = load(tmp_path)
    np.testing.assert_allclose(image.boxes, [[10.5, 5, 45.7, 25], [0, 0, 60, 40], [49, 29, 60, 40], *BOX])
    for note, start in zip(
        dataset.notes, ["1 boxes had min and max", "1 boxes reached", "2 boxes have no area"], strict=True
    ):
        assert note.startswith(start)


def test_an_image_with_no_objects_is_background(tmp_path):
    voc(tmp_path)
    assert load(tmp_path)[1][0].boxes.shape == (0, 4)


def test_class_names_are_kept_and_spellings_merge(tmp_path):
    names = ["traffic light", "café", "猫", "a,b", "a/b", "&lt;b&gt;", "Car", "car ", "car", "cafe\u0301"]
    voc(tmp_path, *map(voc_object, names))
    dataset, _ = load(tmp_path)
    assert dataset.classes == ["<b>", "a,b", "a/b", "café", "car", "traffic light", "猫"]
    assert "'Car' and 'car' are one class" in dataset.notes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk", "shift_jis", "iso-8859-1"])
def test_declared_encodings(tmp_path, encoding):
    name = "é" if encoding == "iso-8859-1" else "猫"
    path = voc(tmp_path, voc_object(name))
    text = f'<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?>\n{path.read_text("utf-8")}\n\n'
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load(tmp_path)[0].classes == [name]


@pytest.mark.parametrize(
    "listing",
    [codecs.BOM_UTF8 + b"a\r\n\r\nb 1\r\n", b"a -1\nb 1  1\n", b"a.jpg\nC:\\x\\b 1.jpg", b" a \nb 1\na\n"],
)
def test_split_lists_as_people_save_them(tmp_path, listing):
    for stem in ("a", "b 1", "b"):
        voc(tmp_path, voc_object(), stem=stem)
    write(tmp_path / "ImageSets/Main/train.txt", listing)
    assert [image.id for image in load(tmp_path, "train")[1]] == ["a", "b 1"]


LAYOUTS = {
    "LabelImg VOC": ("all", "a.JPG", {"a.xml": XML, "._a.xml": "\0"}),
    "CVAT VOC": (
        "default",
        "JPEGImages/x/a.png",
        {"Annotations/x/a.xml": XML, "ImageSets/Main/default.txt": "x/a"},
    ),
    "Roboflow VOC": ("valid", "valid/a.rf.1.jpg", {"valid/a.rf.1.xml": XML, "README.roboflow.txt": ""}),
    "Label Studio VOC": ("all", "images/a.jpg", {"Annotations/a.xml": XML}),
    "CVAT COCO": ("default", "images/default/a.jpg", {"annotations/instances_default.json": coco()}),
    "Roboflow COCO": (
        "train",
        "train/a.jpg",
        {"train/_annotations.coco.json": coco(categories=[{"id": 0, "name": "cat"}, {"id": 1, "name": "cat"}])},
    ),
    "Label Studio COCO": (
        "all",
        "images/1-a.jpg",
        {"result.json": "\ufeff" + coco("..\\..\\media\\upload\\1-a.jpg")},
    ),
    "LabelImg YOLO": ("all", "a.jpg", {"a.txt": YOLO_ROW, "classes.txt": "\ufeffcat\r\n\r\n"}),
    "CVAT YOLO": ("all", "obj_train_data/a.jpg", {"obj_train_data/a.txt": YOLO_ROW, "obj.names": "cat"}),
    "CVAT Ultralytics": (
        "train",
        "images/train/a.jpg",
        {
            "labels/train/a.txt": YOLO_ROW,
            "train.txt": "data/images/train/a.jpg",
            "data.yaml": "names: {0: cat}\npath: .\ntrain: train.txt",
        },
    ),
    "Roboflow YOLO with a polygon": (
        "val",
        "valid/images/a.jpg",
        {
            "valid/labels/a.txt": "0 0.166667 0.125 0.5 0.3 0.2 0.625",
            "data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['cat']",
        },
    ),
    "YOLO from another machine": (
        "train",
        "images/train/a.jpg",
        {
            "labels/train/a.txt": f"\ufeff\r\n{YOLO_ROW}\r\n",
            "d.yml": "path: C:\\set\ntrain: [images\\train]\nnames: [cat]",
        },
    ),
    "Label Studio YOLO": (
        "all",
        "images/a.jpg",
        {"labels/a.txt": YOLO_ROW, "classes.txt": "cat", "notes.json": "{}"},
    ),
}


@pytest.mark.parametrize("tool", LAYOUTS)
def test_each_tools_layout(tmp_path, tool):
    split, image, files = LAYOUTS[tool]
    save_image(tmp_path / image)
    for name, content in files.items():
        write(tmp_path / name, content)
    dataset, (found,) = load(tmp_path, split)
    assert (dataset.classes, found.boxes.tolist(), found.path, dataset.notes) == (
        ["cat"],
        BOX,
        tmp_path / image,
        [],
    )


def test_the_same_stem_in_two_splits(tmp_path):
    for split in ("train", "test"):
        save_image(tmp_path / split / "a.jpg"), write(tmp_path / split / "a.xml", XML)
    assert load(tmp_path, "test")[1][0].path == tmp_path / "test/a.jpg"


def test_coco_ids_crowds_and_unused_categories(tmp_path):
    save_image(tmp_path / "a.jpg")
    changes = {
        "images": [{"id": "x7", "file_name": "a.jpg"}],
        "categories": [{"id": 90, "name": "unused"}, {"id": "3", "name": "cat"}],
        "annotations": [{"image_id": "x7", "category_id": 3, "bbox": [10, 5, 20, 20], "iscrowd": 1}],
    }
    dataset, (image,) = load(write(tmp_path / "set.json", coco(**changes)))
    assert (dataset.classes, dataset.category_ids) == (["unused", "cat"], [90, "3"])
    assert (image.id, image.labels.tolist(), image.ignored.tolist()) == ("x7", [1], [True])


def test_yolo_names_stay_text_and_unpaired_files_are_noted(tmp_path):
    write(tmp_path / "data.yaml", "train: images\nnames: {0: no, 2: 007}")
    save_image(tmp_path / "images/a.jpg"), write(tmp_path / "labels/b.txt", YOLO_ROW)
    save_image(tmp_path / "images/c.jpg"), write(tmp_path / "labels/c.txt", "2" + YOLO_ROW[1:])
    dataset, images = load(tmp_path, "train")
    assert (dataset.classes, [image.labels.tolist() for image in images]) == (["no", "007"], [[], [1]])
    assert "background" in dataset.notes[0] and "b.txt" in dataset.notes[1]


def test_all_problems_are_listed_at_once(tmp_path):
    for stem in "abcde":
        voc(tmp_path, voc_object(box=("11,5", 6, 30, 25)) if stem == "d" else voc_object(), stem=stem)
    (tmp_path / "JPEGImages/a.jpg").unlink()
    write(tmp_path / "JPEGImages/b.jpg", (tmp_path / "JPEGImages/b.jpg").read_bytes()[:-400])
    write(tmp_path / "Annotations/c.xml", XML[:-20])
    write(tmp_path / "ImageSets/Main/train.txt", "a\nb\nc\nd\ne\nghost")
    with pytest.raises(RcnnError, match="5 problems") as error:
        load(tmp_path, "train")
    for cause in (
        "a.xml: its image is missing",
        "b.jpg: not a readable",
        "c.xml: not well",
        "with a point",
        "ghost",
    ):
        assert cause in str(error.value)


LAUGHS = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 10))
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": "0 10 5 30 25", "classes.txt": "cat"}, "line 1: coordinates must be fractions"),
        ({"a.txt": "\n4 .5 .5 .1 .1", "classes.txt": "cat"}, "line 2: class 4 has no name"),
        ({"a.txt": "0 .5 nan .1 .1", "classes.txt": "cat"}, "expected a number"),
        ({"a.txt": YOLO_ROW, "classes.txt": "é".encode("cp1252")}, "save it as UTF-8"),
        ({"a.json": coco(categories=[])}, "names category 1"),
        ({"a.json": coco(categories=[{"id": 1, "name": "cat\0"}])}, "control characters"),
        ({"a.json": coco(annotations=[{"image_id": 1, "category_id": 1}])}, "annotations.0.bbox"),
        ({"a.json": '{"supercategory":' + "[" * 10**5}, "recursion limit"),
        ({"a.yaml": "names: " + "[" * 2000}, "nested too deeply"),
        ({"a.yaml": ALIASES + "names: *a11"}, "names"),
        ({"a.xml": "<annotation>" + "<a>" * 10**5}, "depth"),
        (
            {"a.xml": f'<!DOCTYPE a [<!ENTITY e0 "x">{LAUGHS}]><annotation>&e9;</annotation>'},
            "not well-formed",
        ),
        (
            {"a.xml": '<!DOCTYPE a [<!ENTITY e SYSTEM "b.txt">]><annotation>&e;</annotation>', "b.txt": "x"},
            "not well",
        ),
        ({"a.xml": XML + " " * (17 << 20)}, "limit of 16 MB"),
        ({"a.xml": "<doc/>", "b.xml": XML}, "not a VOC annotation"),
    ],
)
def test_broken_files_and_those_past_a_limit_name_the_cause(tmp_path, files, cause):
    save_image(tmp_path / "a.jpg")
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(RcnnError, match=cause):
        load(tmp_path)


def test_a_size_that_contradicts_the_upright_image_is_reported(tmp_path):
    voc(tmp_path, "<size><width>60</width><height>40</height></size>", voc_object())
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "JPEGImages/a.jpg", exif=exif)
    with pytest.raises(RcnnError, match=r"says 60×40, but a\.jpg is 40×60 upright .*EXIF"):
        load(tmp_path)
    assert load(tmp_path, check_sizes=False)[1][0].size == (40, 60)


def test_a_flat_folder_gets_a_seeded_split_that_keeps_rare_classes_in_training(tmp_path):
    for n in range(20):
        voc(tmp_path, voc_object(f"rare{n}" if n < 8 else "cat"), stem=f"{n}", seed=n)
    first, again, other = (load_splits(open_data(tmp_path), Splits(split_seed=seed)) for seed in (0, 0, 1))
    first_ids, again_ids, other_ids = (
        [[r.id for r in part] for part in d.splits.values()] for d in (first, again, other)
    )
    assert first_ids == again_ids != other_ids
    assert list(map(len, first_ids)) == [14, 2, 4] and len({id for part in first_ids for id in part}) == 20
    assert first.object_counts("train").all()
    assert any("8 classes have no test objects" in note for note in first.notes)


def test_a_test_image_that_is_also_a_training_image_is_reported(tmp_path):
    for n in range(5):
        voc(tmp_path, voc_object(), stem=f"{n}", seed=n % 4)
    (
        write(tmp_path / "ImageSets/Main/train.txt", "0\n1\n2\n3"),
        write(tmp_path / "ImageSets/Main/test.txt", "4"),
    )
    assert "1 test images are also" in load_splits(open_data(tmp_path), Splits()).notes[0]


@needs_data
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_bccd_gives_the_same_records_in_every_format(tmp_path, format):
    original = load_dataset(open_data(DATA / "BCCD"), ["trainval", "test"])
    assert "2 boxes have no area" in " ".join(original.notes)
    ours, theirs = (
        load_splits(open_data(root), Splits()) for root in (DATA / "BCCD", rewrite(original, format, tmp_path))
    )
    assert ours.classes == theirs.classes
    for role, records in ours.splits.items():
        for a, b in zip(records, theirs.splits[role], strict=True):
            assert (a.digest, a.size, a.boxes.tolist(), a.labels.tolist()) == (
                b.digest,
                b.size,
                b.boxes.tolist(),
                b.labels.tolist(),
            )

"""The corrected copy, in each format. The files are written as their tools write them."""

import json
from collections import Counter
from pathlib import Path

import pytest
from helpers import save_image, write

from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.errors import RcnnError
from rcnn.review.decisions import Decision, labels_digest, path_from
from rcnn.review.mending import mend, write_copy
from rcnn.review.suspects import Label

# Image a has a dog to rename, a cat to move, a cat that is there twice, and an outlined dog. It lacks a third dog.
WRONG, LOOSE, TWICE = Label("dog", (10, 10, 30, 30)), Label("cat", (40, 10, 60, 30)), Label("cat", (70, 10, 90, 30))
OUTLINED, MISSING = Label("dog", (10, 50, 30, 80)), Label("dog", (50, 50, 80, 90))
TIGHT, RENAMED = Label("cat", (42, 12, 58, 28)), Label("cat", WRONG.box)
EDITS = [
    ("wrong class", WRONG, RENAMED),
    ("badly placed", LOOSE, TIGHT),
    ("repeated box", TWICE, None),
    ("missing object", None, MISSING),
]


def voc(*objects):
    head = '<?xml version="1.0" encoding="ISO-8859-1"?>\n<annotation verified="yes">\n\t<!-- café -->\n'
    return (head + "".join(objects) + "</annotation>\n").replace("\n", "\r\n").encode("latin-1")


def voc_box(label, extra="<pose>Left</pose>"):
    x1, y1, x2, y2 = label.box
    sides = {"xmin": x1 + 1, "ymin": y1 + 1, "xmax": x2, "ymax": y2}
    box = "".join(f"\t\t\t<{tag}>{value}</{tag}>\n" for tag, value in sides.items())
    return f"\t<object>\n\t\t<name>{label.name}</name>\n\t\t{extra}\n\t\t<bndbox>\n{box}\t\t</bndbox>\n\t</object>\n"


def voc_files():
    points = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in [(10, 50), (30, 50), (20, 80)])
    outline = f"\t<object><name>dog</name><polygon>{points}</polygon></object>\n"
    before = voc(*map(voc_box, (WRONG, LOOSE, TWICE, TWICE)), outline)
    after = voc(*map(voc_box, (RENAMED, TIGHT, TWICE)), outline, voc_box(MISSING, "<difficult>0</difficult>"))
    return "a.xml", before, after, {"b.xml": voc(voc_box(WRONG))}


def yolo_files():
    twice, outline = "0 0.8 0.2 0.2 0.2\r\n", "1 0.1 0.5 0.3 0.5 0.2 0.8"
    before = f"\ufeff1  0.2 0.2 0.2 0.2\r\n\r\n0 0.5 0.2 0.2 0.2 0.9\r\n{twice}{twice}{outline}"
    after = f"\ufeff0  0.2 0.2 0.2 0.2\r\n\r\n0 0.50000000 0.20000000 0.16000000 0.16000000 0.9\r\n{twice}{outline}"
    after += "\r\n1 0.65000000 0.70000000 0.30000000 0.40000000\r\n"
    return "labels/a.txt", before, after, {"classes.txt": "cat\ndog\n"}


def coco_files():
    def annotation(id, label, **extra):
        x1, y1, x2, y2 = label.box
        ids = {"id": id, "image_id": 7, "category_id": {"cat": 3, "dog": 9}[label.name]}
        return ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), **extra}

    def document(*annotations):
        images = [{"id": 7, "file_name": "a.png", "licence": "é"}, {"id": 8, "file_name": "b.png"}]
        categories = [{"id": 3, "name": "cat"}, {"id": 9, "name": "dog"}]
        content = {"info": {}, "annotations": annotations, "images": images, "categories": categories}
        return json.dumps(content, indent=4, ensure_ascii=False) + "\n"

    outline = annotation(20, OUTLINED, segmentation=[[10, 50, 30, 50, 20, 80]], area=300.5)
    before = document(*(annotation(*own, by="x") for own in enumerate((WRONG, LOOSE, TWICE, TWICE))), outline)
    kept = (annotation(*own, by="x") for own in enumerate((RENAMED, TIGHT, TWICE)))
    return "labels.json", before, document(*kept, outline, annotation(21, MISSING, iscrowd=0)), {}


def labelme_files():
    def shape(label):
        points = [label.box[:2], label.box[2:]]
        return {"label": label.name, "points": points, "group_id": None, "shape_type": "rectangle", "flags": {}}

    def document(*shapes):
        dot = {"label": "cat", "points": [[1.25, 2]], "shape_type": "point"}
        return json.dumps({"version": "5.4", "shapes": [dot, *shapes], "imagePath": "a.png"}, separators=(",", ":"))

    halves = [[[10, 50], [30, 50], [20, 60]], [[10, 70], [30, 70], [20, 80]]]
    outline = [{"label": "dog", "points": points, "group_id": 1, "shape_type": "polygon"} for points in halves]
    before = document(outline[0], *map(shape, (WRONG, LOOSE, TWICE, TWICE)), outline[1])
    after = document(outline[0], *map(shape, (RENAMED, TIGHT, TWICE)), outline[1], shape(MISSING))
    return "a.json", before, after, {"b.json": document()}


def cvat_files():
    def box(label, source="manual"):
        corners = 'xtl="{:.2f}" ytl="{:.2f}" xbr="{:.2f}" ybr="{:.2f}"'.format(*label.box)
        return f'    <box label="{label.name}" source="{source}" occluded="0" {corners}/>\n'

    def document(*shapes):
        first = '<annotations>\n  <image id="0" name="b.png"/>\n  <image id="1" name="a.png">\n    <tag label="x"/>\n'
        return f'<?xml version="1.0" encoding="utf-8"?>\n{first}{"".join(shapes)}  </image>\n</annotations>'

    outline = '    <polygon label="dog" points="10,50;30,50;20,80"/>\n'
    before = document(*map(box, (WRONG, LOOSE, TWICE, TWICE)), outline)
    return "annotations.xml", before, document(*map(box, (RENAMED, TIGHT, TWICE)), outline, box(MISSING, "auto")), {}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def make_data(files):
    name, before, after, others = files()
    for seed, stem in enumerate("ab"):
        save_image(Path(f"data/images/{stem}.png"), (100, 100), seed)
    for path, content in {name: before, **others}.items():
        write(Path("data", path), content)
    return Path(name), after if isinstance(after, bytes) else after.encode()


def read(folder):
    reader = open_data(folder)
    dataset = load_dataset(reader, ["all"])
    return reader, dataset.splits["all"], dataset.classes


def accepting(edits, image=0):
    reader, records, classes = read("data")
    record = records[image]
    about = path_from(reader.root, record), record.digest, labels_digest(record, classes)
    return [Decision(*about, *edit, "accept") for edit in edits]


def apply(decisions, out="copy"):
    reader, records, classes = read("data")
    mended = mend(reader, records, classes, decisions)
    write_copy(reader, mended.files, Path(out))
    return mended.left


@pytest.mark.parametrize("files", [voc_files, yolo_files, coco_files, labelme_files, cvat_files])
def test_the_copy_has_the_edits_and_every_other_byte_as_it_was(files):
    name, expected = make_data(files)
    before = contents(Path("data"))
    assert apply(accepting(EDITS)) == []
    assert contents(Path("data")) == before
    assert contents(Path("copy")) == before | {name: expected}
    _, (record, _), classes = read("copy")
    found = [Label(classes[label], tuple(box)) for label, box in zip(record.labels, record.boxes.tolist(), strict=True)]
    assert Counter(found) == Counter([RENAMED, TIGHT, TWICE, OUTLINED, MISSING])


@pytest.mark.parametrize("files", [voc_files, yolo_files, labelme_files, cvat_files])
def test_an_outline_is_never_replaced_by_a_box(files):
    make_data(files)
    (reason,) = apply(accepting([("badly placed", OUTLINED, MISSING)]))
    assert "images/a.png" in reason and "redrawn" in reason
    assert contents(Path("copy")) == contents(Path("data"))


def test_a_yolo_image_with_no_label_file_gets_one():
    make_data(yolo_files)
    apply(accepting([("missing object", None, MISSING)], image=1))
    assert read("copy")[1][1].boxes.tolist() == [list(MISSING.box)] and Path("copy/labels/b.txt").is_file()


def test_decisions_on_labels_that_have_changed_are_refused():
    name, _ = make_data(yolo_files)
    decisions = accepting(EDITS)
    write("data" / name, ("data" / name).read_bytes() + b"\n1 0.65 0.7 0.3 0.4\n")
    with pytest.raises(RcnnError, match=r"labels of images/a\.png have changed"):
        apply(decisions)
    save_image(Path("data/images/a.png"), (100, 100), seed=5)
    with pytest.raises(RcnnError, match="another image now"):
        apply(decisions)
    assert not Path("copy").exists()


@pytest.mark.parametrize("out", ["data", "data/copy", ".", "other"])
def test_a_copy_goes_neither_over_data_nor_into_it(out, tmp_path):
    make_data(yolo_files)
    write(Path("other/labels/a.txt"), "mine")
    before = contents(tmp_path)
    with pytest.raises(RcnnError, match="Choose"):
        apply(accepting(EDITS), out)
    assert contents(tmp_path) == before

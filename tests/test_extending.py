"""A backbone, a warp and a data format, added as docs/architecture.md says."""

import csv
import shutil

from helpers import REPO, metrics, rcnn, write
from torch import nn

from rcnn import Detector
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET, Annotation, Entry, Reader
from rcnn.model.backbone import Backbone, Head
from rcnn.model.warp import SHAPES
from rcnn.model.zoo import BUILDERS

DATA_YAML = """
root: ???
reader:
  _target_: test_extending.CsvReader
  root: ${data.root}
"""
BACKBONE_YAML = """
defaults: [timm, _self_]
name: one_layer
"""


class CsvReader(Reader):
    def split_names(self):
        return [WHOLE_SET]

    def read(self, split):
        entries = {path.stem: Entry(path.stem, path, "boxes.csv") for path in self.image_paths}
        for stem, name, *box in csv.reader((self.root / "boxes.csv").read_text().splitlines()):
            entries[stem].annotations.append(Annotation(name, list(map(float, box))))
        return list(entries.values())


def one_layer(architecture, weights):
    trunk, grid, width = nn.Sequential(nn.Conv2d(3, 16, 5, 2), nn.ReLU()), architecture.grid, architecture.head_width
    head = Head(nn.Linear(16 * grid**2, width), nn.Linear(width, width), architecture.dropout)
    return Backbone(architecture, trunk, head, grid=grid, mean=[0.5] * 3, std=[0.25] * 3, head_is_pretrained=False)


def test_new_parts_train_and_detect(blocks, tmp_path, monkeypatch):
    monkeypatch.setitem(BUILDERS, "one_layer", one_layer)
    monkeypatch.setitem(SHAPES, "roomy", lambda sizes: (1.2 * sizes, 1.2 * sizes))
    write(tmp_path / "conf/data/csv.yaml", DATA_YAML)
    write(tmp_path / "conf/backbone/one_layer.yaml", BACKBONE_YAML)
    dataset = load_dataset(open_data(blocks), ["train"])
    shutil.copytree(blocks / "train", "data", ignore=shutil.ignore_patterns("*.json"))
    with (tmp_path / "data/boxes.csv").open("w", newline="") as stream:
        for record in dataset.splits["train"]:
            objects = zip(record.labels, record.boxes, strict=True)
            csv.writer(stream).writerows([record.file.stem, dataset.classes[label], *box] for label, box in objects)

    shutil.copytree(REPO / "tests/conf/budget", "conf/budget")
    parts = "data=csv", "data.root=data", "backbone=one_layer", "warp=roomy"
    assert (
        rcnn(
            "train", *parts, "+budget=blocks", "finetune.steps=200", "svm.c=0.3", "run_dir=run", "--config-dir", "conf"
        )
        == 0
    )
    detector = Detector.load("run")
    assert metrics(tmp_path / "run")["map"] > 0.9 and detector.encoder.encoding.warp.mode == "roomy"
    assert sorted(detector(next(blocks.glob("test/*.png")))["labels"].tolist()) == [0, 1, 2]

import json
import os
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from torchvision.ops import box_convert

from rcnn import Detector
from rcnn.cli.app import main
from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.records import Record

REPO = Path(__file__).parents[1]
DATA = Path(os.environ.get("RCNN_TEST_DATA", REPO.parent / "shared/data"))
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="no real data; point RCNN_TEST_DATA at it")

RCNN = [sys.executable, "-m", "rcnn"]
SPY = [sys.executable, str(REPO / "tests/spy.py")]
OWN_CONFIGS = f"hydra.searchpath=['file://{REPO}/tests/conf']"
QUICK = [OWN_CONFIGS, "+budget=quick"]
SMALL_BACKBONE = ["backbone.crop_size=32", "backbone.stages=[2]", "backbone.head_width=64"]
TINY = [*QUICK, "data.reader.train=21", "data.reader.test=9"]


def rcnn(*arguments):
    """Run the command in this process, and return its exit code."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def train(run_dir, *overrides, base=TINY):
    assert rcnn("train", *base, f"run_dir={run_dir}", *overrides) == 0
    return metrics(run_dir)


def on_shapes_with_masks(overrides):
    """Move a run to a few of the generated shapes, which have masks, and give it a mask head."""
    own = ["masks=head", "mask_head.width=16", "data.train_images=6", "data.test_images=2"]
    return [*(word for word in overrides if not word.startswith("data.root=")), *TINY[len(QUICK) :], *own]


def metrics(run_dir):
    return json.loads((run_dir / "metrics.json").read_text())


def assert_saved_as_scored(run_dir, data, **loading):
    """The detector file gives each test image the detections in the run's results."""
    detector, scored = Detector.load(run_dir, **loading), json.loads((run_dir / "results/coco.json").read_text())
    for image in load_dataset(open_data(data), ["test"]).splits["test"]:
        found, rows = detector(image.file, min_score=0), [row for row in scored if row["image_id"] == image.id]
        assert rows and [detector.category_ids[n] for n in found["labels"]] == [row["category_id"] for row in rows]
        np.testing.assert_allclose(found["scores"], [row["score"] for row in rows], atol=1e-5)
        np.testing.assert_allclose(
            box_convert(found["boxes"], "xyxy", "xywh"), [row["bbox"] for row in rows], atol=0.01
        )


def cached(cache_dir, *kinds):
    """Each entry with its inode, which changes if the entry is written again."""
    return {path: path.stat().st_ino for kind in kinds for path in cache_dir.glob(f"{kind}/*/[!.]*")}


def record(boxes, labels=None, difficult=(), crowd=(), size=(100, 100), id="image"):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    rows = np.arange(len(boxes))
    labels = np.zeros(len(boxes), np.int64) if labels is None else np.array(labels, np.int64)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return Record(id, None, size, boxes, labels, np.isin(rows, difficult), np.isin(rows, crowd), areas)


def random_boxes(rng, count, side=100):
    corners = rng.uniform(0, side * 0.7, (count, 2))
    return np.hstack([corners, corners + rng.uniform(2, side * 0.3, (count, 2))]).astype(np.float32)


def save_image(path, size=(60, 40), seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)).save(path, **options)
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def rewrite(dataset, format, folder):
    """A data set in another format, written from that format's description and not by our own writers."""
    for split, records in dataset.splits.items():
        images, annotations = [], []
        for number, item in enumerate(records):
            write(folder / "images" / split / item.path.name, item.path.read_bytes())
            width, height = item.size
            images.append({"id": number * 3, "file_name": item.path.name, "width": width, "height": height})
            lines = []
            for (x1, y1, x2, y2), label in zip(item.boxes.tolist(), item.labels.tolist(), strict=True):
                w, h = x2 - x1, y2 - y1
                ids = {"id": len(annotations) + 1, "image_id": number * 3, "category_id": 10 * label + 5}
                annotations.append({**ids, "bbox": [x1, y1, w, h], "area": w * h, "iscrowd": 0})
                lines.append(
                    f"{label} {(x1 + w / 2) / width:.6f} {(y1 + h / 2) / height:.6f} {w / width:.6f} {h / height:.6f}\n"
                )
            if format == "yolo":
                write(folder / "labels" / split / f"{item.path.stem}.txt", "".join(lines))
        if format == "coco":
            categories = [{"id": 10 * label + 5, "name": name} for label, name in enumerate(dataset.classes)]
            document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
            write(folder / f"annotations/instances_{split}.json", json.dumps(document))
    if format == "yolo":
        keys = ("train", "test")
        places = {key: f"images/{split}" for key, split in zip(keys, dataset.splits, strict=False)}
        write(folder / "data.yaml", json.dumps({"names": dataset.classes, **places}))
    return folder


def sweep_points(path):
    """The arguments that a W&B agent gives to each run of a grid sweep."""
    sweep = yaml.safe_load(path.read_text())
    fixed = [word for word in sweep["command"] if "=" in word]
    axes = [[f"{name}={value}" for value in axis["values"]] for name, axis in sweep["parameters"].items()]
    return [[*fixed, *point] for point in product(*axes)]


def write_crops(data, folder):
    """The training split's objects, as an ImageFolder."""
    dataset = load_dataset(open_data(data), ["train"])
    for image in dataset.splits["train"]:
        for n, (box, label) in enumerate(zip(image.boxes, image.labels, strict=True)):
            (folder / "train" / dataset.classes[label]).mkdir(parents=True, exist_ok=True)
            Image.open(image.path).crop(box.tolist()).save(
                folder / f"train/{dataset.classes[label]}/{image.id}-{n}.png"
            )

"""The masks that `rcnn detect` writes, as pycocotools, Pillow and OpenCV read them."""

import csv
import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from helpers import DATA, needs_data, rcnn, save_image
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_mask

from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.masks import MaskedDetections
from rcnn.model.interface import Prepared
from rcnn.model.tiling import Tiling
from rcnn.patches import Patch
from rcnn.reports import mask_formats
from rcnn.reports.drawing import class_colour, draw

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' own, in `decode`

SIZE = (90, 60)


def filled(corners, size):
    return coco_mask.decode(coco_mask.frPyObjects([np.ravel(corners).tolist()], size[1], size[0]))[..., 0]


def detections(grids, boxes, labels, size=SIZE):
    fields = {"boxes": torch.tensor(boxes).float().reshape(-1, 4), "labels": torch.tensor(labels).long()}
    return MaskedDetections({**fields, "scores": torch.linspace(0.9, 0.6, len(labels))}, torch.tensor(grids), size)


@pytest.fixture
def found():
    """These are a ring, a mask of two parts that the ring overlaps, and an empty mask."""
    grids = np.zeros((3, 8, 8), np.float32)
    grids[0], grids[0, 3:5, 3:5] = 1, 0
    grids[1, :3, :3] = grids[1, 5:, 5:] = 1
    return detections(grids, [[4.3, 0, 50, 60], [40, 10.5, 90, 60], [60, 2, 70, 8]], [1, 0, 1])


@pytest.fixture
def detect(monkeypatch):
    """Run the command with a detector that finds the given objects, and has no more than the command may ask for."""

    def run(found, *options, classes=("a", "b")):
        detector = SimpleNamespace(
            classes=classes,
            category_ids=range(1, len(classes) + 1),
            has_masks=True,
            tiling=Tiling("off", 100),
            proposer=None,
            feeder_threads=2,
            prepare=lambda pixels, proposals, tiling: Prepared(torch.from_numpy(pixels), None),
            detect=lambda images, min_score, tiling: (found for _ in images),
        )
        monkeypatch.setattr("rcnn.cli.detect.load_detector", lambda path, device: detector)
        Path("in").mkdir(exist_ok=True)
        Image.new("RGB", found.size).save("in/a.jpg")
        return rcnn("detect", "detector", "in", *options)

    return run


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9), fill=st.nothing()), st.data())
def test_any_mask_survives_as_run_lengths_and_as_a_polygon(pixels, data):
    left, top, right, bottom = (data.draw(st.sampled_from([0, 3])) for _ in range(4))
    mask, patch = np.pad(pixels, [(top, bottom), (left, right)]), Patch(left, top, pixels)
    size = mask.shape[::-1]
    expected = coco_mask.encode(np.asfortranarray(mask))
    assert mask_formats.run_lengths(patch, size) == {**expected, "counts": expected["counts"].decode()}
    if patch.area:
        np.testing.assert_array_equal(filled(mask_formats.polygon(patch), size), mask)


def test_every_output_holds_the_masks(detect, found):
    options = "--json o.json --csv o.csv --coco c.json --yolo labels --masks in"
    assert detect(found, *options.split()) == 0
    masks = found["masks"].numpy()
    assert [cv2.connectedComponents(mask.view(np.uint8))[0] for mask in (~masks[0], masks[1])] == [4, 3]

    areas = masks.sum(axis=(1, 2)).tolist()
    assert [one["area"] for one in json.loads(Path("o.json").read_text())[0]["detections"]] == areas
    with Path("o.csv").open(encoding="utf-8-sig") as stream:
        assert [int(row["area"]) for row in csv.DictReader(stream)] == areas
    encoded = [row["segmentation"] for row in json.loads(Path("c.json").read_text())]
    np.testing.assert_array_equal(coco_mask.decode(encoded).transpose(2, 0, 1), masks)

    lines = [np.array(line.split(), float) for line in Path("labels/a.txt").read_text().splitlines()]
    outlines = [line[1:].reshape(-1, 2) * SIZE for line in lines]
    assert [line[0] for line in lines] == [1, 0, 1]
    np.testing.assert_array_equal([filled(outline, SIZE) for outline in outlines[:2]], masks[:2])
    np.testing.assert_allclose(outlines[2], [[60, 2], [70, 2], [70, 8], [60, 8]], atol=1e-5)

    np.testing.assert_array_equal(Image.open("in/SegmentationObject/a.png"), np.select(masks, [1, 2, 3]))
    np.testing.assert_array_equal(Image.open("in/SegmentationClass/a.png"), np.select(masks, [2, 1, 2]))
    assert detect(found, "--masks", "in", "--json", "o.json") == 0
    assert len(json.loads(Path("o.json").read_text())) == 1


@pytest.mark.parametrize("format", ["voc", "yolo", "coco"])
def test_our_readers_get_the_masks_back(detect, found, format):
    options = {"voc": "--voc in --masks in", "yolo": "--yolo in", "coco": "--coco c.json"}[format]
    found = found.select(torch.tensor([0, 1]))
    assert detect(found, *options.split()) == 0
    if format == "coco":
        lists = {"images": [{"id": "a", "file_name": "a.jpg"}], "categories": [{"id": n, "name": n} for n in "12"]}
        Path("in/all.json").write_text(json.dumps({**lists, "annotations": json.loads(Path("c.json").read_text())}))
    reader = open_data(Path("in"))
    reader.with_masks = True
    (record,) = load_dataset(reader, ["all"]).splits["all"]
    expected, read = found["masks"].numpy(), np.zeros((2, *SIZE[::-1]), bool)
    if format == "voc":  # a pixel of a map has one number
        expected[1] &= ~expected[0]
    for whole, mask in zip(read, record.masks, strict=True):
        whole[mask.patch().place] = mask.patch().pixels
    np.testing.assert_array_equal(read, expected)


def test_an_image_with_no_objects_has_empty_outputs(detect):
    nothing = detections(np.zeros((0, 8, 8), np.float32), [], [])
    assert detect(nothing, "--coco", "c.json", "--yolo", "labels", "--masks", "maps", "--draw", "drawn") == 0
    assert json.loads(Path("c.json").read_text()) == [] and Path("labels/a.txt").read_text() == ""
    assert [Image.open(path).getextrema() for path in Path("maps").rglob("a.png")] == [(0, 0)] * 2


@pytest.mark.parametrize(("count", "mode"), [(254, "P"), (255, "I;16")])
def test_maps_have_16_bits_once_the_numbers_reach_void(detect, count, mode):
    boxes = [[column, 0, column + 1, 1] for column in range(count)]
    many = detections(np.ones((count, 2, 2), np.float32), boxes, range(count), (count, 1))
    assert detect(many, "--masks", "maps", classes=list(map(str, range(count)))) == 0
    for kind in ("Class", "Object"):
        image = Image.open(f"maps/Segmentation{kind}/a.png")
        assert image.mode == mode and np.array(image).tolist() == [list(range(1, count + 1))]


@needs_data
def test_the_palette_is_vocs():
    theirs = Image.open(next(DATA.glob("VOCdevkit/*/SegmentationClass/*.png")))
    assert mask_formats.map_image(np.zeros((1, 1), np.uint16), 1).getpalette() == theirs.getpalette()


def test_a_drawing_tints_each_mask_and_nothing_else():
    grid = np.ones((1, 8, 8), np.float32)
    grid[0, 3:5, 3:5] = 0
    picture = np.array(draw(np.zeros((60, 90, 3), np.uint8), detections(grid, [[9, 9, 81, 54]], [1]), "ab"))
    in_ring, in_hole, outside = picture[225, 130], picture[225, 320], picture[410, 600]
    np.testing.assert_allclose(in_ring, np.array(class_colour(1)) / 2, atol=4)
    assert not in_hole.any() and not outside.any()


def test_memory_does_not_follow_objects_times_pixels(detect):
    corners = np.random.default_rng(0).uniform(0, 700, (100, 2))
    many = detections(np.ones((100, 8, 8), np.float32), np.hstack([corners, corners + 40]), [0] * 100, (1000, 800))
    options = "--json o.json --csv o.csv --coco c.json --yolo labels --masks maps --draw drawn"
    assert detect(detections(np.ones((1, 8, 8), np.float32), [0, 0, 9, 9], [0]), "--draw", "drawn") == 0  # imports
    tracemalloc.start()
    code, peak = detect(many, *options.split()), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert code == 0 and peak < 20 * 1000 * 800  # all the masks at full size would take 100 bytes a pixel


def test_maps_are_refused_for_a_detector_with_no_masks(run_dir, capsys):
    assert rcnn("detect", run_dir, save_image(Path("a.png")), "--masks", "maps") == 1
    assert "masks=head" in capsys.readouterr().err and not Path("maps").exists()

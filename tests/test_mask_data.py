"""Masks as each format holds them, and as views carry them."""

import base64
import io
import json
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from helpers import DATA, needs_data, record, save_image, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle

from rcnn.data.formats import open_data
from rcnn.data.loading import load_dataset
from rcnn.data.outlines import fill_polygons
from rcnn.data.reader import Annotation
from rcnn.data.views import Augmentation, mask_in_box, tile_of
from rcnn.data.voc import VocReader, voc_xml
from rcnn.errors import RcnnError
from rcnn.evaluation.segmentation import VOID, true_class_map
from rcnn.patches import Mask, Patch

SIZE = WIDTH, HEIGHT = 60, 40
ELL = [5, 4, 15, 4, 15, 20, 30, 20, 30, 30, 5, 30]
ELL_PIXELS = np.zeros((HEIGHT, WIDTH), bool)
ELL_PIXELS[4:30, 5:15] = ELL_PIXELS[20:30, 5:30] = True
ELL_BOX, IN_BOX = (5, 4, 30, 30), ELL_PIXELS[4:30, 5:30]


def whole(patch, size=SIZE):
    pixels = np.zeros(size[::-1], bool)
    pixels[patch.place] = patch.pixels
    return pixels


def png(pixels, mode=None):
    stream, picture = io.BytesIO(), Image.fromarray(pixels.astype(np.uint8))
    if mode == "P":
        picture.putpalette(bytes(range(256)) * 3)
    picture.save(stream, "PNG")
    return stream.getvalue()


def runs(pixels):
    """Runs start with 0s, as the mask's first pixel here is or is not."""
    return [0] * int(pixels.flat[0]) + [len(list(run)) for _, run in groupby(pixels.ravel())]


def coco(segmentation):
    annotation = {"image_id": 1, "category_id": 1, "bbox": [5, 4, 25, 26], "segmentation": segmentation}
    document = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "ell"}]}
    return {"labels.json": json.dumps(document | {"annotations": [annotation]})}


def labelme(*shapes):
    return {"a.json": json.dumps({"shapes": [{"label": "ell", "group_id": 1} | shape for shape in shapes]})}


def cvat(shape):
    return {"annotations.xml": f'<annotations><image name="a.png" width="60" height="40">{shape}</image></annotations>'}


def voc(*objects, **pictures):
    files = {f"Segmentation{kind}/a.png": content for kind, content in pictures.items()}
    return files | {"Annotations/a.xml": voc_xml("a.png", SIZE, objects or [Annotation("ell", ELL_BOX)])}


def load(folder, files, with_masks=True):
    save_image(folder / "a.png", SIZE)
    for name, content in files.items():
        write(folder / name, content)
    reader = open_data(folder)
    reader.with_masks = with_masks
    dataset = load_dataset(reader, ["all"])
    return dataset.splits["all"][0], dataset.notes


PACKED = rle.encode(np.asfortranarray(ELL_PIXELS, np.uint8))["counts"].decode()
PAIRS = np.reshape(ELL, (-1, 2)).tolist()
FORMATS = {
    "coco polygon": coco([ELL]),
    "coco parts": coco([[5, 4, 15, 4, 15, 30, 5, 30], [5, 20, 30, 20, 30, 30, 5, 30], [1, 1, 9, 9]]),
    "coco runs": coco({"size": [HEIGHT, WIDTH], "counts": runs(ELL_PIXELS.T)}),
    "coco packed runs": coco({"size": [HEIGHT, WIDTH], "counts": PACKED}),
    "yolo": {"a.txt": "0 " + " ".join(f"{x / WIDTH:.6f} {y / HEIGHT:.6f}" for x, y in PAIRS)},
    "labelme polygon": labelme({"points": PAIRS}),
    "labelme group": labelme(
        {"points": [[5, 4], [15, 4], [15, 20], [5, 20]]}, {"points": [[5, 20], [30, 20], [30, 30], [5, 30]]}
    ),
    "labelme mask": labelme(
        {"shape_type": "mask", "points": [[5, 4], [29, 29]], "mask": base64.b64encode(png(IN_BOX)).decode()}
    ),
    "cvat polygon": cvat(f'<polygon label="ell" points="{";".join(f"{x},{y}" for x, y in PAIRS)}"/>'),
    "cvat mask": cvat(f'<mask label="ell" left="5" top="4" width="25" height="26" rle="{str(runs(IN_BOX))[1:-1]}"/>'),
    "voc": voc(Class=png(7 * ELL_PIXELS, "P"), Object=png(ELL_PIXELS, "P")),
    "voc classes alone": voc(Class=png(7 * ELL_PIXELS, "P")),
    "voc colours": voc(Object=png(ELL_PIXELS[..., None] * [128, 0, 64])),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_pixels(name, tmp_path):
    image, notes = load(tmp_path, FORMATS[name])
    (mask,) = image.masks
    np.testing.assert_array_equal(whole(mask.patch()), ELL_PIXELS)
    assert image.void is None and not any("left out" in note for note in notes)


def test_a_circle_is_filled_a_rectangle_is_only_a_box_and_ignored_shapes_are_void(tmp_path):
    circle = {"shape_type": "circle", "points": [[45, 20], [45, 30]]}
    rectangle = {"shape_type": "rectangle", "points": [[0, 0], [4, 3]]}
    image, notes = load(tmp_path, labelme(circle, rectangle, {"label": "__ignore__", "points": PAIRS}))
    assert image.masks[0].patch().area == pytest.approx(100 * np.pi, rel=0.02) and image.masks[1] is None
    assert any("1 objects have no mask" in note for note in notes)
    assert (true_class_map(image) == VOID).sum() == ELL_PIXELS.sum() + 4 * 3


def test_voc_regions_go_to_the_boxes_that_they_fit_and_the_rest_is_void(tmp_path):
    objects = 2 * ELL_PIXELS.astype(int)
    objects[5:15, 40:55], objects[32:38, 40:50], objects[0] = 1, 3, 255
    boxes = Annotation("ell", ELL_BOX), Annotation("block", (40, 5, 55, 15))
    image, _ = load(tmp_path, voc(*boxes, Object=png(objects, "P"), Class=png(np.where(objects == 2, 9, objects), "P")))
    np.testing.assert_array_equal(true_class_map(image), np.where(objects > 2, VOID, objects))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (voc(Object=png(ELL_PIXELS[:, :50], "P")), "SegmentationObject/a.png is 50×40, but its image is 60×40"),
        (voc(Class=png(ELL_PIXELS.T, "P"), Object=png(ELL_PIXELS, "P")), "SegmentationClass/a.png is 40×60"),
        (voc(Object=b"not a picture"), "a.png: not a readable image"),
        (voc(Object=png(np.random.default_rng(0).integers(0, 99, (40, 60, 3)))), "colours"),
        (coco({"size": [WIDTH, HEIGHT], "counts": PACKED}), "image a.png: a mask is 40×60, but its image is 60×40"),
        (coco({"size": [HEIGHT, WIDTH], "counts": [5, 5]}), "do not add up"),
        (coco({"size": [HEIGHT, WIDTH], "counts": PACKED + PACKED}), "do not add up"),
        (coco([ELL[:-1]]), "odd number"),
        (coco("round"), "segmentation"),
        (labelme({"shape_type": "mask", "points": [[5, 4], [29, 29]], "mask": "??"}), "not a readable PNG"),
    ],
)
def test_a_faulty_mask_is_named_but_does_not_stop_boxes_from_being_read(files, message, tmp_path):
    with pytest.raises(RcnnError, match=message):
        load(tmp_path, files)
    image, _ = load(tmp_path, files, with_masks=False)
    assert len(image.boxes) == 1 and not image.has_masks


@given(st.lists(st.tuples(st.integers(-200, 800), st.integers(-200, 600)), min_size=3, max_size=8))
def test_a_polygon_that_is_filled_within_its_box_has_the_pixels_that_pycocotools_gives(tenths):
    polygon = (np.ravel(tenths) / 10).tolist()
    expected = rle.decode(rle.frPyObjects([polygon], HEIGHT, WIDTH))[..., 0]
    np.testing.assert_array_equal(whole(fill_polygons([polygon], SIZE)), expected)


@given(st.integers(0, 10_000))
def test_a_view_moves_a_mask_as_it_moves_the_pixels(seed):
    plain = record([ELL_BOX], size=SIZE)
    masked = replace(plain, masks=(Mask.of(Patch(0, 0, ELL_PIXELS)),))
    augmentation = Augmentation(count=1, side=64, zoom=1.4, stretch=1.2, colour=0, mirror=True, turns=0.7)
    views = [augmentation.view(own, 2, np.ones(1), np.random.default_rng(seed)) for own in (masked, plain)]
    assert views[0].digest == views[1].digest
    for view in (views[0], tile_of(masked, (seed % 14, 3, seed % 14 + 32, 35), 32)):
        pixels = view.render(np.uint8(255) * ELL_PIXELS[..., None].repeat(3, axis=2))[..., 0] / 255
        samples = mask_in_box(view, masked.masks[0].patch(), np.array([0, 0, *view.size]), view.size[0])
        assert len(view.masks) == len(view.boxes)
        assert (samples[pixels > 0.95] > 0.3).all() and (samples[pixels < 0.05] < 0.7).all()


@needs_data
def test_the_masks_of_vocs_objects_add_up_to_its_class_maps():
    folder = DATA / "VOCdevkit/VOC2007"
    reader = VocReader(folder)
    reader.with_masks = True
    masked = [image for image in load_dataset(reader, ["minival"]).splits["minival"] if image.has_masks]
    assert len(masked) > 10
    for image in masked:
        official = np.array(Image.open(folder / f"SegmentationClass/{image.id}.png")).astype(int)
        np.testing.assert_array_equal(true_class_map(image), np.where(official == 255, VOID, official))

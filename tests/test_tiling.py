import json

import numpy as np
import pytest
import torch
from blocks import draw_blocks
from helpers import assert_saved_as_scored, rcnn, record, train
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_convert, box_iou

from rcnn import Detector, RcnnError, Regions
from rcnn.boxes import clip, has_area
from rcnn.cli.launch import compose
from rcnn.data.records import Dataset
from rcnn.model.passes import TileSizes, plan_passes
from rcnn.model.tiling import LARGEST_PASS, ObjectSizes, Tiling
from rcnn.pipeline.views import choose_tiling

FAST = compose(["experiment=fast"])


@given(st.integers(1, 5000), st.integers(40, 700), st.floats(0, 1 / 3))
def test_spans_cover_a_length_and_overlap(length, tile, share):
    size, scale = torch.tensor([length, 1.0]).double(), torch.tensor(1.0).double()
    starts, _, ends, *_ = plan_passes(size, scale, TileSizes(tile, tile, tile * share, longest_object=0)).numpy().T
    assert (starts[0], ends[-1]) == (0, length) and (ends - starts).max() <= tile + 1
    assert (ends[:-1] - starts[1:] >= tile * share - 1).all()


@given(st.integers(0, 10_000), st.sampled_from(["auto", 300, 900]))
def test_each_object_is_found_once_on_a_seam_or_larger_than_a_tile(seed, tiles):
    """The stand-in detector reports whatever part of an object it sees, and is surest of the parts."""
    rng, size = np.random.default_rng(seed), (3000, 2000)
    sides = np.exp(rng.uniform(np.log(10), np.log(1500), (40, 2)))
    corners = rng.uniform(0, size - sides)
    objects = torch.from_numpy(np.hstack([corners, corners + sides])).float()

    def detect(one):
        x1, y1, x2, y2 = one.window
        whole = Regions(objects, labels=torch.arange(40)).shift(-x1, -y1)
        seen = whole.replace(boxes=clip(whole.boxes, (x2 - x1, y2 - y1)))
        return seen.replace(scores=torch.where((seen.boxes == whole.boxes).all(dim=1), 0.8, 0.9))[has_area(seen.boxes)]

    tiling = Tiling(tiles, 3000, LARGEST_PASS, typical_side=3000, objects=ObjectSizes((0,), (1,), 60, 3000, 40))
    assert len(tiling.passes(size)) > 9
    found = tiling.detect(size, detect)
    assert sorted(found.labels.tolist()) == list(range(40))
    torch.testing.assert_close(found.boxes, objects[found.labels], atol=1e-2, rtol=0)


def tiling_for(images):
    """Each image is a longer side, and the side of its objects."""
    records = [record([[0, 0, side, side]] * 3, size=(length, length // 2)) for length, side in images]
    return choose_tiling(FAST, Dataset(["a"], {"train": records}, [1]))


def test_the_scale_follows_the_objects():
    large = tiling_for([(500, 150)] * 5)
    assert large.image_size == 322 and large.takes_one_pass((700, 300))
    small = tiling_for([(2000, 60)] * 5)
    assert small.scale((2000, 1000)) * 60 == pytest.approx(18 * 1.75, rel=0.05)
    assert small.scale((500, 500)) == small.scale((2000, 1000))  # a small image is a part, and is not blown up
    assert max(one.working_side for one in small.passes((2000, 1000))) <= LARGEST_PASS
    in_pixels = tiling_for([(length, 40) for length in (400, 800, 1600, 3200)])
    assert in_pixels.scale((9000, 100)) == in_pixels.scale((100, 100)) == pytest.approx(18 * 1.75 / 40, rel=0.05)


def test_auto_leaves_the_usual_images_of_a_crop_detector_whole():
    records = [record([[0, 0, 40, 40]], size=(256, 192))]
    assert choose_tiling(compose(["tiles=auto"]), Dataset(["a"], {"train": records}, [1])).takes_one_pass((256, 192))


def mosaic_of_blocks(count):
    scenes = [draw_blocks(np.random.default_rng([9, number])) for number in range(count**2)]
    pixels = np.vstack([np.hstack([scene for scene, _ in scenes[row::count]]) for row in range(count)])
    boxes = [
        [x + 128 * (number // count), y + 96 * (number % count), width, height]
        for number, (_, objects) in enumerate(scenes)
        for _, (x, y, width, height) in objects
    ]
    return pixels, box_convert(torch.tensor(boxes).float(), "xywh", "xyxy")


def assert_finds(found, objects):
    assert len(found["boxes"]) == pytest.approx(len(objects), rel=0.1)
    assert (box_iou(objects, found["boxes"]).amax(dim=1) > 0.7).float().mean() > 0.9


def test_auto_tells_a_mosaic_from_an_enlarged_photo(learned_run):
    detector = Detector.load(learned_run)
    assert_finds(detector(mosaic_of_blocks(4)[0]), mosaic_of_blocks(4)[1])
    pixels, objects = mosaic_of_blocks(1)
    small, enlarged = detector(pixels), detector(pixels.repeat(8, axis=0).repeat(8, axis=1))
    torch.testing.assert_close(enlarged["boxes"], 8 * small["boxes"], atol=0.1, rtol=0)
    assert (box_iou(8 * objects, enlarged["boxes"]).amax(dim=1) > 0.7).all()


def test_tiles_can_be_chosen_when_detecting(learned_run, tmp_path):
    pixels, objects = mosaic_of_blocks(4)
    Image.fromarray(pixels).save("mosaic.png")
    detector = Detector.load(learned_run)
    assert_finds(detector(pixels, tiles=160), objects)
    assert rcnn("detect", learned_run, "mosaic.png", "--tiles", "off", "--json", "found.json") == 0
    (listed,) = json.loads((tmp_path / "found.json").read_text())
    assert len(listed["detections"]) == len(detector(pixels, tiles="off")["boxes"]) < len(objects) / 2
    with pytest.raises(RcnnError, match="auto, off, or a side"):
        detector(pixels, tiles="big")


def test_the_papers_parts_train_and_detect_on_tiles(learns, blocks, tmp_path):
    assert train(tmp_path / "run", "tiles=112", "finetune.steps=0", "proposals.limit=40", base=learns)["map"] > 0.9
    assert len(Detector.load("run").tiling.passes((128, 96))) > 1
    assert_saved_as_scored(tmp_path / "run", blocks)

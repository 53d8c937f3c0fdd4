"""Tracing takes half a minute, so two detectors have between them every part that a graph can hold."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from blocks import draw_blocks
from helpers import REPO, rcnn, write
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from rcnn import Detector, RcnnError
from rcnn.data.images import load_image
from rcnn.inference.checking import check_export
from rcnn.inference.onnx_detector import OnnxDetector
from rcnn.model.mask_head import MaskHead, MaskRules
from rcnn.model.stages import TwoPasses
from rcnn.model.suppression import Suppress


@pytest.fixture(scope="module")
def tiled(learned_run, blocks, tmp_path_factory):
    """A detector with the parts of `experiment=fast`, tiles and an untrained mask head; its file; and its graph."""
    folder, detector = tmp_path_factory.mktemp("tiled"), Detector.load(learned_run)
    torch.manual_seed(0)
    detector.stages.append(MaskHead(MaskRules(width=8, dropout=0, boxes_per_image=1), detector.proposer.channels))
    detector.tiling = detector.tiling.with_tiles(128)
    detector.save(folder / "detector.safetensors")
    path = folder / "graph.onnx"
    assert rcnn("export", folder, "--onnx", path, "--min-score", 0.6, "--images", blocks / "valid") == 0
    detector = Detector.load(folder)
    detector.min_scores.fill_(0.6)
    return detector, path, onnxruntime.InferenceSession(path)


def mosaic(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    return np.vstack([np.hstack([draw_blocks(rng)[0] for _ in range(columns)]) for _ in range(rows)])


def assert_same(expected, boxes, scores, labels, masks):
    assert len(boxes) == len(expected["boxes"]) and (np.diff(scores) <= 0).all()
    if len(boxes):
        partners = box_iou(expected["boxes"], torch.from_numpy(boxes)).argmax(dim=1).numpy()
        np.testing.assert_array_equal(labels[partners], expected["labels"])
        np.testing.assert_allclose(boxes[partners], expected["boxes"], atol=0.1)
        np.testing.assert_allclose(scores[partners], expected["scores"], atol=0.01)
        np.testing.assert_allclose(masks[partners], expected.grids, atol=0.01)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 3), (3, 2)])
def test_the_graph_finds_what_torch_finds_in_one_pass_or_in_many(tiled, rows, columns):
    detector, _, session = tiled
    image = mosaic(rows, columns)
    expected = detector(image)
    assert len(expected["boxes"]) >= 2 * rows * columns
    assert_same(expected, *session.run(None, {"image": image}))


@settings(max_examples=10)
@given(st.integers(1, 300), st.integers(1, 300))
def test_the_graph_takes_any_size(tiled, height, width):
    detector, _, session = tiled
    image = np.ascontiguousarray(mosaic(4, 3)[:height, :width])
    sure = detector(image, 0.9)
    boxes, *_ = session.run(None, {"image": image})
    assert (boxes >= 0).all() and (boxes <= [width, height] * 2).all()
    assert all(np.abs(boxes - box).max(axis=1).min() < 0.5 for box in sure["boxes"].numpy())


def test_the_file_needs_nothing_of_ours_and_holds_no_paths(tiled):
    detector, path, session = tiled
    assert [(own.name, own.type) for own in session.get_inputs()] == [("image", "tensor(uint8)")]
    assert [own.name for own in session.get_outputs()] == ["boxes", "scores", "labels", "masks"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == detector.classes
    assert [own.domain for own in onnx.load(path).opset_import] == [""]
    onnx.checker.check_model(path)
    assert str(REPO).encode() not in path.read_bytes() and b"site-packages" not in path.read_bytes()

    manual = (REPO / "docs/export.md").read_text()
    program = manual.partition("```python\n")[2].partition("```")[0].replace("detector.onnx", path.as_posix())
    Image.fromarray(mosaic(1, 1)).save("photo.jpg", quality=95)
    program += "import sys; assert not {'torch', 'rcnn'} & set(sys.modules)"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert sorted(line.split()[0] for line in printed.splitlines()) == sorted(detector.classes)


def test_the_commands_take_the_graph_with_their_own_thresholds_and_tiles(tiled, blocks, tmp_path):
    _, path, _ = tiled
    Image.fromarray(mosaic(2, 2)).save("mosaic.png")
    results = {}
    for name, source in (("graph", path), ("torch", path.parent)):
        assert rcnn("evaluate", source, "--data", blocks, "--json", f"{name}.json") == 0
        assert rcnn("detect", source, "mosaic.png", "--tiles", 160, "--min-score", 0.8, "--counts", f"{name}.csv") == 0
        results[name] = json.loads((tmp_path / f"{name}.json").read_text()), (tmp_path / f"{name}.csv").read_text()
    assert results["graph"][0]["coco"]["ap"] == pytest.approx(results["torch"][0]["coco"]["ap"], abs=0.01)
    assert results["graph"][0]["map"] > 0.97 and results["graph"][1] == results["torch"][1]


def test_a_graph_that_disagrees_with_its_detector_is_refused(tiled):
    _, path, _ = tiled
    other = Detector.load(path.parent)
    other.stages[-2].offsets -= 4
    with pytest.raises(RcnnError, match="was not kept"):
        check_export(other, path, [mosaic(1, 1)], int8=False)


def test_a_foreign_or_cut_off_graph_is_named(tiled, tmp_path):
    _, path, _ = tiled
    foreign, leaky = onnx.load(path), onnx.load(path)
    del foreign.metadata_props[:]
    onnx.external_data_helper.set_external_data(leaky.graph.initializer[-1], "private.bin")
    for content in (path.read_bytes()[:9999], foreign.SerializeToString(), leaky.SerializeToString()):
        with pytest.raises(RcnnError, match=r"bad\.onnx is damaged, or is not from"):
            OnnxDetector(write(tmp_path / "bad.onnx", content))


def test_a_per_crop_detector_exports_in_int8_and_takes_proposals(run_dir, shapes, tmp_path):
    detector = Detector.load(run_dir)
    *locate, suppress, calibrate = detector.stages
    rules = replace(suppress.rules, vote_iou=0.6, support=0.1, soft_nms=0.5, per_class=40)
    detector.stages = torch.nn.ModuleList([TwoPasses(10).of(locate), Suppress(rules), calibrate])
    detector.save("crops.safetensors")
    command = "export", "crops.safetensors", "--onnx", "crops.onnx", "--int8", "--min-score", 0
    assert rcnn(*command) == 1 and not (tmp_path / "crops.onnx").exists()
    assert rcnn(*command, "--images", shapes / "JPEGImages") == 0
    assert (tmp_path / "crops.onnx").stat().st_size < 0.4 * (tmp_path / "crops.safetensors").stat().st_size

    session, scores = onnxruntime.InferenceSession("crops.onnx"), []
    image = load_image(shapes / "JPEGImages/test0000.jpg")
    for proposals, is_empty in (([], True), ([[-50, -50, 90, 90]], False), ([[10, 10, 90, 90]] * 900, False)):
        boxes, *_ = session.run(None, {"image": image, "proposals": np.float32(proposals).reshape(-1, 4)})
        assert (len(boxes) == 0) == is_empty
    for source in ("crops.onnx", "crops.safetensors"):
        assert rcnn("evaluate", source, "--data", shapes, "--json", "scores.json") == 0
        scores.append(json.loads((tmp_path / "scores.json").read_text())["map"])
    assert scores[0] == pytest.approx(scores[1], abs=0.05)

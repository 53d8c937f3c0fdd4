import json

import pytest
import torch
from helpers import metrics, rcnn

from rcnn import Detector, RcnnError


def test_an_int8_copy_gives_nearly_the_same_features_and_score(run_dir, detector, shapes, tmp_path):
    command = "quantise", run_dir, shapes / "JPEGImages", "--out", "int8.safetensors"
    assert (rcnn(*command), rcnn(*command)) == (0, 1)
    small = Detector.load("int8.safetensors")
    pixels, boxes = detector.prepare(shapes / "JPEGImages/test0000.jpg")
    exact, rounded = (
        model.encoder.encode(torch.from_numpy(pixels), boxes, (256, 192), "fc7").pool5 for model in (detector, small)
    )
    assert 0 < (exact - rounded).norm() / exact.norm() < 0.1
    assert rcnn("evaluate", "int8.safetensors", "--data", shapes, "--json", "scores.json") == 0
    assert json.loads((tmp_path / "scores.json").read_text())["map"] == pytest.approx(metrics(run_dir)["map"], abs=0.05)
    with pytest.raises(RcnnError, match="only a float detector"):
        small.quantise([pixels])

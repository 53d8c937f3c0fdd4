import json
import logging

import pytest
import torch
from helpers import REPO, metrics, rcnn

from rcnn import Detector, RcnnError
from rcnn.model.graphs import Input, trace, with_int8_matrices


def test_an_int8_copy_gives_nearly_the_same_features_and_score(run_dir, detector, shapes, tmp_path):
    command = "quantise", run_dir, shapes / "JPEGImages", "--out", "int8.safetensors"
    assert rcnn(*command) == 0 and rcnn(*command[:-1], run_dir / "detector.safetensors") == 1
    small = Detector.load("int8.safetensors")
    photo = shapes / "JPEGImages/test0000.jpg"
    exact, rounded = (model.encoder.pool5_of(*detector.propose(photo), (256, 192)) for model in (detector, small))
    assert str(REPO).encode() not in (tmp_path / "int8.safetensors").read_bytes()
    assert 0 < (exact - rounded).norm() / exact.norm() < 0.1
    assert rcnn("evaluate", "int8.safetensors", "--data", shapes, "--json", "scores.json") == 0
    assert json.loads((tmp_path / "scores.json").read_text())["map"] == pytest.approx(metrics(run_dir)["map"], abs=0.05)
    with pytest.raises(RcnnError, match="an int8 trunk already"):
        small.quantise([photo])


def test_quantising_leaves_the_programs_logging_alone(monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    with_int8_matrices(trace(torch.nn.Linear(256, 256).eval(), Input(torch.zeros(1, 2, 256))))
    assert logging.getLogger().handlers == []

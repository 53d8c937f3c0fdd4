"""What earlier releases stored still opens. Each folder of stored/ was written by the release of its format."""

import json
import shutil

import pytest
import torch
from helpers import REPO, rcnn, train

from rcnn import Detector
from rcnn.training.run_folder import fingerprint, read_config

FORMAT_1 = REPO / "tests/stored/format-1"
ITS_OVERRIDES = (
    "backbone.stages=[0] backbone.grid=3 backbone.crop_size=32 backbone.head_width=16 proposals.size=128 "
    "proposals.limit=60 finetune.steps=60 finetune.lr=0.005 svm.c=0.03 data.reader.train=21 data.reader.test=9 "
    "report.pictures=0"
)


def test_a_format_1_detector_finds_what_it_found_also_when_saved_again():
    Detector.load(FORMAT_1).save("again.safetensors")
    for path in (FORMAT_1, "again.safetensors"):
        found = Detector.load(path)(FORMAT_1 / "image.png", min_score=0)
        for name, expected in json.loads((FORMAT_1 / "detections.json").read_text()).items():
            torch.testing.assert_close(found[name][:8], torch.tensor(expected), atol=2e-3, rtol=1e-3)


def test_a_format_1_run_is_compared_and_resumed_under_its_own_name(tmp_path, capsys):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    name, stored = fingerprint(read_config(run)), json.loads((run / "metrics.json").read_text())
    assert rcnn("compare", run) == 0 and f"{stored['map']:.3f}" in capsys.readouterr().out
    assert train(run, base=ITS_OVERRIDES.split())["map"] == pytest.approx(stored["map"], abs=0.05)
    assert fingerprint(read_config(run)) == name

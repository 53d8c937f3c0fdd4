"""What earlier releases stored still opens. Each folder of stored/ was written by the release of its format."""

import json
import shutil

import onnx
import pytest
import safetensors.torch
import torch
from helpers import REPO, metrics, rcnn, train, write

from rcnn import Detector, RcnnError

STORED = REPO / "tests/stored"
FORMAT_1_OVERRIDES = (
    "backbone.stages=[0] backbone.grid=3 backbone.crop_size=32 backbone.head_width=16 proposals.size=128 "
    "proposals.limit=60 finetune.steps=60 finetune.lr=0.005 svm.c=0.03 data.reader.train=21 data.reader.test=9 "
    "report.pictures=0"
)


@pytest.mark.parametrize(
    "name", sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.rglob("detections.json"))
)
def test_a_stored_detector_finds_what_it_found_also_when_saved_again(name):
    Detector.load(STORED / name).save("again.safetensors")
    expected = json.loads((STORED / name / "detections.json").read_text())
    for path in (STORED / name, "again.safetensors"):
        found = Detector.load(path)(STORED / "image.png", min_score=0)
        assert found["labels"][:8].tolist() == expected["labels"]
        for key in ("scores", "boxes"):
            torch.testing.assert_close(found[key][:8], torch.tensor(expected[key]), atol=2e-3, rtol=1e-3)


def test_stored_runs_are_compared(capsys):
    runs = [STORED / "format-1", STORED / "format-2/crop", STORED / "format-3"]
    assert rcnn("compare", *runs) == 0
    table = capsys.readouterr().out
    assert all(f"{metrics(run)['map']:.3f}" in table for run in runs)


def test_training_again_in_a_stored_run_keeps_its_results(tmp_path):
    run = shutil.copytree(STORED / "format-1", tmp_path / "run")
    train(run, base=FORMAT_1_OVERRIDES.split())
    (earlier,) = run.glob("earlier/*")
    for name in ("detector.safetensors", "metrics.json", "config.yaml", "analysis.json"):
        assert (earlier / name).read_bytes() == (STORED / "format-1" / name).read_bytes()


def test_an_int8_graph_may_not_read_another_file(tmp_path):
    source = STORED / "format-2/int8/detector.safetensors"
    tensors = safetensors.torch.load_file(source)
    model = onnx.load_from_string(tensors["backbone.trunk.graph"].numpy().tobytes())
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    write(tmp_path / "private.bin", weights.raw_data)
    onnx.external_data_helper.set_external_data(weights, "private.bin")
    weights.ClearField("raw_data")
    tensors["backbone.trunk.graph"] = torch.frombuffer(bytearray(model.SerializeToString()), dtype=torch.uint8)
    with safetensors.safe_open(source, "pt") as stored:
        safetensors.torch.save_file(tensors, "d.safetensors", stored.metadata())
    with pytest.raises(RcnnError, match="data in another file"):
        Detector.load("d.safetensors")(STORED / "image.png")

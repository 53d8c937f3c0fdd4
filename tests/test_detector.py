import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_saved_as_scored, metrics, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchmetrics.detection import MeanAveragePrecision
from torchvision.utils import draw_bounding_boxes

from rcnn import Detector, RcnnError
from rcnn.data.images import load_image
from rcnn.model.storage import FORMAT


@pytest.fixture
def photo(shapes):
    return shapes / "JPEGImages/test0000.jpg"


def test_a_loaded_detector_gives_the_detections_that_were_scored(run_dir, shapes):
    assert_saved_as_scored(run_dir, shapes)


def test_every_kind_of_input_gives_the_same_result(detector, photo):
    pixels, expected = load_image(photo), detector(photo)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    assert len(expected["boxes"])
    for found in [*detector([str(photo), Image.open(photo), pixels, tensor / 255]), *detector(tensor[None])]:
        torch.testing.assert_close(found, expected)


def test_thresholds_are_per_class_unless_a_score_is_given(detector, photo, run_dir):
    everything, shown = detector(photo, min_score=0), detector(photo)
    thresholds = torch.tensor(list(metrics(run_dir)["thresholds"].values()))
    assert torch.equal(shown["scores"], everything["scores"][everything["scores"] >= thresholds[everything["labels"]]])
    assert len(detector(photo, min_score=0.3)["scores"]) == (everything["scores"] >= 0.3).sum()


def test_torchvision_and_torchmetrics_take_the_result_as_it_is(detector, photo):
    found, image = detector(photo), torch.from_numpy(load_image(photo)).permute(2, 0, 1)
    assert not torch.equal(
        draw_bounding_boxes(image, found["boxes"], [detector.classes[n] for n in found["labels"]]), image
    )
    assert MeanAveragePrecision()([found], [found])["map"] == 1


def test_own_proposals(detector, photo):
    boxes = detector.propose(photo)[1]
    torch.testing.assert_close(detector(photo, proposals=boxes.numpy()), detector(photo))
    assert detector(photo, 0, proposals=torch.zeros(0, 4))["boxes"].shape == (0, 4)
    with pytest.raises(RcnnError, match="x1 ≤ x2"):
        detector(photo, proposals=np.array([[9, 9, 3, 3]]))


@pytest.mark.parametrize("shape", [(1, 1), (8, 2000), (2000, 8), (3000, 4000)])
def test_odd_and_large_images(detector, shape):
    boxes = detector(np.full((*shape, 3), 77, np.uint8), min_score=0)["boxes"]
    assert len(boxes) or min(shape) < 10  # a strip is thinner than any proposal may be
    assert (boxes >= 0).all() and (boxes[:, 2:] <= torch.tensor(shape[::-1])).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_agrees_with_the_cpu(detector, run_dir, photo):
    on_gpu = Detector.load(run_dir, "cuda")(photo, min_score=0)
    torch.testing.assert_close(on_gpu["scores"][:3], detector(photo, min_score=0)["scores"][:3], atol=0.05, rtol=0)


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("exploded"),)


def test_bad_files_give_clear_errors_and_run_no_code(run_dir, tmp_path):
    good = run_dir / "detector.safetensors"
    with safetensors.safe_open(good, "pt") as stored:
        header = json.loads(stored.metadata()["rcnn"])

    def with_header(**changes):
        return safetensors.torch.save({"x": torch.zeros(1)}, {"rcnn": json.dumps(header | changes)})

    for content, cause in [
        (good.read_bytes()[:-10], "cut off"),
        (pickle.dumps(Bomb()), "not a safetensors file"),
        (safetensors.torch.save({"x": torch.zeros(1)}), "not an rcnn detector"),
        (with_header(format=FORMAT + 1), "upgrade"),
        (with_header(), "damaged"),
    ]:
        with pytest.raises(RcnnError, match=cause):
            Detector.load(write(tmp_path / "d.safetensors", content))
    assert not (tmp_path / "exploded").exists()


@given(st.data())
def test_a_flipped_bit_anywhere_in_the_file_is_noticed(run_dir, tmp_path_factory, data):
    content = bytearray((run_dir / "detector.safetensors").read_bytes())
    header_end = 8 + len(content[8 : 8 + int.from_bytes(content[:8], "little")].rstrip())
    content[data.draw(st.integers(0, header_end - 1) | st.integers(header_end + 8, len(content) - 1))] ^= 1
    with pytest.raises(RcnnError):
        Detector.load(write(tmp_path_factory.getbasetemp() / "flipped.safetensors", bytes(content)))


def imported_by(code):
    result = subprocess.run(
        [sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)"], capture_output=True, check=True
    )
    return set(result.stdout.decode().split())


def test_detecting_needs_no_training_library_and_no_network(run_dir, photo, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    modules = imported_by(f"import rcnn; rcnn.Detector.load({str(run_dir)!r})({str(photo)!r})")
    assert "torch" in modules and not modules & {"pytorch_lightning", "hydra", "sklearn", "wandb"}


def test_help_does_not_import_torch():
    code = "from rcnn.cli.app import app\nfor c in [], ['train']: app([*c, '--help'], standalone_mode=False)"
    assert "torch" not in imported_by(code)


def test_a_stream_is_lazy_and_batches_give_what_single_images_give(learned_run, blocks, monkeypatch):
    detector, read = Detector.load(learned_run), []
    images = [load_image(path) for path in sorted((blocks / "test").glob("*.png"))[:5]]
    images[1:3] = images[1][:60], np.tile(images[2], (3, 3, 1))  # another shape, and a mosaic
    expected = detector(images)
    monkeypatch.setattr(Detector, "batch_size", 4)  # as on a GPU
    results = detector.stream(read.append(image) or image for image in images)
    first = next(results)
    assert len(read) == 4 and torch.is_grad_enabled()
    torch.testing.assert_close([first, *results], expected, atol=0.01, rtol=0)

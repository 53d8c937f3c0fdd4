import json
import shutil
import socket
import subprocess
import sys
from collections import Counter

import pytest
import torch
from helpers import RCNN, REPO, SMALL_BACKBONE, TINY, metrics, rcnn, write_crops
from safetensors.torch import load_file

from rcnn import Detector
from rcnn.tensors import content

SPY = [
    str(REPO / "tests/spy.py"),
    "train",
    *TINY,
    "finetune.steps=3",
    "finetune.optimizer=sgd",
    "finetune.lr=0.02",
    "run_dir=run",
]


def events(folder, kind):
    """By rank."""
    lines = [path.read_text().splitlines() for path in sorted(folder.glob("spy-*.jsonl"))]
    return [[line for line in own if json.loads(line)[0] == kind] for own in lines]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    subprocess.run([sys.executable, *SPY, "cache_dir=cache"], cwd=folder, check=True)
    return folder


def assert_same_work_and_weights(folder, alone):
    first, second = events(folder, "region")
    assert len(first) == len(second) == 3 * 64
    assert Counter(first + second) == Counter(events(alone, "region")[0])
    first, second = events(folder, "features")
    assert len({*first, *second}) == len(first + second) == 30 and abs(len(first) - len(second)) <= 3
    # After a few steps, before training has amplified the rounding.
    one, two = (Detector.load(place / "run").encoder.state_dict() for place in (alone, folder))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)


def test_from_the_same_weights_two_ranks_fit_the_detector_that_one_does(alone, tmp_path):
    for kind in ("weights", "features"):
        shutil.copytree(alone / "cache" / kind, tmp_path / "cache" / kind)
    subprocess.run([sys.executable, *SPY, "cache_dir=cache", "trainer=ddp"], check=True)
    assert events(tmp_path, "region") == [[], []] and len(events(tmp_path, "fits")[0]) >= 2
    one, two = (Detector.load(place / "run").stages[:3].state_dict() for place in (alone, tmp_path))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-3)
    assert metrics(tmp_path / "run")["ap"] == pytest.approx(metrics(alone / "run")["ap"], abs=0.005)


def test_two_ranks_do_the_work_of_one_process(alone, tmp_path):
    subprocess.run([sys.executable, *SPY, "cache_dir=cache", "trainer=ddp", "trainer.devices=2"], check=True)
    assert_same_work_and_weights(tmp_path, alone)
    first, second = events(tmp_path, "proposals")
    assert first and second and sorted(first + second) == sorted(events(alone, "proposals")[0])


def test_two_torchrun_nodes_each_with_its_own_cache(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={n}", *SPY, f"cache_dir=cache{n}", "trainer=ddp"]) for n in (0, 1)
    ]
    try:
        assert [node.wait(120) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_work_and_weights(tmp_path, alone)


def test_fewer_images_and_classes_than_ranks(tmp_path):
    settings = (
        "data.test_images=1",
        "data.train_images=4",
        "data.classes=[star]",
        "regions=shared",
        "image_size=128",
    )
    subprocess.run(
        [sys.executable, *SPY, "cache_dir=cache", "trainer=ddp", *settings, "bbox.shared_lambda=10"],
        check=True,
    )
    for kind, count in ("maps", 5), ("features", 3):
        first, second = events(tmp_path, kind)
        assert len({*first, *second}) == len(first + second) == count
    assert (tmp_path / "run/detector.safetensors").exists()


def test_two_ranks_pretrain_the_weights_that_one_does(shapes, tmp_path):
    write_crops(shapes, tmp_path / "crops")
    settings = ["root=crops", "pretrain.steps=5", "pretrain.freeze_batchnorm=true", "batch_size=9", "pretrain.warmup=0"]
    settings += [*SMALL_BACKBONE, "trainer.accelerator=cpu"]
    assert (
        rcnn("pretrain", *settings, "run_dir=one")
        == rcnn("pretrain", *settings, "run_dir=less", "pretrain.steps=1")
        == 0
    )
    subprocess.run([*RCNN, "pretrain", *settings, "run_dir=two", "trainer=ddp", "cache_dir=cache"], check=True)
    one, two, less = (content(load_file(f"{name}/backbone.safetensors")) for name in ("one", "two", "less"))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)
    assert (one["head.fc7.bias"] - less["head.fc7.bias"]).abs().max() > 1e-4

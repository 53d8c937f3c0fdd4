"""Real ranks on one machine: started by us, by torchrun, or with the variables that srun would give them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import spy
import torch
from helpers import SMALL_BACKBONE, SPY, TINY, metrics, rcnn, write_crops
from lightning_fabric.utilities import rank_zero_only
from safetensors.torch import load_file
from spy import free_port, tasks

from rcnn import Detector, ranks, train
from rcnn.cli.app import main
from rcnn.cli.launch import compose, prepare_process
from rcnn.tensors import content

TRAIN = ["train", *TINY, "finetune.steps=3", "finetune.optimizer=sgd", "finetune.lr=0.02", "run_dir=run"]
TOGETHER = [*TRAIN, "cache_dir=cache", "trainer=ddp"]


def succeed(arguments, environments=({},), *preparations, **options):
    codes, errors = spy.run(arguments, environments, [spy.watch, *preparations], **options)
    assert not any(codes), errors


def events(folder, kind):
    """By rank."""
    lines = [path.read_text().splitlines() for path in sorted(folder.glob("spy-*.jsonl"))]
    return [[line for line in own if json.loads(line)[0] == kind] for own in lines]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    with chdir(folder):
        succeed([*TRAIN, "cache_dir=cache"])
    return folder


def assert_same_weights(folder, other):
    """This holds after a few steps, before training has amplified the rounding."""
    one, two = (Detector.load(place / "run").encoder.state_dict() for place in (other, folder))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)


def assert_same_work_and_weights(folder, alone):
    first, second = events(folder, "region")
    assert len(first) == len(second) == 3 * 64
    assert Counter(first + second) == Counter(events(alone, "region")[0])
    first, second = events(folder, "features")
    assert len({*first, *second}) == len(first + second) == 30 and abs(len(first) - len(second)) <= 3
    assert_same_weights(folder, alone)


def train_from_python(arguments):
    run = train(*arguments[1:])
    spy.note("returned", len(run.outcomes["test"].results.scores), run.metrics)


def test_from_the_same_weights_two_ranks_fit_the_detector_that_one_does(alone, tmp_path):
    for kind in ("weights", "features"):
        shutil.copytree(alone / "cache" / kind, tmp_path / "cache" / kind)
    succeed(TOGETHER, tasks(2, SLURM_JOB_NAME="bash"), target=train_from_python)
    first, second = (json.loads(line)[1:] for (line,) in events(tmp_path, "returned"))
    assert first[0] > second[0] == 0 and first[1] == second[1] == metrics(tmp_path / "run")
    assert events(tmp_path, "region") == [[], []] and len(events(tmp_path, "fits")[0]) >= 2
    one, two = (Detector.load(place / "run").stages[:3].state_dict() for place in (alone, tmp_path))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-3)
    assert metrics(tmp_path / "run")["ap"] == pytest.approx(metrics(alone / "run")["ap"], abs=0.005)


def test_two_ranks_do_the_work_of_one_process(alone, tmp_path):
    subprocess.run([*SPY, *TOGETHER, "trainer.devices=2"], check=True)
    assert_same_work_and_weights(tmp_path, alone)
    first, second = events(tmp_path, "proposals")
    assert first and second and sorted(first + second) == sorted(events(alone, "proposals")[0])


def test_two_torchrun_nodes_each_with_its_own_cache(alone, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={n}", SPY[1], *TRAIN, f"cache_dir=cache{n}", "trainer=ddp"])
        for n in (0, 1)
    ]
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_work_and_weights(tmp_path, alone)


def test_uneven_nodes_with_more_ranks_than_images_classes_and_examples(tmp_path):
    few = ["data.test_images=1", "data.train_images=4", "data.classes=[star]", "finetune.positives=1"]
    few += ["finetune.negatives=1", "regions=shared", "image_size=128", "bbox.shared_lambda=10"]
    succeed([*TOGETHER, *few], tasks(2, 1))
    for kind, count in ("maps", 5), ("features", 3):
        written = [line for own in events(tmp_path, kind) for line in own]
        assert len(set(written)) == len(written) == count
    (tmp_path / "one").mkdir()
    with chdir("one"):
        assert rcnn(*TRAIN, *few, "cache_dir=cache") == 0
    assert_same_weights(tmp_path, tmp_path / "one")


def exchange(overrides):
    prepare_process(compose(overrides))
    items = list(range(7))
    spy.note("node", ranks.share_of_node(items))
    spy.note("first", ranks.reunite_on_first(ranks.share(items)))
    spy.note("computed", ranks.on_first(ranks.index))


def test_each_uneven_node_covers_every_item_and_only_the_first_rank_gets_all_results(tmp_path):
    succeed(["trainer=ddp", "trainer.accelerator=cpu"], tasks(2, 1), target=exchange)
    node, first, computed = (
        [json.loads(line)[1] for (line,) in events(tmp_path, kind)] for kind in ("node", "first", "computed")
    )
    assert sorted(node[0] + node[1]) == node[2] == first[0] == list(range(7))
    assert first[1:] == [[], []] and computed == [0, 0, 0]


def bind_to_three_cores():
    first = 3 * int(os.environ["SLURM_LOCALID"])
    os.sched_getaffinity = lambda pid: set(range(first, first + 3))
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.pop(name, None)


def test_a_bound_task_trains_with_all_its_cores_and_all_stop_when_one_is_terminated(alone, tmp_path):
    shutil.copytree(alone / "cache/proposals", tmp_path / "cache/proposals")
    first, second = tasks(2)
    terminate = partial(spy.die_in, "rcnn.finetune.module.RegionClassifier.measure", 2, signal.SIGTERM)
    with (
        spy.started(TOGETHER, [first], [spy.watch, bind_to_three_cores, terminate]) as terminated,
        spy.started(TOGETHER, [second], [spy.watch, bind_to_three_cores]) as other,
    ):
        assert spy.finish(terminated + other)[0] == [-signal.SIGTERM, 1]
    assert [set(own) for own in events(tmp_path, "threads")] == [{'["threads", 3]'}] * 2


def test_the_others_stop_at_once_if_the_first_rank_fails_before_any_work():
    first, second = tasks(2)
    fail = partial(spy.die_in, "rcnn.cli.train.load_splits", 1)
    with spy.started(TOGETHER, [first], [fail]) as failed, spy.started(TOGETHER, [second]) as other:
        codes, errors = spy.finish(failed + other)
    assert codes == [-signal.SIGKILL, 1] and errors[1].startswith("error: rank 1 has lost another rank")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_gives_up_on_one_that_never_comes(rank):
    (code,), (error,) = spy.run([*TOGETHER, "trainer.timeout=1"], [tasks(2)[rank]])
    assert code == 1 and f"error: rank {rank} of 2 did not meet the others" in error and not Path("run").exists()


def test_a_fault_of_gloos_network_is_named():
    codes, errors = spy.run(TOGETHER, tasks(2, GLOO_SOCKET_IFNAME="absent0"))
    assert codes == [1, 1] and any("GLOO_SOCKET_IFNAME" in error for error in errors)
    assert not any("Traceback" in error for error in errors)


def with_own_seed(arguments):
    main([*arguments, f"seed={os.environ['SLURM_PROCID']}"])


def test_ranks_that_were_given_different_points_of_a_sweep_are_refused():
    codes, errors = spy.run(TOGETHER, tasks(2, WANDB_SWEEP_ID="sweep"), target=with_own_seed)
    assert codes == [1, 1] and all("leave out trainer=ddp" in error for error in errors)


def test_a_sweep_agent_in_any_task_writes_its_own_results_and_logs(alone, tmp_path):
    shutil.copytree(alone / "cache", tmp_path / "cache")
    succeed([*TRAIN, "cache_dir=cache"], [tasks(4, WANDB_SWEEP_ID="sweep")[2]], import_lightning_in_this_task)
    assert metrics(tmp_path / "run") == metrics(alone / "run")
    assert "val/map" in next(tmp_path.glob("run/logs/*/metrics.csv")).read_text()


def import_lightning_in_this_task():
    """Lightning reads the rank when it is imported, which was before this process had the task's variables."""
    rank_zero_only.rank = int(os.environ["SLURM_PROCID"])


def test_two_ranks_pretrain_the_weights_that_one_does(shapes, tmp_path):
    write_crops(shapes, tmp_path / "crops")
    settings = ["root=crops", "pretrain.steps=5", "pretrain.freeze_batchnorm=true", "batch_size=9", "pretrain.warmup=0"]
    settings += [*SMALL_BACKBONE, "trainer.accelerator=cpu"]
    assert (
        rcnn("pretrain", *settings, "run_dir=one")
        == rcnn("pretrain", *settings, "run_dir=less", "pretrain.steps=1")
        == 0
    )
    succeed(["pretrain", *settings, "run_dir=two", "trainer=ddp", "cache_dir=cache"], tasks(2))
    one, two, less = (content(load_file(f"{name}/backbone.safetensors")) for name in ("one", "two", "less"))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)
    assert (one["head.fc7.bias"] - less["head.fc7.bias"]).abs().max() > 1e-4

"""What a process decides from its launcher's variables. test_ranks.py runs real ranks."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch
from helpers import REPO, write
from hypothesis import given
from hypothesis import strategies as st
from spy import srun

from rcnn import RcnnError, ranks
from rcnn.finetune import hardware
from rcnn.finetune.hardware import Hardware
from rcnn.finetune.launchers import Place, has_chosen_threads, launched_place, meeting_point, share_of_cores
from rcnn.finetune.trainer import _placement


def torchrun(local_rank, processes):
    values = {"TORCHELASTIC_RUN_ID": "none", "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
    values |= {"RANK": local_rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    return {name: str(value) for name, value in values.items()}


def place_of(environment):
    return launched_place(environment, is_typed_in_shell=False)


@pytest.fixture
def process(monkeypatch):
    """Give this process a launcher's variables and some GPUs to see, and return its hardware settings."""

    def pretend(environment, gpus=0, **settings):
        monkeypatch.setattr(os, "environ", dict(environment))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        return Hardware(**{"accelerator": "auto", "distributed": True, "devices": None, "num_nodes": None} | settings)

    return pretend


@pytest.mark.parametrize("name", ["rcnn", "bash", "interactive"])
@pytest.mark.parametrize("tasks_per_node", [(4,), (4, 3), (6, 1)])
def test_sruns_tasks_are_the_ranks_of_one_job_whatever_its_name_and_shape(process, name, tasks_per_node):
    tasks = srun(*tasks_per_node, SLURM_JOB_NAME=name, SLURM_NTASKS_PER_NODE=8)  # the job's, and not the step's
    places = [process(task).place() for task in tasks]
    assert [(place.rank, place.count) for place in places] == [(rank, len(tasks)) for rank in range(len(tasks))]
    assert [(place.local_rank, place.local_count) for place in places] == [
        (local_rank, count) for count in tasks_per_node for local_rank in range(count)
    ]
    with pytest.raises(RcnnError, match=rf"srun started {len(tasks)} processes.*trainer=ddp"):
        process(tasks[1], distributed=False).place()


def test_repeated_counts_of_tasks_are_read():
    task = srun(12, 12, 3, 5, 5, SLURM_STEP_TASKS_PER_NODE="12(x2),3,5(x2)")[25]
    assert place_of(task) == Place("srun", rank=25, count=37, node=2, nodes=5, local_rank=1, local_count=3)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[07-09,12],big3", "gpu07"), ("big-3,gpu[1,4]", "big-3"), ("r[1-2]n[03-04]", "r1n03")],
)
def test_ranks_meet_on_the_steps_first_node(nodes, first):
    task = srun(1, 1, SLURM_STEP_NODELIST=nodes, SLURM_NODELIST=f"unused,{nodes}")[1]
    assert meeting_point(task, place_of(task))["MASTER_ADDR"] == first
    chosen = {"MASTER_ADDR": "mine", "MASTER_PORT": "1234"}
    assert meeting_point(task | chosen, place_of(task)) == chosen


@given(st.integers(1, 10**8))
def test_neighbouring_jobs_and_steps_have_ports_of_their_own(job):
    tasks = [srun(2, SLURM_JOB_ID=job + later, SLURM_STEP_ID=step)[0] for later in range(10) for step in range(10)]
    ports = {int(meeting_point(task, place_of(task))["MASTER_PORT"]) for task in tasks}
    assert len(ports) == 100 and min(ports) > 1024 and max(ports) < 32768


@pytest.mark.parametrize(("visible", "numbers"), [(4, [0, 1, 2, 3, 0, 1, 2]), (1, [0] * 7)], ids=["all", "per-task"])
def test_each_task_and_its_trainer_take_a_gpu_that_it_sees(process, visible, numbers):
    for rank, (task, number) in enumerate(zip(srun(4, 3), numbers, strict=True)):
        settings = process(task, visible)
        arguments = _placement(settings)
        environment = arguments["plugins"][-1]
        assert settings.device() == torch.device("cuda", number)
        assert environment.local_rank() == number < arguments["devices"] <= visible
        assert (environment.global_rank(), environment.world_size()) == (rank, 7)


def test_ranks_that_share_a_gpu_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="the only one"))
    monkeypatch.setattr(ranks, "gather", lambda value: [value] * 4)
    with pytest.raises(RcnnError, match=r"4 ranks share 1 GPU.*--gpus-per-task=1"):
        hardware._check_gpus(torch.device("cuda", 0))


def test_one_task_with_four_gpus_starts_four_ranks_or_says_that_it_uses_one(process, monkeypatch):
    (task,) = srun(1)
    for devices in (None, 4):
        assert process(task, 4, devices=devices).place() == Place(count=4, local_count=4)
    started_by_it = task | {"LOCAL_RANK": "2", "WORLD_SIZE": "4"}
    assert process(started_by_it, 4).device() == torch.device("cuda", 2)
    lines = []
    monkeypatch.setattr(hardware.log, "info", lambda text, *values: lines.append(text % values))
    process(task | {"OMP_NUM_THREADS": "1"}, 4, distributed=False).launch("settings")
    assert lines == ["This run uses 1 of the 4 GPUs here. Add trainer=ddp to use them all."]


@pytest.mark.parametrize(
    ("environment", "settings", "advice"),
    [
        (srun(1, 1)[0], {}, "srun --ntasks-per-node=4"),
        (srun(1, 1)[1], {"devices": 4}, "srun --ntasks-per-node=4"),
        (torchrun(0, 1), {}, "torchrun --nproc-per-node=4"),
        (srun(1)[0], {"distributed": False, "devices": 4}, "trainer=ddp"),
        (srun(2, 2)[0], {"num_nodes": 3}, "leave trainer.num_nodes unset"),
        ({}, {"devices": 8}, "there are 4"),
    ],
)
def test_a_launch_that_does_not_fit_the_gpus_is_refused_with_the_one_that_does(process, environment, settings, advice):
    with pytest.raises(RcnnError, match=advice):
        process(environment, 4, **settings).place()


def test_one_gpu_of_each_node_can_be_asked_for(process):
    assert process(srun(1, 1)[1], 4, devices=1).place().count == 2


def test_each_sweep_agent_under_srun_runs_alone_on_its_own_gpu(process):
    for number, task in enumerate(srun(4, WANDB_SWEEP_ID="sweep")):
        settings = process(task, 4, distributed=False)
        assert (settings.place().rank, settings.place().count) == (0, 1)
        assert _placement(settings)["devices"] == [number] and settings.device().index == number


def test_a_command_that_is_not_one_of_sruns_tasks_runs_alone():
    batch_script = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
    assert place_of(batch_script) == launched_place(srun(4)[0], is_typed_in_shell=True) == Place()
    assert place_of(srun(1, 1)[0] | torchrun(3, 4)).launcher == "torchrun"


@pytest.mark.parametrize(
    ("environment", "cores", "expected"),
    [
        (srun(4, SLURM_CPUS_PER_TASK=8)[0], [range(n, n + 8) for n in range(0, 32, 8)], 8),
        (srun(4, SLURM_CPUS_PER_TASK=8)[0], [range(128)] * 4, 8),
        (srun(4, SLURM_CPUS_ON_NODE=32)[0], [range(128)] * 4, 8),
        (srun(4, SLURM_CPUS_ON_NODE=32, WANDB_SWEEP_ID="sweep")[0], [range(32)], 8),
        (srun(1, SLURM_CPUS_ON_NODE=32, SLURM_CPUS_PER_TASK=32)[0] | torchrun(0, 4), [range(128)] * 4, 8),
        (torchrun(0, 3), [range(24)] * 3, 8),
        (torchrun(0, 4), [range(16), range(16), range(16, 32), range(16, 32)], 8),
        (torchrun(0, 4), [range(2)] * 4, 1),
        ({}, [range(8)], 8),
    ],
)
def test_a_rank_counts_the_cores_that_it_has(environment, cores, expected):
    assert share_of_cores(environment, place_of(environment), cores[0], cores) == expected


@pytest.mark.parametrize(
    ("environment", "is_chosen"),
    [
        (torchrun(0, 4) | {"OMP_NUM_THREADS": "1"}, False),
        (torchrun(0, 4) | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}, True),
        (torchrun(0, 4) | {"OMP_NUM_THREADS": "3"}, True),
        (srun(4, OMP_NUM_THREADS=1)[0], True),
        (srun(4)[0], False),
    ],
)
def test_threads_that_the_user_has_set_are_told_from_torchruns(environment, is_chosen):
    assert has_chosen_threads(environment, place_of(environment)) == is_chosen


@pytest.mark.parametrize(
    ("array", "job"), [({}, "10"), ({"SLURM_ARRAY_JOB_ID": "10", "SLURM_ARRAY_TASK_ID": "4"}, "10_4")]
)
def test_the_shipped_script_requeues_only_its_own_task_of_an_array(tmp_path, array, job):
    write(tmp_path / "srun", "#!/bin/bash\nkill -USR1 $PPID\n").chmod(0o755)
    write(tmp_path / "scontrol", '#!/bin/bash\necho "$@" >asked\n').chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "10", "SLURM_CPUS_PER_TASK": "1"}
    subprocess.run(["bash", REPO / "conf/cluster/train.sbatch"], env=variables | array, timeout=60)
    assert (tmp_path / "asked").read_text() == f"requeue {job}\n"

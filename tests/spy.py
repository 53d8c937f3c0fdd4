"""Running `rcnn` in another process, watched or disturbed.

As a script, this is `rcnn` that notes each rank's batches and cache entries in spy-RANK.jsonl.
"""

import json
import multiprocessing
import os
import signal
import socket
from contextlib import contextmanager
from functools import wraps
from itertools import count
from pathlib import Path
from pkgutil import resolve_name

import torch

from rcnn import ranks
from rcnn.cache.entries import Cache
from rcnn.cli.app import main
from rcnn.finetune.module import RegionClassifier

# Importing takes longer than a small run, so processes are forked from one that has done nothing else.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["rcnn.cli.train", "rcnn.cli.pretrain", "timm", "torch._dynamo"])


def note(*event):
    with Path(f"spy-{ranks.index()}.jsonl").open("a") as stream:
        print(json.dumps(event), file=stream)


def before(owner, name, action):
    """Call `action` with the arguments of each call of a function or method, and then the original."""
    original = getattr(owner, name)

    @wraps(original)
    def both(*arguments, **options):
        action(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, both)


def watch():
    def note_regions(module, batch):
        note("threads", torch.get_num_threads())
        for label, sample in zip(batch["labels"].tolist(), batch["samples"], strict=True):
            note("region", module.global_step, label, sample[:, ::7, ::7].flatten()[::5].tolist())

    before(Cache, "write", lambda cache, key, tensors: note(key.kind, key.digest))
    before(RegionClassifier, "training_step", note_regions)


def die_in(function, call, number=signal.SIGKILL):
    """Make this process kill itself at the start of a function's nth call. `function` is its dotted name."""
    (owner, _, name), calls = function.rpartition("."), count(1)

    def perhaps_die(*_, **__):
        if next(calls) == call:
            os.kill(os.getpid(), number)

    before(resolve_name(owner), name, perhaps_die)


def _run(target, arguments, environment, preparations, threads):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(threads)
    with Path(f"errors-{os.getpid()}.txt").open("w") as errors:
        os.dup2(errors.fileno(), 2)
    for prepare in preparations:
        prepare()
    target(arguments)


@contextmanager
def started(arguments, environments=({},), preparations=(), target=main):
    """Start the command once for each set of added variables, as a launcher would. Each first calls `preparations`."""
    processes = [
        _PROCESSES.Process(
            target=_run, args=(target, arguments, dict(os.environ) | own, preparations, torch.get_num_threads())
        )
        for own in environments
    ]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def finish(processes):
    """Wait for the processes, and return their exit codes and what each wrote to stderr."""
    for process in processes:
        process.join(600)
    return [p.exitcode for p in processes], [Path(f"errors-{p.pid}.txt").read_text() for p in processes]


def run(*arguments, **options):
    with started(*arguments, **options) as processes:
        return finish(processes)


def srun(*tasks_per_node, **variables):
    """Return the variables that SLURM 22.05 gives each task of a step."""
    places = [(node, local) for node, tasks in enumerate(tasks_per_node) for local in range(tasks)]
    step = {
        "SLURM_JOB_ID": 7,
        "SLURM_JOB_NAME": "rcnn",
        "SLURM_NTASKS": len(places),
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NODELIST": ",".join(["localhost"] * len(tasks_per_node)),
        "SLURM_STEP_NUM_NODES": len(tasks_per_node),
        "SLURM_STEP_NUM_TASKS": len(places),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, tasks_per_node)),
    }
    tasks = (
        step | {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": local} | variables
        for rank, (node, local) in enumerate(places)
    )
    return [{name: str(value) for name, value in task.items()} for task in tasks]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def tasks(*per_node, **variables):
    """Return the variables of tasks that can meet on this machine."""
    return srun(*per_node, MASTER_PORT=free_port(), **variables)


if __name__ == "__main__":
    watch()
    main()

"""Which devices and cores a job uses, and starting its ranks."""

import logging
import os
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.strategies import DDPStrategy
from lightning_fabric.utilities import rank_zero_only
from pydantic import BaseModel, PositiveInt
from threadpoolctl import threadpool_limits

from rcnn import ranks
from rcnn.errors import RcnnError
from rcnn.finetune.launchers import (
    Environment,
    Place,
    has_chosen_threads,
    launched_place,
    meeting_point,
    share_of_cores,
)

log = logging.getLogger(__name__)

_CPU_RANKS = 2
_ONE_FOR_EACH_GPU = {
    "srun": "srun --ntasks-per-node={0} --gpus-per-node={0}",
    "torchrun": "torchrun --nproc-per-node={0}",
}


class Resources(NamedTuple):
    """These are what one rank computes with."""

    device: torch.device
    cores: int


class Hardware(BaseModel, extra="allow"):
    """Any other key is an argument of Lightning's Trainer."""

    accelerator: Literal["auto", "cpu", "gpu"]
    """With `auto`, a GPU is used if there is one."""
    distributed: bool
    """If true, the work is divided between several processes, which are called ranks."""
    devices: PositiveInt | None
    """Each node has this many ranks. Null takes them from the launcher, or else uses every GPU or two CPU ranks."""
    num_nodes: PositiveInt | None
    """The job has this many nodes. Null takes them from the launcher."""
    timeout: PositiveInt = 600
    """A rank gives up after waiting this many seconds for the others to start, or to finish a training step."""

    @property
    def device_type(self) -> str:
        if self.accelerator == "gpu" and not torch.cuda.is_available():
            raise RcnnError("PyTorch sees no GPU here; use trainer=cpu, or install a CUDA build of torch")
        return "cuda" if self.accelerator != "cpu" and torch.cuda.is_available() else "cpu"

    @property
    def gpus(self) -> int:
        """This process sees this many GPUs that it may use."""
        return torch.cuda.device_count() if self.device_type == "cuda" else 0

    def place(self) -> Place:
        """Return this process's place in its job, or refuse a launch that does not fit the settings."""
        launched = launched_place(os.environ, is_typed_in_shell=_is_typed_in_srun_shell())
        if not self.distributed:
            return self._alone(launched)
        return self._first_of_own_ranks() if launched.launcher == "nobody" else self._checked(launched)

    def _alone(self, launched: Place) -> Place:
        if (self.devices or 1) * (self.num_nodes or 1) > 1:
            raise RcnnError("several devices or processes need trainer=ddp")
        # Under `srun wandb agent`, each task makes runs of its own, and shares only its node's GPUs and cores.
        is_agent = launched.launcher == "srun" and "WANDB_SWEEP_ID" in os.environ
        if launched.count > 1 and not is_agent:
            raise RcnnError(
                f"{launched.launcher} started {launched.count} processes, and several processes need trainer=ddp. "
                "Add that to divide one run between them, or start one process for each run."
            )
        return replace(launched, rank=0, count=1, node=0, nodes=1)

    def _first_of_own_ranks(self) -> Place:
        if (self.num_nodes or 1) > 1:
            raise RcnnError("several nodes need a launcher: start the job with torchrun or srun")
        count = self.devices or self.gpus or _CPU_RANKS
        if 0 < self.gpus < count:
            raise RcnnError(f"trainer.devices={count} needs as many GPUs, but there are {self.gpus}; leave it unset")
        return Place(count=count, local_count=count)

    def _checked(self, launched: Place) -> Place:
        command = _ONE_FOR_EACH_GPU.get(launched.launcher, "trainer.devices={0}")
        if self.num_nodes not in (None, launched.nodes):
            raise RcnnError(
                f"{launched.launcher} started ranks on {launched.nodes} nodes; leave trainer.num_nodes unset"
            )
        if self.devices not in (None, launched.local_count):
            raise RcnnError(
                f"trainer.devices={self.devices}, but {launched.launcher} started {launched.local_count} on this node. "
                f"Leave trainer.devices unset, or use `{command.format(self.devices)}`."
            )
        if launched.count == launched.nodes and self.gpus > 1 and self.devices is None:
            raise RcnnError(
                f"{launched.launcher} started one process on each node, which would use one of its {self.gpus} GPUs. "
                f"Use `{command.format(self.gpus)}`, or set trainer.devices=1 to leave the others idle."
            )
        return launched

    def device(self) -> torch.device:
        """Return this process's device. A task that is shown only its own GPU knows it as number 0."""
        return torch.device("cuda", self.place().local_rank % self.gpus) if self.gpus else torch.device("cpu")

    def join(self, settings: str) -> None:
        """Meet the other ranks, if they have been started. `settings` is a digest of those that all must agree on.

        From then on a rank that fails is noticed, so this comes before any work.
        """
        place = self.place()
        rank_zero_only.rank = place.rank  # type: ignore[attr-defined]  # Lightning takes any SLURM task for a rank
        if self.gpus:
            torch.cuda.set_device(self.device())
        if place.count == 1 or place.launcher == "nobody" or ranks.count() > 1:
            return
        os.environ.update(meeting_point(os.environ, place))
        if place.nodes == 1 and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # Gloo would take the host name's address
        backend = "nccl" if self.gpus and dist.is_nccl_available() else "gloo"
        timeout = timedelta(seconds=self.timeout)
        ranks.meet(backend, place.rank, place.count, place.local_rank, place.local_count, timeout)
        if len(set(ranks.gather(settings))) > 1:
            raise RcnnError(
                f"the {place.count} ranks were given different settings, but trainer=ddp divides one run between them. "
                "For a sweep with one agent in each task, leave out trainer=ddp."
            )
        if self.gpus:
            _check_gpus(self.device())

    def launch(self, settings: str) -> Resources:
        """Start the other ranks, if no launcher has, and give this rank its device and its share of the cores."""
        place, environment = self.place(), dict(os.environ)
        if place.launcher == "nobody" and place.count > 1:
            _start_other_ranks(place.count)
        self.join(settings)
        cores = _take_cores(environment, place)
        if place.count > 1:
            log.info("Ranks: %d, on %d node(s). The first has %d core(s).", place.count, place.nodes, cores)
        if place.local_count < self.gpus:
            advice = "Start one rank for each" if self.distributed else "Add trainer=ddp"
            log.info("This run uses %d of the %d GPUs here. %s to use them all.", place.local_count, self.gpus, advice)
        return Resources(self.device(), cores)


def _is_typed_in_srun_shell() -> bool:
    """The tasks of an srun that is typed in such a shell inherit its variables, but not its terminal."""
    if "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        with suppress(OSError), Path("/dev/tty").open("rb"):
            return True
    return False


def _start_other_ranks(count: int) -> None:
    """Lightning runs this command again for each rank, and ends them all if one fails."""
    os.environ.pop("LOCAL_RANK", None)  # containers may set it, and Lightning would then start nothing
    strategy = DDPStrategy(cluster_environment=LightningEnvironment())
    launcher = Fabric(accelerator="cpu", devices=count, strategy=strategy).strategy.launcher
    assert launcher is not None
    launcher.launch(lambda: None)


def _check_gpus(device: torch.device) -> None:
    """Find out now, and not after the first long stage, whether the ranks' GPUs can train together."""
    own = ranks.gather((socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)))
    if len(set(own)) < len(own):
        raise RcnnError(
            f"{len(own)} ranks share {len(set(own))} GPU(s), and each needs its own. Use `srun --gpus-per-task=1`, "
            "`torchrun --nproc-per-node=gpu`, or trainer.accelerator=cpu."
        )
    try:
        dist.all_reduce(torch.zeros(1, device=device))
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise RcnnError(
            f"the ranks' GPUs cannot reach each other: {error}\nIf each task sees only its own GPU, add "
            "`--gpu-bind=none` to srun or sbatch. Otherwise set NCCL_DEBUG=INFO to see the cause."
        ) from error


def _take_cores(environment: Environment, place: Place) -> int:
    """Return this rank's number of cores, and give it as many threads unless the user has chosen those."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    everyones = [cores for host, cores in ranks.gather((socket.gethostname(), own)) if host == socket.gethostname()]
    cores = share_of_cores(environment, place, own, everyones)
    # A process that has the machine to itself keeps torch's choice, which leaves out hyper-threads.
    if not has_chosen_threads(environment, place) and (place.count > 1 or cores < torch.get_num_threads()):
        os.environ["OMP_NUM_THREADS"] = str(cores)  # or Lightning would divide the cores between the ranks again
        threadpool_limits(cores)  # numpy's
        torch.set_num_threads(cores)
    return cores

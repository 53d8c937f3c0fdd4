"""Which devices a job uses, and starting its ranks."""

import os
from typing import Literal

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning_fabric.strategies import DDPStrategy
from pydantic import BaseModel, PositiveInt

from rcnn import ranks
from rcnn.errors import RcnnError


def cluster_environment() -> ClusterEnvironment:
    """Return the launcher that has started several ranks, or else Lightning's own."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    # In a SLURM job with no srun, Lightning would wait for ranks that nobody has started.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and SLURMEnvironment.detect():
        return SLURMEnvironment()
    return LightningEnvironment()


def _launched_layout() -> tuple[int, int] | None:
    environment = cluster_environment()
    if isinstance(environment, LightningEnvironment):
        return None
    total = environment.world_size()
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or total // int(os.environ["SLURM_STEP_NUM_NODES"]))
    return per_node, total // per_node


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

    @property
    def device_type(self) -> str:
        if self.accelerator == "gpu" and not torch.cuda.is_available():
            raise RcnnError("PyTorch sees no GPU here; use trainer=cpu, or install a CUDA build of torch")
        return "cuda" if self.accelerator != "cpu" and torch.cuda.is_available() else "cpu"

    def layout(self) -> tuple[int, int]:
        """Return the ranks per node and the nodes, as torchrun or srun started them or else as they are asked for."""
        launched = _launched_layout()
        if not self.distributed:
            if launched not in (None, (1, 1)) or (self.devices or 1) * (self.num_nodes or 1) > 1:
                raise RcnnError("several devices or processes need trainer=ddp")
            return 1, 1
        per_node, nodes = launched or (torch.cuda.device_count() if self.device_type == "cuda" else 2, 1)
        asked = self.devices or per_node, self.num_nodes or nodes
        if launched and asked != launched:
            raise RcnnError(
                f"the launcher started {per_node} ranks on each of {nodes} nodes, which is not what trainer.devices "
                "and trainer.num_nodes say; leave those unset"
            )
        if not launched and asked[1] > 1:
            raise RcnnError("several nodes need a launcher: start the job with torchrun or srun")
        return asked

    def launch(self) -> torch.device:
        """Start or join the other ranks, so that every step can be divided between them. Return this rank's device."""
        devices, nodes = self.layout()
        if devices * nodes == 1:
            return torch.device(self.device_type)
        strategy = DDPStrategy(timeout=ranks.PATIENCE, cluster_environment=cluster_environment())
        fabric = Fabric(accelerator=self.device_type, devices=devices, num_nodes=nodes, strategy=strategy)
        fabric.launch()
        return fabric.device

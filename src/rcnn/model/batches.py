"""How many crops go through a network at once."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A CPU is quickest when a batch's activations fit its cache. A GPU wants them large, but gains nothing beyond this.
_CPU_PIXELS, _GPU_PIXELS = 800_000, 50_000_000
_MEMORY_SHARE = 0.4
"""The activations may take this share of the free memory. The rest is for convolutions' workspaces and results."""

Network = Callable[[Tensor], Tensor]


def feeding_threads(device: torch.device) -> int:
    """A GPU needs several threads to keep it fed. On a CPU, the network takes every core."""
    return 1 if device.type == "cpu" else min(torch.get_num_threads(), 4)


def crops_per_batch(network: Network, crop_size: int, device: torch.device) -> int:
    """Return the size of the batches of `[3, crop_size, crop_size]` crops that each thread may give to `network`."""
    if device.type == "cpu":
        return max(_CPU_PIXELS // crop_size**2, 1)
    crop_bytes = activation_bytes(network, torch.zeros(1, 3, crop_size, crop_size, device=device))
    fitting = crops_that_fit(crop_bytes, free_bytes(device), feeding_threads(device))
    return min(fitting, max(_GPU_PIXELS // crop_size**2, 1))


def crops_that_fit(crop_bytes: int, free: int, threads: int) -> int:
    """The answer is a power of two, so that a small change in free memory seldom changes how results are rounded."""
    most = max(int(_MEMORY_SHARE * free / (threads * crop_bytes)), 1)
    return 2 ** (most.bit_length() - 1)


def free_bytes(device: torch.device) -> int:
    """Return the memory that new tensors can have, which includes what torch holds for reuse."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    unclaimed, _ = torch.cuda.mem_get_info(device)
    return unclaimed + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@torch.no_grad()
def activation_bytes(network: Network, crops: Tensor) -> int:
    """Run the network, and return the most memory that the crops and the activations take at one time."""
    with _Meter(crops) as meter:
        network(crops)
    return meter.peak


class _Meter(TorchFunctionMode):
    """This watches the tensors that torch's functions return. Unlike CUDA's counters, it sees only its own thread."""

    def __init__(self, crops: Tensor) -> None:
        super().__init__()
        self.alive, self.peak = WeakSet([crops.untyped_storage()]), 0

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result

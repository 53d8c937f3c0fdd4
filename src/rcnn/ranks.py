"""Sharing work between the ranks of a job. With one process, each function is the identity."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from rcnn.errors import RcnnError

T = TypeVar("T")

PATIENCE = timedelta(days=7)
"""Ranks wait for each other at the end of stages that can take hours. A rank that has died is noticed at once."""


@dataclass(frozen=True)
class _Team:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1
    patient_group: Any = None


_team = _Team()


def meet(backend: str, rank: int, rank_count: int, local_rank: int, local_count: int, timeout: timedelta) -> None:
    """Connect to the other ranks. `timeout` limits this wait and those within training, but no others."""
    global _team
    try:
        if not dist.is_initialized():
            dist.init_process_group(backend, rank=rank, world_size=rank_count, timeout=timeout)
            atexit.register(dist.destroy_process_group)
        # Gloo keeps pickled objects off the GPUs. A group is as patient in connecting as later, so a trial comes first.
        trial: Any = dist.new_group(backend="gloo", timeout=timeout)
        dist.barrier(trial)
        group = dist.new_group(backend="gloo", timeout=PATIENCE)
    except RuntimeError as error:
        raise RcnnError(_why_not_met(error, rank, rank_count, timeout)) from error
    _team = _Team(rank, rank_count, local_rank, local_count, group)


def _why_not_met(error: RuntimeError, rank: int, rank_count: int, timeout: timedelta) -> str:
    cause = str(error).splitlines()[0]
    if isinstance(error, dist.DistStoreError | dist.DistNetworkError):
        return (
            f"rank {rank} of {rank_count} did not meet the others at {os.environ['MASTER_ADDR']}, "
            f"port {os.environ['MASTER_PORT']} ({cause}). Look for another rank's error. Otherwise set MASTER_ADDR and "
            f"MASTER_PORT to a free port of the first node, or raise trainer.timeout={timeout.total_seconds():.0f}."
        )
    return (
        f"the ranks cannot connect through Gloo ({cause}). It uses the address of each node's host name, unless "
        "GLOO_SOCKET_IFNAME names a network interface that joins the nodes, as in GLOO_SOCKET_IFNAME=eth0."
    )


@contextmanager
def _exchange() -> Iterator[Any]:
    try:
        yield _team.patient_group
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise RcnnError(f"rank {index()} has lost another rank; look for that one's error ({cause})") from error


def index() -> int:
    return _team.rank


def count() -> int:
    return _team.count


def is_first() -> bool:
    return index() == 0


def share(items: Sequence[T]) -> Sequence[T]:
    """Return this rank's items. Every item is in exactly one share."""
    return items[index() :: count()]


def share_of_node(items: Sequence[T]) -> Sequence[T]:
    """Return this rank's items, where the ranks of each node divide all the items between them."""
    return items[_team.local_rank :: _team.local_count]


def gather(value: T) -> list[T]:
    """Return every rank's value, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    with _exchange() as group:
        dist.all_gather_object(values, value, group)
    return values


def wait() -> None:
    """Wait until every rank has come this far, which may take hours."""
    gather(None)


def _gather_on(owner: int, value: T) -> list[T]:
    """Return every rank's value on the rank `owner`, and no values on the others."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count() if owner == index() else []
    with _exchange() as group:
        dist.gather_object(value, values or None, owner, group)
    return values


def _interleave(shares: Sequence[Sequence[T]]) -> list[T]:
    return [shares[i % count()][i // count()] for i in range(sum(map(len, shares)))]


def reunite(results: Sequence[T]) -> list[T]:
    """Undo `share`: return every rank's results, in the order of the items."""
    return _interleave(gather(results))


def reunite_on_first(results: Sequence[T]) -> list[T]:
    """Undo `share` on the first rank alone. The others get an empty list, and so need no room for the results."""
    return _interleave(_gather_on(0, results))


def send_to_owners(values: Sequence[T]) -> list[list[T]]:
    """Give one value per item. For each item of this rank's share, get the values of all ranks."""
    received = [_gather_on(owner, values[owner :: count()]) for owner in range(count())]
    return [list(parts) for parts in zip(*received[index()], strict=True)]


def from_first(value: T) -> T:
    """Return the first rank's value, on every rank."""
    values = [value]
    if count() > 1:
        with _exchange() as group:
            dist.broadcast_object_list(values, 0, group)
    return values[0]


def on_first(compute: Callable[[], T]) -> T:
    """Call `compute` on the first rank alone, and return its result on every rank."""
    result: Any = compute() if is_first() else None
    return from_first(result)

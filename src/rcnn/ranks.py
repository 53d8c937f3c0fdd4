"""Sharing work between the ranks of a job. With one process, each function is the identity."""

import os
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

PATIENCE = timedelta(days=7)
"""Ranks wait for each other at the end of stages that can take hours. A dead peer is noticed at once."""


@cache
def _group() -> Any:
    return dist.new_group(backend="gloo", timeout=PATIENCE)  # keeps pickled objects off the GPUs


def index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first() -> bool:
    return index() == 0


def share(items: Sequence[T]) -> Sequence[T]:
    """Return this rank's items. Every item is in exactly one share."""
    return items[index() :: count()]


def share_of_node(items: Sequence[T]) -> Sequence[T]:
    """Return this rank's items, where the ranks of each node divide all the items between them."""
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0) if count() > 1 else 0
    return items[local_rank :: max(gather(local_rank)) + 1]


def gather(value: T) -> list[T]:
    """Return every rank's value, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_group())
    return values


def reunite(results: Sequence[T]) -> list[T]:
    """Undo `share`: return every rank's results, in the order of the items."""
    shares = gather(results)
    return [shares[i % count()][i // count()] for i in range(sum(map(len, shares)))]


def send_to_owners(values: Sequence[T]) -> list[list[T]]:
    """Give one value per item. For each item of this rank's share, get the values of all ranks."""
    if count() == 1:
        return [[value] for value in values]
    received: list[Any] = [None] * count()
    for owner in range(count()):
        dist.gather_object(values[owner :: count()], received if owner == index() else None, owner, _group())
    return [list(parts) for parts in zip(*received, strict=True)]


def from_first(value: T) -> T:
    values = [value]
    if count() > 1:
        dist.broadcast_object_list(values, 0, _group())
    return values[0]

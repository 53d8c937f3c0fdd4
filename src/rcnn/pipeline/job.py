"""Where a run happens, and the parts of it that are built from the user's config."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger

from rcnn.cache.entries import Cache
from rcnn.finetune.hardware import Hardware
from rcnn.finetune.module import Loss
from rcnn.proposals.base import Proposer
from rcnn.proposals.learned import LearnedProposals
from rcnn.proposals.stored import ProposalsFile

log = logging.getLogger(__name__)

T = TypeVar("T")
ProposerChoice = Proposer | LearnedProposals | ProposalsFile


class Built(NamedTuple, Generic[T]):
    """This is an object with an identity for cache keys, which changes whenever its code or its settings do."""

    value: T
    identity: str


class OwnParts(NamedTuple):
    """These are the parts that a researcher can replace with code of their own."""

    proposer: Built[ProposerChoice]
    loss: Built[Loss]
    callbacks: Sequence[Built[pl.Callback]]


@dataclass(frozen=True)
class Job:
    folder: Path
    cache: Cache
    logger: Logger
    hardware: Hardware
    trainer_arguments: Built[Mapping[str, Any]]
    device: torch.device
    workers: int
    seconds: dict[str, float] = field(default_factory=dict)

    def log(self, figures: Mapping[str, float | None]) -> None:
        self.logger.log_metrics({name: value for name, value in figures.items() if value is not None}, step=0)
        self.logger.save()

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        log.info("Stage: %s", name)
        start = time.perf_counter()
        yield
        self.add_time(name, time.perf_counter() - start)

    def add_time(self, name: str, seconds: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0) + seconds
        self.log({f"time/{name}": self.seconds[name]})

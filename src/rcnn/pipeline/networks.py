"""Training a network once: its weights are cached, and of two jobs that want them, one trains and one waits."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, Generic, TypeVar

import pytorch_lightning as pl
from filelock import Timeout

from rcnn import ranks
from rcnn.cache.disk import require_space
from rcnn.cache.entries import Key
from rcnn.cache.sources import Sources
from rcnn.data.records import Dataset, Record
from rcnn.finetune.datamodules import StepDataModule
from rcnn.finetune.optimisation import BOOKKEEPING, Learner
from rcnn.finetune.parts import ExampleDataModule, PartLearner, PartTraining
from rcnn.finetune.trainer import build_trainer, fit
from rcnn.pipeline.job import Built, Job
from rcnn.tensors import digest

log = logging.getLogger(__name__)

T = TypeVar("T")


class AfterTraining(pl.Callback, Generic[T]):
    """This callback calls one step when the network is trained, and keeps what the step returns."""

    result: T

    def __init__(self, step: Callable[[], T]) -> None:
        self.step = step

    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.result = self.step()


def labels_digest(dataset: Dataset) -> str:
    records = dataset.splits["train"]
    parts = (part for r in records for part in (r.digest, r.boxes, r.labels, r.difficult, r.crowd))
    return digest(dataset.classes, *parts)


def train_network(
    job: Job,
    name: str,
    module: Learner,
    data: StepDataModule,
    views: int,
    inputs: Sequence[object],
    callbacks: Sequence[pl.Callback] = (),
    check_disk: Callable[[], None] = lambda: None,
) -> None:
    """Give the module its trained weights. `inputs` are all that shapes them, besides the module itself.

    The callbacks' `on_fit_end` finds the module trained and on its device, also where the weights were cached.
    """
    settings = {name: value for name, value in asdict(module.settings).items() if name not in BOOKKEEPING}
    steps = module.settings.step_count(views)
    key = Key.of("weights", module.state_dict(), settings, steps, module.seed, job.trainer_arguments.identity, *inputs)
    # Named by all that shapes the weights, so that it is never resumed after a label has changed.
    checkpoint = job.folder / "checkpoints" / f"{key.digest}.ckpt"
    arguments = {"logger": job.logger, **job.trainer_arguments.value}

    with ExitStack() as lock:
        stored = None
        if ranks.is_first() and steps:
            _take_lock(job, key, lock)
            stored = job.cache.read(key)
        if stored := ranks.from_first(stored):
            log.info("The weights of %s are cached.", name)
            module.load_state_dict(stored, strict=False)
        will_train = steps > 0 and not stored
        if will_train:
            weights = sum(value.nbytes for value in module.trained_state().values())
            # The optimiser's state triples a checkpoint, and one replaces another.
            require_space({job.cache.root: weights, job.folder: 6 * weights})
            check_disk()
            with job.timed("sources"):
                data.prepare()
            log.info("Stage: %s, for %d steps", name, steps)
        else:
            arguments |= {"max_steps": 0, "limit_train_batches": 0, "fast_dev_run": False}
        start = time.perf_counter()

        def keep_weights() -> None:
            if will_train and ranks.is_first():
                job.cache.write(key, module.trained_state())
            lock.close()
            if will_train and ranks.count() > 1:
                _take_first_ranks_buffers(module)
            module.zero_grad()
            module.to(job.device).eval()  # Lightning has moved it to the CPU
            job.add_time(name, time.perf_counter() - start)

        trainer = build_trainer(
            module, steps, [AfterTraining(keep_weights), *callbacks], job.hardware, checkpoint, arguments
        )
        fit(trainer, module, data, checkpoint)


def train_part(
    job: Job,
    name: str,
    part: Built[Any],
    settings: PartTraining,
    seed: int,
    dataset: Dataset,
    sources: Sources,
    weight: Callable[[Record], int] = lambda record: 1,
) -> None:
    """Train a proposer or a refiner on the cached maps. An image is drawn `weight` times in each epoch."""
    module = PartLearner(name, part.value, settings, seed, sources.encoder.autocast)
    data = ExampleDataModule(dataset.splits, sources, settings, seed, weight)
    inputs = [part.identity, sources.settings, labels_digest(dataset)]
    train_network(job, name, module, data, len(dataset.splits["train"]), inputs)


def _take_first_ranks_buffers(module: Learner) -> None:
    """Each rank's last batch has moved its BatchNorm statistics, but all must go on with those that are saved."""
    trained = module.trained_state()
    buffers = {name: value.cpu() for name, value in module.named_buffers() if name in trained}
    module.load_state_dict(ranks.from_first(buffers), strict=False)


def _take_lock(job: Job, key: Key, stack: ExitStack) -> None:
    try:
        stack.enter_context(job.cache.lock(key, wait=False))
    except Timeout:
        log.info("Another job is training the same weights; waiting for it.")
        stack.enter_context(job.cache.lock(key))

"""The stages as Lightning callbacks. They run in `setup` and `on_fit_end`, which fire even with zero steps."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pytorch_lightning as pl
from filelock import BaseFileLock, Timeout

from rcnn.training import ranks, stages
from rcnn.training.assessment import assess
from rcnn.training.experiment import Experiment
from rcnn.training.module import RegionClassifier

log = logging.getLogger(__name__)


def log_metrics(trainer: pl.Trainer, metrics: Mapping[str, float | None]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({name: value for name, value in metrics.items() if value is not None}, trainer.global_step)
        logger.save()


class Stage(pl.Callback):
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    def record_time(self, trainer: pl.Trainer, name: str, start: float) -> None:
        seconds = self.experiment.history.seconds[name] = time.perf_counter() - start
        log_metrics(trainer, {f"time/{name}": seconds})

    @contextmanager
    def timed(self, trainer: pl.Trainer, name: str) -> Iterator[None]:
        log.info("Stage: %s", name)
        start = time.perf_counter()
        yield
        self.record_time(trainer, name, start)


class Prepare(Stage):
    """Proposes, and skips fine-tuning if the cache has its result. Of two jobs, one tunes and one waits."""

    lock: BaseFileLock | None = None

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        experiment = self.experiment
        self.tuned = ranks.from_first(self._claim() if ranks.is_first() and experiment.finetune.steps else None)
        will_tune = experiment.finetune.steps > 0 and self.tuned is None
        if not will_tune:
            trainer.limit_train_batches = 0
        self._settle(trainer, module)
        stages.check_disk(experiment, will_tune)
        with self.timed(trainer, "proposals"):
            stages.find_proposals(experiment)
        if will_tune:
            with self.timed(trainer, "sources"):
                stages.cache_sources(experiment, trainer.local_rank)
            log.info("Stage: finetune")
        self.start = time.perf_counter()

    def _claim(self) -> dict | None:
        cache, key = self.experiment.cache, self.experiment.tuned_weights
        try:
            self.lock = cache.lock(key, wait=False)
        except Timeout:
            log.info("Another job is fine-tuning the same weights; waiting for it.")
            self.lock = cache.lock(key)
        if tuned := cache.read(key):
            log.info("Fine-tuned weights: cached.")
            self.lock.release()
        return tuned

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        if self.lock:
            self.lock.release()  # a notebook lives on, and would wait for itself

    def _settle(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self.tuned:
            module.load_state_dict(self.tuned, strict=module.strict_loading)
        module.to(trainer.strategy.root_device).eval()
        self.experiment.open_store()

    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self.lock and self.lock.is_locked:
            assert isinstance(module, RegionClassifier)
            self.experiment.cache.write(self.experiment.tuned_weights, module.trained_state())
            self.lock.release()
        module.zero_grad()
        module.to(trainer.strategy.root_device).eval()  # Lightning has moved it to the CPU
        if trainer.global_step:  # tuned here, or resumed from a checkpoint
            self._settle(trainer, module)
        self.record_time(trainer, "finetune", self.start)


class CacheFeatures(Stage):
    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        with self.timed(trainer, "features"):
            stages.cache_features(self.experiment)


class FitSvms(Stage):
    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        with self.timed(trainer, "svm"):
            stages.fit_scorers(self.experiment)
        for number, progress in enumerate(self.experiment.history.mining, start=1):
            log_metrics(trainer, {f"mining/{k}": v for k, v in {"round": number, **progress._asdict()}.items()})


class UseSoftmax(Stage):
    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        state, linear = module.state_dict(), self.experiment.detector.linear
        linear.score_weight[:], linear.score_bias[:] = state["classifier.weight"], state["classifier.bias"]


class FitRegressors(Stage):
    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        with self.timed(trainer, "regression"):
            stages.fit_box_regressors(self.experiment)


class Evaluate(Stage):
    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        with self.timed(trainer, "evaluation"):
            assess(self.experiment)
        for split, outcome in self.experiment.outcomes.items():
            figures = {
                "map": outcome.scores.map,
                "map_without_regression": self.experiment.unrefined[split].scores.map,
                **{f"ap/{name}": ap for name, ap in outcome.scores.ap.items()},
                **{f"coco/{name}": value for name, value in outcome.scores.coco.items()},
            }
            log_metrics(trainer, {f"{split}/{name}": value for name, value in figures.items()})


def pipeline(experiment: Experiment) -> list[pl.Callback]:
    scorer = UseSoftmax if experiment.softmax else FitSvms
    steps = [Prepare, CacheFeatures, scorer, *[FitRegressors] * experiment.bbox.enabled, Evaluate]
    return [step(experiment) for step in steps]

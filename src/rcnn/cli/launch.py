"""Handing a command line to Hydra, and giving each job its folder, its ranks and its logger."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import signature
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from pytorch_lightning.loggers import CSVLogger, Logger

from rcnn import ranks
from rcnn.cache.entries import Cache
from rcnn.config.composition import explained, typed
from rcnn.config.overrides import normalise
from rcnn.config.schema import JobConfig, as_plain
from rcnn.config.targets import build, build_trainer_arguments, locate
from rcnn.errors import RcnnError, complain
from rcnn.pipeline.job import Job
from rcnn.pipeline.run_folder import claim, fingerprint
from rcnn.reports.tracking import Wandb

_MOST_WORKERS = 16


def compose(overrides: Sequence[str], config_name: str = "config") -> Any:
    """Return the checked config that these overrides give, for notebooks and scripts."""
    overrides = normalise(overrides)
    try:
        with hydra.initialize_config_module("rcnn.conf", version_base="1.3"):
            return typed(hydra.compose(config_name, overrides), config_name, overrides)
    except (HydraException, OmegaConfBaseException) as error:
        raise explained(error) from error


def run_hydra(config_name: str, arguments: Sequence[str], task: Callable[[Any], None]) -> None:
    """Run `task` on the config, or on each of a multirun's."""
    command_line = sys.argv

    def job(config: DictConfig) -> None:
        sys.argv = command_line  # Lightning starts the other ranks by running it again
        about = HydraConfig.get()
        try:
            task(typed(config, config_name, about.overrides.task, is_multirun=about.mode == RunMode.MULTIRUN))
        except (RcnnError, OSError) as error:
            sys.exit(complain(error))  # past Hydra, which would add a report of its own

    words = ["hydra/job_logging=none", "hydra/hydra_logging=none", *normalise(arguments)]
    words.sort(key=lambda word: word.startswith("-") or "=" not in word)  # Hydra wants its overrides together
    sys.argv = [command_line[0], *words]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and Hydra prints no traceback
    try:
        hydra.main("pkg://rcnn.conf", config_name, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException) as error:
        raise explained(error) from error
    finally:
        sys.argv = command_line


def run_folder(config: JobConfig) -> Path:
    """In a multirun, `run_dir` holds a folder for each job."""
    if config.run_dir and not config.is_multirun:
        return Path(config.run_dir).expanduser()
    choices = HydraConfig.get().runtime.choices if HydraConfig.initialized() else {}
    name = choices.get("experiment") or choices.get("data") or "run"
    parent = config.run_dir or (f"runs/study-{choices['study']}" if choices.get("study") else "runs")
    return Path(parent, f"{name}-{fingerprint(as_plain(config))}").expanduser()


def is_first_rank() -> bool:
    return ranks.is_first()


def prepare_process(config: JobConfig) -> None:
    """Refuse a launch that cannot work, meet any ranks that a launcher has started, and quieten the libraries."""
    if config.is_multirun and config.trainer.distributed:
        raise RcnnError(
            "--multirun cannot be combined with trainer=ddp, as every rank would run the whole sweep. "
            "Submit one job for each point, or sweep on one device."
        )
    config.trainer.join(fingerprint(as_plain(config)))
    logging.getLogger("rcnn").setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    for library in ("pytorch_lightning", "lightning_fabric", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")  # advice that does not apply


def _open_logger(config: JobConfig, folder: Path) -> AbstractContextManager[Logger]:
    kind = locate(config.logger, "logger")
    if kind is Wandb:
        wandb: Wandb = build(config.logger, "logger")
        return wandb.open(folder, as_plain(config)) if is_first_rank() else nullcontext(CSVLogger(folder))
    defaults = {"save_dir": str(folder)} if "save_dir" in signature(kind).parameters else {}
    return nullcontext(build(defaults | config.logger, "logger"))


@contextmanager
def open_job(config: JobConfig) -> Iterator[Job]:
    folder, arguments = run_folder(config), build_trainer_arguments(config.trainer.model_extra or {})
    with claim(folder, as_plain(config), is_first_rank=is_first_rank()), _open_logger(config, folder) as logger:
        device, cores = config.trainer.launch(fingerprint(as_plain(config)))
        workers = config.workers or min(cores, _MOST_WORKERS)
        yield Job(folder, Cache(config.cache_dir), logger, config.trainer, arguments, device, workers)
        logger.finalize("success")

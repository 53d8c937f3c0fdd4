"""Handing a command line to Hydra, and giving each job its folder and logger."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from rcnn.cli.checks import check_settings
from rcnn.cli.schema import JobConfig
from rcnn.errors import RcnnError, complain
from rcnn.reports.tracking import tracker
from rcnn.training.run_folder import claim, fingerprint, flat

_PATH_KEYS = ("root", "_dir", "weights", "path")


def normalise(argument: str) -> str:
    """Accept what sweep agents and people write: `None`, `16.0` for an integer, and any character in a path."""
    key, _, value = argument.partition("=")
    if not value or key.startswith("-"):
        return argument
    if value == "None":
        return f"{key}=null"
    if not key.endswith(_PATH_KEYS):
        return re.sub(r"=(-?\d+)\.0$", r"=\1", argument)
    try:
        override = OverridesParser.create().parse_override(argument)
        is_plain = not override.is_sweep_override() or not Path(value).exists()
        if is_plain and not re.fullmatch(r"[\d._e+-]+", value):  # a folder called 007 is not the number 7
            return argument
    except HydraException:
        pass
    return f"{key}={QuotedString(value, Quote.double).with_quotes()}"


def typed(config: DictConfig) -> Any:
    """The config as its schema's dataclasses, checked."""
    if missing := _missing(config):
        raise RcnnError(f"give a value for {', '.join(missing)}, as in {missing[0]}=VALUE")
    result: Any = OmegaConf.to_object(config)
    check_settings(flat(asdict(result)))
    return result


def _missing(config: DictConfig) -> list[str]:
    unresolved: Any = OmegaConf.to_container(config)
    return [key for key, value in flat(unresolved).items() if value == "???"]


def _explained(error: Exception) -> RcnnError:
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if not isinstance(cause, OmegaConfBaseException):
        return RcnnError(str(error).split("Config search path")[0].strip())
    group = cause.object_type
    if is_dataclass(group) and cause.key not in (names := [field.name for field in fields(group)]):
        return RcnnError(f"there is no setting {cause.full_key}; at that level, choose from {', '.join(names)}")
    return RcnnError(f"{cause.full_key}: {str(cause).splitlines()[0]}")


def run_hydra(config_name: str, arguments: Sequence[str], task: Callable[[Any], None]) -> None:
    """Run `task` on the config, or on each of a multirun's."""
    command_line = sys.argv

    def job(config: DictConfig) -> None:
        sys.argv = command_line  # Lightning starts the other ranks by running it again
        try:
            task(typed(config))
        except (RcnnError, OSError) as error:
            sys.exit(complain(error))  # past Hydra, which would add a report of its own

    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    words = [*quiet, *map(normalise, arguments)]
    words.sort(key=lambda word: word.startswith("-") or "=" not in word)  # Hydra wants its overrides together
    sys.argv = [command_line[0], *words]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and Hydra prints no traceback
    try:
        hydra.main("pkg://rcnn.conf", config_name, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException) as error:
        raise _explained(error) from error
    finally:
        sys.argv = command_line


def is_multirun() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def run_folder(config: JobConfig) -> Path:
    """In a multirun, `run_dir` holds a folder for each job."""
    if config.run_dir and not is_multirun():
        return Path(config.run_dir).expanduser()
    choices = HydraConfig.get().runtime.choices if HydraConfig.initialized() else {}
    name = choices.get("experiment") or choices.get("data") or "run"
    parent = config.run_dir or (f"runs/study-{choices['study']}" if choices.get("study") else "runs")
    return Path(parent, f"{name}-{fingerprint(asdict(config))}").expanduser()


def is_first_rank() -> bool:
    """Known from the launcher's variables, before any process group exists."""
    return rank_zero_only.rank == 0  # type: ignore[attr-defined]


def prepare_process(config: JobConfig) -> None:
    if is_multirun() and config.trainer.distributed:
        raise RcnnError(
            "--multirun cannot be combined with trainer=ddp, as every rank would run the whole sweep. "
            "Submit one job for each point, or sweep on one device."
        )
    config.trainer.layout()
    logging.getLogger("rcnn").setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    for library in ("pytorch_lightning", "lightning_fabric", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")  # advice that does not apply


@contextmanager
def open_job(config: JobConfig) -> Iterator[Logger]:
    folder, settings = run_folder(config), asdict(config)
    with (
        claim(folder, settings, is_first_rank()),
        tracker(config.logger, folder, settings, is_first_rank()) as logger,
    ):
        yield logger


def compose(overrides: Sequence[str], config_name: str = "config") -> Any:
    """The checked config that these overrides give, for notebooks and scripts."""
    try:
        with hydra.initialize_config_module("rcnn.conf", version_base="1.3"):
            return typed(hydra.compose(config_name, list(map(normalise, overrides))))
    except (HydraException, OmegaConfBaseException) as error:
        raise _explained(error) from error

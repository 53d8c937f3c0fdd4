"""From Hydra's composed config to checked settings."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from rcnn.cache.places import default_cache_dir
from rcnn.config.conflicts import Unread, refuse_conflicts, refuse_unread, unread_settings
from rcnn.config.overrides import key_of
from rcnn.config.schema import JobConfig, PretrainConfig, RunConfig, checked, no_such_setting
from rcnn.config.targets import without_leftovers
from rcnn.data.challenge import official_metric
from rcnn.errors import RcnnError, refuse
from rcnn.finetune.hardware import Hardware

SCHEMAS: dict[str, type[JobConfig]] = {"config": RunConfig, "pretrain": PretrainConfig}

OmegaConf.register_new_resolver("default_cache_dir", lambda: str(default_cache_dir()))
OmegaConf.register_new_resolver("official_metric", lambda root: official_metric(Path(str(root))))


def typed(composed: DictConfig, config_name: str, overrides: Sequence[str], *, is_multirun: bool = False) -> Any:
    """Return the config as its schema's dataclasses, or refuse it before any work is done."""
    config, unread = typed_with_unread(composed, config_name, overrides, is_multirun=is_multirun)
    refuse_unread(config, unread)
    return config


def typed_with_unread(
    composed: DictConfig, config_name: str, overrides: Sequence[str], *, is_multirun: bool = False
) -> tuple[Any, list[Unread]]:
    """Return the checked config, and the settings that nothing would read with it."""
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise RcnnError(f"give a value for {error.full_key}, as in {error.full_key}=VALUE") from None
    overridden, unread = list(map(key_of, overrides)), []
    for name in {"proposals", "logger"} & values.keys():
        values[name], leftovers = without_leftovers(values[name], name, overridden)
        unread += leftovers

    config = checked(SCHEMAS[config_name], values | {"overridden": overridden, "is_multirun": is_multirun})
    _check_trainer_arguments(config.trainer)
    if isinstance(config, RunConfig):
        refuse_conflicts(config)
    return config, [*unread, *unread_settings(config)]


def _check_trainer_arguments(hardware: Hardware) -> None:
    choices = [name for name in inspect.signature(pl.Trainer).parameters if name not in ("callbacks", "logger")]
    unknown = [name for name in hardware.model_extra or {} if name not in choices]
    refuse([no_such_setting(f"trainer.{name}", choices) for name in unknown], "the settings")


def explained(error: Exception) -> RcnnError:
    """Say what is wrong with the overrides in our own words, where Hydra's would mislead."""
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.parent_node is not None:
        siblings = [key for key in cause.parent_node if key != "hydra"]
        return RcnnError(no_such_setting(str(cause.full_key), siblings) + ". To add a key, write + before it.")
    if isinstance(cause, OmegaConfBaseException):
        return RcnnError(f"{cause.full_key}: {str(cause).splitlines()[0]}")
    return RcnnError(str(error).split("Config search path")[0].strip())

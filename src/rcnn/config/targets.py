"""Building the objects that the config names by `_target_`: ours, a library's, or a researcher's own."""

import inspect
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from rcnn.config.conflicts import Unread
from rcnn.config.schema import Target, checked, no_such_setting
from rcnn.errors import RcnnError, refuse
from rcnn.pipeline.job import Built, ProposerChoice
from rcnn.pipeline.run_folder import flat
from rcnn.proposals.learned import LearnedProposals
from rcnn.proposals.opencv import OpenCVSearch
from rcnn.proposals.selective import SelectiveSearch
from rcnn.proposals.stored import ProposalsFile
from rcnn.reports.tracking import Wandb
from rcnn.tensors import digest

BUILT_IN: dict[str, list[type]] = {
    "proposals": [SelectiveSearch, OpenCVSearch, LearnedProposals, ProposalsFile],
    "logger": [Wandb],
}
"""Recipes set these classes' settings without knowing which class the user will choose."""


def locate(target: Target, name: str) -> Any:
    if "_target_" not in target:
        raise RcnnError(f"give a value for {name}._target_: the class to build, as in +{name}._target_=my_file.MyClass")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # the `rcnn` command, unlike `python`, does not look there by itself
    try:
        return get_object(target["_target_"])
    except Exception as error:  # importing a user's file may raise anything
        raise RcnnError(
            f"{name}._target_={target['_target_']}: {str(error).splitlines()[0]} {error.__cause__}"
        ) from error


def _arguments_of(code: Any) -> list[str] | None:
    """Return the names that a class or function takes, or None if it takes any."""
    parameters = inspect.signature(code).parameters.values()
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    return None if takes_any else [parameter.name for parameter in parameters]


def without_leftovers(target: Target, name: str, overridden: Collection[str]) -> tuple[Target, list[Unread]]:
    """Drop the settings that were meant for another class of this group, and list them as unread."""
    code = locate(target, name)
    own, arguments = _arguments_of(code), [key for key in target if not key.startswith("_")]
    of_group = {field.name for other in BUILT_IN.get(name, []) for field in fields(other)}
    leftovers = [key for key in arguments if key in of_group and own is not None and key not in own]
    if f"{name}._target_" in overridden and code not in BUILT_IN.get(name, []):
        leftovers += [key for key in arguments if f"{name}.{key}" not in overridden]
    unknown = [key for key in arguments if key not in leftovers and own is not None and key not in own]
    refuse([no_such_setting(f"{name}.{key}", own) for key in unknown], "the settings")

    kept = {key: value for key, value in target.items() if key not in leftovers}
    if code in BUILT_IN.get(name, []):
        build(kept, name)  # which checks the ranges
    reason = f"{code.__name__} takes {', '.join(own or ['other settings'])}"
    return kept, [(f"{name}.{key}", reason) for key in leftovers]


def build(target: Target, name: str, **extra: Any) -> Any:
    code = locate(target, name)
    if code in BUILT_IN.get(name, []):
        return checked(code, {key: value for key, value in target.items() if key != "_target_"}, f"{name}.")
    return _instantiate(target, name, **extra)


def _instantiate(config: Mapping[str, Any], name: str, **extra: Any) -> Any:
    try:
        return instantiate(config, _convert_="all", **extra)
    except InstantiationException as error:
        if isinstance(error.__cause__, RcnnError | OSError):
            raise error.__cause__ from None
        raise RcnnError(f"cannot build {name}: {error.__cause__ or error}") from error


def _source_files(config: Mapping[str, Any], name: str) -> Iterator[bytes]:
    """Yield the files that define a config's targets, so that an edit to one is never answered from the cache."""
    for key, value in flat(config).items():
        if key.endswith("_target_") and not value.startswith(("rcnn.", "torch.")):
            try:
                yield Path(inspect.getfile(locate({"_target_": value}, name))).read_bytes()
            except (OSError, TypeError):  # as for a class from a notebook's cell
                yield uuid.uuid4().bytes


def identified(config: Mapping[str, Any], name: str, value: Any) -> Built[Any]:
    is_ours = type(value) in BUILT_IN["proposals"] and is_dataclass(value)
    return Built(value, repr(value) if is_ours else digest(flat(config), *_source_files(config, name)))


def build_proposer(target: Target) -> Built[ProposerChoice]:
    proposer = build(target, "proposals")
    if not isinstance(proposer, ProposerChoice):
        raise RcnnError(f"proposals._target_={target['_target_']} must be a subclass of rcnn.Proposer")
    return identified(target, "proposals", proposer)


def build_loss(target: Target) -> Built[Any]:
    is_function = not inspect.isclass(locate(target, "finetune.loss"))
    return identified(target, "finetune.loss", build(target, "finetune.loss", _partial_=is_function))


def build_callbacks(targets: Mapping[str, Target]) -> list[Built[Any]]:
    names = {f"callbacks.{key}": target for key, target in targets.items()}
    return [identified(target, name, build(target, name)) for name, target in names.items()]


def build_trainer_arguments(arguments: Mapping[str, Any]) -> Built[Mapping[str, Any]]:
    return identified(arguments, "trainer", _instantiate(arguments, "trainer") if arguments else {})

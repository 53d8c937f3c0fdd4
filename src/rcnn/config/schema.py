"""All the settings of a command, and checking them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError, with_config

from rcnn.data.splits import Splits
from rcnn.errors import refuse
from rcnn.finetune.hardware import Hardware
from rcnn.finetune.module import ClassifierTraining
from rcnn.pipeline.settings import Method, NetworkSettings

T = TypeVar("T")
Target = dict[str, Any]
"""A target names a class or function under `_target_`. Its other keys are that one's arguments."""

STRICT = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


@dataclass(kw_only=True)
class DataConfig(Splits):
    root: str | None
    """The data is in this folder or file. If nothing else is said, its format is recognised from its files."""
    reader: Target
    """`reader._target_` names the class or function that gives the data's reader."""


@dataclass(frozen=True)
class ReportConfig:
    pictures: NonNegativeInt
    """This many test images are drawn into the run's `pictures` folder."""
    similar: list[list[str]]
    """Confusing two classes of one of these groups counts as a mistake of the kind "similar class"."""


@dataclass(frozen=True)
class JobConfig(NetworkSettings):
    run_dir: str | None
    """The results go here. Null is `runs/NAME-HASH`, from the settings. In a multirun, each job has a folder in it."""
    cache_dir: str
    """The cache is here. By default that is `$RCNN_CACHE_DIR`, or else the user's cache folder."""
    workers: PositiveInt | None
    """Each rank has this many threads for proposals, and data workers on a GPU. Null is its share of the cores."""
    trainer: Hardware
    logger: Target
    """`logger._target_` names any Lightning logger. If it takes a `save_dir`, that is the run's folder by default."""
    callbacks: dict[str, Target]
    """`+callbacks.NAME._target_` adds a Lightning callback to fine-tuning."""
    # These two are not settings, but say how the settings were given.
    overridden: Annotated[list[str], Field(exclude=True)]
    is_multirun: Annotated[bool, Field(exclude=True)]


@with_config(STRICT)
@dataclass(frozen=True)
class RunConfig(JobConfig, Method):
    data: DataConfig
    proposals: Target
    """`proposals._target_` names the proposer."""
    report: ReportConfig


@with_config(STRICT)
@dataclass(frozen=True)
class PretrainConfig(JobConfig):
    root: str
    batch_size: PositiveInt
    pretrain: ClassifierTraining


def checked(schema: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Turn plain values into settings, or raise one error that lists all that is wrong with them."""
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        problems = []
        for fault in error.errors():
            name = prefix + ".".join(map(str, fault["loc"]))
            if fault["type"] == "unexpected_keyword_argument":
                problems.append(no_such_setting(name, _names_beside(schema, fault["loc"])))
            elif fault["type"] == "missing":
                problems.append(f"give a value for {name}")
            else:
                problems.append(f"{name}={fault['input']}: {fault['msg'].removeprefix('Value error, ')}")
        refuse(problems, "the settings")
        raise


def no_such_setting(name: str, choices: Any) -> str:
    return f"there is no setting {name}; at that level, choose from {', '.join(choices) or 'none'}"


def _names_beside(schema: Any, location: tuple[int | str, ...]) -> list[str]:
    for name in location[:-1]:
        schema = get_type_hints(schema)[str(name)]
    return (
        [field.name for field in fields(schema) if field.name not in ("overridden", "is_multirun")]
        if is_dataclass(schema)
        else []
    )


def as_plain(config: JobConfig) -> dict[str, Any]:
    return TypeAdapter(type(config)).dump_python(config, mode="json")

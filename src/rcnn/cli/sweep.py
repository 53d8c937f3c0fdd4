"""rcnn sweep: writing a W&B sweep file for a user's own data and recipe."""

import logging
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import islice, product
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString, Transformer
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from rcnn.config.composition import explained, typed_with_unread
from rcnn.config.conflicts import Unread, refuse_unread
from rcnn.config.overrides import as_overrides, key_of, normalise
from rcnn.config.schema import RunConfig
from rcnn.config.targets import locate
from rcnn.data.download import fetch_voc
from rcnn.data.reader import data_path
from rcnn.errors import RcnnError
from rcnn.files import write_text
from rcnn.outputs import Outputs
from rcnn.progress import track
from rcnn.reports.tracking import Wandb

log = logging.getLogger(__name__)

MOST_POINTS = 1000
_COMMAND = ["${env}", "${interpreter}", "-P", "-m", "${program}", "train"]
_FOLDERS = ("data.root", "cache_dir")
"""These settings are paths even if nothing is there yet."""
_PATH_ENDINGS = ("root", "_dir", "weights", "path", "init")
_NOT_IN_SWEEPS = {
    "run_dir": "each point needs a folder of its own, which it gets in runs/ where its agent was started",
    "study": "a study is a sweep already; run it with rcnn train",
}


@dataclass
class Grid:
    """A grid has overrides that all its points share, and the values of each setting that varies."""

    shared: list[str] = field(default_factory=lambda: ["logger=wandb"])
    axes: dict[str, list[Any]] = field(default_factory=dict)

    @staticmethod
    def named(name: str) -> "Grid":
        """Return a shipped sweep's grid. The name `none` gives one in which nothing varies yet."""
        if name == "none":
            return Grid()
        shipped = {file.name.removesuffix(".yaml"): file for file in (files("rcnn.conf") / "sweep").iterdir()}
        if name not in shipped:
            raise RcnnError(f"there is no sweep {name!r}; choose from {', '.join(sorted(shipped))}, or none")
        sweep = yaml.safe_load(shipped[name].read_text("utf-8"))
        axes = {key: axis["values"] for key, axis in sweep["parameters"].items()}
        return Grid([word for word in sweep["command"] if "=" in word], axes)

    def apply(self, override: str) -> None:
        """Make a setting vary, as with `padding=0,8`, or fix it, as with `padding=8`. Paths become absolute."""
        key = key_of(override)
        if key in _NOT_IN_SWEEPS:
            raise RcnnError(f"a sweep cannot set {key}: {_NOT_IN_SWEEPS[key]}")
        self.shared = [word for word in self.shared if key_of(word) != key]
        self.axes = {name: values for name, values in self.axes.items() if key_of(name) != key}

        parsed = OverridesParser.create().parse_override(normalise([override])[-1])
        if parsed.is_sweep_override():
            values = islice(parsed.sweep_iterator(_plain), MOST_POINTS + 1)  # a range may have billions
            self.axes[override.partition("=")[0]] = [_anchored(key, value) for value in values]
        elif (path := _anchored(key, parsed.value())) != parsed.value():
            self.shared += as_overrides({key: path})
        else:
            self.shared.append(override)

    def points(self) -> list[list[str]]:
        """List the overrides that vary, for each point, as an agent writes them."""
        if math.prod(map(len, self.axes.values())) > MOST_POINTS:
            raise RcnnError(f"this grid has more than {MOST_POINTS} points; vary fewer settings, or give fewer values")
        if not self.axes:
            raise RcnnError("nothing varies in this sweep; give a setting several values, as in padding=0,8,16")
        words = [[f"{name}={value}" for value in values] for name, values in self.axes.items()]
        return list(map(list, product(*words)))

    def as_sweep(self, project: str | None, entity: str | None) -> dict[str, Any]:
        place = {key: name for key, name in {"project": project, "entity": entity}.items() if name}
        return place | {
            "program": "rcnn",
            "method": "grid",
            "metric": {"name": "val/map", "goal": "maximize"},
            "command": [*_COMMAND, *self.shared, "${args_no_hyphens}"],
            "parameters": {name: {"values": values} for name, values in self.axes.items()},
        }


def _plain(value: Any) -> Any:
    """Turn a value that Hydra has parsed into a number, a boolean or text."""
    return value.text if isinstance(value, QuotedString) else Transformer.encode(value)


def _anchored(key: str, value: Any) -> Any:
    """Make a path absolute, since an agent may be started in any folder. Other values stay as they are."""
    if not isinstance(value, str) or not key.endswith(_PATH_ENDINGS) or "${" in value:
        return value
    path = Path(value).expanduser()
    return str(path.absolute()) if key in _FOLDERS or path.exists() else value


def _composed(shared: Sequence[str], point: Sequence[str]) -> tuple[RunConfig, list[Unread]]:
    overrides = normalise([*shared, *point])
    try:
        config, unread = typed_with_unread(hydra.compose("config", overrides), "config", overrides)
    except (HydraException, OmegaConfBaseException, RcnnError) as error:
        raise RcnnError(f"at the point {' '.join(point)}: {explained(error)}") from error
    if locate(config.logger, "logger") is not Wandb or config.logger["offline"]:
        raise RcnnError("a W&B sweep reads its scores from the server, so it needs logger=wandb, and not offline")
    if config.data.root and locate(config.data.reader, "data.reader") is not fetch_voc:
        data_path(config.data.root)
    return config, unread


def _checked(grid: Grid) -> RunConfig:
    """Return the first point's config, unless a point is invalid or an override is read at none of them."""
    with hydra.initialize_config_module("rcnn.conf", version_base="1.3"):
        composed = [_composed(grid.shared, point) for point in track(grid.points(), "Checking points")]
    config, unread_at_first = composed[0]
    refuse_unread(config, [item for item in unread_at_first if all(item in unread for _, unread in composed)])
    return config


def write_sweep(name: str, overrides: Sequence[str], out: Path) -> None:
    outputs = Outputs("sweep")
    outputs.check([out])
    grid = Grid.named(name)
    for override in overrides:
        try:
            grid.apply(override)
        except HydraException as error:
            raise RcnnError(f"cannot read the override {override}; write NAME=VALUE or NAME=VALUE,VALUE") from error
    logger = _checked(grid).logger
    sweep = grid.as_sweep(logger["project"], logger["entity"])
    with outputs.writing(out):
        write_text(out, yaml.safe_dump(sweep, sort_keys=False))  # in ASCII, as W&B reads it in the system's encoding
    log.info("Wrote a sweep of %d points. Start it with: wandb sweep %s", len(grid.points()), shlex.quote(str(out)))

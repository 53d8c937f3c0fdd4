"""The settings of a finished run, read back so that its steps can be run again on this machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rcnn.config.schema import RunConfig, as_plain, checked
from rcnn.errors import RcnnError
from rcnn.pipeline.run_folder import read_config


def _merged(defaults: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is newer than the run keeps its default. A target is taken whole, with its own arguments."""
    merged = dict(defaults)
    for key in defaults.keys() & stored.keys():
        is_group = isinstance(defaults[key], dict) and isinstance(stored[key], dict) and "_target_" not in stored[key]
        merged[key] = _merged(defaults[key], stored[key]) if is_group else stored[key]
    return merged


def stored_config(folder: Path, defaults: RunConfig, data: Path | None) -> RunConfig:
    """Return the run's settings for one device, with its data in another place if `data` names one."""
    if not (folder / "config.yaml").is_file():
        raise RcnnError(f"{folder} is not a run's folder: it has no config.yaml. Name the folder that training wrote.")
    ours = as_plain(defaults)
    values = _merged(ours, read_config(folder))
    accelerator = "cpu" if values["trainer"]["accelerator"] == "cpu" else "auto"
    values |= {"trainer": ours["trainer"] | {"accelerator": accelerator}, "overridden": [], "is_multirun": False}
    if not Path(values["cache_dir"]).expanduser().is_dir():
        values["cache_dir"] = ours["cache_dir"]
    if data is not None:
        reader = values["data"]["reader"]
        is_generated = reader["_target_"].endswith((".demo_data", ".fetch_voc"))
        reader = {"_target_": "rcnn.data.formats.open_data"} if is_generated else reader
        values["data"] |= {"root": str(data), "reader": reader | {"root": str(data)}}
    return checked(RunConfig, values)

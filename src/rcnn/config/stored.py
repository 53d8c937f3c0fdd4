"""Reading a finished run back, to run its steps again or to start another run from it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rcnn.config.schema import RunConfig, as_plain, checked
from rcnn.config.targets import BUILT_IN, build_proposer
from rcnn.data.demo import demo_data
from rcnn.data.download import fetch_voc
from rcnn.data.formats import READERS, open_data
from rcnn.errors import RcnnError, refuse
from rcnn.model.detector import Detector
from rcnn.pipeline.run_folder import flat, read_config
from rcnn.pipeline.start import EarlierRun, Start
from rcnn.proposals.base import Proposer

_KEPT = ("warp", "padding", "mean", "precision", "image_size", "min_object_size", "tiles", "standardise", "views.")
"""`init` takes what these settings decide from the earlier run."""

_OUR_CODE: list[Any] = [*BUILT_IN["proposals"], *READERS.values(), open_data, demo_data, fetch_voc]
_SAFE_TARGETS = ["torch.nn.CrossEntropyLoss", *(f"{code.__module__}.{code.__name__}" for code in _OUR_CODE)]


def _other_code(value: Any) -> Iterator[str]:
    """Yield what in a setting would run code that we have not chosen. An interpolation can make any target."""
    if isinstance(value, dict):
        if "_target_" in value and value["_target_"] not in _SAFE_TARGETS:
            yield str(value["_target_"])
        yield from _other_code(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _other_code(item)
    elif isinstance(value, str) and "${" in value:
        yield value


def _merged(defaults: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is newer than the run keeps its default. A target is taken whole, with its own arguments."""
    merged = dict(defaults)
    for key in defaults.keys() & stored.keys():
        is_group = isinstance(defaults[key], dict) and isinstance(stored[key], dict) and "_target_" not in stored[key]
        merged[key] = _merged(defaults[key], stored[key]) if is_group else stored[key]
    return merged


def stored_config(folder: Path, defaults: RunConfig, data: Path | None, *, trust: bool) -> RunConfig:
    """Return the run's settings for one device, with its data in another place if `data` names one.

    A run's folder may come from anyone, so it can name code to run only if the user has said to `trust` it.
    """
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
    code = list(_other_code([values["data"]["reader"], values["proposals"], values["finetune"]["loss"]]))
    if code and not trust:
        raise RcnnError(f"{folder} names code to run: {', '.join(code)}. If you trust that folder, add --trust")
    return checked(RunConfig, values)


def earlier_run(path: Path, config: RunConfig) -> EarlierRun:
    """Open a run's folder or its detector file. A user's own proposer is built from `config`."""
    proposer = build_proposer(config.proposals).value
    own = proposer if isinstance(proposer, Proposer) and not type(proposer).__module__.startswith("rcnn.") else None
    return EarlierRun(path if path.is_dir() else path.parent, Detector.load(path, proposer=own))


def start_of(config: RunConfig) -> Start:
    """Return what `init` names, and refuse any override that it would silently undo."""
    if config.init is None:
        return Start()
    start = earlier_run(Path(config.init).expanduser(), config)
    start.check(config)
    then = flat(read_config(start.folder)) if (start.folder / "config.yaml").is_file() else {}
    now = flat(as_plain(config))
    changed = [key for key in config.overridden if key.startswith(_KEPT) and key in then and then[key] != now[key]]
    refuse([f"{key}={now[key]}: init keeps the earlier run's {then[key]}" for key in changed], "the overrides")
    return start

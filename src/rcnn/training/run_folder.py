"""A run's folder belongs to one set of settings, and to one job at a time."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rcnn.data.text import read_text
from rcnn.errors import RcnnError
from rcnn.files import PARTIAL, RUN_MARK, write_text
from rcnn.training.cache import digest

log = logging.getLogger(__name__)

_MACHINERY = ("run_dir", "cache_dir", "data.reader.root", "workers", "trainer.", "logger.", "report.")
_BOOKKEEPING = (".checkpoint_every", ".val_every", ".val_batches")
_OUTPUTS = {
    *("detector.safetensors", "backbone.safetensors", "report.html", "metrics.json", "splits.json", "analysis.json"),
    *("results", "pictures", "checkpoints"),
}


def flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    result: dict[str, Any] = {}
    for key, value in config.items():
        result |= flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return result


def shaping_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that bear on the result, as opposed to where and how it is computed."""
    return {k: v for k, v in flat(config).items() if not k.startswith(_MACHINERY) and not k.endswith(_BOOKKEEPING)}


def fingerprint(config: Mapping[str, Any]) -> str:
    return digest(shaping_settings(config))[:8]


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(read_text(folder / "config.yaml"))
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        raise RcnnError(f"{folder / 'config.yaml'} is not a run's config")
    return config


def _check(folder: Path, config: Mapping[str, Any]) -> None:
    # Listed once, as the first rank may be creating these files while another looks.
    names = {path.name for path in folder.glob("[!.]*")}
    if "config.yaml" in names:
        before, now = shaping_settings(read_config(folder)), shaping_settings(config)
        changes = [f"{k}={before.get(k)} (now {now.get(k)})" for k in now | before if before.get(k) != now.get(k)]
        if changes:
            raise RcnnError(
                f"{folder} holds a run with other settings: {', '.join(changes[:40])}. Choose another run_dir."
            )
    elif names & _OUTPUTS:
        raise RcnnError(f"{folder} holds files that a run would overwrite, and is not a run. Choose another run_dir.")


@contextmanager
def claim(folder: Path, config: Mapping[str, Any], is_first_rank: bool) -> Iterator[None]:
    _check(folder, config)
    if not is_first_rank:
        yield
        return
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Another job is using %s; waiting for it.", folder)
        lock.acquire()
    try:
        _check(folder, config)
        (folder / RUN_MARK).touch()  # or a run inside a data folder would be read as data
        for leftover in folder.rglob(f".{'?' * 32}{PARTIAL}"):
            leftover.unlink()
        write_text(folder / "config.yaml", yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))
        yield
    finally:
        lock.release()

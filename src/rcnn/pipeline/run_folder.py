"""A run's folder belongs to one set of settings, and to one job at a time. No result in it is ever overwritten."""

import filecmp
import logging
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rcnn.data.images import find_images
from rcnn.data.text import read_text
from rcnn.errors import RcnnError
from rcnn.files import PARTIAL, RUN_MARK, write_text
from rcnn.tensors import digest

log = logging.getLogger(__name__)

RUN_FORMAT = 1
_MACHINERY = ("run_dir", "cache_dir", "data.reader.root", "workers", "logger.", "report.")
_HARDWARE = ("trainer.accelerator", "trainer.distributed", "trainer.devices", "trainer.num_nodes", "trainer.timeout")
_BOOKKEEPING = (".checkpoint_every", ".val_every", ".val_batches")
_MAIN_RESULTS = ("detector.safetensors", "backbone.safetensors", "metrics.json")
_RESULTS = ("report.html", "splits.json", "views.json", "analysis.json", "results", "pictures", *_MAIN_RESULTS)


def flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by their dotted names."""
    result: dict[str, Any] = {}
    for key, value in config.items():
        result |= flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return result


def shaping_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that bear on the result, as opposed to where and how it is computed."""
    settings = flat(config).items()
    return {k: v for k, v in settings if not k.startswith(_MACHINERY + _HARDWARE) and not k.endswith(_BOOKKEEPING)}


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


def _write_config(folder: Path, config: Mapping[str, Any]) -> None:
    write_text(folder / "config.yaml", yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))


def refuse_data_folder(folder: Path, data_root: Path, images: Sequence[Path]) -> None:
    """Readers pass over a run's folder, so one that held data would hide it."""
    place, root = folder.resolve(), data_root.resolve()
    holds_this_data = any(path.is_relative_to(place) for path in {root, *(image.parent.resolve() for image in images)})
    is_in_use = place.is_dir() and not (place / RUN_MARK).exists() and any(place.glob("[!.]*"))
    if holds_this_data or (is_in_use and (place.is_relative_to(root) or find_images(place))):
        raise RcnnError(f"run_dir={folder} holds images or labels, which a run would damage. Choose a new folder.")


def _check(folder: Path, config: Mapping[str, Any]) -> None:
    # Listed once, as the first rank may be creating these files while another looks.
    names = {path.name for path in folder.glob("*")}
    if "config.yaml" in names:
        before, now = shaping_settings(read_config(folder)), shaping_settings(config)
        shared = [key for key in now if key in before]
        if "seed" not in shared:
            raise RcnnError(f"{folder / 'config.yaml'} is not a run's config. Choose another run_dir.")
        if changes := [f"{key}={before[key]} (now {now[key]})" for key in shared if before[key] != now[key]]:
            raise RcnnError(
                f"{folder} holds a run with other settings: {', '.join(changes[:40])}. Choose another run_dir."
            )
    elif names & {*_RESULTS, "checkpoints"}:
        raise RcnnError(f"{folder} holds files that a run would overwrite, and is not a run. Choose another run_dir.")


@contextmanager
def claim(folder: Path, config: Mapping[str, Any], *, is_first_rank: bool) -> Iterator[None]:
    _check(folder, config)
    if not is_first_rank:
        yield
        return
    is_new, lock = not folder.exists(), FileLock(folder / ".lock")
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
        if not (folder / "config.yaml").exists():
            _write_config(folder, config)
        yield
    except RcnnError:
        if is_new:
            _remove(folder)  # so that the command can be corrected, and run again with the same run_dir
        raise
    finally:
        lock.release()


def _remove(folder: Path) -> None:
    """Remove a new run's folder, unless anything but its start has been written there."""
    if {path.name for path in folder.iterdir()} <= {"config.yaml", "logs", ".lock", RUN_MARK}:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.parent == Path("runs") and not any(folder.parent.iterdir()):
            folder.parent.rmdir()


@contextmanager
def publishing(folder: Path, config: Mapping[str, Any]) -> Iterator[Path]:
    """Yield a place for new results. They then enter the run's folder, from which any that differ are moved aside."""
    new = folder / ".new"
    shutil.rmtree(new, ignore_errors=True)
    try:
        yield new
        earlier = [name for name in _MAIN_RESULTS if (folder / name).exists()]
        if filecmp.cmpfiles(folder, new, earlier, shallow=False)[0] != earlier:
            _move_aside(folder, written=(folder / earlier[-1]).stat().st_mtime)
        _write_config(folder, config)
        for path in sorted(filter(Path.is_file, new.rglob("*")), key=lambda path: path.name in _MAIN_RESULTS):
            target = folder / path.relative_to(new)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _move_aside(folder: Path, written: float) -> None:
    name = time.strftime("%Y-%m-%d-%H%M%S", time.localtime(written))
    place = folder / "earlier" / name
    while any((place / result).exists() and (folder / result).exists() for result in _RESULTS):
        place = place.with_name(f"{place.name}+")
    place.mkdir(parents=True, exist_ok=True)
    shutil.copy2(folder / "config.yaml", place)
    for result in _RESULTS:
        if (folder / result).exists():
            (folder / result).rename(place / result)
    log.info("This folder held other results. They are now in %s", place)

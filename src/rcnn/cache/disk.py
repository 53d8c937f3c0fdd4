"""Stopping before the disk is full."""

import shutil
from pathlib import Path

from tqdm import tqdm

from rcnn.errors import RcnnError


def in_units(byte_count: float) -> str:
    return tqdm.format_sizeof(byte_count, "B")


def require_space(needs: dict[Path, float]) -> None:
    """Stop if the folders' disks lack the bytes that they need."""
    disks: dict[int, tuple[Path, float]] = {}
    for folder, need in needs.items():
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        first, earlier = disks.get(existing.stat().st_dev, (existing, 0))
        disks[existing.stat().st_dev] = first, earlier + need
    for folder, need in disks.values():
        if need > (free := shutil.disk_usage(folder).free):
            raise RcnnError(
                f"this run needs about {in_units(need)} more in {folder}, which has {in_units(free)} free. "
                "Free some space (`rcnn cache --help`), move cache_dir or run_dir, or lower proposals.limit."
            )

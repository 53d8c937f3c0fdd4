"""How much disk a run will need."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from rcnn.data.images import load_image
from rcnn.data.records import Record
from rcnn.errors import RcnnError
from rcnn.model.quantise import pack
from rcnn.training.cache import to_bytes
from rcnn.training.labels import regression_pairs
from rcnn.training.store import RegionStore

SAMPLE_IMAGES = 3
_SAMPLE_REGIONS = 8
_MARGIN = 1.2  # fine-tuning changes how well features compress


def in_units(byte_count: float) -> str:
    return tqdm.format_sizeof(byte_count, "B")


def _row_bytes(features: Tensor) -> float:
    return len(to_bytes("features", {"codes": pack(features)[0]})) / max(len(features), 1) * _MARGIN


def cache_bytes(store: RegionStore, sample: Sequence[Record], sources: int, training: int, held_out: int) -> float:
    """The size of so many sources and feature entries, judged from a few images that have proposals."""
    if not sources + training + held_out:
        return 0
    record = max(sample, key=lambda record: len(store.proposals[record]))
    with torch.no_grad():
        source = store.encoder.source(load_image(record.file))
    features = store.encoder.encode(source, store.proposals[record][:_SAMPLE_REGIONS], record.size, store.layer)
    regions = np.mean([len(store.proposals[record]) for record in sample])
    is_resampled = store.shared and store.layer == "pool5"
    total = sources * source.nbytes + (training + held_out) * regions * _row_bytes(features.scoring) * (
        not is_resampled
    )
    if store.pool5_floor is not None and store.layer != "pool5":
        pairs = [len(regression_pairs(r, store.regions(r, True), store.pool5_floor)[0]) for r in sample]
        total += (training * np.mean(pairs) + held_out * regions) * _row_bytes(features.pool5)
    return float(total)


def require_space(needs: dict[Path, float]) -> str:
    """Stop if the folders' disks lack the bytes that they need. Otherwise say what is needed."""
    disks: dict[int, tuple[Path, float]] = {}
    for folder, need in needs.items():
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        first, earlier = disks.get(existing.stat().st_dev, (existing, 0))
        disks[existing.stat().st_dev] = first, earlier + need
    lines = []
    for folder, need in disks.values():
        free = shutil.disk_usage(folder).free
        lines.append(f"about {in_units(need)} more in {folder}, which has {in_units(free)} free")
        if need > free:
            raise RcnnError(
                f"this run needs {lines[-1]}. Free some space (`rcnn cache --help`), move cache_dir or run_dir, "
                "or lower proposals.limit."
            )
    return "; ".join(lines)

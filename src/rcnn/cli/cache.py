"""rcnn cache."""

import math
from pathlib import Path

from rcnn.cache.disk import in_units
from rcnn.cache.entries import KINDS, Cache, StoredFile
from rcnn.cache.places import default_cache_dir
from rcnn.errors import RcnnError
from rcnn.reports.tables import print_table


def _remove(file: StoredFile) -> bool:
    """Say whether the file is gone. Windows refuses to remove one that a running job has mapped into memory."""
    try:
        file.path.unlink(missing_ok=True)
    except PermissionError:
        return False
    return True


def show_cache(
    root: Path | None, older_than: float | None, max_gb: float | None, kind: str | None, dry_run: bool
) -> None:
    cache = Cache(root or default_cache_dir())
    if kind not in (None, *KINDS):
        raise RcnnError(f"there is no kind {kind!r}; choose from {', '.join(KINDS)}")
    if older_than is not None or max_gb is not None:
        days = math.inf if older_than is None else older_than
        files = list(cache.prunable(days, math.inf if max_gb is None else max_gb * 1e9, [kind] if kind else KINDS))
        if not dry_run:
            removed = list(filter(_remove, files))
            if len(removed) < len(files):
                print(f"Left {len(files) - len(removed)} entries that are in use, or are another user's.")
            files = removed
        print(f"{'Would prune' if dry_run else 'Pruned'} {len(files)} entries, {in_units(sum(f.size for f in files))}.")

    sizes: dict[str, list[int]] = {name: [] for name in (*KINDS, "total")}
    for file in cache.files():
        sizes[file.kind].append(file.size)
        sizes["total"].append(file.size)
    print(cache.root)
    print_table(["kind", "entries", "size"], ([name, len(each), in_units(sum(each))] for name, each in sizes.items()))

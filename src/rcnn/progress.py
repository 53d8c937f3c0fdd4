"""Progress bars with time left."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")


def track(items: Iterable[T], title: str, total: int | None = None, *, show: bool = True) -> Iterable[T]:
    """Show a bar once the loop has taken a second. A log file gets an update every 20 seconds."""
    interval = 0.2 if sys.stderr.isatty() else 20
    return tqdm(items, title, total, mininterval=interval, maxinterval=interval, delay=1, disable=not show)


def map_in_threads(work: Callable[[T], R], items: Sequence[T], threads: int) -> Iterator[R]:
    """Results in order. An error or an interrupt drops the work that has not begun."""
    if threads <= 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)

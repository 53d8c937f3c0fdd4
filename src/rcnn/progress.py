"""Long loops: with a progress bar, and in threads."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")


def track(items: Iterable[T], title: str, total: int | None = None, *, show: bool = True) -> Iterable[T]:
    """Show a bar once the loop has taken a second. A log file gets an update every 20 seconds."""
    interval = 0.2 if sys.stderr.isatty() else 20
    return tqdm(items, title, total, mininterval=interval, maxinterval=interval, delay=1, disable=not show)


def map_in_threads(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Return results in order.

    Work stays only a little ahead of the reader, so memory and Ctrl-C are not at its mercy.
    """
    if threads <= 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

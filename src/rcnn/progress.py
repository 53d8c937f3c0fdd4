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


def _submitted(pool: ThreadPoolExecutor, work: Callable[[T], R], items: Iterable[T]) -> Iterator[Future[R]]:
    """If reading `items` fails, the error waits its turn behind the results of the earlier items."""
    try:
        for item in items:
            yield pool.submit(work, item)
    except Exception as error:
        failed: Future[R] = Future()
        failed.set_exception(error)
        yield failed


def map_in_threads(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Return results in order.

    Work stays at most 2 × `threads` items ahead of the reader, so memory and Ctrl-C are not at its mercy.
    """
    if threads <= 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        for future in _submitted(pool, work, items):
            pending.append(future)
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

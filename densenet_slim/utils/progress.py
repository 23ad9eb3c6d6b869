"""Messages, progress bars, and a thread pool for passes over a data set."""

import collections
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from densenet_slim.utils import hardware

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 16


def print_message(message: str) -> None:
    """Writes one line to stderr without corrupting an active progress bar."""
    from tqdm import tqdm  # slow to import

    tqdm.write(message, file=sys.stderr)


def format_truncated_list(names: Sequence[str], limit: int = 5) -> str:
    """Joins the first `limit` names, followed by the number of omitted ones."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def show_progress(items: Iterable[Item], total: int, title: str, unit: str = "image") -> Iterable[Item]:
    """Wraps `items` in a progress bar that updates every 0.2 s on a terminal, and every 30 s otherwise."""
    if total <= 1:
        return items
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, title, total, leave=False, unit=unit, mininterval=interval, maxinterval=60, delay=interval)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], chunk: int = 1) -> Iterator[Result]:
    """An ordered `map` on threads, in tasks of `chunk` items, with at most one pending task per thread plus one."""
    thread_count = min(hardware.get_cpu_count(), MAX_THREADS)
    remaining = iter(items)
    pending: collections.deque[Future[list[Result]]] = collections.deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        while batch := list(itertools.islice(remaining, chunk)):
            pending.append(pool.submit(list, map(function, batch)))
            if len(pending) > thread_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

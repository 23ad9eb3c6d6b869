"""Writes a run's files on another thread, so that the device does not wait for the disk."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Runs tasks one at a time, in order. A task's exception is raised by a later call."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "writer")
        self._pending: collections.deque[Future[object]] = collections.deque()

    def submit_task(self, task: Callable[[], object]) -> None:
        """Queues `task`, and returns at once."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        self._pending.append(self._executor.submit(task))

    def wait_for_tasks(self) -> None:
        """Returns when every task is done."""
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        """Finishes the queued tasks, without raising their exceptions, and stops the thread."""
        self._executor.shutdown()

"""The thread that computes, so that the one with the sockets never waits for a step."""

import os
import select
import time
from queue import SimpleQueue
from threading import Thread
from typing import Any

from ..engine.executors.base import Task


class Compute:
    def __init__(self) -> None:
        self.task: Task | None = None  # Launched and not yet collected.
        self.finished, self._signal = os.pipe()  # Readable when `collect` would not wait.
        self._tasks: SimpleQueue[Task] = SimpleQueue()
        self._results: SimpleQueue[tuple[Any, float, float] | Exception] = SimpleQueue()
        Thread(target=self._work, name="compute", daemon=True).start()

    def launch(self, task: Task) -> None:
        self.task = task
        self._tasks.put(task)

    def wait(self, seconds: float) -> bool:
        """Whether `collect` can go ahead."""
        return bool(select.select([self.finished], [], [], seconds)[0])

    def collect(self) -> tuple[Task, Any, float, float]:
        """The launched task, its result, when it started, and the seconds that it took."""
        assert self.task, "nothing was launched"
        os.read(self.finished, 1)
        task, self.task = self.task, None
        result = self._results.get()
        if isinstance(result, Exception):
            raise result
        return task, *result

    def _work(self) -> None:
        while task := self._tasks.get():
            started = time.monotonic()
            try:
                self._results.put((task.run(), started, time.monotonic() - started))
            except Exception as error:
                self._results.put(error)
            del task  # It would keep its model in memory while we wait.
            os.write(self._signal, b".")

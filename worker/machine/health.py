"""A file that says how a worker is, for a container's health check."""

import logging
import os
from pathlib import Path

log = logging.getLogger(__name__)

_SECONDS = 2.0


class HealthFile:
    """Holds `joined` or `waiting`. Its time shows that the worker's loop still turns."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._state, self._written_at = path, "", 0.0
        if path and path.is_file():  # From an earlier run.
            self._write("")

    def say(self, is_joined: bool, now: float) -> None:
        state = "joined\n" if is_joined else "waiting\n"
        if state != self._state or now - self._written_at > _SECONDS:
            self._state, self._written_at = state, now
            self._write(state)

    def _write(self, state: str) -> None:
        if not self._path:
            return
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
                file.write(state)  # Over the old one, so that no check finds it empty.
                file.truncate()
        except OSError as error:
            log.error("Cannot write the health file %s: %s.", self._path, error.strerror)
            self._path = None

"""The workers' spans as one timeline, in the Trace Event format that Perfetto opens.

The file is a JSON array that grows as spans arrive. The format lets its closing bracket be
missing, so it opens while the server runs, and after a crash.
"""

import json
import logging
import time
from contextlib import suppress
from typing import Any

from ...bridge.messages.membership import Span

log = logging.getLogger(__name__)

_TRACKS = "steps", "bridge"


class TraceError(Exception):
    """The message is one line that says what to change."""


class Trace:
    def __init__(self, path: str | None) -> None:
        self._started = time.time()
        self._workers: dict[str, int] = {}
        self._file = None
        if path is not None:
            try:
                self._file = open(path, "w")  # noqa: SIM115
            except OSError as error:
                message = f"cannot write {path} ({error.strerror}); give --trace another file"
                raise TraceError(message) from None
        self._append("[" + json.dumps(_metadata("process_name", 0, 0, "twinpool trace, format 1")))

    def write(self, worker: str, spans: list[Span]) -> None:
        if not self._file:
            return
        events: list[dict[str, Any]] = []
        if worker not in self._workers:
            pid = self._workers[worker] = len(self._workers) + 1
            events.append(_metadata("process_name", pid, 0, worker))
            events += [_metadata("thread_name", pid, *track) for track in enumerate(_TRACKS, 1)]
        events += [self._event(self._workers[worker], s) for s in spans if s.track in _TRACKS]
        self._append("".join(f",\n{json.dumps(event)}" for event in events))

    def close(self) -> None:
        self._append("]\n")
        self._stop()

    def _event(self, pid: int, span: Span) -> dict[str, Any]:
        shape = {"ph": "X", "dur": 1e6 * span.seconds} if span.seconds else {"ph": "i", "s": "t"}
        return shape | {
            "name": span.name,
            "pid": pid,
            "tid": 1 + _TRACKS.index(span.track),
            "ts": 1e6 * (span.start - self._started),
            "args": span.details,
        }

    def _append(self, text: str) -> None:
        try:
            if self._file:
                self._file.write(text)
                self._file.flush()
        except OSError as error:
            log.error("The trace ends here: %s.", error.strerror)
            self._stop()

    def _stop(self) -> None:
        file, self._file = self._file, None
        with suppress(OSError):
            if file:
                file.close()


def _metadata(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}

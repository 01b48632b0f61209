"""What a worker did since its last heartbeat: its steps, and for a trace its messages too."""

import time

from msgspec.structs import replace

from ..bridge.messages.base import Message
from ..bridge.messages.membership import Heartbeat, Span
from ..bridge.messages.names import KINDS, TRACE_NAMES
from ..engine.executors.base import Task


class Timeline:
    def __init__(self, with_messages: bool) -> None:
        self._with_messages = with_messages
        self._spans: list[Span] = []
        self._to_wall_clock = time.time() - time.monotonic()

    def task(self, task: Task, started: float, seconds: float) -> None:
        details = {"rows": task.rows}
        if step := task.step:
            details |= {
                "sequences": len(step.work),
                "draft tokens": sum(len(each.draft) for each in step.work),
                "sequences with drafts": sum(bool(each.draft) for each in step.work),
                "cores": step.cores,
                "cached": step.load.cached,
                "attended": step.load.attended,
                "outputs": sum(part.outputs for part in step.slices),
            }
        start = started + self._to_wall_clock
        self._spans.append(Span("steps", task.name, start, seconds, details))

    def message(self, message: Message, sent: bool, size: int) -> None:
        if self._with_messages and type(message) in KINDS:
            kind = TRACE_NAMES.get(type(message), type(message).__name__)
            name = f"{'send' if sent else 'receive'} {kind}"
            now = time.monotonic() + self._to_wall_clock
            self._spans.append(Span("bridge", name, now, 0.0, {"bytes": size}))

    def added_to(self, heartbeat: Heartbeat, now: float) -> Heartbeat:
        spans, self._spans = self._spans, []
        return replace(heartbeat, spans=spans, clock=now + self._to_wall_clock)

"""What a worker did since its last heartbeat: its steps, and for a trace its messages too."""

import time

from msgspec.structs import replace

from ..bridge.messages import DRAFT_MESSAGES, KV_MESSAGES, Heartbeat, Message, Span
from .base import Turn


class Timeline:
    def __init__(self, with_messages: bool) -> None:
        self._with_messages = with_messages
        self._spans: list[Span] = []
        self._to_wall_clock = time.time() - time.monotonic()

    def step(self, turn: Turn, is_target: bool, started: float, seconds: float) -> None:
        work = turn.step.work
        details = {
            "sequences": len(work),
            "rows": turn.step.load.rows,
            "draft tokens": sum(len(each.draft) for each in work),
            "sequences with drafts": sum(bool(each.draft) for each in work),
            "cores": turn.step.cores,
        }
        if not is_target:
            name = "draft"
        elif any(each.count > 1 for each in work):
            name = "prompt"
        else:
            name = "verify" if details["draft tokens"] else "decode"
        self._spans.append(Span("steps", name, started + self._to_wall_clock, seconds, details))

    def message(self, message: Message, sent: bool, size: int) -> None:
        if self._with_messages and isinstance(message, (*KV_MESSAGES, *DRAFT_MESSAGES)):
            name = f"{'send' if sent else 'receive'} {type(message).__name__}"
            now = time.monotonic() + self._to_wall_clock
            self._spans.append(Span("bridge", name, now, 0.0, {"bytes": size}))

    def added_to(self, heartbeat: Heartbeat, now: float) -> Heartbeat:
        spans, self._spans = self._spans, []
        return replace(heartbeat, spans=spans, clock=now + self._to_wall_clock)

"""What a worker did since its last heartbeat, when the router is writing a trace."""

import time

from ..bridge.messages import DRAFT_MESSAGES, KV_MESSAGES, Message, Span
from .base import Turn


class Timeline:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._spans: list[Span] = []
        self._to_wall_clock = time.time() - time.monotonic()

    def step(self, turn: Turn, is_target: bool, started: float, seconds: float) -> None:
        if not self._enabled:
            return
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
        if self._enabled and isinstance(message, (*KV_MESSAGES, *DRAFT_MESSAGES)):
            name = f"{'send' if sent else 'receive'} {type(message).__name__}"
            now = time.monotonic() + self._to_wall_clock
            self._spans.append(Span("bridge", name, now, 0.0, {"bytes": size}))

    def take(self) -> list[Span]:
        spans, self._spans = self._spans, []
        return spans

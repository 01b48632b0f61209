"""A streamed answer, read from its bytes and their times. No I/O and no clock."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from .errors import ServerError

_LONGEST_CAUSE = 300

OnText = Callable[[str, str], object]


@dataclass
class TimedAnswer:
    """Times are in seconds since the request was sent."""

    chunks: list[float] = field(default_factory=list)  # When each chunk with text arrived.
    text: str = ""  # Without the reasoning.
    report: dict[str, Any] = field(default_factory=dict)  # The event that had the usage.
    seconds: float = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: str | None = None
    path: str | None = None
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return len(self.chunks) if self.completion_tokens is None else self.completion_tokens

    @property
    def ttft(self) -> float | None:
        return self.chunks[0] if self.chunks else None

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunks)]

    @property
    def time_per_output_token(self) -> float | None:
        """None if the whole answer arrived at once."""
        if self.output_tokens < 2 or not any(self.gaps):
            return None
        return (self.chunks[-1] - self.chunks[0]) / (self.output_tokens - 1)


class StreamReader:
    """Fills an answer in from server-sent events. `on_text` gets each content and reasoning."""

    def __init__(self, answer: TimedAnswer, on_text: OnText | None = None) -> None:
        self._answer, self._on_text = answer, on_text
        self._unended = b""
        self._began = False
        self._done = False

    def feed(self, data: bytes, seconds: float) -> None:
        # As bytes, since `str.splitlines` would also split at U+2028.
        *lines, self._unended = (self._unended + data).replace(b"\r", b"\n").split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"error":
                raise ServerError(error_message(value))
            if name == b"data" and value.strip():
                self._began = True
                self._event(value.strip(), seconds)

    def end(self, seconds: float) -> None:
        self.feed(b"\n", seconds)
        if not self._began:
            raise ServerError("the reply is not a stream of events")
        if not (self._done or self._answer.finish_reason):
            raise ServerError("the stream ended before the answer did")

    def _event(self, data: bytes, seconds: float) -> None:
        if data == b"[DONE]":
            self._done = True
            return
        try:
            event = json.loads(data)
            if event.get("error") or event.get("object") == "error":
                raise ServerError(error_message(data))
            self._chunk(event, seconds)
        except (ValueError, TypeError, AttributeError):
            raise ServerError("an event is not a chunk in OpenAI's format") from None

    def _chunk(self, event: dict[str, Any], seconds: float) -> None:
        answer = self._answer
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            content = choice.get("text") or delta.get("content") or ""
            # A user sees reasoning arrive too, and usage counts it. Servers differ in its name.
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            if content or reasoning:
                answer.chunks.append(seconds)
                answer.text += str(content)  # Some servers send a list of parts.
                if self._on_text:
                    self._on_text(content, reasoning)
            answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
        if answer.finish_reason in ("error", "abort"):
            raise ServerError(f"the answer ended with the reason {answer.finish_reason!r}")
        usage = event.get("usage") or {}
        answer.report = event if usage else answer.report
        if usage.get("prompt_tokens"):
            answer.prompt_tokens = int(usage["prompt_tokens"])
        if usage.get("completion_tokens"):
            answer.completion_tokens = int(usage["completion_tokens"])


def error_message(body: bytes) -> str:
    """One line, from OpenAI's shape of error or from whatever else a server or a proxy sent."""
    message: Any = body.decode(errors="replace")
    try:
        found = json.loads(message)
    except ValueError:
        found = message
    for name in "error", "detail", "message":
        if isinstance(found, dict) and found.get(name):
            found = found[name]
    text = " ".join((found if isinstance(found, str) else message).split())
    return "".join(filter(str.isprintable, text[:_LONGEST_CAUSE])) or "no reason was given"

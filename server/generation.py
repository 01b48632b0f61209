"""One request, from its first token to its end: its text, its counts and its latencies."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ..bridge.messages import Finish, Sampling, Tokens
from .dispatch import Dispatcher
from .errors import ApiError
from .metrics import Metrics
from .routing import Path
from .text import Detokenizer, StopStrings


@dataclass(frozen=True)
class Order:
    prompt: list[int]
    limit: int
    sampling: Sampling
    path: Path | None
    arrived_at: float


@dataclass(frozen=True)
class Piece:
    text: str
    finish: Finish | None


class Generation:
    def __init__(
        self,
        order: Order,
        detokenizer: Detokenizer,
        stops: StopStrings,
        dispatcher: Dispatcher,
        metrics: Metrics,
    ) -> None:
        self.prompt_tokens = len(order.prompt)
        self.completion_tokens = 0
        self._detokenizer = detokenizer
        self._stops = stops
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._first_at = self._last_at = order.arrived_at
        self._ended = False
        # Bounded by the request's limit on tokens, however slowly the client reads.
        self._pieces: asyncio.Queue[Piece | ApiError] = asyncio.Queue()
        self._request = dispatcher.submit(
            order.prompt, order.limit, order.sampling, order.path, self, time.monotonic()
        )
        self.path = self._request.placement.path

    async def pieces(self) -> AsyncIterator[Piece]:
        """Up to and including the one that finishes. Raises ApiError if the request fails."""
        while True:
            piece = await self._pieces.get()
            if isinstance(piece, ApiError):
                raise piece
            yield piece
            if piece.finish:
                return

    def abandon(self) -> None:
        """The client has left, or has all that it wants. Synchronous, so it survives a cancel."""
        self._end("abort")

    def on_tokens(self, tokens: Tokens, now: float) -> None:
        self._measure(tokens, now)
        text, finish = "", tokens.finish
        for count, token in enumerate(tokens.tokens, 1):
            self.completion_tokens += 1
            if finish == "stop" and count == len(tokens.tokens):
                break  # An end token counts, and has no text.
            text += self._stops.push(self._detokenizer.push(token))
            if self._stops.stopped:
                break
        if finish and not self._stops.stopped:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        if self._stops.stopped:
            finish = "stop"
        if text or finish:
            self._pieces.put_nowait(Piece(text, finish))
        if finish:
            self._end(finish)

    def on_error(self, error: ApiError) -> None:
        self._pieces.put_nowait(error)
        self._end("error")

    def _measure(self, tokens: Tokens, now: float) -> None:
        metrics, path = self._metrics, self.path
        if self.completion_tokens:
            metrics.time_between_tokens.labels(path).observe(now - self._last_at)
        else:
            metrics.time_to_first_token.labels(path).observe(now - self._last_at)
            self._first_at = now
        self._last_at = now
        if tokens.drafted:
            metrics.drafted.labels(path).inc(tokens.drafted)
            metrics.accepted.labels(path).inc(tokens.accepted)

    def _end(self, reason: str) -> None:
        if self._ended:
            return
        self._ended = True
        self._dispatcher.abort(self._request, time.monotonic())
        self._metrics.requests.labels(self.path, reason).inc()
        if self.completion_tokens > 1:
            mean = (self._last_at - self._first_at) / (self.completion_tokens - 1)
            self._metrics.time_per_output_token.labels(self.path).observe(mean)

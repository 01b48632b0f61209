"""Sending a generation to its client, whole or as server-sent events."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .api.fields import Json
from .api.writer import Writer
from .errors import ApiError, ClientLeft
from .generation import Generation

PATH_HEADER = "X-Twinpool-Path"
REASON_HEADER = "X-Twinpool-Reason"
WARNING_HEADER = "X-Twinpool-Warning"
KEEP_ALIVE_SECONDS = 5.0  # Proxies and clients give up on a silent connection.

T = TypeVar("T")


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def is_anthropic(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages")


def error_response(
    error: ApiError, scope: Scope, headers: dict[str, str] | None = None
) -> Response:
    """In the shape of the API that the request was for."""
    body = error.body
    if is_anthropic(scope):
        body = error.anthropic_body | {"request_id": scope["log"].id}
    return json_response(body, error.status, (headers or {}) | error.headers)


async def unless_client_leaves(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """For a request whose body has been read. If its client disconnects, `work` is cancelled."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientLeft
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


class Reply(Response):
    """Aborts the generation if the client disconnects, which a plain handler never notices."""

    def __init__(self, generation: Generation, writer: Writer, warning: str) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._warning = warning
        self._timer: asyncio.TimerHandle | None = None
        self._silent_ticks = 0  # Of that timer.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._stream(send) if self._writer.stream else self._whole(scope, receive, send)
        try:
            with suppress(ClientLeft):
                await unless_client_leaves(answer, receive)
        finally:
            if self._timer:
                self._timer.cancel()
            self._generation.end("abort")

    @property
    def _own_headers(self) -> dict[str, str]:
        """A stream sends them at its start, and a whole reply after any failover."""
        headers = {PATH_HEADER: self._generation.path, REASON_HEADER: self._generation.reason}
        return headers | ({WARNING_HEADER: self._warning} if self._warning else {})

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        while not generation.is_over:
            for delta in await generation.next_deltas():
                self._writer.add(delta)
        if generation.error:
            response = error_response(generation.error, scope, self._own_headers)
        else:
            response = json_response(self._writer.whole(generation.usage()), 200, self._own_headers)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        generation, writer = self._generation, self._writer
        headers = self._own_headers | {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",  # Or nginx holds the events back.
        }
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

        def framed(events: list[Json]) -> bytes:
            return b"".join(map(writer.frame, events))

        self._keep_alive()
        data = framed(writer.opening(generation.usage()))
        while not generation.is_over:
            await send({"type": "http.response.body", "body": data, "more_body": True})
            deltas = await generation.next_deltas()
            data = framed([event for delta in deltas for event in writer.add(delta)])
            if data or self._silent_ticks > 1:
                data, self._silent_ticks = data or writer.keep_alive, int(not data)
        error = generation.error
        data += framed(writer.failure(error) if error else writer.closing(generation.usage()))
        await send({"type": "http.response.body", "body": data + writer.terminator})

    def _keep_alive(self) -> None:
        """Wake a stream that has been silent. A timer for each token would cost more than it."""
        self._silent_ticks += 1
        if self._silent_ticks > 1:
            self._generation.wake()
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._keep_alive)

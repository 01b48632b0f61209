"""What every request passes through: its id, the API key, CORS, the access log and a write timeout.

This is plain ASGI, since behind Starlette's HTTP middleware no handler sees its client leave.
"""

import asyncio
import logging
import re
import secrets
import time
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .errors import ApiError
from .generation import Generation
from .monitoring import pages
from .replies import PATH_HEADER, REASON_HEADER, WARNING_HEADER, error_response

log = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"
UNREAD_SECONDS = 30.0

_OPEN_ROUTES = "/health", "/metrics", *pages.ROUTES
_POLLED_ROUTES = *_OPEN_ROUTES, "/workers", "/status", "/status/recent"  # They would drown the log.
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:/=+-]{1,128}")


@dataclass
class RequestLog:
    """What the access log says of a request. Never its prompt or its output."""

    id: str
    arrived_at: float
    status: int | None = None
    generation: Generation | None = None
    warning: str | None = None


def with_middleware(app: ASGIApp, api_key: str | None, origins: list[str]) -> ASGIApp:
    app = _with_api_key(app, api_key) if api_key else app
    if origins:  # Outside the key, which a browser's preflight does not carry.
        exposed = [ID_HEADER, PATH_HEADER, REASON_HEADER, WARNING_HEADER, "Retry-After"]
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=exposed)
    return _with_access_log(app)


def _with_api_key(app: ASGIApp, api_key: str) -> ASGIApp:
    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = secrets.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if (matches and scheme.lower() == "bearer") or scope["path"] in _OPEN_ROUTES:
            await app(scope, receive, send)
        else:
            error = ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
            await error_response(error, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    return check


def _with_access_log(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(ID_HEADER, "")
        id = given if _PLAIN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        entry = scope["log"] = RequestLog(id, time.monotonic())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", id.encode())]
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in _POLLED_ROUTES:
                level = logging.WARNING if entry.warning else logging.INFO
                log.log(level, _log_line(entry, scope))

    return serve


def _log_line(entry: RequestLog, scope: Scope) -> str:
    route = getattr(scope.get("route"), "path", "-")  # The URL itself is the client's text.
    words = [entry.id, scope["method"], route, str(entry.status or "-")]
    words.append(f"{1000 * (time.monotonic() - entry.arrived_at):.0f}ms")
    if generation := entry.generation:
        usage = generation.usage()
        timings = usage.timings
        words.append(
            f"path={timings.path} end={generation.outcome} prompt={usage.prompt} "
            f"cached={usage.cached} output={usage.completion} "
            f"drafts={timings.draft_tokens_accepted}/{timings.draft_tokens} "
            f"queue={timings.queue_ms:.0f}ms prefill={timings.prefill_ms:.0f}ms "
            f"transfer={timings.transfer_ms:.0f}ms decode={timings.decode_ms:.0f}ms "
            f"failovers={timings.failovers} ({timings.reason})"
        )
    if entry.warning:
        words.append(entry.warning)
    return " ".join(words)


class Connection(HttpToolsProtocol):
    """Drops a client that has stopped reading. ASGI has no way to, and it would hold a sequence."""

    _deadline: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._deadline:
            self._deadline.cancel()

    def _check_reading(self, unsent_before: int | None = None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._deadline = self.loop.call_later(UNREAD_SECONDS, self._check_reading, unsent)

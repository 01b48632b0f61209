"""What every request passes through: its route, its id, the API key, CORS and the access log.

This is plain ASGI, since behind Starlette's HTTP middleware no handler sees its client leave.
"""

import logging
import re
import secrets
import time
from dataclasses import asdict, dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError
from .generation import Generation
from .monitoring import pages
from .replies import PATH_HEADER, REASON_HEADER, WARNING_HEADER, error_response, is_anthropic

log = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"

_OPEN_ROUTES = "/health", "/metrics", *pages.ROUTES
_POLLED_ROUTES = *_OPEN_ROUTES, "/workers", "/status", "/status/recent"  # They would drown the log.
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:/=+-]{1,128}")
# A base URL may lack /v1, have it twice, or be the whole of a route. Cohere's clients add /v2.
_BASE_SEGMENTS = {
    "v1",
    "v2",
    "chat",
    "completions",
    "responses",
    "messages",
    "embeddings",
    "rerank",
}
_MOST_SEGMENTS = 16


@dataclass
class RequestLog:
    """What the access log says of a request. Never its prompt or its output."""

    id: str
    arrived_at: float
    status: int | None = None
    generation: Generation | None = None
    error: ApiError | None = None
    warning: str = ""
    model: str | None = None  # If the server has several.


def with_middleware(
    app: ASGIApp, routes: list[str], api_key: str | None, origins: list[str]
) -> ASGIApp:
    app = _with_api_key(app, api_key) if api_key else app
    if origins:  # Outside the key, which a browser's preflight does not carry.
        exposed = [ID_HEADER, PATH_HEADER, REASON_HEADER, WARNING_HEADER, "Retry-After"]
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=exposed)
    return _with_any_base_url(_with_access_log(app), routes)


def _with_any_base_url(app: ASGIApp, routes: list[str]) -> ASGIApp:
    known = set(routes)

    def meant(path: str) -> str:
        if path in known:
            return path
        if model := re.fullmatch("/+(?:v1/*)*models/([^/].*|/.+)", path):  # Names hold slashes.
            return f"/v1/models/{model[1]}"
        segments = re.sub("^/+v1", "/v1/", path).split("/", _MOST_SEGMENTS)
        segments = [segment for segment in segments if segment]
        for base in range(len(segments)):
            ending = "/".join(segments[base:])
            if route := next((r for r in (f"/v1/{ending}", f"/{ending}") if r in known), None):
                return route
            if segments[base] not in _BASE_SEGMENTS:
                break
        return path

    async def correct(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = meant(scope["path"])
        await app(scope, receive, send)

    return correct


def _with_api_key(app: ASGIApp, api_key: str) -> ASGIApp:
    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", "")
        keys = (key.strip().encode("latin-1") for key in given)
        matches = any(secrets.compare_digest(key, api_key.encode()) for key in keys)
        if matches or scope["path"] in _OPEN_ROUTES:
            await app(scope, receive, send)
        else:
            error = ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
            scope["log"].error = error
            await error_response(error, scope, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    return check


def _with_access_log(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(ID_HEADER, "")
        id = given if _PLAIN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        entry = scope["log"] = RequestLog(id, time.monotonic())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                names = b"x-request-id", *[b"request-id"] * is_anthropic(scope)
                message["headers"] = [*message["headers"], *((x, id.encode()) for x in names)]
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in _POLLED_ROUTES:
                _log(entry, scope)

    return serve


def _log(entry: RequestLog, scope: Scope) -> None:
    generation = entry.generation
    error = entry.error or (generation.error if generation else None)
    level = logging.WARNING if entry.warning else logging.INFO
    if error and error.status >= 500:
        level = logging.ERROR
    route = getattr(scope.get("route"), "path", "-")  # The URL itself is the client's text.
    duration = round(1000 * (time.monotonic() - entry.arrived_at))
    # The same facts as a line of text, and for `--log-format json`.
    words = [f"{entry.id} {scope['method']} {route} {entry.status or '-'} {duration}ms"]
    fields: dict[str, object] = {"request_id": entry.id, "method": scope["method"], "route": route}
    fields |= {"status": entry.status, "duration_ms": duration}
    if entry.model:
        fields["model"] = entry.model
        words.append(f"model={entry.model}")
    if error:
        fields["error"] = error.code or error.body["error"]["type"]
        words.append(f"error={fields['error']}")
    if generation:
        usage = generation.usage()
        timings = usage.timings
        counts = {"prompt": usage.prompt, "cached": usage.cached, "output": usage.completion}
        fields |= {"end": generation.outcome} | asdict(timings)
        fields |= {f"{name}_tokens": count for name, count in counts.items()}
        words.append(
            f"path={timings.path} end={generation.outcome} prompt={usage.prompt} "
            f"cached={usage.cached} output={usage.completion} "
            f"drafts={timings.draft_tokens_accepted}/{timings.draft_tokens} "
            f"queue={timings.queue_ms:.0f}ms prefill={timings.prefill_ms:.0f}ms "
            f"transfer={timings.transfer_ms:.0f}ms decode={timings.decode_ms:.0f}ms "
            f"failovers={timings.failovers} ({timings.reason})"
        )
    if entry.warning:
        fields["warning"] = entry.warning
        words.append(entry.warning)
    log.log(level, " ".join(words), extra={"fields": fields})

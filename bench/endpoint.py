"""An OpenAI-compatible server: where it is, which model it has, and one timed request to it."""

import os
import re
import ssl
import time
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

from .errors import BenchError, ServerError
from .stream import StreamReader, TimedAnswer, error_message

_PATH_HEADER = "X-Twinpool-Path"
_CONNECT_SECONDS = 30
# Under the 5 s after which common servers hang up, so that no request is sent just as they do.
_KEEP_ALIVE_SECONDS = 2


@dataclass(frozen=True)
class Endpoint:
    url: str  # As `api_root` gives it.
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    path: str | None = None
    route: Literal["chat", "completions"] = "chat"
    temperature: float = 0
    timeout: float = 600
    cache_salt: str | None = None


def api_root(text: str) -> str:
    """The URL that `/models` and `/chat/completions` are under."""
    text = text.strip()
    wrong = BenchError(f"{text!r} is not a server's URL, such as http://127.0.0.1:8000")
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except (httpx.InvalidURL, ValueError):
        raise wrong from None
    if url.userinfo or url.query:  # Either may hold a secret, and reports name the URL.
        raise BenchError("give the URL without a user or a query; a key goes in --api-key")
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise wrong
    path = re.sub(r"/(chat/completions|completions|models)$", "", url.path.rstrip("/"))
    if not re.search(r"/v\d\w*(/|$)", path):
        path += "/v1"
    return str(url.copy_with(path=path, fragment=None))


def connect(endpoint: Endpoint) -> httpx.AsyncClient:
    headers = {"Accept-Encoding": "identity"}  # A compressor would hold chunks back.
    if key := (endpoint.api_key or "").strip():
        if not (key.isascii() and key.isprintable()):
            raise BenchError("--api-key holds a character that HTTP cannot send")
        headers["Authorization"] = f"Bearer {key}"
    if endpoint.path:
        headers[_PATH_HEADER] = endpoint.path
    local = httpx.URL(endpoint.url).host in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
    return httpx.AsyncClient(
        base_url=endpoint.url,
        headers=headers,
        timeout=httpx.Timeout(endpoint.timeout, connect=min(endpoint.timeout, _CONNECT_SECONDS)),
        # A bound on connections would queue requests here, and lighten the load in silence.
        limits=httpx.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE_SECONDS),
        trust_env=not local,  # A proxy cannot reach this machine's loopback.
    )


async def only_model(client: httpx.AsyncClient) -> str:
    url = f"{client.base_url}models"
    try:
        reply = await client.get("models")
    except httpx.HTTPError as error:
        raise BenchError(f"cannot reach {url}: {_cause(error)}") from None
    if not reply.is_success:
        advice = "--api-key" if reply.status_code in (401, 403) else "the URL, or give --model"
        raise BenchError(f"{url} answered {_refusal(reply)}; check {advice}")
    try:
        listed = reply.json()["data"]
        models = [str(x["id"]) for x in listed if x.get("task", "generate") == "generate"]
    except (AttributeError, ValueError, TypeError, KeyError):
        models = []
    if not models:
        raise BenchError(f"{url} lists no model; check the URL, or give --model")
    if len(models) > 1:
        names = ", ".join(models[:8]) + (", ..." if models[8:] else "")
        raise BenchError(f"the server has {len(models)} models; give --model, one of {names}")
    return models[0]


async def timed_request(
    client: httpx.AsyncClient, endpoint: Endpoint, prompt: str, max_tokens: int
) -> TimedAnswer:
    """Never raises: a failure is the answer's `error`, beside whatever had arrived before it."""
    body: dict[str, Any] = {
        "model": endpoint.model,
        "max_tokens": max_tokens,
        "temperature": endpoint.temperature,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if endpoint.cache_salt:
        body["cache_salt"] = endpoint.cache_salt
    if endpoint.route == "chat":
        route, body["messages"] = "chat/completions", [{"role": "user", "content": prompt}]
    else:
        route, body["prompt"] = "completions", prompt
    answer = TimedAnswer()
    reader = StreamReader(answer)
    sent = time.perf_counter()
    try:
        async with client.stream("POST", route, json=body) as reply:
            answer.path = reply.headers.get(_PATH_HEADER)
            if not reply.is_success:
                await reply.aread()
                raise ServerError(_refusal(reply))
            async for data in reply.aiter_bytes():
                reader.feed(data, time.perf_counter() - sent)
            reader.end(time.perf_counter() - sent)
    except ServerError as error:
        answer.error = str(error)
    except httpx.HTTPError as error:
        answer.error = _cause(error)
    answer.seconds = time.perf_counter() - sent
    return answer


def _refusal(reply: httpx.Response) -> str:
    if reply.has_redirect_location:
        return f"HTTP {reply.status_code}: moved to {reply.headers['location']}"
    page = "html" in reply.headers.get("content-type", "")
    message = reply.reason_phrase if page or not reply.content else error_message(reply.content)
    return f"HTTP {reply.status_code}: {message}"


def _cause(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.ConnectTimeout):
        return "timed out while connecting"
    if isinstance(error, httpx.TimeoutException):
        return "the server was silent for longer than --timeout"
    # httpx says "All connection attempts failed", or nothing. The system's reason is underneath.
    inner: BaseException | None = error
    while inner and not isinstance(inner, ssl.SSLError):
        if isinstance(inner, OSError) and (inner.errno or 0) > 0:
            return os.strerror(inner.errno or 0)
        if isinstance(inner, BaseExceptionGroup):
            inner = inner.exceptions[0]
        else:
            inner = inner.__cause__ or inner.__context__
    return str(error) or type(error).__name__

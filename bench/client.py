"""A client of a running server: a streamed chat, timed as its user sees it, and its metrics."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from .errors import ServerError
from .stream import OnText, StreamReader, TimedAnswer, error_message

_TIMEOUT = httpx.Timeout(60, connect=5)  # A stream that only waits sends keep-alives.
_POLL_SECONDS = 0.1


def connect(url: str, api_key: str | None) -> httpx.Client:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
    try:
        return httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT, trust_env=False)
    except httpx.InvalidURL as error:
        raise ServerError(f"{url!r} is not a URL ({error})") from None


def get(client: httpx.Client, route: str) -> Any:
    with _request(client, "GET", route) as reply:
        return json.loads(reply.read())


def served_model(client: httpx.Client) -> str:
    """The first that generates text."""
    models = get(client, "/v1/models")["data"]
    return min(models, key=lambda model: model.get("task", "generate") != "generate")["id"]


def timed_chat(
    client: httpx.Client,
    body: dict[str, Any],
    path: str | None = None,
    on_text: OnText | None = None,
) -> TimedAnswer:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"X-Twinpool-Path": path} if path else {}
    answer, sent = TimedAnswer(), time.perf_counter()
    reader = StreamReader(answer, on_text)
    with _request(client, "POST", "/v1/chat/completions", json=body, headers=headers) as reply:
        for data in reply.iter_bytes():
            reader.feed(data, time.perf_counter() - sent)
    return answer


@contextmanager
def _request(
    client: httpx.Client, method: str, route: str, **options: Any
) -> Iterator[httpx.Response]:
    try:
        with client.stream(method, route, **options) as reply:
            if not reply.is_success:
                raise ServerError(f"{reply.status_code}: {error_message(reply.read())}")
            yield reply
    except (httpx.HTTPError, ValueError) as error:
        raise ServerError(
            f"no usable answer from {client.base_url} ({error}); is it serving there?"
        ) from None


def idle_metrics(client: httpx.Client) -> str:
    """/metrics, once no KV block is in use. A worker reports its counts as it frees its last."""
    while metric(page := client.get("/metrics").text, "twinpool_kv_blocks_in_use"):
        time.sleep(_POLL_SECONDS)
    return page


def metric(page: str, name: str, **labels: str) -> float:
    """The sum of the series on a /metrics page that have this name and these labels."""
    # Parsing the whole page is slow.
    page = "\n".join(line for line in page.splitlines() if line.startswith(name))
    return sum(
        sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )

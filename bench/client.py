"""A streamed chat, timed as its user would see it, and a reading of a server's metrics."""

import json
import time
from collections.abc import Iterator
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families


def stream_chat(
    client: httpx.Client, body: dict[str, Any], headers: dict[str, str]
) -> Iterator[tuple[float, str]]:
    """Each piece of the answer, with the seconds since the request was sent."""
    sent = time.perf_counter()
    request = body | {"stream": True}
    with client.stream("POST", "/v1/chat/completions", json=request, headers=headers) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            if not line.startswith("data: {"):
                continue
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                raise RuntimeError(event["error"]["message"])
            if text := event["choices"][0]["delta"].get("content"):
                yield time.perf_counter() - sent, text


def metric(page: str, name: str, **labels: str) -> float:
    """The sum of the series on a /metrics page that have this name and these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )

"""Hostile schemas against a real server, as a response format and as a strict tool.

python scripts/stress/fuzz.py [--count 2000] [--first-seed 0]

Fails on a 5xx, a lost worker, an answer later than 5 s, or memory past a cap. Linux only.
"""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
import psutil
import typer
from schemas import generated

from twinpool.bench.launch import serving
from twinpool.cli.options import DEFAULT_DRAFTER as MODEL

CLIENTS = 2
LATEST_SECONDS = 5.0
MOST_GROWTH = 768 << 20  # Of all the server's processes together.


@dataclass(frozen=True)
class SchemaResult:
    seed: int
    kind: str
    status: int
    seconds: float

    @property
    def is_sound(self) -> bool:
        return self.status in (200, 400)


def ask(client: httpx.Client, seed: int) -> SchemaResult:
    (kind, schema), rng = generated(seed), random.Random(seed)
    named = {"name": "f", "strict": rng.random() < 0.5}
    tool = {"type": "function", "function": named | {"parameters": schema}}
    wanted: dict[str, Any] = (
        {"tools": [tool], "tool_choice": "required"}
        if len(str(schema)) < 500 and rng.random() < 0.5  # A longer tool overflows the context.
        else {"response_format": {"type": "json_schema", "json_schema": named | {"schema": schema}}}
    )
    messages = [{"role": "user", "content": "Answer in JSON."}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 16, "seed": seed} | wanted
    reply = client.post("/v1/chat/completions", json=body)
    return SchemaResult(seed, kind, reply.status_code, reply.elapsed.total_seconds())


def memory() -> int:
    """The bytes of all the processes under this one. Shared pages count once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def main(count: int = 2000, first_seed: int = 0) -> None:
    options = "--max-context", 1024, "--host-cache", 0
    with serving(MODEL, *options) as client, ThreadPoolExecutor(CLIENTS) as pool:
        workers = {worker["id"] for worker in client.get("/workers").json()}
        before = peak = memory()
        started = time.perf_counter()
        jobs = [pool.submit(ask, client, first_seed + i) for i in range(count)]
        while wait(jobs, timeout=0.5).not_done:
            peak = max(peak, memory())
        results = [job.result() for job in jobs]
        lost = workers - {worker["id"] for worker in client.get("/workers").json()}

    for (kind, status), number in sorted(Counter((r.kind, r.status) for r in results).items()):
        slowest = max(r.seconds for r in results if (r.kind, r.status) == (kind, status))
        print(f"{kind:>9} {status}: {number:4}, the slowest in {slowest:.1f} s")
    print(
        f"{count} schemas in {time.perf_counter() - started:.0f} s; {len(lost)} workers lost; "
        f"memory grew from {before >> 20} to at most {peak >> 20} MiB"
    )
    failures = [each for each in results if not each.is_sound or each.seconds > LATEST_SECONDS]
    for failure in failures:
        print(failure)
    if failures or lost or peak - before > MOST_GROWTH:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)

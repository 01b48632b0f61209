"""Mixed requests and clients that leave, while a worker is killed or drained every few seconds.

python scripts/stress/soak.py [--requests 2000]

The requests are divided among the KV transports.
Fails unless each request that was read to its end was answered once, with the text that it has on
an undisturbed server, and no block is left in use.
"""

import json
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import psutil
import typer

from twinpool.bench.client import metric
from twinpool.bench.launch import serving
from twinpool.bench.prompts import prompt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATHS = "auto", "split", "draft", "attention", "local"
TRANSPORTS = "shm", "zmq", "nixl"
KINDS = 60  # Of request.
CLIENTS = 6
KILL_SECONDS = 4.0
SCHEMA = {"type": "array", "items": {"type": "integer"}, "maxItems": 3}


def body_of(kind: int) -> dict[str, Any]:
    rng = random.Random(kind)
    extras = [
        {},
        {"n": 2, "presence_penalty": 1},
        {"stop": ["."], "logprobs": True},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ]
    messages = [{"role": "user", "content": prompt(rng.choice([20, 100, 400]), 0, kind)}]
    usual = {"model": MODEL, "messages": messages, "seed": kind, "stream": True}
    return usual | {"max_tokens": rng.choice([1, 6, 16])} | rng.choice(extras)


def ask(client: httpx.Client, body: dict[str, Any], path: str, leave: bool) -> object:
    """Each choice's text and finish reason, or a word for what happened instead."""
    texts: dict[int, str] = {}
    headers = {"X-Twinpool-Path": path}
    with client.stream("POST", "/v1/chat/completions", json=body, headers=headers) as reply:
        if not reply.is_success:
            return f"status {reply.status_code}"
        for line in reply.iter_lines():
            if leave:
                return "left"
            if not line.startswith("data: {"):
                continue
            if "error" in (event := json.loads(line[6:])):
                return event["error"]["code"]
            (choice,) = event["choices"]
            text = choice["delta"].get("content", "") + (choice["finish_reason"] or "")
            texts[choice["index"]] = texts.get(choice["index"], "") + text
    return texts


def resident(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss >> 20


def main(requests: int = 2000) -> None:
    for transport in TRANSPORTS:
        print(f"{transport}:", flush=True)
        soak(requests // len(TRANSPORTS), transport)


def soak(requests: int, transport: str) -> None:
    options = "--draft-model", MODEL, "--max-context", 512, "--host-cache", "32MiB"
    memory = "--prefill-memory", "560MiB", "--decode-memory", "560MiB"
    pools = "--prefill-workers", 2, "--decode-workers", 2, "--kv-transport", transport
    with serving(MODEL, *options, *memory, *pools) as client, ThreadPoolExecutor(CLIENTS) as pool:
        bodies = [body_of(kind) for kind in range(KINDS)]
        expected = list(pool.map(lambda body: ask(client, body, "local", False), bodies))

        def one(number: int) -> str:
            rng = random.Random(number)
            kind, path = rng.randrange(KINDS), rng.choice(PATHS)
            body = bodies[kind] | {"cache_salt": str(rng.randrange(2))}
            answer = ask(client, body, path, leave=rng.random() < 0.1)
            if isinstance(answer, str):
                return answer
            return "same" if answer == expected[kind] else "wrong"

        # One worker of each pool is spared, so that its memory can be watched to the end.
        spared = {worker["pool"]: worker["pid"] for worker in client.get("/workers").json()}
        watched = spared | {"router": psutil.Process(spared["decode"]).ppid()}
        jobs = [pool.submit(one, number) for number in range(requests)]
        kills = quarters = 0
        while quarters < 4:
            time.sleep(KILL_SECONDS)
            pids = {worker["pid"] for worker in client.get("/workers").json()} - {*spared.values()}
            if pids:
                min(map(psutil.Process, pids), key=psutil.Process.create_time).send_signal(
                    signal.SIGTERM if kills % 3 == 2 else signal.SIGKILL
                )
                kills += 1
            if (done := sum(job.done() for job in jobs)) >= (quarters + 1) * requests / 4:
                quarters += 1
                sizes = {name: resident(pid) for name, pid in watched.items()}
                print(f"{done} requests, {kills} kills, MiB resident: {sizes}", flush=True)

        time.sleep(KILL_SECONDS)
        outcomes, page = Counter(job.result() for job in jobs), client.get("/metrics").text
        ended, blocks, failovers = (
            round(metric(page, f"twinpool_{name}"))
            for name in ("requests_total", "kv_blocks_in_use", "failovers_total")
        )
        ended -= KINDS  # Those that gave `expected`.
        moved = round(metric(page, "twinpool_migrations_total"))
        print(f"{dict(outcomes)}; {ended} ended, {failovers} failovers, {moved} migrations")
        print(f"{blocks} blocks held")
        if outcomes.keys() - {"same", "left"} or blocks or ended != requests:
            raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)

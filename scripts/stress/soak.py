"""Mixed requests and clients that leave, while a worker is killed or drained every few seconds.

python scripts/stress/soak.py [--requests 2000]

The requests are divided among four deployments: one for each KV transport, and one of free roles.
Fails unless each request that was read to its end was answered once, with the text that it has on
an undisturbed server, and no block is left in use.
"""

import json
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import httpx
import psutil
import typer

from twinpool.bench.client import metric
from twinpool.bench.launch import free_port, running, serving
from twinpool.bench.prompts import prompt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATHS = "auto", "split", "draft", "attention", "local"
TRANSPORTS = "shm", "zmq", "nixl"
KINDS = 60  # Of request.
CLIENTS = 6
KILL_SECONDS = 4.0
SCHEMA = {"type": "array", "items": {"type": "integer"}, "maxItems": 3}
OPTIONS = MODEL, "--draft-model", MODEL, "--max-context", 512
MEMORY, HOST_CACHE = "560MiB", ("--host-cache", "32MiB")


class Deployment(NamedTuple):
    client: httpx.Client
    spared: dict[str, int]  # Processes that live to the end, so that their memory can be watched.
    replace_dead: Callable[[], None] = lambda: None  # `serve` does that itself.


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
    return usual | {"max_tokens": rng.choice([1, 6, 16, 48])} | rng.choice(extras)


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


@contextmanager
def fixed_pools(transport: str) -> Iterator[Deployment]:
    memory = "--prefill-memory", MEMORY, "--decode-memory", MEMORY
    pools = "--prefill-workers", 2, "--decode-workers", 2, "--kv-transport", transport
    with serving(*OPTIONS, *HOST_CACHE, *memory, *pools) as client:
        spared = {worker["pool"]: worker["pid"] for worker in client.get("/workers").json()}
        yield Deployment(client, spared | {"router": psutil.Process(spared["decode"]).ppid()})


@contextmanager
def free_roles() -> Iterator[Deployment]:
    """Of three workers. When a pool's only one is lost, another changes its role."""
    bridge = f"tcp://127.0.0.1:{free_port()}"
    command = "worker", "--router", bridge, "--threads", 1, "--memory", MEMORY, *HOST_CACHE
    with ExitStack() as stack:
        workers = [stack.enter_context(running(*command)) for _ in range(3)]

        def replace_dead() -> None:
            workers[:] = [
                stack.enter_context(running(*command)) if w.poll() is not None else w
                for w in workers
            ]

        client = stack.enter_context(serving(*OPTIONS, "--bridge", bridge, command="router"))
        while len(joined := client.get("/workers").json()) < len(workers):
            time.sleep(0.1)
        spared = next(worker["pid"] for worker in joined if worker["pool"] == "prefill")
        yield Deployment(client, {"worker": spared}, replace_dead)


def main(requests: int = 2000) -> None:
    deployments = {name: fixed_pools(name) for name in TRANSPORTS} | {"free roles": free_roles()}
    for name, starting in deployments.items():
        print(f"{name}:", flush=True)
        with starting as deployment:
            soak(requests // len(deployments), deployment)


def soak(requests: int, deployment: Deployment) -> None:
    client, spared, replace_dead = deployment
    with ThreadPoolExecutor(CLIENTS) as pool:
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

        jobs = [pool.submit(one, number) for number in range(requests)]
        kills = quarters = 0
        while quarters < 4:
            time.sleep(KILL_SECONDS)
            replace_dead()
            pids = {worker["pid"] for worker in client.get("/workers").json()} - {*spared.values()}
            if pids:
                min(map(psutil.Process, pids), key=psutil.Process.create_time).send_signal(
                    signal.SIGTERM if kills % 3 == 2 else signal.SIGKILL
                )
                kills += 1
            if (done := sum(job.done() for job in jobs)) >= (quarters + 1) * requests / 4:
                quarters += 1
                sizes = {name: resident(pid) for name, pid in spared.items()}
                print(f"{done} requests, {kills} kills, MiB resident: {sizes}", flush=True)

        time.sleep(KILL_SECONDS)
        outcomes, page = Counter(job.result() for job in jobs), client.get("/metrics").text
        names = "requests_total", "failovers_total", "migrations_total", "role_changes_total"
        ended, failovers, moved, changes, blocks = (
            round(metric(page, f"twinpool_{name}")) for name in (*names, "kv_blocks_in_use")
        )
        ended -= KINDS  # Those that gave `expected`.
        print(f"{dict(outcomes)}; {ended} ended, {failovers} failovers, {moved} migrations")
        print(f"{changes} changes of role, {blocks} blocks held")
        if outcomes.keys() - {"same", "left"} or blocks or ended != requests:
            raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)

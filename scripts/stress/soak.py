"""Mixed requests and clients that leave, while a worker is killed or drained every few seconds.

python scripts/stress/soak.py [--requests 2000]

The requests are divided among deployments: one for each KV transport, and one of free roles.
Fails unless each request that was read to its end was answered once, with the text that it has on
an undisturbed server, and no block is left in use. Each deployment must also have migrated a chat,
and have used its transport or changed a role.
"""

import json
import random
import signal
import sys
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
TRANSPORTS = ["shm", "zmq"] + ["nixl"] * (sys.platform == "linux")  # NIXL is for Linux.
KINDS = 60  # Of request.
CLIENTS = 6
KILL_SECONDS, START_SECONDS = 4.0, 120.0
SCHEMA = {"type": "array", "items": {"type": "integer"}, "maxItems": 3}
OPTIONS = MODEL, "--draft-model", MODEL, "--max-context", 512
MEMORY, HOST_CACHE = "560MiB", ("--host-cache", "32MiB")


class Deployment(NamedTuple):
    client: httpx.Client
    spared: dict[str, int]  # Processes that live to the end, so that their memory can be watched.
    transport: str = "shm"
    replace_dead: Callable[[], None] | None = None  # `serve` does that itself.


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
        yield Deployment(
            client, spared | {"router": psutil.Process(spared["decode"]).ppid()}, transport
        )


@contextmanager
def free_roles() -> Iterator[Deployment]:
    """Of three workers. When a pool's only one is lost, another changes its role."""
    bridge = f"tcp://127.0.0.1:{free_port()}"
    command = "worker", "--router", bridge, "--threads", 1, "--memory", MEMORY, *HOST_CACHE
    with ExitStack() as stack:
        workers = [stack.enter_context(running(*command)) for _ in range(3)]
        client = stack.enter_context(serving(*OPTIONS, "--bridge", bridge, command="router"))

        def replace_dead() -> None:
            deadline = time.monotonic() + START_SECONDS
            while sum(each["state"] == "ready" for each in client.get("/workers").json()) < 3:
                if time.monotonic() > deadline:
                    raise TimeoutError("a worker did not join")
                alive = [each for each in workers if each.poll() is None]
                workers[:] = alive + [
                    stack.enter_context(running(*command)) for _ in range(3 - len(alive))
                ]
                time.sleep(0.1)

        replace_dead()
        spared = next(w["pid"] for w in client.get("/workers").json() if w["pool"] == "prefill")
        yield Deployment(client, {"worker": spared}, replace_dead=replace_dead)


def victim(client: httpx.Client, spared: dict[str, int]) -> psutil.Process | None:
    """The oldest of the smallest pool."""
    workers = client.get("/workers").json()
    sizes = Counter(worker["pool"] for worker in workers)
    found = {
        psutil.Process(w["pid"]): sizes[w["pool"]]
        for w in workers
        if w["pid"] not in spared.values()
    }
    return min(found, key=lambda each: (found[each], each.create_time()), default=None)


def main(requests: int = 2000) -> None:
    deployments = {name: fixed_pools(name) for name in TRANSPORTS} | {"free roles": free_roles()}
    for name, starting in deployments.items():
        print(f"{name}:", flush=True)
        with starting as deployment:
            soak(requests // len(deployments), deployment)


def soak(requests: int, deployment: Deployment) -> None:
    client, spared, transport, replace_dead = deployment
    with ThreadPoolExecutor(CLIENTS) as pool:
        bodies = [body_of(kind) for kind in range(KINDS)]
        expected = list(pool.map(lambda body: ask(client, body, "local", False), bodies))

        def one(number: int) -> str:
            rng = random.Random(number)
            kind, path = rng.randrange(KINDS), rng.choice(PATHS)
            # With a shared salt it has cached prefixes, and is soon drafted from a past answer.
            body = bodies[kind] | {"cache_salt": rng.choice(["a", "b", str(number), str(number)])}
            answer = ask(client, body, path, leave=rng.random() < 0.1)
            if isinstance(answer, str):
                return answer
            return "same" if answer == expected[kind] else "wrong"

        taken = Counter[str]()
        jobs = [pool.submit(one, number) for number in range(requests)]
        kills = quarters = 0
        while quarters < 4:
            time.sleep(KILL_SECONDS)
            if replace_dead:
                replace_dead()
            links = client.get("/status").json()["links"]
            taken.update(link["kv_transport"] for link in links if link["kv_transport"])
            if process := victim(client, spared):
                process.send_signal(signal.SIGKILL if kills % 2 else signal.SIGTERM)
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
        print(f"{changes} changes of role, {blocks} blocks held, KV by {dict(taken)}")
        if outcomes.keys() - {"same", "left"} or blocks or ended != requests:
            raise typer.Exit(1)
        if taken.keys() != {transport}:
            raise SystemExit(f"KV was to go by {transport}")
        if not moved or (replace_dead and not changes):
            raise SystemExit("no chat migrated, or no role changed; give it more --requests")


if __name__ == "__main__":
    typer.run(main)

"""How many streams and tokens the router relays on one core, with no model behind it.

A toy worker, in this process, sends each stream the tokens of a real text at a steady rate. The
clients are here too, so this process has one core and the router another. Linux only.
"""

import argparse
import asyncio
import json
import os
import resource
import time
from collections import deque
from contextlib import closing
from statistics import quantiles

import psutil
import uvloop

from twinpool.bench.launch import free_port, running
from twinpool.bench.prompts import prompt
from twinpool.bridge.links import Links
from twinpool.bridge.messages.attempts import Abort, Generate, Peer, Stepped, Tokens
from twinpool.bridge.messages.base import HEARTBEAT_SECONDS
from twinpool.bridge.messages.membership import Heartbeat, Hello, Join, Joined, Welcome, WorkerInfo
from twinpool.checkpoint.files import find
from twinpool.decode.role import DECODE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # For its tokenizer and template.
TURN_SECONDS = 0.002
STEP_SEQUENCES = DECODE.limits.sequences


class Stream(asyncio.Protocol):
    """A client. Each token makes one event, so the delay of each is known."""

    def __init__(self, delays: list[float]) -> None:
        self.sent_at: deque[float] = deque()
        self._delays = delays

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if data.startswith((b"HTTP/1.1 4", b"HTTP/1.1 5")):
            raise SystemExit(data.decode())
        now = time.monotonic()
        for _ in range(data.count(b'"delta":{"content"')):
            self._delays.append(now - self.sent_at.popleft())


class ToyWorker:
    def __init__(self, links: Links, bridge: str) -> None:
        self.joined = False
        self.positions: dict[str, int] = {}
        self.streams: dict[int, str] = {}  # Each client's seed is its number.
        self._info = WorkerInfo(
            "prefill", 0, "", "toy", "none", 1, 0, 10**6, 8192, "int8", find(MODEL).identity, None
        )
        self._links, self._bridge = links, bridge
        self._added: list[Tokens] = []
        self._beat_at = 0.0
        self._greet()

    def _greet(self) -> None:
        self._links.dial(Peer("router", self._bridge))
        self._links.send("router", Hello(), time.monotonic())

    async def turn(self) -> None:
        for first in range(0, len(self._added), STEP_SEQUENCES):
            step = Stepped(self._added[first : first + STEP_SEQUENCES])
            self._links.send("router", step, time.monotonic())
        self._added.clear()
        await asyncio.sleep(TURN_SECONDS)
        now, send = time.monotonic(), self._links.send
        for _, message in self._links.receive(now):
            if isinstance(message, Welcome):
                self._links.drop("router")
                self._links.dial(Peer("router", self._bridge))
                send("router", Join(self._info, message.deployment), now)
            elif isinstance(message, Joined):
                self.joined = True
            elif isinstance(message, Generate):
                self.positions[message.attempt.id] = len(message.attempt.tokens)
                self.streams[message.attempt.sampling.seed] = message.attempt.id
            elif isinstance(message, Abort):
                del self.positions[message.id]
            elif isinstance(message, Exception):
                if self.joined:
                    raise message
                self._greet()
        if self.joined and now > self._beat_at:
            send("router", Heartbeat(0, False, 0, {}), now)
            self._beat_at = now + HEARTBEAT_SECONDS

    def write(self, stream: int, token: int) -> None:
        id = self.streams[stream]
        self._added.append(Tokens(id, self.positions[id], [token]))
        self.positions[id] += 1


async def connect(port: int, number: int, delays: list[float]) -> Stream:
    messages = [{"role": "user", "content": "Tell a story."}]
    body = json.dumps({"model": MODEL, "messages": messages, "stream": True, "seed": number})
    loop = asyncio.get_running_loop()
    transport, stream = await loop.create_connection(lambda: Stream(delays), "127.0.0.1", port)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    transport.write((head + body).encode())
    return stream


async def measure(
    worker: ToyWorker, router: psutil.Process, port: int, options: argparse.Namespace
) -> None:
    text = find(MODEL).tokenizer().encode(prompt(20_000, 0, 0)).ids
    while not worker.joined:
        await worker.turn()
    await asyncio.sleep(1)  # For HTTP to come up.
    delays: list[float] = []
    streams = [await connect(port, number, delays) for number in range(options.streams)]
    while len(worker.streams) < len(streams):
        await worker.turn()

    for rate in options.rates:
        delays.clear()
        sent, total = 0, int(rate * options.seconds)
        started, cpu = time.monotonic(), sum(router.cpu_times()[:2])
        while len(delays) < total:
            due = min(total, int(rate * (time.monotonic() - started)), sent + len(streams))
            for i in range(sent, due):
                turn, number = divmod(i, len(streams))
                streams[number].sent_at.append(time.monotonic())
                worker.write(number, text[(turn + number) % len(text)])
            sent = due
            await worker.turn()
        seconds, cpu = time.monotonic() - started, sum(router.cpu_times()[:2]) - cpu
        percentiles = quantiles(delays, n=100)
        print(
            f"{len(streams)} streams, {rate} tokens/s offered: {total / seconds:.0f} relayed, "
            f"router at {cpu / seconds:.0%} of its core and {router.memory_info().rss >> 20} MiB, "
            f"delay p50 {1000 * percentiles[49]:.1f} ms, p99 {1000 * percentiles[98]:.1f} ms"
        )

    for stream in streams:  # Or the router logs an error for each, as we stop it.
        stream.transport.close()
    while worker.positions:
        await worker.turn()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--rates", type=int, nargs="+", default=[10_000, 15_000, 20_000])
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    router_core, *ours = sorted(os.sched_getaffinity(0))
    bridge, port = f"tcp://127.0.0.1:{free_port()}", free_port()
    os.sched_setaffinity(0, [router_core])  # The router inherits it.
    # The router would otherwise refuse most streams, as too many for one worker.
    settings = "--bridge", bridge, "--port", port, "--quiet", "--max-queue-time", "1000000s"
    with running("router", MODEL, *settings) as router:
        os.sched_setaffinity(0, ours)
        with closing(Links("prefill-toy")) as links:
            uvloop.run(measure(ToyWorker(links, bridge), psutil.Process(router.pid), port, options))


if __name__ == "__main__":
    main()

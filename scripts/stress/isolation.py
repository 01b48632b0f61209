"""How much a demanding client slows a plain chat, compared with an ordinary neighbour.

make bench-isolation ARGS="[NAME ...] [--rounds 7] [--model MODEL]"

The neighbour sends its request again as soon as that ends, with a schema that the server has not
seen. Each ratio is the median of the rounds'.
"""

import multiprocessing
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int
from functools import partial
from multiprocessing.synchronize import Event
from statistics import median

import httpx
import msgspec
import numpy as np
import schemas
import typer

from harness.questions import Json
from harness.trials import Names, chosen, take_turns
from twinpool.bench.client import idle_metrics, timed_chat
from twinpool.bench.launch import serving
from twinpool.bench.prompts import prompt
from twinpool.cli.options import DEFAULT_DRAFTER

CHATS, TOKENS = 5, 64  # Of the plain client, in each round.
SETTLE_SECONDS = 1.0


def chat(index: int, tokens: int) -> Json:
    messages = [{"role": "user", "content": prompt(0, 0, index)}]
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "seed": index}


def guided(schema: Json) -> Json:
    named = {"name": "f", "schema": schema | {"title": "NONCE"}}
    return chat(0, 256) | {"response_format": {"type": "json_schema", "json_schema": named}}


NEIGHBOURS: dict[str, Json] = {
    "ordinary": chat(0, 256),
    "ordinary_again": chat(0, 256),  # This shows the noise.
    "reference_chain": guided(schemas.chain(1000)),
    "optional_500": guided(schemas.optional(500)),
    "optional_4000": guided(schemas.optional(4000)),
    "slow_masks": guided(schemas.slow_masks(200)),
    "n_128": chat(0, 256) | {"n": 128},
    "n_128_guided": guided(schemas.slow_masks(3)) | {"n": 128},
    "tokenize": {"prompt": "".join(map(chr, random.choices(range(0x4E00, 0x9FA6), k=2_000_000)))},
}


def keep_sending(url: str, body: Json, begun: Event, status: c_int) -> None:
    route = "/v1/chat/completions" if "messages" in body else "/tokenize"
    content = msgspec.json.encode(body | ({"cache_salt": "NONCE"} if "messages" in body else {}))
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
        begun.set()
        while status.value in (0, 200, 400):
            fresh = content.replace(b"NONCE", uuid.uuid4().hex.encode())
            status.value = client.post(route, content=fresh).status_code


@contextmanager
def beside(client: httpx.Client, body: Json) -> Iterator[c_int]:
    """In a process of its own, so that it does not hold up our timing. Gives its last status."""
    begun, status = multiprocessing.Event(), multiprocessing.RawValue(c_int)
    arguments = str(client.base_url), body, begun, status
    process = multiprocessing.Process(target=keep_sending, args=arguments)
    process.start()
    try:
        begun.wait()
        time.sleep(SETTLE_SECONDS)
        yield status
        assert process.is_alive(), "the neighbour got an error"
    finally:
        process.kill()
        process.join()
    client.post("/tokenize", json={"prompt": "a " * 2**19})  # Waits for any large body before it.
    idle_metrics(client)


def plain_latencies(client: httpx.Client, model: str, turn: int) -> tuple[float, ...]:
    """Milliseconds: the median TTFT, the longest TTFT, and the p99 gap."""
    ttfts, gaps = [], []
    for index in range(CHATS):
        body = chat(CHATS * turn + index, TOKENS) | {"model": model, "cache_salt": uuid.uuid4().hex}
        times = timed_chat(client, body).chunks
        ttfts.append(times[0])
        gaps += np.diff(times).tolist()
    return 1000 * median(ttfts), 1000 * max(ttfts), 1000 * float(np.percentile(gaps, 99))


def main(names: Names = None, rounds: int = 7, model: str = DEFAULT_DRAFTER) -> None:
    def trial(name: str, turn: int) -> tuple[float, ...]:
        with beside(client, NEIGHBOURS[name] | {"model": model}) as status:
            return *plain_latencies(client, model, turn), status.value

    trials = {name: partial(trial, name) for name in ("ordinary", *chosen(names, NEIGHBOURS))}
    with serving(model) as client:
        plain_latencies(client, model, rounds)  # A warm-up.
        figures = take_turns(rounds, trials)
    for name, rows in figures.items():
        times, usual = (np.array(each)[:, :3] for each in (rows, figures["ordinary"]))
        (ttft, _, gap), ratios = np.median(times, axis=0), np.median(times / usual, axis=0)
        print(
            f"{name:>16}: TTFT {ttft:.0f} ms ({ratios[0]:.2f}x), at most {times[:, 1].max():.0f}; "
            f"p99 gap {gap:.1f} ms ({ratios[2]:.2f}x); "
            f"the neighbour got {sorted({row[3] for row in rows} - {0}) or 'no reply yet'}"
        )


if __name__ == "__main__":
    typer.run(main)

"""Three times the load that a server can finish, with `--max-queue-time 10s`.

python scripts/stress/overload.py [--seconds 300] [--model MODEL]
    [--characters 400] [--tokens 128] [--rounds N]

The peak is the best rate of a few fixed numbers of clients, measured before and after.
A machine can drift in five minutes, so `--rounds` takes short turns with and without overload.
"""

import asyncio
import random
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from itertools import count

import httpx
import numpy as np
import typer

from twinpool.bench.endpoint import Endpoint, api_root, connect
from twinpool.bench.launch import serving
from twinpool.bench.prompts import prompt
from twinpool.cli.options import DEFAULT_DRAFTER

OVERLOAD = 3
CONCURRENCIES = 16, 48
WINDOW_SECONDS, TURN_SECONDS = 30, 45


@dataclass(frozen=True)
class RequestResult:
    status: int
    sent: float
    ended: float
    tokens: int = 0
    queue_seconds: float = 0.0
    retry_after: int = 0


class LoadGenerator:
    def __init__(self, client: httpx.AsyncClient, model: str, characters: int, tokens: int) -> None:
        self._client, self._model = client, model
        self._characters, self._tokens = characters, tokens
        self._serials = count()

    async def ask(self) -> RequestResult:
        """Lengths vary from half to one and a half times the usual."""
        rng = random.Random(serial := next(self._serials))
        text = prompt(round(self._characters * rng.uniform(0.5, 1.5)), 0, serial)
        body = {"model": self._model, "messages": [{"role": "user", "content": text}]}
        body |= {"max_tokens": round(self._tokens * rng.uniform(0.5, 1.5)), "seed": serial}
        body["cache_salt"] = str(serial)  # Or later essays would be drafted from earlier ones.
        sent = time.perf_counter()
        reply = await self._client.post("chat/completions", json=body)
        times = reply.status_code, sent, time.perf_counter()
        if not reply.is_success:
            return RequestResult(*times, retry_after=int(reply.headers.get("retry-after", 0)))
        answer = reply.json()
        queued = answer["timings"]["queue_ms"] / 1000
        return RequestResult(*times, answer["usage"]["completion_tokens"], queued)

    async def closed_loop(self, clients: int) -> list[RequestResult]:
        results: list[RequestResult] = []
        end = time.perf_counter() + TURN_SECONDS

        async def keep_asking() -> None:
            while time.perf_counter() < end:
                results.append(result := await self.ask())
                await asyncio.sleep(result.retry_after)

        await asyncio.gather(*(keep_asking() for _ in range(clients)))
        return results

    async def open_loop(self, rate: float, seconds: float) -> list[RequestResult]:
        rng, jobs, due = random.Random(0), [], time.perf_counter()
        end = due + seconds
        while (due := due + rng.expovariate(rate)) < end:
            await asyncio.sleep(due - time.perf_counter())
            jobs.append(asyncio.create_task(self.ask()))
        return await asyncio.gather(*jobs)


def finished_in(results: list[RequestResult], start: float) -> list[RequestResult]:
    return [r for r in results if r.status == 200 and 0 <= r.ended - start < WINDOW_SECONDS]


async def rates_of(load: Awaitable[list[RequestResult]]) -> tuple[float, float]:
    """Tokens and requests a second in a turn, once the first requests are through."""
    start = time.perf_counter() + TURN_SECONDS - WINDOW_SECONDS
    done = finished_in(await load, start)
    return sum(each.tokens for each in done) / WINDOW_SECONDS, len(done) / WINDOW_SECONDS


def percentiles(values: list[float]) -> str:
    middle, high, highest = np.percentile(values or [0], [50, 99, 100])
    return f"median {middle:.2f}, p99 {high:.2f}, most {highest:.2f}"


async def alternate(load: LoadGenerator, rounds: int) -> None:
    ratios = []
    for _ in range(rounds):
        usual, requests = await rates_of(load.closed_loop(max(CONCURRENCIES)))
        overloaded, _ = await rates_of(load.open_loop(OVERLOAD * requests, TURN_SECONDS))
        print(f"{usual:.0f} tokens/s without overload, and {overloaded:.0f} with it")
        ratios.append(overloaded / usual)
    print(f"median {np.median(ratios):.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x")


async def sustain(load: LoadGenerator, seconds: int) -> None:
    before = max([await rates_of(load.closed_loop(clients)) for clients in CONCURRENCIES])
    results = await load.open_loop(OVERLOAD * before[1], seconds)
    after = max([await rates_of(load.closed_loop(clients)) for clients in CONCURRENCIES])
    starts = results[0].sent + np.arange(WINDOW_SECONDS, seconds, WINDOW_SECONDS)
    rates = [sum(r.tokens for r in finished_in(results, at)) / WINDOW_SECONDS for at in starts]
    peak = max(before[0], after[0], *rates)
    done, refused = ([r for r in results if r.status == status] for status in (200, 429))
    print(
        f"without overload: {before[0]:.0f} tokens/s before, {after[0]:.0f} after\n"
        f"{len(results)} sent: {len(done)} finished, {len(refused)} refused, "
        f"{len(results) - len(done) - len(refused)} failed\n"
        f"seconds to a 429: {percentiles([r.ended - r.sent for r in refused])}\n"
        f"Retry-After: {percentiles([r.retry_after for r in refused])}\n"
        f"seconds queued: {percentiles([r.queue_seconds for r in done])}\n"
        f"tokens/s in each {WINDOW_SECONDS} s after the first: {[round(rate) for rate in rates]}\n"
        f"against the peak: mean {np.mean(rates) / peak:.2f}x, lowest {min(rates) / peak:.2f}x"
    )


def main(
    seconds: int = 300,
    model: str = DEFAULT_DRAFTER,
    characters: int = 400,
    tokens: int = 128,
    rounds: int = 0,
) -> None:
    async def measure(url: str) -> None:
        async with connect(Endpoint(api_root(url))) as client:
            load = LoadGenerator(client, model, characters, tokens)
            await (alternate(load, rounds) if rounds else sustain(load, seconds))

    with serving(model, "--max-queue-time", "10s") as server:
        asyncio.run(measure(str(server.base_url)))


if __name__ == "__main__":
    typer.run(main)

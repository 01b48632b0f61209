"""Three times the load that a server can finish, with `--max-queue-time 10s`.

python scripts/benchmarks/overload.py [--seconds 300] [--model MODEL] [--tokens 128]

The peak is the best rate of a few fixed numbers of clients, measured before and after.
"""

import asyncio
import random
import time
from dataclasses import dataclass
from itertools import count

import httpx
import numpy as np
import typer

from twinpool.bench.endpoint import Target, api_root, connect
from twinpool.bench.launch import serving
from twinpool.bench.prompts import prompt
from twinpool.cli.options import DEFAULT_DRAFTER

OVERLOAD = 3
CONCURRENCIES = 16, 48
WINDOW_SECONDS = 30


@dataclass(frozen=True)
class Outcome:
    status: int
    sent: float
    ended: float
    tokens: int = 0
    queue_seconds: float = 0.0
    retry_after: int = 0


class Traffic:
    def __init__(self, client: httpx.AsyncClient, model: str, characters: int, tokens: int) -> None:
        self._client, self._model = client, model
        self._characters, self.tokens = characters, tokens
        self._serials = count()

    async def ask(self) -> Outcome:
        """Lengths vary from half to one and a half times the usual."""
        chance = random.Random(serial := next(self._serials))
        text = prompt(round(self._characters * chance.uniform(0.5, 1.5)), 0, serial)
        body = {"model": self._model, "messages": [{"role": "user", "content": text}]}
        body |= {"max_tokens": round(self.tokens * chance.uniform(0.5, 1.5)), "seed": serial}
        sent = time.perf_counter()
        reply = await self._client.post("chat/completions", json=body)
        times = reply.status_code, sent, time.perf_counter()
        if not reply.is_success:
            return Outcome(*times, retry_after=int(reply.headers.get("retry-after", 0)))
        answer = reply.json()
        queued = answer["timings"]["queue_ms"] / 1000
        return Outcome(*times, answer["usage"]["completion_tokens"], queued)

    async def closed_loop(self, clients: int) -> tuple[float, float]:
        """Tokens and requests a second, once the first requests are through."""
        outcomes: list[Outcome] = []
        start = time.perf_counter() + WINDOW_SECONDS / 2

        async def keep_asking() -> None:
            while time.perf_counter() < start + WINDOW_SECONDS:
                outcomes.append(outcome := await self.ask())
                await asyncio.sleep(outcome.retry_after)

        await asyncio.gather(*(keep_asking() for _ in range(clients)))
        done = finished_in(outcomes, start)
        return sum(each.tokens for each in done) / WINDOW_SECONDS, len(done) / WINDOW_SECONDS

    async def open_loop(self, rate: float, seconds: float) -> list[Outcome]:
        chance, jobs, due = random.Random(0), [], time.perf_counter()
        end = due + seconds
        while (due := due + chance.expovariate(rate)) < end:
            await asyncio.sleep(due - time.perf_counter())
            jobs.append(asyncio.create_task(self.ask()))
        return await asyncio.gather(*jobs)


def finished_in(outcomes: list[Outcome], start: float) -> list[Outcome]:
    return [o for o in outcomes if o.status == 200 and 0 <= o.ended - start < WINDOW_SECONDS]


def spread(values: list[float]) -> str:
    middle, high, highest = np.percentile(values or [0], [50, 99, 100])
    return f"median {middle:.2f}, p99 {high:.2f}, most {highest:.2f}"


async def measure(url: str, model: str, characters: int, tokens: int, seconds: int) -> None:
    async with connect(Target(api_root(url))) as client:
        traffic = Traffic(client, model, characters, tokens)
        before = max([await traffic.closed_loop(clients) for clients in CONCURRENCIES])
        outcomes = await traffic.open_loop(OVERLOAD * before[1], seconds)
        after = max([await traffic.closed_loop(clients) for clients in CONCURRENCIES])
    starts = outcomes[0].sent + np.arange(WINDOW_SECONDS, seconds, WINDOW_SECONDS)
    rates = [sum(o.tokens for o in finished_in(outcomes, at)) / WINDOW_SECONDS for at in starts]
    peak = max(before[0], after[0], *rates)
    done, refused = ([o for o in outcomes if o.status == status] for status in (200, 429))
    print(
        f"without overload: {before[0]:.0f} tokens/s before, {after[0]:.0f} after\n"
        f"{len(outcomes)} sent: {len(done)} finished, {len(refused)} refused, "
        f"{len(outcomes) - len(done) - len(refused)} failed\n"
        f"seconds to a 429: {spread([o.ended - o.sent for o in refused])}\n"
        f"Retry-After: {spread([o.retry_after for o in refused])}\n"
        f"seconds queued: {spread([o.queue_seconds for o in done])}\n"
        f"tokens/s in each {WINDOW_SECONDS} s after the first: {[round(rate) for rate in rates]}\n"
        f"against the peak: mean {np.mean(rates) / peak:.2f}x, lowest {min(rates) / peak:.2f}x"
    )


def main(
    seconds: int = 300, model: str = DEFAULT_DRAFTER, characters: int = 400, tokens: int = 128
) -> None:
    with serving(model, "--max-queue-time", "10s") as client:
        asyncio.run(measure(str(client.base_url), model, characters, tokens, seconds))


if __name__ == "__main__":
    typer.run(main)

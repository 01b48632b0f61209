"""A workload: which requests are sent, and when."""

import random
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from .trace import Request, read_trace


@dataclass(frozen=True)
class Workload:
    """One of `concurrency`, `rate` and `trace` is set."""

    requests: list[Request]
    concurrency: int | None = None  # Each request waits for a free user, not for its arrival.
    rate: float | None = None
    trace: str | None = None

    @property
    def name(self) -> str:
        if self.concurrency:
            return "1 user" if self.concurrency == 1 else f"{self.concurrency} users"
        return f"{self.rate:g}/s" if self.rate else "trace"


def at_concurrency(users: int, count: int, prompt_tokens: int, output_tokens: int) -> Workload:
    return Workload([Request(0, prompt_tokens, output_tokens)] * count, concurrency=users)


def at_rate(rate: float, count: int, prompt_tokens: int, output_tokens: int, seed: int) -> Workload:
    """One seed gives each rate the same pattern, faster or slower, so that levels compare."""
    rng = random.Random(seed)
    arrivals = accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0)
    return Workload([Request(each, prompt_tokens, output_tokens) for each in arrivals], rate=rate)


def from_trace(file: Path) -> Workload:
    return Workload(read_trace(file), trace=str(file))

"""What a simulation says of a layout, in the figures that `twinpool bench` reports."""

import random
from dataclasses import dataclass, replace
from math import ceil
from statistics import median
from typing import Literal

import numpy as np

from ...bench.load import Workload, at_concurrency, at_rate
from ...bench.trace import Request
from ..layout import Layout
from ..question import Question, Traffic
from .cluster import SimulatedRequest, Simulation

ENOUGH = 0.9  # The share of requests within the limits at which a plan meets them.

_MOST_AT_ONCE = 192  # Sequences. A larger deployment is simulated by a part of it.
_MOST_WORKERS = 8  # In a pool of that part.
_FEWEST_REQUESTS, _MOST_REQUESTS = 150, 600
_MOST_STEPS = 20_000  # Of any sequence. Past that, steps are taken in strides.
_FALLING_BEHIND = 1.1  # Answers that begin this much more slowly than requests come.


@dataclass(frozen=True)
class Miss:
    """The requests that break one limit."""

    limit: Literal["ttft", "tbt"]
    allowed: float
    share: float
    typical: float  # The median of their TTFTs or of their longest gaps, so above `allowed`.


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    rate: float  # Requests a second.
    users: float  # Open requests, on average.
    ttft: float  # Medians, and then the 99th percentiles.
    tbt: float | None
    ttft_p99: float
    tbt_p99: float | None
    speed: float | None  # Tokens/s for each user.
    throughput: float  # Output tokens/s.
    within_limits: float  # The share of requests.
    goodput: float
    misses: list[Miss]
    is_overloaded: bool = False  # Its queue grows for as long as the traffic lasts.
    bottleneck: str | None = None  # In words. Only a screened layout has one.

    @property
    def meets_limits(self) -> bool:
        return self.within_limits >= ENOUGH

    @property
    def missed(self) -> list[Miss]:
        """The limits that it fails by: each that is enough alone, or else both together."""
        if self.meets_limits:
            return []
        return [miss for miss in self.misses if miss.share > 1 - ENOUGH] or self.misses


def predict(
    question: Question, layout: Layout, rate: float, at_once: float, assured: float = 0.0
) -> Prediction:
    """For the question's own requests if it has them, or else in a steady state at `rate`.

    Up to the `assured` rate, a queue that grows during the short run is put down to chance.
    """
    traffic, (part, share) = question.traffic, _part_of(layout, at_once)
    load, share = _load_on(traffic, share, rate, at_once)
    own, strides = len(load.requests), ceil(len(load.requests) * traffic.output / _MOST_STEPS)

    # Where the part has more than its share of the prefill pool, others' prompts fill that.
    spare = part.prefill_workers / layout.prefill_workers - share
    if layout.moves_kv and not load.concurrency:
        chance, span = random.Random(1), load.requests[-1].arrival
        count = min(2 * _MOST_REQUESTS, round(own * spare / share))
        others = [Request(chance.uniform(0, span), traffic.prompt, 1) for _ in range(count)]
        load = replace(load, requests=load.requests + others)
    stride = min(4 * strides - 3, max(1, traffic.output // 16))
    calls = Simulation(question, part, stride, layout).run(load)[:own]
    assert all(call.tokens == call.request.output_tokens for call in calls), "a request was lost"

    whole_run = summary(question, layout, calls, max(call.last_at for call in calls) * share)
    if traffic.load or traffic.users:
        return whole_run
    steady = calls[own // 3 :]  # The first met an empty deployment.
    answering = np.ptp([call.first_at or 0.0 for call in steady])
    if rate > assured and answering > _FALLING_BEHIND * (steady[-1].sent - steady[0].sent):
        return replace(whole_run, within_limits=0.0, goodput=0.0, is_overloaded=True)
    return summary(question, layout, steady, len(steady) / rate)


def _load_on(traffic: Traffic, share: float, rate: float, at_once: float) -> tuple[Workload, float]:
    """About that share of the traffic, and the share that it came to."""
    lengths = traffic.prompt, traffic.output
    if traffic.load:
        load = _thinned(traffic.load, share)
        return _busiest(load), len(load.requests) / len(traffic.load.requests)
    if traffic.users:
        users = max(1, round(traffic.users * share))
        count = max(8, min(4 * users, users + _MOST_REQUESTS))
        return at_concurrency(users, count, *lengths), users / traffic.users
    count = min(_MOST_REQUESTS, max(_FEWEST_REQUESTS, ceil(3 * at_once * share)))
    load = at_rate(rate * share, count, *lengths, seed=0)
    stretch = count / (rate * share) / load.requests[-1].arrival  # To exactly that rate.
    exact = [replace(each, arrival=each.arrival * stretch) for each in load.requests]
    return replace(load, requests=exact), share


def _busiest(load: Workload) -> Workload:
    """The run of requests, short enough to simulate, that came closest together."""
    requests, count = load.requests, min(len(load.requests), _MOST_REQUESTS)
    starts = range(len(requests) - count + 1)
    first = min(starts, key=lambda at: requests[at + count - 1].arrival - requests[at].arrival)
    run, began = requests[first : first + count], requests[first].arrival
    return replace(load, requests=[replace(each, arrival=each.arrival - began) for each in run])


def _part_of(layout: Layout, at_once: float) -> tuple[Layout, float]:
    """Some of its workers, and the share of the traffic that those which decode would get."""
    moves = layout.moves_kv
    decoding = layout.decode_workers if moves else layout.prefill_workers
    kept = max(1, min(decoding, _MOST_WORKERS, int(decoding * _MOST_AT_ONCE / max(1.0, at_once))))
    while moves and kept > 1 and layout.prefill_workers * kept > _MOST_WORKERS * decoding:
        kept -= 1
    share = kept / decoding
    prefill = ceil(layout.prefill_workers * share - 1e-9)
    decode = kept if moves else min(1, layout.decode_workers)
    return replace(layout, prefill_workers=prefill, decode_workers=decode), share


def _thinned(load: Workload, share: float) -> Workload:
    kept = [r for i, r in enumerate(load.requests) if ceil(i * share) < ceil((i + 1) * share)]
    users = load.concurrency and max(1, round(load.concurrency * share))
    return replace(load, requests=kept, concurrency=users)


def summary(
    question: Question, layout: Layout, calls: list[SimulatedRequest], seconds: float
) -> Prediction:
    waits = [(call.first_at or 0.0) - call.sent for call in calls]
    ttft, ttft_p99 = np.percentile(waits, [50, 99]).tolist()
    tbt = tbt_p99 = speed = None
    if gaps := [gap for call in calls for gap in call.gaps]:
        values, counts = zip(*gaps, strict=True)
        tbt, tbt_p99 = np.percentile(
            values, [50, 99], weights=counts, method="inverted_cdf"
        ).tolist()
        paces = [sum(gap * n for gap, n in c.gaps) / (c.tokens - 1) for c in calls if c.gaps]
        speed = 1 / median(paces)
    longest_gaps = [max((gap for gap, _ in call.gaps), default=0.0) for call in calls]
    good = [
        call
        for call, wait, gap in zip(calls, waits, longest_gaps, strict=True)
        if wait <= question.ttft_limit and gap <= question.tbt_limit
    ]

    def miss(limit: Literal["ttft", "tbt"], allowed: float, times: list[float]) -> Miss | None:
        over = [time for time in times if time > allowed]
        return Miss(limit, allowed, len(over) / len(times), median(over)) if over else None

    misses = miss("ttft", question.ttft_limit, waits), miss("tbt", question.tbt_limit, longest_gaps)
    return Prediction(
        layout,
        rate=len(calls) / seconds,
        users=sum(call.last_at - call.sent for call in calls) / seconds,
        ttft=ttft,
        tbt=tbt,
        ttft_p99=ttft_p99,
        tbt_p99=tbt_p99,
        speed=speed,
        throughput=sum(call.tokens for call in calls) / seconds,
        within_limits=len(good) / len(calls),
        goodput=sum(call.tokens for call in good) / seconds,
        misses=list(filter(None, misses)),
    )

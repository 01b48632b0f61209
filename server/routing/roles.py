"""Which pool each worker with no fixed one should be in. No I/O and no clock.

The recent requests are priced by each worker's cost model, as the requests a second that it could
take in either pool. The best division is that whose shorter pool takes the most. Queues say only
that it is time to act, and never which way, so a change of role does not bring about its reverse.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from statistics import fmean
from typing import Literal, NamedTuple, get_args

from ...bridge.messages.base import PoolName
from . import forecast
from .registry import WorkerRegistry, WorkerState

# The requests that count: those of so many seconds, but at least and at most so many.
_SECONDS, _FEWEST, _MOST = 8.0, 48, 1024
# A pool is short when it is asked for this share of what it can take: the first for so many
# requests after the start or a change, and then the second. So chance moves no settled division.
_BUSY, _BUSY_ONCE_SETTLED, _SETTLING = 0.7, 0.95, 192
_BUSY_WHEN_FULL = 0.25  # Below this share, queues are only what a burst has left.
_LEAST_GAIN = 1.1
_OTHER: dict[PoolName, PoolName] = {"prefill": "decode", "decode": "prefill"}

RoleCause = Literal["load", "empty"]
ROLE_CAUSES: tuple[RoleCause, ...] = get_args(RoleCause)
Capacities = dict[PoolName, float]  # Requests a second.


class _Request(NamedTuple):
    at: float
    new: float  # Tokens that no worker has cached.
    length: float
    output: float  # Of each sample.
    samples: float


@dataclass(frozen=True)
class RoleChange:
    worker: WorkerState
    pool: PoolName
    reason: str
    cause: RoleCause = "load"


class RolePolicy:
    def __init__(self, registry: WorkerRegistry, uses_decode_pool: bool = True) -> None:
        self._registry, self._uses_decode_pool = registry, uses_decode_pool
        self._recent: deque[_Request] = deque(maxlen=_MOST)
        self._short: PoolName | None = None
        self._short_since = inf
        self._counted = self._changed_at = 0  # In requests.

    def count(self, prompts: list[forecast.Job], samples: int, now: float) -> None:
        """A request that may use both pools."""
        new = sum(job.length - max(job.cached.values(), default=0) for job in prompts)
        length, output = fmean(job.length for job in prompts), fmean(job.output for job in prompts)
        self._recent.append(_Request(now, new, length, output, samples))
        self._counted += 1

    def first_role(self, worker: WorkerState) -> RoleChange:
        """For one that has just joined."""
        if not self._uses_decode_pool:
            return RoleChange(worker, "prefill", "the path is local")
        others = [each for each in self._staying() if each is not worker]
        sizes: dict[PoolName, int] = {
            pool: sum(each.info.pool == pool for each in others) for pool in _OTHER
        }
        if not (self._recent and all(sizes.values())):
            pool = min(sizes, key=sizes.__getitem__)
            return RoleChange(worker, pool, f"that pool had {sizes[pool]} of the workers")
        mean = self._mean()
        totals = _totals({each: _capacities(each, mean) for each in others})
        pool = min(totals, key=totals.__getitem__)
        return RoleChange(worker, pool, "that pool could take fewer of the recent requests")

    def due(self, now: float) -> RoleChange | None:
        """Ask often. A pool must have been short for half as long as the recent requests span."""
        workers = self._staying()
        free = [worker for worker in workers if worker.info.has_free_role]
        if not (free and self._uses_decode_pool):
            return None
        pools = {worker.info.pool for worker in workers}
        if "prefill" not in pools or (len(pools) == 1 and len(workers) > 1):
            empty = _OTHER[free[0].info.pool]
            return RoleChange(_emptiest(free), empty, "that pool had no worker", "empty")
        while len(self._recent) > _FEWEST and now - self._recent[0].at > _SECONDS:
            self._recent.popleft()
        if len(self._recent) < _FEWEST:
            return None
        span = max(now - self._recent[0].at, 1e-3)
        lately = sum(now - request.at < span / 2 for request in self._recent)  # A burst ends.
        change = self._best_change(workers, min(len(self._recent), 2 * lately) / span)
        if (short := change and change.pool) != self._short:
            self._short, self._short_since = short, now
        if not change or now - self._short_since < max(span, _SECONDS) / 2:
            return None
        self._changed_at = self._counted
        return change

    def _best_change(self, workers: list[WorkerState], rate: float) -> RoleChange | None:
        mean = self._mean()
        each = {worker: _capacities(worker, mean) for worker in workers}
        totals = _totals(each)
        short = min(totals, key=totals.__getitem__)
        ample = _OTHER[short]

        def after(worker: WorkerState) -> float:
            return min(totals[short] + each[worker][short], totals[ample] - each[worker][ample])

        free = (w for w in workers if w.info.has_free_role and w.info.pool == ample)
        useful = [worker for worker in free if after(worker) > _LEAST_GAIN * totals[short]]
        busy = _BUSY if self._counted < self._changed_at + _SETTLING else _BUSY_ONCE_SETTLED
        # A pool that is full holds its clients back, and may be slower than its steps suggest.
        is_full = all(_has_a_queue(worker) for worker in workers if worker.info.pool == short)
        if not useful or rate < (_BUSY_WHEN_FULL if is_full else busy) * totals[short]:
            return None
        best = max(map(after, useful))
        worker = _emptiest(w for w in useful if _LEAST_GAIN * after(w) >= best)
        return RoleChange(
            worker,
            short,
            f"{rate:.3g} requests a second came, with {mean.new:.0f} tokens to prefill and "
            f"{mean.output:.0f} to decode; that pool could take {totals[short]:.3g}, and the "
            f"other {totals[ample]:.3g}" + "; each worker of that pool had a queue" * is_full,
        )

    def _staying(self) -> list[WorkerState]:
        return [w for w in self._registry.workers.values() if w.info.target and not w.draining]

    def _mean(self) -> _Request:
        return _Request(*map(fmean, zip(*self._recent, strict=True)))


def _capacities(worker: WorkerState, request: _Request) -> Capacities:
    context = int(request.length + request.output / 2)
    prefill = worker.roofline.prefill_seconds(1, max(0, request.length - request.new / 2))
    prefill *= request.new
    batch = max(1, min(worker.max_running, worker.info.kv_tokens // context))
    tokens_a_step = 1 + worker.accepted / max(1, worker.decode_steps)
    steps = request.samples * request.output / tokens_a_step
    decode = steps * forecast.step_seconds(worker, batch, context) / batch
    return {"prefill": worker.stages / max(prefill, 1e-9), "decode": 1 / max(decode, 1e-9)}


def _has_a_queue(worker: WorkerState) -> bool:
    return (
        worker.load.prompts > 1 if worker.info.pool == "prefill" else worker.heartbeat.waiting > 0
    )


def _totals(each: dict[WorkerState, Capacities]) -> Capacities:
    return {
        pool: sum(own[pool] for worker, own in each.items() if worker.info.pool == pool)
        for pool in _OTHER
    }


def _emptiest(workers: Iterable[WorkerState]) -> WorkerState:
    return min(workers, key=lambda worker: worker.load.requests)

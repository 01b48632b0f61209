"""What /metrics shows. Latency is measured here, in the router, where the client sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ..bridge.membership import Roster
from ..bridge.messages import PoolName
from .routing import PATHS

_SECONDS = (
    *(0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08),
    *(0.1, 0.125, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 20, 30, 60, 120, 300),
)
_POOLS: tuple[PoolName, ...] = "prefill", "decode"
_BRIDGE_KINDS = "kv", "draft", "activations"
_FINISH_REASONS = "stop", "length", "abort", "error"


@dataclass(frozen=True)
class PathMetrics:
    time_to_first_token: Histogram
    time_between_tokens: Histogram
    time_per_output_token: Histogram
    drafted: Counter
    accepted: Counter
    requests: dict[str, Counter]  # By finish reason.


class Metrics:
    def __init__(self, roster: Roster) -> None:
        self._registry = CollectorRegistry()
        common = {"namespace": "twinpool", "registry": self._registry}
        latency = partial(Histogram, labelnames=["path"], buckets=_SECONDS, **common)
        counter = partial(Counter, **common)

        first = latency(
            "time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        between = latency(
            "time_between_tokens_seconds", "Between arrivals of tokens; drafts arrive in bursts."
        )
        mean = latency(
            "time_per_output_token_seconds", "A sample's mean time for each token after its first."
        )
        requests = counter("requests", "Requests that ended.", ["path", "finish_reason"])
        drafted = counter("draft_tokens", "Draft tokens that were verified.", ["path"])
        accepted = counter("draft_tokens_accepted", "Draft tokens accepted.", ["path"])
        self.failovers = counter("failovers", "Attempts that a loss or a fault made necessary.")
        self._ahead = counter("drafts_ahead", "Drafts that were there when their verdict landed.")
        self._discarded = counter("drafts_discarded", "Drafts for an outcome that did not come.")
        self._bridge_bytes = counter("bridge_bytes", "Bytes sent between workers.", ["kind"])
        self._busy = counter("worker_busy_seconds", "Time spent running steps.", ["pool"])
        blocks = Gauge("kv_blocks_in_use", "KV blocks held by sequences.", ["pool"], **common)

        # Every series exists from the start, so that a rate sees its first event.
        self.paths = {
            path: PathMetrics(
                first.labels(path),
                between.labels(path),
                mean.labels(path),
                drafted.labels(path),
                accepted.labels(path),
                {reason: requests.labels(path, reason) for reason in _FINISH_REASONS},
            )
            for path in PATHS
        }
        for pool in _POOLS:
            self.count_work(pool, {})
            blocks.labels(pool).set_function(partial(_blocks_in_use, roster, pool))

    def count_work(self, pool: PoolName, counts: Mapping[str, int]) -> None:
        self._busy.labels(pool).inc(counts.get("busy_microseconds", 0) / 1e6)
        self._ahead.inc(counts.get("drafts_ahead", 0))
        self._discarded.inc(counts.get("drafts_discarded", 0))
        for kind in _BRIDGE_KINDS:
            self._bridge_bytes.labels(kind).inc(counts.get(kind, 0))

    def render(self) -> bytes:
        return generate_latest(self._registry)


def _blocks_in_use(roster: Roster, pool: PoolName) -> int:
    return sum(member.kv_blocks_in_use for member in roster.pool(pool))

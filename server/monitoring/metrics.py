"""What /metrics counts. Latency is measured here, in the router, where the client sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

from ...bridge.messages import Heartbeat, PoolName
from ..routing.dispatcher import Observer
from ..routing.placement import PATHS
from .recent import Recent

POOLS: tuple[PoolName, ...] = "prefill", "decode"
PHASES = "queue", "prefill", "transfer", "decode"

_SECONDS = (
    *(0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08),
    *(0.1, 0.125, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 20, 30, 60, 120, 300),
)
_BRIDGE_KINDS = "kv", "draft", "activations"
_FINISH_REASONS = "stop", "length", "abort", "error"
_REFUSALS = "overloaded", "no_worker", "shutting_down"
_DRAFT_POSITIONS = 8


@dataclass(frozen=True)
class LatencyLimits:
    """In seconds. A request that keeps to both counts as goodput."""

    ttft: float
    tbt: float  # Its longest gap.


@dataclass(frozen=True)
class PathMetrics:
    time_to_first_token: Histogram
    time_between_tokens: Histogram
    time_per_output_token: Histogram
    phases: list[Histogram]
    drafted: Counter
    accepted: Counter
    prompt_tokens: Counter
    cached_tokens: Counter
    output_tokens: Counter
    within_limits: Counter
    requests: dict[str, Counter]  # By finish reason.


class Metrics(Observer):
    def __init__(self, limits: LatencyLimits) -> None:
        disable_created_metrics()
        self.limits = limits
        self.recent = Recent()
        self.registry = CollectorRegistry()
        common = {"namespace": "twinpool", "registry": self.registry}
        latency = partial(Histogram, labelnames=["path"], buckets=_SECONDS, **common)
        counter = partial(Counter, **common)
        by_path = partial(counter, labelnames=["path"])

        latencies = [
            latency("time_to_first_token_seconds", "From a request's arrival to its first token."),
            latency("time_between_tokens_seconds", "Between arrivals; drafts arrive in bursts."),
            latency("time_per_output_token_seconds", "A sample's mean after its first token."),
        ]
        phases = latency(
            "request_phase_seconds",
            "A finished request's time in each.",
            labelnames=["path", "phase"],
        )
        counters = [
            by_path("draft_tokens", "Draft tokens that were verified."),
            by_path("draft_tokens_accepted", "Draft tokens accepted."),
            by_path("prompt_tokens", "Of requests that were answered and ended."),
            by_path("prompt_tokens_cached", "Prompt tokens that were not computed."),
            by_path("output_tokens", "Tokens written."),
            by_path("requests_within_limits", "Requests that finished within the latency limits."),
        ]
        requests = counter("requests", "Requests that ended.", ["path", "finish_reason"])
        tried = counter("draft_position_tokens", "Draft tokens verified, by place.", ["position"])
        held = counter("draft_position_accepted", "Draft tokens accepted, by place.", ["position"])
        refused = counter("requests_refused", "Turned away for want of room.", ["reason"])
        self.refused = {reason: refused.labels(reason) for reason in _REFUSALS}
        self._failovers = counter("failovers", "Attempts that a loss or a fault made necessary.")
        self._workers_lost = counter("workers_lost", "Workers that died, froze or were cut off.")
        self._ahead = counter("drafts_ahead", "Drafts that were there when their verdict landed.")
        self._discarded = counter("drafts_discarded", "Drafts for an outcome that did not come.")
        self._bridge_bytes = counter("bridge_bytes", "Bytes sent between workers.", ["kind"])
        self._busy = counter("worker_busy_seconds", "Time spent running steps.", ["pool"])
        self._stalled = counter(
            "worker_bridge_wait_seconds", "Time idle while sequences waited for a peer.", ["pool"]
        )
        self._fed = counter(
            "feed_rows", "On the attention path, by where their layer ran.", ["pool"]
        )
        self._experts = counter(
            "expert_rows", "Rows that picked each, over all layers.", ["expert"]
        )
        limit = Gauge("latency_limit_seconds", "For goodput and alerts.", ["latency"], **common)
        limit.labels("ttft").set(limits.ttft)
        limit.labels("tbt").set(limits.tbt)

        # Every series exists from the start, so that a rate sees its first event.
        self.paths: dict[str, PathMetrics] = {}
        for path in PATHS:
            first, between, mean = (each.labels(path) for each in latencies)
            drafted, accepted, prompt, cached, output, good = (c.labels(path) for c in counters)
            self.paths[path] = PathMetrics(
                first,
                between,
                mean,
                [phases.labels(path, phase) for phase in PHASES],
                drafted,
                accepted,
                prompt,
                cached,
                output,
                good,
                {reason: requests.labels(path, reason) for reason in _FINISH_REASONS},
            )
        self._positions = [
            (tried.labels(i), held.labels(i)) for i in range(1, _DRAFT_POSITIONS + 1)
        ]
        self._experts.labels(0)  # A model without experts leaves it at zero.
        for pool in POOLS:
            self._count_work(pool, {})

    def count_draft(self, drafted: int, accepted: int) -> None:
        for place, (tried, held) in enumerate(self._positions[:drafted]):
            tried.inc()
            if place < accepted:
                held.inc()

    def on_worker_lost(self, orderly: bool) -> None:
        self._workers_lost.inc(not orderly)

    def on_failover(self) -> None:
        self._failovers.inc()

    def on_heartbeat(self, pool: PoolName, heartbeat: Heartbeat) -> None:
        self._count_work(pool, heartbeat.counts)
        rows = heartbeat.expert_rows
        for expert, count in enumerate(rows if any(rows) else ()):
            self._experts.labels(expert).inc(count)

    def _count_work(self, pool: PoolName, counts: Mapping[str, int]) -> None:
        self._busy.labels(pool).inc(counts.get("busy_microseconds", 0) / 1e6)
        self._stalled.labels(pool).inc(counts.get("waiting_microseconds", 0) / 1e6)
        self._ahead.inc(counts.get("drafts_ahead", 0))
        self._discarded.inc(counts.get("drafts_discarded", 0))
        self._fed.labels("decode").inc(counts.get("rows_fed_remotely", 0))
        self._fed.labels("prefill").inc(counts.get("rows_fed_locally", 0))
        for kind in _BRIDGE_KINDS:
            self._bridge_bytes.labels(kind).inc(counts.get(kind, 0))
            self.recent.bridge_bytes[kind] += counts.get(kind, 0)

    def render(self) -> bytes:
        return generate_latest(self.registry)

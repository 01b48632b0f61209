"""What /metrics shows of the present. Each scrape reads it, so a departed worker leaves none."""

from collections.abc import Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..routing.dispatcher import Dispatcher
from ..routing.forecast import WorkerLoad
from ..routing.registry import WorkerState
from .metrics import POOLS

Rows = Iterable[tuple[list[str], float | None]]


def _gauge(name: str, meaning: str, labels: list[str], rows: Rows) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"twinpool_{name}", meaning, labels=labels)
    for values, value in rows:
        if value is not None:
            family.add_metric(values, value)
    return family


def _kv_usage(workers: list[WorkerState]) -> float:
    return sum(m.kv_blocks_in_use for m in workers) / max(1, sum(m.info.kv_blocks for m in workers))


class Gauges(Collector):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[GaugeMetricFamily]:
        dispatcher, registry = self._dispatcher, self._dispatcher.registry
        pools = {pool: registry.pool(pool) for pool in POOLS}

        def load(worker: WorkerState) -> WorkerLoad:
            return dispatcher.loads.get(worker.id) or WorkerLoad()

        running = dispatcher.answering
        for name, meaning, value in (
            (
                "num_requests_waiting",
                "Samples with no token yet.",
                dispatcher.open_requests - running,
            ),
            ("num_requests_running", "Samples that are being written.", running),
            ("kv_cache_usage_ratio", "Of the fuller pool.", max(map(_kv_usage, pools.values()))),
            (
                "unread_tokens",
                "The prefill pool's load.",
                sum(load(m).pending_tokens for m in pools["prefill"]),
            ),
            (
                "decoding_sequences",
                "The decode pool's load.",
                sum(m.running + m.waiting for m in pools["decode"]),
            ),
        ):
            yield _gauge(name, meaning, [], [([], value)])

        yield _gauge(
            "workers", "That have joined.", ["pool"], (([p], len(m)) for p, m in pools.items())
        )
        blocks = (([p], sum(m.kv_blocks_in_use for m in workers)) for p, workers in pools.items())
        yield _gauge("kv_blocks_in_use", "KV blocks held by sequences.", ["pool"], blocks)
        sequences = (
            ([pool, state], sum(getattr(worker, state) for worker in workers))
            for pool, workers in pools.items()
            for state in ("waiting", "running")
        )
        yield _gauge("sequences", "In the workers' schedulers.", ["pool", "state"], sequences)
        usage = (([m.info.pool, m.id], _kv_usage([m])) for m in registry.workers.values())
        yield _gauge(
            "worker_kv_usage_ratio", "Blocks that sequences hold.", ["pool", "worker"], usage
        )

        links = [([p.id, d.id], p.link_to(d)) for p in pools["prefill"] for d in pools["decode"]]
        for name, meaning, field in (
            ("link_up", "Whether the pair can reach each other.", "reachable"),
            ("link_round_trip_seconds", "The quickest of late.", "round_trip"),
            ("link_bytes_per_second", "Measured bandwidth.", "bandwidth"),
        ):
            rows = ((pair, getattr(link, field)) for pair, link in links)
            yield _gauge(name, meaning, ["prefill", "decode"], rows)

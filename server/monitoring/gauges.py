"""The gauges of /metrics. They are read at each scrape, so a lost worker leaves no stale series."""

from collections.abc import Iterable, Iterator
from itertools import product

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..models.base import ServedModel
from ..routing.registry import WorkerState
from .metrics import POOLS

Series = Iterable[tuple[list[str], float | None]]


def _gauge(name: str, meaning: str, labels: list[str], rows: Series) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"twinpool_{name}", meaning, labels=labels)
    for values, value in rows:
        if value is not None:
            family.add_metric(values, value)
    return family


def _total(workers: list[WorkerState], field: str) -> int:
    return sum(getattr(worker.heartbeat, field) for worker in workers)


def _kv_usage(workers: list[WorkerState]) -> float:
    return _total(workers, "kv_blocks_in_use") / max(1, sum(w.info.kv_blocks for w in workers))


class Gauges(Collector):
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    def collect(self) -> Iterator[GaugeMetricFamily]:
        model, registry = self._model, self._model.registry
        pools = {pool: registry.pool(pool) for pool in POOLS}
        running = model.dispatcher.answering
        waiting = model.open_requests - running
        pending = sum(worker.load.pending_tokens for worker in pools["prefill"])
        decoding = _total(pools["decode"], "running") + _total(pools["decode"], "waiting")
        for name, meaning, value in (
            ("num_requests_waiting", "Samples with no token yet.", waiting),
            ("num_requests_running", "Samples that are decoding.", running),
            ("kv_cache_usage_ratio", "Of the fuller pool.", max(map(_kv_usage, pools.values()))),
            ("unread_tokens", "The prefill pool's load.", pending),
            ("decoding_sequences", "The decode pool's load.", decoding),
        ):
            yield _gauge(name, meaning, [], [([], value)])

        sizes = (
            ([pool], len(pools[pool])) for pool in (POOLS[:1] if model.settings.task else POOLS)
        )
        yield _gauge("workers", "That have joined.", ["pool"], sizes)
        blocks = (([pool], _total(pools[pool], "kv_blocks_in_use")) for pool in pools)
        yield _gauge("kv_blocks_in_use", "KV blocks held by sequences.", ["pool"], blocks)
        states = product(POOLS, ("waiting", "running"))
        sequences = (([pool, state], _total(pools[pool], state)) for pool, state in states)
        yield _gauge("sequences", "In the workers' schedulers.", ["pool", "state"], sequences)
        kv = (([w.info.pool, w.id], _kv_usage([w])) for w in registry.workers.values())
        yield _gauge("worker_kv_usage_ratio", "Blocks that sequences hold.", ["pool", "worker"], kv)

        links = [([p.id, d.id], p.link_to(d)) for p in pools["prefill"] for d in pools["decode"]]
        for name, meaning, field in (
            ("link_up", "Whether the pair can reach each other.", "reachable"),
            ("link_round_trip_seconds", "The quickest of late.", "round_trip"),
            ("link_bytes_per_second", "Measured bandwidth.", "bandwidth"),
        ):
            rows = ((pair, getattr(link, field)) for pair, link in links)
            yield _gauge(name, meaning, ["prefill", "decode"], rows)

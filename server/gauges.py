"""What /metrics shows of the present. Each scrape reads it, so a departed worker leaves none."""

from collections.abc import Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..bridge.membership import Member
from .dispatch import Dispatcher
from .forecast import Load
from .metrics import POOLS

Rows = Iterable[tuple[list[str], float | None]]


def _gauge(name: str, meaning: str, labels: list[str], rows: Rows) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"twinpool_{name}", meaning, labels=labels)
    for values, value in rows:
        if value is not None:
            family.add_metric(values, value)
    return family


def _kv_usage(members: list[Member]) -> float:
    return sum(m.kv_blocks_in_use for m in members) / max(
        1, sum(m.offer.kv_blocks for m in members)
    )


class Gauges(Collector):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[GaugeMetricFamily]:
        dispatcher, roster = self._dispatcher, self._dispatcher.roster
        pools = {pool: roster.pool(pool) for pool in POOLS}

        def load(member: Member) -> Load:
            return dispatcher.loads.get(member.id) or Load()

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
                sum(load(m).unread for m in pools["prefill"]),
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
        blocks = (([p], sum(m.kv_blocks_in_use for m in members)) for p, members in pools.items())
        yield _gauge("kv_blocks_in_use", "KV blocks held by sequences.", ["pool"], blocks)
        sequences = (
            ([pool, state], sum(getattr(member, state) for member in members))
            for pool, members in pools.items()
            for state in ("waiting", "running")
        )
        yield _gauge("sequences", "In the workers' schedulers.", ["pool", "state"], sequences)
        usage = (([m.offer.pool, m.id], _kv_usage([m])) for m in roster.members.values())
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

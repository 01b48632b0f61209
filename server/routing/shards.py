"""Assigns expert shards to FFN workers that cannot hold them all. No clock."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from ...bridge.messages.membership import FfnShards
from .registry import WorkerState

_LOADING_SECONDS = 300.0  # How long a range stays promised to a worker that has gone to load it.


def held_share(ffn_workers: list[WorkerState]) -> float:
    """Of the model's shards, those that some worker holds."""
    held, reach = 0, 0
    offered = [worker.info.ffn_shards for worker in ffn_workers if worker.info.ffn_shards]
    for first, end in sorted(each.shards for each in offered):
        held, reach = held + max(0, end - max(first, reach)), max(reach, end)
    return held / offered[0].all_shards if offered else 0.0


class ShardPlanner:
    def __init__(self) -> None:
        self._until: dict[tuple[int, int], float] = {}

    def better_start(self, own: FfnShards, workers: list[WorkerState], now: float) -> int | None:
        """None if a worker may join with what it has. It is never sent away from a promise."""
        self._until = {shards: until for shards, until in self._until.items() if until > now}
        if self._until.pop(own.shards, None):
            return None
        # A promise counts for less than a holder, since it may never be kept.
        crowding = [
            2 * bool(held) + held + promised for held, promised in self._claims(own, workers)
        ]
        return self._least(own, crowding, now)

    def next_move(self, workers: list[WorkerState], now: float) -> tuple[WorkerState, int] | None:
        """A worker that would leave fewer shards unheld with another range, and where that is."""
        for worker in reversed(workers):
            if (own := worker.info.ffn_shards) and not worker.draining:
                claims = self._claims(own, [other for other in workers if other is not worker])
                if (first := self._least(own, list(map(any, claims)), now)) is not None:
                    return worker, first
        return None

    def _claims(self, own: FfnShards, workers: list[WorkerState]) -> list[tuple[int, int]]:
        """Each shard's holders and promises; none for a worker that holds all of them."""
        total = own.all_shards * (own.shards != (0, own.all_shards))

        def counts(ranges: Iterable[tuple[int, int]]) -> list[int]:
            changes = [0] * (total + 1)
            for first, end in ranges:
                changes[min(first, total)] += 1
                changes[min(end, total)] -= 1
            return list(accumulate(changes[:total]))

        staying = (worker.peer.shards for worker in workers if not worker.draining)
        return list(zip(counts(staying), counts(self._until), strict=True))

    def _least(self, own: FfnShards, crowding: Sequence[int], now: float) -> int | None:
        """Promise the least crowded range, if its own is not as good."""
        (first, end), sums = own.shards, list(accumulate(crowding, initial=0))
        size, starts = end - first, range(len(sums) - (end - first))
        if not starts:
            return None
        best = min((first, *starts), key=lambda at: sums[at + size] - sums[at])
        if best == first:
            return None
        self._until[best, best + size] = now + _LOADING_SECONDS
        return best

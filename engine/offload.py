"""Offloading a model's KV to its lower tiers, and loading prefixes from them."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from operator import add, le
from typing import Any

from ..kvcache.manager import BlockTable, Counts
from ..kvcache.prefix import SPAN, blocks_for, first_seen
from ..kvcache.tiers import Tiers
from .scheduler import Scheduler
from .sequence import Sequence

_MOST_AHEAD = 0.25  # Of the host tier, for blocks that are still in the KV cache too.


@dataclass(frozen=True)
class _Stage:
    jobs: list[Future[Any] | None]  # One for each KV group.
    then: Callable[[list[Any]], int | None]  # Given their results. See `Offload.poll`.


class Offload:
    """A window needs only the blocks where the prefix ends, so that end is found before loading."""

    def __init__(self, scheduler: Scheduler, tiers: list[Tiers]) -> None:
        self.tiers = tiers  # For each KV group.
        self._scheduler, self._kv = scheduler, scheduler.kv
        self._stages: dict[Sequence, _Stage] = {}

    @property
    def sizes(self) -> dict[str, int]:
        each = [tiers.sizes for tiers in self.tiers]  # They share the disk's folder.
        return {"host": sum(s["host"] for s in each), "disk": max(s["disk"] for s in each)}

    def make_way(self, counts: Counts) -> bool:
        """Offload the blocks that taking so many would evict. Returns whether that is done."""
        return sum(map(Tiers.make_way, self.tiers, counts)) == len(counts)

    def work_ahead(self) -> None:
        """Offload what the next steps may evict, and what a burst of short prompts would.

        Waiting for that, they would be admitted one by one, and prefilled in small chunks.
        """
        limits, growth = self._scheduler.limits, self._kv.growth(len(self._scheduler.running))
        burst = blocks_for(limits.step_tokens * limits.prompt_steps, self._kv.size)
        for tiers, count in zip(self.tiers, growth, strict=True):
            tiers.make_way(count + min(burst, int(_MOST_AHEAD * tiers.host_slots)))

    def released(self, tables: list[BlockTable], hashes: list[bytes]) -> None:
        """With those behind a window, if they still hold the sequence's KV."""
        own = set(hashes) if self._kv.has_windows else set()
        for tiers, pool, table in zip(self.tiers, self._kv.pools, tables, strict=False):
            keys = pool.index.keys
            behind = (
                b for b in table.blocks[: table.first] if b in keys and keys[b].block_hash in own
            )
            tiers.released([*dict.fromkeys(behind), *table.held])

    def flush(self, seconds: float) -> None:
        for tiers in self.tiers:
            tiers.flush(seconds / len(self.tiers))

    def begin(self, sequence: Sequence) -> bool:
        """Whether a tier may have more of a sequence's prefix. If so, `poll` will return it."""
        size, windows = self._kv.size, [pool.window for pool in self._kv.pools]
        first, end = sequence.computed // size, sequence.logits_from // size
        if first < end and any(first_seen(len(sequence.tokens), each) for each in windows):
            jobs = [tiers.probe(self._hashes(sequence)[first:end]) for tiers in self.tiers]
            self._stages[sequence] = _Stage([*jobs], partial(self._probed, sequence))
        else:
            self._load(sequence, end, was_probed=False)
        return sequence in self._stages

    def poll(self) -> dict[Sequence, int]:
        """The sequences that have finished loading, and how many tokens each has KV for."""
        done: dict[Sequence, int] = {}
        for sequence, stage in list(self._stages.items()):
            if all(job.done() for job in stage.jobs if job):
                del self._stages[sequence]
                length = stage.then([job.result() if job else 0 for job in stage.jobs])
                if sequence not in self._stages:
                    done[sequence] = max(length or 0, sequence.computed)
        return done

    def _probed(self, sequence: Sequence, held: list[list[bool]]) -> None:
        size, pools, position = self._kv.size, self._kv.pools, sequence.arrives_at
        best = first = sequence.computed // size
        after_miss = [0] * len(pools)
        for end, found in enumerate(zip(*held, strict=True), first + 1):
            after_miss = [
                before if hit else end for before, hit in zip(after_miss, found, strict=True)
            ]
            needed_from = (
                first_seen(position or end * size, pool.window) // size for pool in pools
            )
            if all(map(le, after_miss, needed_from)):
                best = end
        if best > first and (position or self._scheduler.skip(sequence, best * size)):
            self._load(sequence, best, was_probed=True)

    def _load(self, sequence: Sequence, end: int, was_probed: bool) -> None:
        hashes, tables = self._hashes(sequence), sequence.tables
        firsts = [max(sequence.computed // self._kv.size, table.first) for table in tables]
        jobs = [
            tiers.load(hashes[first:end], table.blocks[first:], was_probed)
            for tiers, table, first in zip(self.tiers, tables, firsts, strict=True)
        ]
        if any(jobs):
            self._stages[sequence] = _Stage(jobs, partial(self._loaded, sequence, firsts))

    def _loaded(self, sequence: Sequence, firsts: list[int], counts: list[int]) -> int | None:
        length = self._kv.size * min(map(add, firsts, counts))
        return length if self._kv.covers(sequence.tables, sequence.arrives_at or length) else None

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        """Of its whole blocks."""
        return sequence.hashes[:: self._kv.size // SPAN][1:]

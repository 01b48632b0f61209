"""KV offloading: the tiers that keep whole blocks after eviction, in host memory and on disk.

A block is copied to host memory just before it is evicted. It is written to disk as soon as its
sequence has ended, so that it also outlives a worker that is killed. All of that happens on threads
of its own, which copy a block first and then check that its key has not changed meanwhile.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

from .blocks import Blocks
from .disk import Disk
from .host import HostMemory
from .layout import Cache, block_bytes
from .prefix import BlockKey

T = TypeVar("T")

READ_SECONDS = 2.0  # For one block.
_MAX_PENDING_WRITES = 8192  # Past this, the disk is too slow, and blocks are not written.
# After a miss that a probe did not foresee, probes leave the disk out for so long. An entry may be
# there and never be readable, and each such miss costs a sequence its attempt.
_DOUBT_SECONDS = 10.0
_MAX_PENDING_SWEEPS = 256  # For damaged entries. That is more than a worker admits at once.


class Tiers:
    """Of one KV group."""

    def __init__(
        self,
        cache: Cache,
        blocks: Blocks,
        host: HostMemory | None,
        disk: Disk | None,
        clock: Callable[[], float],
        thread: Callable[[], Executor] = lambda: ThreadPoolExecutor(1, "tiers"),
    ) -> None:
        self._cache, self._blocks = cache, blocks
        self._host, self._disk, self._clock = host, disk, clock
        # The mover offloads and loads blocks. The others use the disk, which may stall.
        self._mover, self._reader, self._writer = thread(), thread(), thread()
        self._reading: Future[Any] | None = None
        self._sweeps: list[Future[None]] = []
        self._reader_buffer, self._writer_buffer = np.empty((2, block_bytes(cache)), np.uint8)
        self._saves: dict[int, tuple[BlockKey, Future[None]]] = {}
        self._writes: dict[bytes, Future[None]] = {}
        self._doubted_until = 0.0

    @property
    def sizes(self) -> dict[str, int]:
        host = self._host.bytes_held if self._host else 0
        return {"host": host, "disk": self._disk.bytes if self._disk else 0}

    @property
    def host_slots(self) -> int:
        return self._host.count if self._host else 0

    def make_way(self, count: int) -> bool:
        """Offload the blocks that taking `count` would evict. Returns whether that is done."""
        if not self._host:
            return True
        keys = self._blocks.index.keys
        evicted = {b: keys[b] for b in self._blocks.next_evicted(count) if keys[b].block_hash}
        saves = self._saves
        unsaved = {b: key for b, key in evicted.items() if b not in saves or saves[b][0] is not key}
        if unsaved:  # In one job, since a group's ranks all take part in each.
            job = self._mover.submit(self._swap_out, unsaved)
            saves |= {block: (key, job) for block, key in unsaved.items()}
        return all(saves[block][1].done() for block in evicted)

    def released(self, blocks: list[int]) -> None:
        """Write an ended sequence's blocks to disk, in reverse, so its prefix is evicted last."""
        self._writes = {each: job for each, job in self._writes.items() if not job.done()}
        for block in reversed(blocks):
            self._saves.pop(block, None)
            key = self._blocks.index.keys.get(block)
            if not (self._disk and key and key.block_hash) or key.block_hash in self._writes:
                continue
            if len(self._writes) < _MAX_PENDING_WRITES:
                self._writes[key.block_hash] = self._writer.submit(self._write, block, key)

    def load(self, hashes: list[bytes], blocks: list[int], was_probed: bool) -> Future[int] | None:
        """Fill the blocks in order, up to the first miss. The result is how many were filled."""
        if not hashes or not (self._disk or (self._host and hashes[0] in self._host)):
            return None
        return self._mover.submit(self._load, hashes, blocks, was_probed)

    def probe(self, hashes: list[bytes]) -> Future[list[bool]]:
        """Which of these blocks a tier holds."""
        return self._mover.submit(self._probe, hashes)

    def flush(self, seconds: float) -> None:
        wait(self._writes.values(), seconds)

    def _probe(self, hashes: list[bytes]) -> list[bool]:
        disk = self._disk if self._clock() > self._doubted_until else None
        on_disk = disk and self._in_time(lambda: set(filter(disk.refresh, hashes)))
        # Refreshed, so that none is evicted before its load, and a prefix's start goes last.
        on_host = set(filter(self._host.refresh, reversed(hashes))) if self._host else ()
        return [each in on_host or each in (on_disk or ()) for each in hashes]

    def _load(self, hashes: list[bytes], blocks: list[int], was_probed: bool) -> int:
        for count, (block_hash, block) in enumerate(zip(hashes, blocks, strict=False)):
            if self._host and self._host.swap_in(block_hash, block):
                continue
            if self._read_disk(block_hash):
                self._cache.restore(block, self._reader_buffer)
            else:
                if was_probed:
                    self._doubted_until = self._clock() + _DOUBT_SECONDS
                self._sweeps = [job for job in self._sweeps if not job.done()]
                if len(self._sweeps) < _MAX_PENDING_SWEEPS:
                    rest = hashes[count + 1 :]
                    self._sweeps.append(self._writer.submit(self._remove_damaged, rest))
                return count
        return len(hashes)

    def _remove_damaged(self, hashes: list[bytes]) -> None:
        """Entries past a miss are not loaded, and a damaged one would never be written again."""
        if self._disk:
            for block_hash in hashes:
                self._disk.read(block_hash, self._writer_buffer)

    def _read_disk(self, block_hash: bytes) -> bool:
        disk = self._disk
        return bool(disk and self._in_time(lambda: disk.read(block_hash, self._reader_buffer)))

    def _in_time(self, read: Callable[[], T]) -> T | None:
        """A disk that has stalled is a miss, until it answers again."""
        if self._reading and not self._reading.done():
            return None
        self._reading = reading = self._reader.submit(read)
        return reading.result() if wait([reading], READ_SECONDS).done else None

    def _swap_out(self, keys: dict[int, BlockKey]) -> None:
        assert self._host
        blocks = {key.block_hash: block for block, key in keys.items() if key.block_hash}
        self._host.swap_out(blocks, lambda block: self._still_holds(block, keys[block]))

    def _write(self, block: int, key: BlockKey) -> None:
        assert self._disk and key.block_hash
        block_hash, data = key.block_hash, self._writer_buffer
        if self._disk.refresh(block_hash):
            return
        self._cache.save(block, data)
        if self._still_holds(block, key) or (self._host and self._host.read(block_hash, data)):
            self._disk.write(block_hash, data)

    def _still_holds(self, block: int, key: BlockKey) -> bool:
        return self._blocks.index.keys.get(block) is key

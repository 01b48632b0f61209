"""KV offloading: the tiers that keep whole blocks after eviction, in host memory and on disk.

A block is copied to host memory just before it is evicted. It is written to disk as soon as its
sequence has ended, so that it also outlives a worker that is killed. All of that happens on threads
of its own, which copy a block first and then check that its key has not changed meanwhile.
"""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from threading import Lock
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .blocks import Blocks
from .disk import Disk
from .events import KvEvents
from .layout import Cache, block_bytes
from .prefix import BlockKey

Bytes = NDArray[np.uint8]
T = TypeVar("T")

READ_SECONDS = 2.0  # For one block.
_MAX_PENDING_WRITES = 8192  # Past this, the disk is too slow, and blocks are not written.
# After a miss that a probe did not foresee, probes leave the disk out for so long. An entry may be
# there and never be readable, and each such miss costs a sequence its attempt.
_DOUBT_SECONDS = 10.0
_MAX_PENDING_SWEEPS = 256  # For damaged entries. That is more than a worker admits at once.


class HostMemory:
    def __init__(self, slots: Bytes, events: KvEvents) -> None:
        self._spare = list(slots)
        self._held: OrderedDict[bytes, Bytes] = OrderedDict()  # In LRU order.
        self._events = events
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._held

    def refresh(self, block_hash: bytes) -> bool:
        with self._lock:
            if found := block_hash in self._held:
                self._held.move_to_end(block_hash)
            return found

    def read(self, block_hash: bytes, block: Bytes) -> bool:
        with self._lock:
            if found := block_hash in self._held:
                block[:] = self._held[block_hash]
            return found

    def write(self, block_hash: bytes, fill: Callable[[Bytes], bool]) -> None:
        """`fill` copies into a slot, and says if the copy is sound. Only one thread may write."""
        if self.refresh(block_hash):
            return
        with self._lock:
            if not self._spare:
                oldest, slot = self._held.popitem(last=False)
                self._events.count(oldest, -1)
                self._spare.append(slot)
        if fill(self._spare[-1]):
            with self._lock:
                self._held[block_hash] = self._spare.pop()
            self._events.count(block_hash, 1)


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
        buffers = np.empty((3, block_bytes(cache)), np.uint8)
        self._mover_buffer, self._reader_buffer, self._writer_buffer = buffers
        self._saves: dict[int, tuple[BlockKey, Future[None]]] = {}
        self._writes: dict[bytes, Future[None]] = {}
        self._doubted_until = 0.0

    @property
    def sizes(self) -> dict[str, int]:
        host = 0 if self._host is None else len(self._host) * block_bytes(self._cache)
        return {"host": host, "disk": self._disk.bytes if self._disk else 0}

    def make_way(self, count: int) -> bool:
        """Offload the blocks that taking `count` would evict. Returns whether that is done."""
        if self._host is None:
            return True
        ready = True
        for block in self._blocks.next_evicted(count):
            key = self._blocks.index.keys[block]
            if key.block_hash is None:
                continue
            if block not in self._saves or self._saves[block][0] is not key:
                self._saves[block] = key, self._mover.submit(self._save, block, key)
            ready &= self._saves[block][1].done()
        return ready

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
        if not hashes or not (self._disk or (self._host is not None and hashes[0] in self._host)):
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
        return [each in (self._host or ()) or each in (on_disk or ()) for each in hashes]

    def _load(self, hashes: list[bytes], blocks: list[int], was_probed: bool) -> int:
        for count, (block_hash, block) in enumerate(zip(hashes, blocks, strict=False)):
            if self._host is not None and self._host.read(block_hash, self._mover_buffer):
                self._cache.restore(block, self._mover_buffer)
            elif self._read_disk(block_hash):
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

    def _save(self, block: int, key: BlockKey) -> None:
        assert self._host is not None and key.block_hash
        self._host.write(key.block_hash, lambda slot: self._copy(block, key, slot))

    def _write(self, block: int, key: BlockKey) -> None:
        assert self._disk and key.block_hash
        block_hash, data = key.block_hash, self._writer_buffer
        if self._disk.refresh(block_hash):
            return
        if self._copy(block, key, data) or (self._host and self._host.read(block_hash, data)):
            self._disk.write(block_hash, data)

    def _copy(self, block: int, key: BlockKey, data: Bytes) -> bool:
        self._cache.save(block, data)
        return self._blocks.index.keys.get(block) is key

"""The host tier: which block each slot of host memory holds. A cache provides the slots."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from .events import KvEvents
from .layout import Cache, Slots, block_bytes


class LocalSlots:
    """For a cache in this process."""

    def __init__(self, cache: Cache, count: int) -> None:
        self._cache, self._memory = cache, np.empty((count, block_bytes(cache)), np.uint8)

    def swap_out(self, pairs: Sequence[tuple[int, int]]) -> None:
        for block, slot in pairs:
            self._cache.save(block, self._memory[slot])

    def swap_in(self, block: int, slot: int) -> None:
        self._cache.restore(block, self._memory[slot])

    def read(self, slot: int, data: NDArray[np.uint8]) -> None:
        data[:] = self._memory[slot]


class HostMemory:
    """One thread refreshes blocks, and swaps them out and in. Any thread may ask for the rest."""

    def __init__(self, slots: Slots, count: int, slot_bytes: int, events: KvEvents) -> None:
        self._slots, self.count, self._slot_bytes = slots, count, slot_bytes
        self._spare = list(range(count))
        self._held: OrderedDict[bytes, int] = OrderedDict()  # In LRU order.
        self._events = events
        self._lock = Lock()  # So that no slot is given to another block while it is read.

    @property
    def bytes_held(self) -> int:
        return len(self._held) * self._slot_bytes

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._held

    def refresh(self, block_hash: bytes) -> bool:
        """Whether the block is here. If so, it becomes the most recently used."""
        if found := block_hash in self:
            self._held.move_to_end(block_hash)
        return found

    def swap_out(self, blocks: Mapping[bytes, int], is_intact: Callable[[int], bool]) -> None:
        """By hash, oldest first. `is_intact` says whether a block kept its KV during the copy."""
        newest = list(blocks)[-self.count :]
        with self._lock:
            missing = [each for each in newest if not self.refresh(each)]
            slots = {each: self._take_slot() for each in missing}
        try:
            self._slots.swap_out([(blocks[each], slot) for each, slot in slots.items()])
            for block_hash in [each for each in slots if is_intact(blocks[each])]:
                self._held[block_hash] = slots.pop(block_hash)
                self._events.count(block_hash, 1)
        finally:
            self._spare += slots.values()

    def swap_in(self, block_hash: bytes, block: int) -> bool:
        if found := block_hash in self:
            self._slots.swap_in(block, self._held[block_hash])
        return found

    def read(self, block_hash: bytes, data: NDArray[np.uint8]) -> bool:
        with self._lock:
            if found := block_hash in self:
                self._slots.read(self._held[block_hash], data)
            return found

    def _take_slot(self) -> int:
        if self._spare:
            return self._spare.pop()
        oldest, slot = self._held.popitem(last=False)
        self._events.count(oldest, -1)
        return slot

"""The KV connector: the same at both ends of a transfer, and in both directions. No I/O.

prefill                          decode
Reserve(attempt)           ->    takes blocks, when it has them and the time
Fetch(prompt)              ->    meanwhile, if decode has more of it cached: see fetch.py
                           <-    Reserved(how much of the prompt it has cached)
KvChunk ...                ->    the rest, as each block of the prompt is computed
Handover(first token)      ->
                           <-    Received, once it has both; prefill frees its blocks
"""

import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ...bridge.kv.base import TransportError
from ...bridge.kv.links import KvLinks
from ...bridge.messages.kv import KvChunk
from ...kvcache.layout import Cache, Region
from ...kvcache.portable import Arrivals, BadKv, DeviceBuffer, checksum, staged, store
from ...kvcache.prefix import SPAN

Tables = Sequence[list[int]]  # A sequence's blocks in each cache.


class Outgoing:
    """A range of one sequence's KV. Each block leaves once `computed` has passed it.

    Of the layers with a sliding window, only the window at the range's end is sent.
    """

    def __init__(
        self,
        id: str,
        peer: str,
        caches: Sequence[Cache],
        tables: Tables,
        tokens: range,
        computed: Callable[[], int] = lambda: sys.maxsize,
    ) -> None:
        self.id, self.peer = id, peer
        self._caches, self._tables, self._tokens, self._computed = caches, tables, tokens, computed
        self._unqueued = tokens
        self._regions: deque[tuple[int, Region]] = deque()

    @property
    def is_sent(self) -> bool:
        return not (self._unqueued or self._regions)

    @property
    def is_ready(self) -> bool:
        """Whether some KV is computed and has not been sent."""
        return bool(self._regions) or self._queue_computed()

    def next_chunk(self, buffer: NDArray[np.uint8] | DeviceBuffer) -> KvChunk:
        """Of what is ready, as much as fits in `buffer`, which becomes its data."""
        group, ready = self._regions[0]
        cache = self._caches[group]
        region, *rest = cache.format.split(ready, len(buffer))
        data, (layers, heads, span) = (
            staged(cache, self._tables[group], region, buffer),
            region.spans,
        )
        digest = checksum(region, data)
        self._regions.popleft()
        self._regions.extendleft((group, part) for part in reversed(rest))
        carried = cast(memoryview, data)  # Bytes on a GPU go no further than our own link.
        return KvChunk(self.id, cache.format.dtype, layers, heads, span, digest, carried, group)

    def _queue_computed(self) -> bool:
        start, stop, computed = self._unqueued.start, self._tokens.stop, self._computed()
        end = max(start, stop if computed >= stop else computed // SPAN * SPAN)
        for group, cache in enumerate(self._caches):
            if ready := range(max(start, cache.format.still_seen(self._tokens).start), end):
                self._regions.append((group, cache.format.whole(ready)))
        self._unqueued = range(end, stop)
        return bool(self._regions)


class Incoming:
    def __init__(self, caches: Sequence[Cache], tables: Tables, tokens: range) -> None:
        self.tokens, self._caches, self._tables = tokens, caches, tables
        self._arrivals = [Arrivals(each.format, each.format.still_seen(tokens)) for each in caches]

    @property
    def is_complete(self) -> bool:
        return all(arrivals.is_complete for arrivals in self._arrivals)

    def store(self, chunk: KvChunk) -> None:
        """Raises BadKv."""
        if (group := chunk.group) >= len(self._caches):
            raise BadKv("KV came for layers that the model lacks")
        region = Region.of([chunk.layers, chunk.heads, chunk.tokens])
        portable = self._arrivals[group].check(region, chunk.dtype, chunk.data, chunk.checksum)
        store(self._caches[group], self._tables[group], region, portable)


class KvConnector:
    """One worker's transfers, by attempt. An attempt may have one in each direction."""

    def __init__(self, links: KvLinks) -> None:
        self._sending: dict[str, Outgoing] = {}
        self.sending: Mapping[str, Outgoing] = self._sending
        self._receiving: dict[str, Incoming] = {}
        self._links = links

    def send(self, outgoing: Outgoing) -> None:
        self._sending[outgoing.id] = outgoing

    def expect(self, id: str, caches: Sequence[Cache], tables: Tables, tokens: range) -> None:
        """Idempotent."""
        self._receiving.setdefault(id, Incoming(caches, tables, tokens))

    def store(self, chunk: KvChunk) -> None:
        """Raises BadKv."""
        if chunk.id not in self._receiving:
            raise BadKv("KV came before room was reserved for it")
        self._receiving[chunk.id].store(chunk)

    def take_complete(self, id: str) -> range | None:
        """The tokens whose KV has arrived, once all of it has. That ends the transfer."""
        is_complete = id in self._receiving and self._receiving[id].is_complete
        return self._receiving.pop(id).tokens if is_complete else None

    def pump(self, now: float) -> bool:
        """Send a chunk of each, so that no short prompt waits for a long one. True if any left."""
        has_sent = False
        for outgoing in list(self.sending.values()):
            peer = outgoing.peer
            if outgoing.is_ready and (buffer := self._links.buffer(peer, now)) is not None:
                try:
                    self._links.send(peer, outgoing.next_chunk(buffer), now)
                except TransportError as error:  # The chunk goes by the next transport.
                    self._links.give_up(peer, error, now)
                self._sending[outgoing.id] = self._sending.pop(outgoing.id)  # Last in turn.
                has_sent = True
        return has_sent

    def stop_receiving(self, id: str) -> None:
        self._receiving.pop(id, None)

    def stop_sending(self, id: str) -> None:
        self._sending.pop(id, None)

"""The two ends of handing a sequence over with its KV. No I/O.

prefill                          decode
Reserve(attempt)           ->    takes blocks, when it has them and the time
                           <-    Reserved(how much of the prompt it has cached)
KvChunk ...                ->    as each block of the prompt is computed
Handover(first token)      ->
                           <-    Received, once it has both; prefill frees its blocks
"""

from collections import deque
from dataclasses import dataclass, field

from ..bridge.messages import Attempt, KvChunk
from ..engine.sequence import Sequence
from ..kvcache.paged import PagedCache
from ..kvcache.portable import Arrivals, BadKv, Region, checksum
from ..kvcache.prefix import BLOCK_TOKENS


@dataclass
class Outgoing:
    peer: str
    attempt: Attempt
    sequence: Sequence
    queued: int | None = None  # Tokens that the peer has or is sent, once it has reserved.
    _regions: deque[Region] = field(default_factory=deque)

    def next_chunk(self, cache: PagedCache) -> KvChunk | None:
        """A copy of some KV that is computed and has not been sent."""
        if not self._regions:
            if (first := self.queued) is None:
                return None
            end = min((first // BLOCK_TOKENS + 1) * BLOCK_TOKENS, len(self.attempt.tokens))
            if first >= end or end > self.sequence.computed:
                return None
            self._regions += cache.format.regions(range(first, end))
            self.queued = end
        region = self._regions.popleft()
        data = cache.read(self.sequence.blocks, region).data.cast("B")
        layers, heads, tokens = (
            (span.start, span.stop) for span in (region.layers, region.heads, region.tokens)
        )
        dtype = cache.format.dtype
        return KvChunk(self.attempt.id, dtype, layers, heads, tokens, checksum(region, data), data)


@dataclass
class Incoming:
    peer: str
    sequence: Sequence
    arrivals: Arrivals | None = None  # Once its blocks are reserved.
    first_token: int | None = None

    def store(self, chunk: KvChunk, cache: PagedCache) -> None:
        if self.arrivals is None:
            raise BadKv("KV came before room was reserved for it")
        region = Region(range(*chunk.layers), range(*chunk.heads), range(*chunk.tokens))
        portable = self.arrivals.check(region, chunk.dtype, chunk.data, chunk.checksum)
        cache.write(self.sequence.blocks, region, portable)

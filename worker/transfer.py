"""The two ends of moving a range of one sequence's KV. No I/O.

prefill                          decode
Fetch(prompt)              ->    if decode has more of it cached
                           <-    Lent(how far), KvChunk ...
Reserve(attempt)           ->    takes blocks, when it has them and the time
                           <-    Reserved(how much of the prompt it has cached)
KvChunk ...                ->    the rest, as each block of the prompt is computed
Handover(first token)      ->
                           <-    Received, once it has both; prefill frees its blocks
"""

from collections import deque
from collections.abc import Iterable

from ..bridge.links import Post
from ..bridge.messages import KvChunk
from ..kvcache.layout import Cache, Region
from ..kvcache.portable import Arrivals, checksum
from ..kvcache.prefix import SPAN


class Outgoing:
    def __init__(self, id: str, peer: str, blocks: list[int], tokens: range) -> None:
        self.peer = peer
        self.blocks = blocks
        self.tokens = tokens
        self._id = id
        self._unqueued = tokens
        self._regions: deque[Region] = deque()

    @property
    def is_sent(self) -> bool:
        return not (self._unqueued or self._regions)

    def next_chunk(self, cache: Cache, computed: int) -> KvChunk | None:
        """A copy of some KV that is computed and has not been sent."""
        if not self._regions:
            tokens = self._unqueued[: SPAN - self._unqueued.start % SPAN]
            if not tokens or tokens.stop > computed:
                return None
            self._regions += cache.format.regions(tokens)
            self._unqueued = self._unqueued[len(tokens) :]
        region = self._regions.popleft()
        data = cache.read(self.blocks, region).data.cast("B")
        layers, heads, span = (
            (each.start, each.stop) for each in (region.layers, region.heads, region.tokens)
        )
        dtype = cache.format.dtype
        return KvChunk(self._id, dtype, layers, heads, span, checksum(region, data), data)


def send_some(
    transfers: Iterable[tuple[Outgoing, int]], cache: Cache, post: Post, now: float
) -> bool:
    """A chunk of each, up to what is computed, so that no short prompt waits for a long one."""
    sent = False
    for outgoing, computed in transfers:
        if post.has_room(outgoing.peer) and (chunk := outgoing.next_chunk(cache, computed)):
            post.send(outgoing.peer, chunk, now)
            sent = True
    return sent


class Incoming:
    def __init__(self, cache: Cache, blocks: list[int], tokens: range) -> None:
        self.tokens = tokens
        self._cache, self._blocks = cache, blocks
        self._arrivals = Arrivals(cache.format, tokens)

    @property
    def is_complete(self) -> bool:
        return self._arrivals.complete

    def store(self, chunk: KvChunk) -> None:
        """Raises BadKv."""
        region = Region(range(*chunk.layers), range(*chunk.heads), range(*chunk.tokens))
        portable = self._arrivals.check(region, chunk.dtype, chunk.data, chunk.checksum)
        self._cache.write(self._blocks, region, portable)

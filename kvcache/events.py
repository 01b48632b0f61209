"""Which prefixes a worker holds, in any tier, as KV events for the router."""

from collections import Counter, deque
from itertools import islice

_MAX_EVENTS = 8192  # In one report, which stays a small frame.


class KvEvents:
    def __init__(self) -> None:
        self._changes: deque[tuple[bytes, int]] = deque()  # Any thread may add one.
        self._copies: Counter[bytes] = Counter()
        self._unreported: dict[bytes, None] = {}

    def count(self, block_hash: bytes, copies: int) -> None:
        """A tier has stored the block (1), or removed it (-1)."""
        self._changes.append((block_hash, copies))

    def start_over(self) -> None:
        """Report every block again, for a router that knows nothing yet."""
        self._unreported = dict.fromkeys(self._copies)

    def report(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes that have come, and those that have gone."""
        while self._changes:
            block_hash, copies = self._changes.popleft()
            self._copies[block_hash] += copies
            self._unreported[block_hash] = None
            if not self._copies[block_hash]:
                del self._copies[block_hash]
        hashes = list(islice(self._unreported, _MAX_EVENTS))
        for block_hash in hashes:
            del self._unreported[block_hash]
        gained = [each for each in hashes if each in self._copies]
        return gained, [each for each in hashes if each not in self._copies]

"""Which prefixes a worker holds, in any tier, as news for the router."""

from collections import Counter, deque
from itertools import islice

_MOST_NEWS = 8192  # In one report, which stays a small frame.


class Census:
    def __init__(self) -> None:
        self._events: deque[tuple[bytes, int]] = deque()  # Any thread may add one.
        self._copies: Counter[bytes] = Counter()
        self._unreported: dict[bytes, None] = {}

    def count(self, name: bytes, copies: int) -> None:
        self._events.append((name, copies))

    def start_over(self) -> None:
        """For a router that knows nothing yet."""
        self._unreported = dict.fromkeys(self._copies)

    def news(self) -> tuple[list[bytes], list[bytes]]:
        """The names that have come, and those that have gone."""
        while self._events:
            name, copies = self._events.popleft()
            self._copies[name] += copies
            self._unreported[name] = None
            if not self._copies[name]:
                del self._copies[name]
        names = list(islice(self._unreported, _MOST_NEWS))
        for name in names:
            del self._unreported[name]
        return [n for n in names if n in self._copies], [n for n in names if n not in self._copies]

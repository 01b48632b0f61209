"""Measuring a link by how soon large messages are confirmed. No clock."""

from collections import deque

LEAST_TIMED_BYTES = 256 << 10  # A smaller message shows the link's latency instead.

_DECAY = 0.85  # Of the moving average.


class Throughput:
    """Each message has a place in the order of sending, and is confirmed in that order."""

    def __init__(self) -> None:
        self._under_way: deque[tuple[int, int, float]] = deque()  # Place, size, when it left.
        self._confirmed_at = self._bytes = self._seconds = 0.0

    @property
    def rate(self) -> float | None:
        """Bytes a second, while large messages were under way."""
        return self._bytes / self._seconds if self._seconds else None

    def sent(self, place: int, size: int, now: float) -> None:
        if size >= LEAST_TIMED_BYTES:
            self._under_way.append((place, size, now))

    def confirmed(self, place: int, now: float) -> None:
        """That message, and all before it."""
        while self._under_way and self._under_way[0][0] <= place:
            _, size, sent_at = self._under_way.popleft()
            self._bytes = _DECAY * self._bytes + size
            self._seconds = _DECAY * self._seconds + now - max(sent_at, self._confirmed_at)
            self._confirmed_at = now

"""Sharing an engine among requests, however many sequences each has. No torch and no clock.

Requests take turns: each one's first sequence goes before any one's second.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, count

from .sequence import Sequence

# A request with nothing running goes first after this many admissions of a better priority.
MOST_OVERTAKES = 8


def turns_of(sequences: Iterable[Sequence]) -> dict[Sequence, int]:
    """For each sequence, how many of the same request come before it."""
    seen: Counter[int] = Counter()
    turns: dict[Sequence, int] = {}
    for sequence in sequences:
        turns[sequence] = seen[sequence.request]
        seen[sequence.request] += 1
    return turns


def in_turns(sequences: list[Sequence]) -> list[Sequence]:
    """By priority, then by turn, and otherwise as they are."""
    turns = turns_of(sequences)
    return sorted(sequences, key=lambda sequence: (sequence.priority, turns[sequence]))


class WaitingQueue:
    """A round robin over requests, by priority. No priority waits for ever."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[Sequence]] = {}  # By request.
        self._places: dict[int, tuple[int, int]] = {}  # Of the same requests. The lowest is first.
        self._newest = 0
        self._ticks = count(1)
        self._oldest: Sequence | None = None  # Of the requests that have nothing running.
        self._overtakes = 0

    def __bool__(self) -> bool:
        return bool(self._samples)

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._samples.values())

    def __len__(self) -> int:
        return sum(map(len, self._samples.values()))

    def add(self, sequence: Sequence) -> None:
        """Its place is that of its request's arrival, so a preempted sequence loses none."""
        self._samples.setdefault(sequence.request, deque()).append(sequence)
        self._places.setdefault(sequence.request, (sequence.request, 0))
        self._newest = max(self._newest, sequence.request)

    def discard(self, sequence: Sequence) -> None:
        if sequence in (samples := self._samples.get(sequence.request, deque())):
            samples.remove(sequence)
            if not samples:
                del self._samples[sequence.request], self._places[sequence.request]

    def admit(self, sequence: Sequence) -> None:
        self.discard(sequence)
        if self._oldest and sequence.priority < self._oldest.priority:
            self._overtakes += 1

    def end_turn(self, request: int) -> None:
        """One of its samples has ended. The others go behind every request that is here."""
        if request in self._places:
            self._places[request] = self._newest, next(self._ticks)

    def in_order(self, running: Counter[int]) -> Iterator[tuple[Sequence, int]]:
        """Each request's next sample, with its turn. One that is left here holds back the rest."""
        samples, places = self._samples, self._places
        idle = min(samples.keys() - running.keys(), key=places.__getitem__, default=None)
        if (oldest := None if idle is None else samples[idle][0]) is not self._oldest:
            self._oldest, self._overtakes = oldest, 0
        overdue = idle if self._overtakes >= MOST_OVERTAKES else None
        heap = [
            (request != overdue, waiting[0].priority, running.get(request, 0), place, request)
            for (request, waiting), place in zip(samples.items(), places.values(), strict=True)
        ]
        heapq.heapify(heap)
        while heap:
            _, priority, turn, place, request = heapq.heappop(heap)
            yield (sequence := samples[request][0]), turn
            if request in samples and samples[request][0] is not sequence:
                heapq.heappush(heap, (True, priority, turn + 1, place, request))

"""Sharing an engine among requests, however many sequences each has. No torch and no clock.

Requests take turns: each one's first sequence goes before any one's second.
"""

from collections import Counter
from collections.abc import Iterable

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


class AdmissionOrder:
    """By priority, then by turn, then by arrival. No priority waits for ever."""

    def __init__(self) -> None:
        self._oldest: Sequence | None = None  # Of the requests that have nothing running.
        self._overtakes = 0

    def of(self, waiting: Iterable[Sequence], turns: dict[Sequence, int]) -> list[Sequence]:
        """`turns` counts the running sequences first."""
        firsts = (sequence for sequence in waiting if not turns[sequence])
        oldest = min(firsts, key=lambda sequence: sequence.request, default=None)
        if oldest is not self._oldest:
            self._oldest, self._overtakes = oldest, 0
        overdue = oldest if self._overtakes >= MOST_OVERTAKES else None
        return sorted(waiting, key=lambda s: (s is not overdue, s.priority, turns[s], s.request))

    def admitted(self, sequence: Sequence) -> None:
        if self._oldest and sequence.priority < self._oldest.priority:
            self._overtakes += 1

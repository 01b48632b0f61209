"""Which version of the drafter the workers should use. No I/O and no clock.

A new version is on trial. If its live acceptance falls below that of the last one to pass, that
returns. The traffic may only have become harder, so the two are then compared again on it. Or one
answer may have been hard, so only a version that loses twice is retired.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from ...bridge.messages.membership import Acceptance
from ...checkpoint.learned import Proven, Version

Change = Literal["returned", "retired", "reinstated"]

# In draft tokens that were tested.
_TRIAL, _SHORT_TRIAL, _LEAST_TO_JUDGE = 4000, 1000, 50
_LEAST_FALL, _STANDARD_ERRORS = 0.02, 3


@dataclass
class _Record:
    """A version's latest live acceptance."""

    version: Version
    tested: int = 0
    accepted: int = 0
    _parts: deque[Acceptance] = field(default_factory=deque)

    def add(self, part: Acceptance) -> None:
        self._parts.append(part)
        self.tested, self.accepted = self.tested + part.tested, self.accepted + part.accepted
        while self.tested - self._parts[0].tested >= _TRIAL:
            old = self._parts.popleft()
            self.tested, self.accepted = self.tested - old.tested, self.accepted - old.accepted

    @property
    def rate(self) -> float:
        return self.accepted / self.tested

    def is_below(self, other: "_Record") -> bool:
        if min(self.tested, other.tested) < _LEAST_TO_JUDGE:
            return False
        error = sum(each.rate * (1 - each.rate) / each.tested for each in (self, other)) ** 0.5
        return other.rate - self.rate > _LEAST_FALL + _STANDARD_ERRORS * error


class Rollout:
    def __init__(self, version: Version, proven: Proven) -> None:
        self._proven = _Record(proven.version)
        self._proven.add(Acceptance("model", proven.version.number, proven.tested, proven.accepted))
        self._current = self._proven if version == proven.version else _Record(version)
        self._fallen: _Record | None = None  # While the proven one is back on trial.
        self._has_lost = False

    @property
    def version(self) -> Version:
        return self._current.version

    @property
    def proven(self) -> Proven:
        return Proven(self._proven.version, self._proven.tested, self._proven.accepted)

    def install(self, version: Version) -> None:
        if self._current.tested >= _SHORT_TRIAL:
            self._proven = self._current
        self._current, self._fallen, self._has_lost = _Record(version), None, False

    def count(self, acceptance: Acceptance) -> tuple[Change, Version] | None:
        """What has come of it, and for which new version."""
        current, fallen = self._current, self._fallen
        if (acceptance.proposer, acceptance.version) != ("model", current.version.number):
            return None
        current.add(acceptance)
        if fallen and (current.tested >= _SHORT_TRIAL or fallen.is_below(current)):
            has_won = current.rate > fallen.rate
            self._current = self._proven = current if has_won else fallen
            self._fallen = None
            if has_won and not self._has_lost:
                self._current, self._has_lost = _Record(fallen.version), True
                return "reinstated", fallen.version
            return "retired" if has_won else "reinstated", fallen.version
        if not fallen and current.is_below(self._proven):
            self._current, self._fallen = _Record(self._proven.version), current
            return "returned", current.version
        if current.tested >= _TRIAL:
            self._proven = current
        return None

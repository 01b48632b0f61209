"""Where drafts come from. The engine knows only this interface."""

from bisect import bisect
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import mul

from ...bridge.messages.membership import ProposerName

# Draft tokens that were tested: by proposer, the draft model's version, and whether they held.
Tally = Counter[tuple[ProposerName, int, bool]]
Choices = list[tuple[int, float]]  # A pick, then its runners-up, with probabilities.

# Finer near 1, where a little more confidence makes a much longer draft pay.
_BIN_EDGES = 0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.92, 0.95, 0.97, 1


@dataclass(frozen=True)
class Proposal:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # Of each, if those before it hold.

    @property
    def worth(self) -> float:
        """The number of its tokens that can be expected to hold."""
        return sum(accumulate(self.chances, mul))


@dataclass
class Average:
    """Of recent values, beginning from a guess that weighs as much as `count` of them."""

    value: float
    memory: int  # About how many it remembers.
    count: int = 2

    def add(self, value: float) -> None:
        self.count = min(self.count + 1, self.memory)
        self.value += (value - self.value) / self.count


class Calibration:
    """Turns a proposer's probability for a token into the rate at which such tokens have held."""

    def __init__(self) -> None:
        # In new prose, long shots hold less often than they claim. So they begin lower.
        middles = [(low + high) / 2 for low, high in pairwise(_BIN_EDGES)]
        self._bins = [Average(p * min(1, 0.5 + 0.6 * p), 200, count=8) for p in middles]

    def chance(self, probability: float) -> float:
        return self._bin(probability).value

    def learn(self, probability: float, held: bool) -> None:
        self._bin(probability).add(held)

    def _bin(self, probability: float) -> Average:
        return self._bins[bisect(_BIN_EDGES, probability, 1, len(self._bins)) - 1]


def outcomes(drafts: list[int], truth: list[int]) -> list[bool]:
    """Whether each draft token was accepted, up to the first rejection: the rest go untested."""
    equal = [draft == token for draft, token in zip(drafts, truth, strict=False)]
    return equal[: equal.index(False) + 1] if False in equal else equal


class Proposer:
    """Serves one sequence. This one proposes nothing."""

    @property
    def delay(self) -> float:
        """Seconds that a draft usually takes to come from another worker."""
        return 0.0

    @property
    def is_drafting(self) -> bool:
        """Whether it has a draft for nearly every step."""
        return False

    def propose(self, tokens: list[int], now: float) -> Proposal:
        """The best that it has of what may follow `tokens`."""
        return Proposal()

    def extend(self, tokens: list[int], lead: Proposal) -> Proposal:
        """The same, with the help of another proposer's draft."""
        return lead

    def continuation(self, tokens: list[int], lead: list[int], most: int) -> Proposal:
        """What may follow the committed `tokens` and then `lead`, which may yet be undone."""
        return Proposal()

    def weigh(self, position: int, choices: Choices) -> Choices:
        """Its say in a draft model's pick."""
        return choices

    def awaited(self, tokens: list[int], now: float) -> bool:
        """Whether a better proposal is on its way, and worth waiting for."""
        return False

    def verifying(self, tokens: list[int], draft: list[int], now: float) -> None:
        """A step has begun with this draft, which may be empty."""

    def committed(self, tokens: list[int], now: float) -> None:
        """A step has made the sequence this long, and it goes on."""

    def ended(self, tokens: list[int], now: float) -> None:
        """The sequence has left this worker, with these tokens."""

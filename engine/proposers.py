"""Where drafts come from. The proposer that asks a model, here or elsewhere, is in worker/."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Proposal:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # Of each, if those before it hold.


class Proposer(Protocol):
    """Serves one sequence."""

    def propose(self, tokens: list[int], now: float) -> Proposal | None:
        """What may follow `tokens`; None to have the sequence wait for it."""
        ...

    def committed(self, tokens: list[int], now: float) -> None:
        """A step has made the sequence this long, and it goes on."""
        ...


class NoProposer:
    def propose(self, tokens: list[int], now: float) -> Proposal:
        return Proposal()

    def committed(self, tokens: list[int], now: float) -> None: ...


class NgramProposer:
    """Guesses that the text goes on as it did the last time that it ended this way."""

    _SIZES = (4, 3, 2)
    _LONGEST = 4

    def __init__(self) -> None:
        self._followed_at: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def propose(self, tokens: list[int], now: float) -> Proposal:
        for end in range(self._indexed, len(tokens)):
            for size in self._SIZES:
                if size <= end:
                    self._followed_at[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in self._SIZES:
            if at := self._followed_at.get(tuple(tokens[-size:])):
                draft = tokens[at : at + self._LONGEST]
                return Proposal(draft, [1 - 1 / size] * len(draft))
        return Proposal()

    def committed(self, tokens: list[int], now: float) -> None: ...

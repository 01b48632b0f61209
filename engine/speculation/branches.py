"""The draft tokens of one sequence: a trunk, and branches for the likeliest corrections.

While the verifier checks a draft, each of its possible outcomes is a place where the next draft
would begin. The trunk drafts on from "all accepted"; a branch, from one correction.
"""

from dataclasses import dataclass, field
from itertools import accumulate, chain, repeat, takewhile
from operator import mul

from ...bridge.messages.drafts import Prices
from ..sequence import Sequence
from .proposer import Average, Calibration, Choices, Proposal, outcomes


class Confidence:
    """Calibrates the draft model's probability for its token into a rate of acceptance."""

    def __init__(self) -> None:
        self.overall = Average(0.7, 100)
        self._calibration = Calibration()

    def learn(self, choices: Choices, accepted: bool) -> None:
        self._calibration.learn(choices[0][1], accepted)
        self.overall.add(accepted)

    def of(self, choices: Choices) -> float:
        return self._calibration.chance(choices[0][1])


@dataclass(eq=False)
class Branch:
    """A sequence of the draft model: what the target has committed, then draft tokens."""

    sequence: Sequence
    committed: int
    root: int  # Where its draft begins. Draft tokens before that assume an outcome.
    drafts: list[Choices] = field(default_factory=list)
    sent: bool = False
    overruled: dict[int, int] = field(default_factory=dict)  # The model's own picks, by position.

    @property
    def draft_tokens(self) -> list[int]:
        return self.sequence.tokens[self.committed :]

    @property
    def drafted(self) -> int:
        """Negative until it has reached its root."""
        return len(self.sequence.tokens) - self.root

    def agreement(self, tokens: list[int]) -> int:
        """How many of these, which follow the committed tokens, it has drafted."""
        return sum(outcomes(self.draft_tokens, tokens))

    def follow(self, committed: list[int]) -> None:
        """Keep the draft tokens that still follow on, or rewind to the last accepted token."""
        sequence, added = self.sequence, committed[self.committed :]
        agreed = self.agreement(added)
        if agreed == len(added):
            del self.drafts[:agreed]
            self.overruled = {at: own for at, own in self.overruled.items() if at >= len(committed)}
        else:
            kept = self.committed + agreed
            sequence.tokens[kept:] = committed[kept:]
            sequence.computed = min(sequence.computed, kept)
            self.drafts, self.overruled = [], {}
        self.sent = self.sent and bool(self.drafts) and self.root == len(committed)
        self.committed = self.root = sequence.committed = len(committed)

    def is_enough(self, prices: Prices, confidence: Confidence, more: int = 0) -> bool:
        """Whether one more draft token would be worth less than making and verifying it costs.

        With `more`, whether that will be so after so many tokens of the usual confidence.
        """
        drafted = self.drafted + more
        if drafted <= 0:
            return drafted == 0 and not prices.rows
        if drafted >= len(prices.rows):
            return True
        worth = min(self._survivals(confidence), default=1) * confidence.overall.value ** (more + 1)
        return worth < prices.rows[drafted] + prices.step

    def proposal(self, prices: Prices, confidence: Confidence) -> Proposal:
        """The draft tokens up to its root, and those after it that are worth verifying."""
        rows = chain(prices.rows, repeat(prices.rows[-1]))  # A cascade's step can pass the last.
        pairs = zip(self._survivals(confidence), rows, strict=False)
        paying = sum(1 for _ in takewhile(lambda pair: pair[0] >= pair[1], pairs))
        drafts = self.drafts[: self.root - self.committed + max(1, paying)]
        chances = [confidence.of(choices) for choices in drafts]
        return Proposal(self.draft_tokens[: len(drafts)], chances)

    def _survivals(self, confidence: Confidence) -> list[float]:
        draft = self.drafts[self.root - self.committed :]
        return list(accumulate((confidence.of(choices) for choices in draft), mul))

    def corrections(self, confidence: Confidence) -> list[tuple[float, int, int]]:
        """(chance, drafts kept, the target's token) for each other outcome, likeliest first."""
        found: list[tuple[float, int, int]] = []
        survival = 1.0
        for kept, choices in enumerate(self.drafts[: self.root - self.committed]):
            accepted, others = confidence.of(choices), max(1 - choices[0][1], 1e-9)
            rejected = survival * (1 - accepted)
            found += [(rejected * p / others, kept, token) for token, p in choices[1:]]
            survival *= accepted
        return sorted(found, reverse=True)

"""Suffix decoding: drafts from what followed similar tokens before, in any request of a tenant."""

from functools import lru_cache

from ...kernels.native import cpu
from ...kvcache.prefix import common_length, root_hash
from .proposer import Calibration, Proposal, Proposer, Tally, outcomes

CPU_TOKENS, GPU_TOKENS = 1 << 19, 1 << 21  # Each takes 44 bytes of host memory.

_LONGEST_DRAFT = 64  # A CPU's step has fewer rows than this, and a GPU's few more to spare.
_MOST_TENANTS = 256
_LEAST_WORTH = 0.05  # The chance below which a token pays for no row.
# A step with a draft cannot be begun ahead, and that is worth more than a long shot.
_LEAST_WORTH_IF_RUNNING_AHEAD = 0.25


class SuffixIndex:
    """A worker's latest tokens. Sequences share them by salt, as they do cached prefixes."""

    def __init__(self, tokens: int, vocabulary: int, runs_ahead: bool = False) -> None:
        """It drafts only the first `vocabulary` tokens, which all this worker's models have."""
        self.ring, self.vocabulary = cpu.TokenRing(tokens), vocabulary
        self.least_worth = _LEAST_WORTH_IF_RUNNING_AHEAD if runs_ahead else _LEAST_WORTH
        self.calibration = lru_cache(_MOST_TENANTS)(lambda salt: Calibration())


class SuffixProposer(Proposer):
    def __init__(self, index: SuffixIndex, salt: str, tally: Tally) -> None:
        self._index, self._salt, self._tally = index, int.from_bytes(root_hash(salt)[:8]), tally
        self._calibration = index.calibration(self._salt)
        self._aligner: cpu.Aligner | None = None
        self._indexed = 0
        self._alone: Proposal | None = None  # Of what follows the indexed tokens.
        # The latest proposal, how many of its tokens were the lead's, and those that are verified.
        self._proposed, self._led, self._verified = Proposal(), 0, list[int]()

    def propose(self, tokens: list[int], now: float) -> Proposal:
        return self.extend(tokens, Proposal())

    def extend(self, tokens: list[int], lead: Proposal) -> Proposal:
        self._proposed, self._led = self._own_draft(tokens), 0
        if lead.tokens:
            rest = self.continuation(tokens, lead.tokens, _LONGEST_DRAFT - len(lead.tokens))
            led = Proposal(lead.tokens + rest.tokens, lead.chances + rest.chances)
            if led.worth >= self._proposed.worth:
                self._proposed, self._led = led, len(lead.tokens)
        return self._proposed

    def continuation(self, tokens: list[int], lead: list[int], most: int) -> Proposal:
        proposal, survival = Proposal(), 1.0
        for token, probability in self._catch_up(tokens).draft(lead, most, _LEAST_WORTH):
            chance = self._calibration.chance(probability)
            survival *= chance
            if survival < self._index.least_worth or token >= self._index.vocabulary:
                break
            proposal.tokens.append(token)
            proposal.chances.append(chance)
        return proposal

    def verifying(self, tokens: list[int], draft: list[int], now: float) -> None:
        self._verified = draft[: common_length(draft, self._proposed.tokens)]  # Not a grammar's.

    def ended(self, tokens: list[int], now: float) -> None:
        if self._aligner:
            self._catch_up(tokens)

    def _own_draft(self, tokens: list[int]) -> Proposal:
        self._catch_up(tokens)
        self._alone = self._alone or self.continuation(tokens, [], _LONGEST_DRAFT)
        return self._alone

    def _catch_up(self, tokens: list[int]) -> cpu.Aligner:
        """Each token of the answer tests a prediction before the index has it."""
        if not self._aligner:
            self._aligner = cpu.Aligner(self._index.ring, self._salt, tokens)
            self._indexed = len(tokens)
        if added := tokens[self._indexed :]:
            for accepted in outcomes(self._verified, added)[self._led :]:
                self._tally["suffix", 0, accepted] += 1
            for token in added:
                if prediction := self._aligner.append(token):
                    self._calibration.learn(prediction[1], prediction[0] == token)
            self._indexed, self._alone, self._verified = len(tokens), None, []
        return self._aligner

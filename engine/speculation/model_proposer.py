"""The proposer that asks a draft model, whether that runs in this worker or in another."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...bridge.messages.attempts import Attempt
from ...bridge.messages.drafts import Draft, DraftClose, DraftOpen, Prices, Verifying
from ..slo import DraftBudget, SloPolicy
from .cascade import REACH
from .proposer import Average, Proposal, Proposer, Tally, outcomes
from .protocol import ToDrafter, VerifierSide

Send = Callable[[str, ToDrafter | Draft, float], None]

_LONGEST_WAIT = 0.25  # Seconds, whatever the costs say.
# A drafter that has not been worth asking gets another try after this many steps, if it would be
# worth asking at _HOPEFUL acceptance and speed: only its drafts can show that it is better now.
_PROBE_EVERY = 48
_HOPEFUL = 0.8


@dataclass
class DrafterRecord:
    """What a verifier has seen of one drafter, over all sequences."""

    id: str
    remote: bool
    acceptance: Average = field(default_factory=lambda: Average(0.7, 64))
    step_seconds: float = 0.0
    ahead: Average = field(default_factory=lambda: Average(0.0, 32))  # How often a draft was.
    # From a verdict to its draft, when that was not ready ahead.
    latency: Average = field(default_factory=lambda: Average(0.0, 8))
    unasked: int = 0  # Steps.


class ModelProposer(Proposer):
    def __init__(
        self,
        attempt: Attempt,
        record: DrafterRecord,
        suffixes: Proposer,
        slo: SloPolicy,
        send: Send,
        counts: Counter[str],
        tally: Tally,
    ) -> None:
        self.record = record
        self.attempt = attempt
        self.suffixes = suffixes
        self._slo = slo
        self._send = send
        self._counts, self._tally = counts, tally
        self._side = VerifierSide(attempt)
        self._acceptance = Average(record.acceptance.value, 24)
        self._tested: Draft | None = None  # Its first tokens are judged, verified or not.
        self._asked_at: dict[int, float] = {}  # By position. An answer may come steps later.
        self._deadline = 0.0
        self._tokens = attempt.tokens
        self._wanted = False
        self._behind = False  # The drafter's last answer was empty.

    @property
    def delay(self) -> float:
        record = self.record
        expected = record.remote and self.is_drafting
        return record.latency.value * (1 - record.ahead.value) if expected else 0.0

    @property
    def is_drafting(self) -> bool:
        return self._wanted and not self._behind

    def open(self, crowd: int, now: float) -> None:
        """`crowd` sequences have been admitted to decode here, this one included."""
        sampling = replace(self.attempt.sampling, grammar=None, logprobs=None)
        attempt = replace(self.attempt, sampling=sampling, score_from=None)
        self._send(self.record.id, DraftOpen(attempt, self._budget(crowd).prices), now)

    def ended(self, tokens: list[int], now: float) -> None:
        self._judge(tokens)
        self.suffixes.ended(tokens, now)
        self._send(self.record.id, DraftClose(self.attempt.id), now)

    def hear(self, draft: Draft, now: float) -> None:
        self._side.hear(draft)
        self.record.step_seconds = draft.step_seconds
        self._behind = not draft.tokens
        # It may have been drafted ahead, from an earlier position, and only come late.
        answered = len(self._tokens) if self._side.draft(self._tokens) else draft.position
        if (asked := self._asked_at.pop(answered, None)) is not None and draft.tokens:
            self.record.latency.add(now - asked)

    def committed(self, tokens: list[int], now: float) -> None:
        record = self.record
        self._judge(tokens)
        budget = self._budget()
        wanted = budget.prices.rows[: self.attempt.limit - len(tokens) - 1]
        record.unasked += not wanted
        # The index has a draft at once. If a cascade's would be no better, it is not asked for.
        is_known = bool(wanted) and self.suffixes.propose(tokens, now).worth > REACH * budget.worth
        if is_known and not self._drafts_ahead:
            wanted = []
        self._send(record.id, self._side.verdict(tokens, Prices(wanted, budget.prices.step)), now)

        ahead = self._side.draft(tokens) is not None
        self._tokens, self._wanted, self._deadline = tokens, bool(wanted), now
        if not wanted or is_known:
            return
        if record.remote:
            record.ahead.add(ahead)
            self._counts["drafts_ahead"] += ahead
            if not (ahead or self._behind) and record.latency.value <= budget.patience:
                self._deadline += min(budget.patience, _LONGEST_WAIT)
        else:
            self._deadline += _LONGEST_WAIT  # It runs on our cores, and its budget allows for that.
        if not ahead:
            self._asked_at[len(tokens)] = now

    def awaited(self, tokens: list[int], now: float) -> bool:
        return now < self._deadline and self._side.draft(tokens) is None

    def propose(self, tokens: list[int], now: float) -> Proposal:
        self._tested = draft = self._side.draft(tokens)
        lead = Proposal(draft.tokens, draft.chances) if draft else Proposal()
        return self.suffixes.extend(tokens, lead)

    def verifying(self, tokens: list[int], draft: list[int], now: float) -> None:
        self.suffixes.verifying(tokens, draft, now)
        if self._drafts_ahead:
            self._send(self.record.id, Verifying(self.attempt.id, len(tokens), draft), now)

    @property
    def _drafts_ahead(self) -> bool:
        return self.record.remote and self._slo.overlaps_drafting

    def _judge(self, tokens: list[int]) -> None:
        draft, self._tested = self._tested, None
        if draft:
            tested = outcomes(draft.tokens, tokens[draft.position :])
            for at, accepted in enumerate(tested, draft.position):
                self._acceptance.add(accepted)
                self.record.acceptance.add(accepted)
                self.record.unasked = 0
                # Versions are compared by this, so the index's help must not count.
                own = draft.overruled.get(at, draft.tokens[at - draft.position])
                self._tally["model", draft.version, own == tokens[at]] += 1

    def _budget(self, crowd: int = 1) -> DraftBudget:
        record = self.record
        seconds = record.step_seconds * (1 - record.ahead.value)
        budget = self._slo.draft_budget(self._acceptance.value, seconds, crowd)
        if budget.prices.rows or record.unasked < _PROBE_EVERY:
            return budget
        hopeful = self._slo.draft_budget(_HOPEFUL, 0.0, crowd)
        return DraftBudget(Prices(hopeful.prices.rows[:1]), hopeful.patience, hopeful.worth)

"""The proposer that asks a draft model, whether that runs in this worker or in another."""

from collections.abc import Callable

from ..bridge.draft import VerifierSide
from ..bridge.messages import Attempt, Draft, DraftClose, DraftOpen, Message
from ..engine.proposers import Proposal

Send = Callable[[str, Message, float], None]

_LONGEST_DRAFT = 5
_FLOOR = 0.3
_PATIENCE_SECONDS = 0.25


class ModelProposer:
    def __init__(self, attempt: Attempt, drafter: str, send: Send) -> None:
        self.drafter = drafter
        self._attempt = attempt
        self._send = send
        self._side = VerifierSide(attempt)
        self._deadline = 0.0
        self._responsive = True

    def open(self, now: float) -> None:
        self._send(self.drafter, DraftOpen(self._attempt), now)

    def close(self, now: float) -> None:
        self._send(self.drafter, DraftClose(self._attempt.id), now)

    def hear(self, draft: Draft) -> None:
        self._side.hear(draft)
        self._responsive = True

    def committed(self, tokens: list[int], now: float) -> None:
        most = min(_LONGEST_DRAFT, self._attempt.limit - len(tokens) - 1)
        self._send(self.drafter, self._side.verdict(tokens, most, _FLOOR), now)
        self._deadline = now + _PATIENCE_SECONDS if self._responsive else now

    def propose(self, tokens: list[int], now: float) -> Proposal | None:
        if draft := self._side.draft(tokens):
            return Proposal(draft.tokens, draft.chances)
        if now < self._deadline:
            return None
        self._responsive = False
        return Proposal()

"""All of one worker's speculative decoding: its sequences' proposers, and its draft model."""

from collections import Counter, deque

from msgspec.structs import replace

from ...bridge.messages.attempts import Attempt
from ...bridge.messages.drafts import Draft
from ...bridge.messages.membership import Acceptance
from ..executors.base import Task
from ..loop import Engine
from ..sequence import Sequence
from .drafter import Drafter
from .model_proposer import DrafterRecord, ModelProposer, Send
from .proposer import Proposer, Tally
from .protocol import ToDrafter
from .suffixes import SuffixIndex, SuffixProposer


class Speculator:
    def __init__(
        self,
        worker_id: str,
        target: Engine | None,
        draft_model: Engine | None,
        suffixes: SuffixIndex | None,
        send: Send,
        counts: Counter[str],
    ) -> None:
        self._id, self._target, self._suffixes = worker_id, target, suffixes
        self._send_out, self._counts = send, counts
        self._drafter = draft_model and Drafter(draft_model, self._suffixes_of, self._send, counts)
        self._records: dict[str, DrafterRecord] = {}
        self._tally = Tally()  # Since the last `take_acceptance`.
        self._proposers: dict[str, tuple[Sequence, ModelProposer]] = {}  # By attempt.
        self._own_mail: deque[ToDrafter | Draft] = deque()  # Between our target and our drafter.

    @property
    def is_awaited(self) -> bool:
        """Whether a verifier is waiting for our draft model, as of the last `settle`."""
        return bool(self._drafter and self._drafter.awaited)

    def attach(self, sequence: Sequence, attempt: Attempt, drafter: str | None) -> None:
        """Give it a proposer that asks the named worker, or else the best that this worker has."""
        if attempt.limit - len(attempt.tokens) < 3:  # The first and last tokens are never drafts.
            return
        sequence.proposer = self._suffix_proposer(attempt)
        if self._target and (drafter or self._drafter):
            id, slo = drafter or self._id, self._target.slo
            record = self._records.setdefault(id, DrafterRecord(id, remote=id != self._id))
            beside = sequence.proposer if slo.tuning.draft_tokens is None else Proposer()
            proposer = ModelProposer(
                attempt, record, beside, slo, self._send, self._counts, self._tally
            )
            sequence.proposer, self._proposers[attempt.id] = proposer, (sequence, proposer)

    def admitted(self, id: str, now: float) -> None:
        if self._target and id in self._proposers:
            crowd = sum(sequence.decodes_here for sequence in self._target.scheduler.running)
            self._proposers[id][1].open(crowd, now)

    def end(self, id: str, now: float) -> None:
        self._proposers.pop(id, None)
        if self._drafter:
            self._drafter.side.close(id)

    def hear(self, peer: str, message: ToDrafter | Draft, now: float) -> None:
        if not isinstance(message, Draft):
            if self._drafter:
                self._drafter.side.hear(peer, message)
        elif message.id in self._proposers and self._target:
            # A token that the target lacks becomes a wrong draft. Dropped, it would be waited for.
            last = self._target.config.vocab_size - 1
            tokens = [min(token, last) for token in message.tokens]
            self._proposers[message.id][1].hear(replace(message, tokens=tokens), now)

    def lose(self, peer: str) -> None:
        """Sequences that it drafted for go on with the suffix index."""
        if self._drafter:
            self._drafter.side.lose(peer)
        for id, (sequence, proposer) in list(self._proposers.items()):
            if proposer.record.id == peer:
                sequence.proposer = self._suffix_proposer(proposer.attempt)
                del self._proposers[id]
        self._records.pop(peer, None)

    def settle(self, now: float) -> None:
        """Between steps: follow the verdicts that have come, and send the drafts that are ready."""
        if self._drafter:
            self._read_own_mail(now)
            self._drafter.settle(now)
            self._read_own_mail(now)

    def schedule(self, now: float) -> Task | None:
        """The draft model's next step. Catching up gets the time that the target's steps spare."""
        if not self._drafter:
            return None
        if self._target and (decoding := self._target.scheduler.decoding()):
            return self._drafter.schedule(now, self._target.slo.spare_seconds(decoding))
        return self._drafter.schedule(now, None)

    def poll(self, now: float) -> None:
        if self._drafter:
            self._drafter.poll(now)

    def take_acceptance(self) -> list[Acceptance]:
        tally, taken = self._tally, []
        for proposer, version in {key[:2] for key in tally}:
            accepted, rejected = tally[proposer, version, True], tally[proposer, version, False]
            taken.append(Acceptance(proposer, version, accepted + rejected, accepted))
        tally.clear()
        return taken

    def clear(self) -> None:
        if self._drafter:
            self._drafter.clear()

    def _suffix_proposer(self, attempt: Attempt) -> Proposer:
        index = self._suffixes
        return SuffixProposer(index, attempt.salt, self._tally) if index else Proposer()

    def _suffixes_of(self, attempt: Attempt) -> Proposer:
        """For our draft model. Our own target's sequences are in the index already."""
        if attempt.id in self._proposers:
            return self._proposers[attempt.id][1].suffixes
        is_pinned = self._drafter and self._drafter.engine.slo.tuning.draft_tokens is not None
        return Proposer() if is_pinned else self._suffix_proposer(attempt)

    def _send(self, peer: str, message: ToDrafter | Draft, now: float) -> None:
        if peer == self._id:
            self._own_mail.append(message)
        else:
            self._send_out(peer, message, now)

    def _read_own_mail(self, now: float) -> None:
        while self._own_mail:
            self.hear(self._id, self._own_mail.popleft(), now)

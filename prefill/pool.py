"""A prefill worker. Every attempt begins here; the router says who else takes part."""

from ..bridge.links import Post
from ..bridge.messages import (
    Abort,
    Generate,
    HandedOver,
    Handover,
    Message,
    Received,
    Reserve,
    Reserved,
)
from ..engine.proposers import Proposer
from ..engine.scheduler import Limits
from ..engine.sequence import Sequence
from ..worker.base import ROUTER, Models, Worker
from ..worker.pool import Pool
from ..worker.transfer import Outgoing


class PrefillWorker(Worker):
    def __init__(self, id: str, post: Post, models: Models) -> None:
        super().__init__(id, post, models)
        self._outgoing: dict[str, Outgoing] = {}

    def hear(self, peer: str, message: Message, now: float) -> None:
        match message:
            case Generate() if peer == ROUTER:
                self._generate(message, now)
            case Reserved(id, has) if id in self._outgoing and self._outgoing[id].queued is None:
                self._outgoing[id].queued = has
                self._outgoing[id].sequence.paused = False
            case Received(id) if id in self._outgoing:
                first_token_at = self._outgoing.pop(id).sequence.stepped_at
                self.send(ROUTER, HandedOver(id, now - first_token_at), now)
                self.end(id, now)
            case _:
                super().hear(peer, message, now)

    def lose(self, peer: str, reason: str, now: float) -> None:
        super().lose(peer, reason, now)
        for id in [id for id, outgoing in self._outgoing.items() if outgoing.peer == peer]:
            self.fail(id, f"its KV could not reach {peer}: {reason}", now)

    def pump(self, now: float) -> bool:
        """Send a chunk for each transfer that has one, so that no short prompt waits for a long."""
        sent = False
        for outgoing in self._outgoing.values():
            if self.post.has_room(outgoing.peer) and (
                chunk := outgoing.next_chunk(self.target.backend.cache)
            ):
                self.send(outgoing.peer, chunk, now)
                sent = True
        return sent

    def admitted(self, sequence: Sequence, now: float) -> None:
        super().admitted(sequence, now)
        # Not sooner: a sequence that held decode blocks while it waited for ours could deadlock.
        if outgoing := self._outgoing.get(sequence.id):
            self.send(outgoing.peer, Reserve(outgoing.attempt), now)

    def advanced(self, sequence: Sequence, now: float) -> None:
        super().advanced(sequence, now)
        if outgoing := self._outgoing.get(sequence.id):
            sequence.paused = True
            self.send(outgoing.peer, Handover(sequence.id, sequence.tokens[-1]), now)

    def end(self, id: str, now: float) -> None:
        super().end(id, now)
        if outgoing := self._outgoing.pop(id, None):
            self.send(outgoing.peer, Abort(id), now)

    def _generate(self, message: Generate, now: float) -> None:
        attempt, decoder, drafter = message.attempt, message.decoder, message.drafter
        if decoder and attempt.limit > len(attempt.tokens) + 1:
            self.post.dial(decoder)
            if sequence := self.begin(attempt, Proposer(), now):
                # Until its place in the decode pool is reserved: a wait before the first token
                # is better than one after it.
                sequence.paused, sequence.decodes_here = True, False
                self._outgoing[attempt.id] = Outgoing(decoder.id, attempt, sequence)
        else:
            if drafter:
                self.post.dial(drafter)
            self.begin(attempt, self.proposer_for(attempt, drafter and drafter.id), now)


PREFILL = Pool(
    name="prefill",
    worker=PrefillWorker,
    limits=Limits(sequences=64, decode_rows=64, chunk=192),
    holdings=(("target", "drafter"), ("target",)),
)

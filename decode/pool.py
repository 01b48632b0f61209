"""A decode worker. Sequences arrive with their KV, so the target never reads a prompt here."""

from ..bridge.links import Post
from ..bridge.messages import Handover, KvChunk, Message, Received, Reserve, Reserved
from ..engine.scheduler import Limits
from ..engine.sequence import Sequence
from ..kvcache.portable import Arrivals, BadKv
from ..worker.base import Models, Worker
from ..worker.pool import Pool
from ..worker.transfer import Incoming


class DecodeWorker(Worker):
    def __init__(self, id: str, post: Post, models: Models) -> None:
        super().__init__(id, post, models)
        self._incoming: dict[str, Incoming] = {}

    def hear(self, peer: str, message: Message, now: float) -> None:
        match message:
            case Reserve(attempt):
                if sequence := self.begin(attempt, self.proposer_for(attempt), now):
                    sequence.paused, sequence.score_from = True, None
                    self._incoming[attempt.id] = Incoming(peer, sequence)
                    self.admit(now)  # Not after the running step: the prompt waits for this.
            case KvChunk(id) | Handover(id) if id in self._incoming:
                try:
                    self._receive(self._incoming[id], message, now)
                except BadKv as error:
                    self.fail(id, str(error), now)
            case _:
                super().hear(peer, message, now)

    def lose(self, peer: str, reason: str, now: float) -> None:
        super().lose(peer, reason, now)
        for id in [id for id, incoming in self._incoming.items() if incoming.peer == peer]:
            self.fail(id, f"its KV did not arrive from {peer}: {reason}", now)

    def admitted(self, sequence: Sequence, now: float) -> None:
        super().admitted(sequence, now)
        incoming = self._incoming[sequence.id]
        lacking = range(sequence.computed, len(sequence.tokens))
        incoming.arrivals = Arrivals(self.target.backend.cache.format, lacking)
        self.send(incoming.peer, Reserved(sequence.id, sequence.computed), now)

    def end(self, id: str, now: float) -> None:
        super().end(id, now)
        self._incoming.pop(id, None)

    def _receive(self, incoming: Incoming, message: KvChunk | Handover, now: float) -> None:
        if isinstance(message, KvChunk):
            incoming.store(message, self.target.backend.cache)
        elif self.target.knows([message.first_token]):
            incoming.first_token = message.first_token
        else:
            raise BadKv("its first token is outside the vocabulary")
        if incoming.first_token is None or not (incoming.arrivals and incoming.arrivals.complete):
            return
        sequence = incoming.sequence
        sequence.computed = len(sequence.tokens)
        sequence.tokens.append(incoming.first_token)
        sequence.paused = False
        self.target.scheduler.publish(sequence)
        del self._incoming[sequence.id]
        self.send(incoming.peer, Received(sequence.id), now)
        self.advanced(sequence, now)


DECODE = Pool(
    name="decode",
    worker=DecodeWorker,
    limits=Limits(sequences=32, decode_rows=48, chunk=0),
    holdings=(("target", "drafter"), ("target",), ("drafter",)),
)

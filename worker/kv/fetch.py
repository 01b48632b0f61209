"""Fetching a prefix from another worker's cache, and serving such fetches. No I/O.

asker                               source
Fetch(tokens, how many it has)  ->  holds what it has cached beyond those
                                <-  FetchReply(how far), KvChunk ...

What does not arrive whole is computed instead.
"""

from collections.abc import Callable

from ...bridge.messages.attempts import Abort, Peer, Ping
from ...bridge.messages.kv import Fetch, FetchReply, KvChunk
from ...bridge.transport import Transport
from ...engine.loop import Engine
from ...engine.sequence import Sequence
from ...kvcache.manager import BlockTable
from ...kvcache.portable import BadKv
from ...kvcache.prefix import extend_hashes
from .connector import KvConnector, Outgoing


class Fetcher:
    def __init__(
        self,
        engine: Engine,
        connector: KvConnector,
        transport: Transport,
        on_fetched: Callable[[Sequence, float, bool], None],  # And whether its source was lost.
    ) -> None:
        self._engine, self._connector, self._transport = engine, connector, transport
        self._on_fetched = on_fetched
        self._wanted: dict[str, tuple[Sequence, str]] = {}  # By attempt, with the source.
        self._asked: set[str] = set()
        self._lent: dict[str, list[BlockTable]] = {}  # Held while they are sent, by attempt.

    def want(self, sequence: Sequence, source: Peer) -> None:
        """The source is asked once the sequence has its blocks."""
        self._transport.dial(source)
        self._wanted[sequence.id] = sequence, source.id

    def awaits(self, id: str, source: str | None = None) -> bool:
        return id in self._asked and source in (None, self._wanted[id][1])

    def admitted(self, sequence: Sequence, now: float) -> None:
        if (id := sequence.id) in self._wanted and sequence.computed < sequence.logits_from:
            tokens = sequence.tokens[: sequence.logits_from]
            fetch = Fetch(id, tokens, sequence.hashes[0], sequence.computed)
            self._transport.send(self._wanted[id][1], fetch, now)
            self._engine.scheduler.pause(sequence)
            self._asked.add(id)
        else:
            self._wanted.pop(id, None)

    def receive(self, message: FetchReply | KvChunk, now: float) -> None:
        engine, connector, id = self._engine, self._connector, message.id
        sequence, _ = self._wanted[id]
        if isinstance(message, KvChunk):
            try:
                connector.store(message)
            except BadKv:
                self._finish(id, now)
        else:
            offered = range(sequence.computed, min(message.until, sequence.logits_from))
            if offered and not engine.scheduler.skip(sequence, offered.stop):
                self._finish(id, now)
                return
            connector.expect(id, engine.backend.caches, sequence.blocks, offered)
        if (arrived := connector.take_complete(id)) is not None:
            engine.mark_computed(sequence, sequence.computed + len(arrived))
            self._finish(id, now)

    def serve(self, peer: str, fetch: Fetch, now: float) -> None:
        if fetch.id not in self._connector.sending:
            self._transport.send(peer, FetchReply(fetch.id, self._lend(peer, fetch)), now)

    def pump(self) -> None:
        for id in [id for id in self._lent if self._connector.sending[id].is_sent]:
            self._release(id)

    def tick(self, now: float) -> None:
        """A link shows that it is broken only to an end that sends."""
        for source in dict.fromkeys(source for _, source in self._wanted.values()):
            self._transport.send(source, Ping(None), now)

    def lose(self, peer: str, now: float) -> None:
        for id in [id for id in self._lent if self._connector.sending[id].peer == peer]:
            self._release(id)
        for id in [id for id, (_, source) in self._wanted.items() if source == peer]:
            self._finish(id, now, lost_source=True)

    def end(self, id: str, now: float) -> None:
        if id in self._asked:
            self._transport.send(self._wanted[id][1], Abort(id), now)
        self._wanted.pop(id, None)
        self._asked.discard(id)
        if id in self._lent:
            self._release(id)

    def _finish(self, id: str, now: float, lost_source: bool = False) -> None:
        sequence, _ = self._wanted.pop(id)
        if id in self._asked:
            self._asked.remove(id)
            self._connector.stop_receiving(id)
            self._on_fetched(sequence, now, lost_source)

    def _lend(self, peer: str, fetch: Fetch) -> int:
        """Hold what is cached of its tokens until that has been sent. Returns how far it goes."""
        engine, length = self._engine, len(fetch.tokens)
        if length > engine.context:
            return 0
        kv, hashes = engine.scheduler.kv, extend_hashes([fetch.root_hash], fetch.tokens, length)
        match = kv.match(hashes, fetch.tokens, length)
        lacking = range(fetch.cached, match.length)
        if not (lacking and (lent := kv.lend(match, fetch.cached, len(engine.scheduler.running)))):
            return 0
        self._lent[fetch.id] = lent
        self._connector.send(Outgoing(fetch.id, peer, engine.backend.caches, match.tables, lacking))
        return match.length

    def _release(self, id: str) -> None:
        self._engine.scheduler.kv.release(self._lent.pop(id))
        self._connector.stop_sending(id)

"""The decode role. Sequences arrive with their KV, unless the router finds little to prefill."""

from dataclasses import dataclass

from msgspec.structs import replace

from ..bridge.messages.attempts import Failed, Generate
from ..bridge.messages.base import Message
from ..bridge.messages.ffn import FfnRequest
from ..bridge.messages.kv import Handover, KvChunk, Received, Reserve, Reserved
from ..engine.scheduler import Limits
from ..engine.sequence import Kind, Sequence
from ..kvcache.portable import BadKv
from ..worker.pool import Pool
from ..worker.role import Role
from ..worker.worker import ROUTER, Worker
from .ffn_server import FfnServer

_FFN_SERVING_SECONDS = 1.0  # After an FFN request, more are expected for this long.


@dataclass
class _Arrival:
    peer: str
    first_token: int | None = None


class DecodeRole(Role):
    def __init__(self, worker: Worker) -> None:
        self._worker, self._connector = worker, worker.connector
        self._arrivals: dict[str, _Arrival] = {}
        self._ffn_server = FfnServer(worker.models.ffn_model, worker.transport, worker.tasks)

    def hear(self, peer: str, message: Message, now: float) -> None:
        worker = self._worker
        match message:
            case FfnRequest():
                self._ffn_server.hear(peer, message, now)
            case Generate(attempt) if peer == ROUTER:
                worker.begin(attempt, Kind.WHOLE, now, kv_source=message.kv_source)
            case Reserve(attempt):
                if worker.begin(replace(attempt, score_from=None), Kind.DECODE, now):
                    self._arrivals[attempt.id] = _Arrival(peer)
                    worker.admit(now)  # Not after the running step: the prompt waits for this.
            case KvChunk(id) | Handover(id) if id in self._arrivals:
                try:
                    self._receive(worker.sequences[id], message, now)
                except BadKv as error:
                    worker.fail(Failed(id, str(error)), now)

    def lose(self, peer: str, reason: str, now: float) -> None:
        for id in [id for id, arrival in self._arrivals.items() if arrival.peer == peer]:
            self._worker.fail(Failed(id, f"its KV did not arrive from {peer}: {reason}"), now)

    def admitted(self, sequence: Sequence, now: float) -> None:
        if arrival := self._arrivals.get(sequence.id):
            caches = self._worker.target.backend.caches
            lacking = range(sequence.computed, len(sequence.tokens))
            self._connector.expect(sequence.id, caches, sequence.blocks, lacking)
            self._worker.send(arrival.peer, Reserved(sequence.id, sequence.computed), now)

    def end(self, id: str, now: float) -> None:
        self._arrivals.pop(id, None)

    def is_awaited(self, now: float) -> bool:
        return now - self._ffn_server.heard_at < _FFN_SERVING_SECONDS

    def _receive(self, sequence: Sequence, message: KvChunk | Handover, now: float) -> None:
        engine, arrival = self._worker.target, self._arrivals[sequence.id]
        if isinstance(message, KvChunk):
            self._connector.store(message)
        elif engine.in_vocabulary([message.first_token]):
            arrival.first_token = message.first_token
        else:
            raise BadKv("its first token is outside the vocabulary")
        if arrival.first_token is None or self._connector.take_complete(sequence.id) is None:
            return
        del self._arrivals[sequence.id]
        engine.take_over(sequence, arrival.first_token)
        self._worker.send(arrival.peer, Received(sequence.id), now)
        self._worker.advanced(sequence, now)


DECODE = Pool(
    name="decode",
    role=DecodeRole,
    limits=Limits(sequences=32, decode_rows=48, chunk=48),
    gpu_limits=Limits(sequences=128, decode_rows=256, chunk=256),
    holdings=(("target", "drafter"), ("target",), ("drafter",)),
    serves_ffn=True,
)

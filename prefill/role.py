"""The prefill role. It runs prompts, and the router says which other workers take part."""

from ..bridge.messages.attempts import Abort, Attempt, Failed, Generate, HandedOver, Peers, Pong
from ..bridge.messages.base import Message
from ..bridge.messages.ffn import FfnReply
from ..bridge.messages.kv import Handover, Received, Reserve, Reserved
from ..bridge.messages.membership import LinkState
from ..engine.executors.remote_ffn import RemoteFfnExecutor
from ..engine.scheduler import Limits
from ..engine.sequence import Kind, Sequence
from ..worker.kv.connector import Outgoing
from ..worker.pool import Pool
from ..worker.role import Role
from ..worker.worker import ROUTER, Worker
from .links import LinkMonitor
from .pooling import PoolingRole


class PrefillRole(Role):
    def __init__(self, worker: Worker) -> None:
        self._worker, self._connector = worker, worker.connector
        self._links = LinkMonitor(worker.transport, worker.kv_links)
        self._handovers: dict[str, tuple[str, Attempt]] = {}  # By attempt, with its decode worker.
        self._remote_ffn = None
        if worker.target.layerwise:
            self._remote_ffn = RemoteFfnExecutor(
                worker.target,
                worker.tasks,
                worker.transport,
                self._links.ffn_workers,
                worker.counts,
            )
            self.executors = [self._remote_ffn]

    def hear(self, peer: str, message: Message, now: float) -> None:
        worker = self._worker
        match message:
            case FfnReply() if self._remote_ffn:
                self._remote_ffn.hear(peer, message, now)
            case Generate() if peer == ROUTER:
                self._generate(message, now)
            case Reserved(id, cached) if self._hands_over(id, peer):
                self._begin_sending(worker.sequences[id], cached)
            case Received(id) if self._hands_over(id, peer):
                del self._handovers[id]
                worker.send(ROUTER, HandedOver(id, now - worker.sequences[id].stepped_at), now)
                worker.end(id, now)
            case Peers(peers) if peer == ROUTER:
                self._links.meet(peers)
            case Pong():
                self._links.hear(peer, message, now)

    def lose(self, peer: str, reason: str, now: float) -> None:
        self._mark_unreachable(peer)
        for id in [id for id, (other, _) in self._handovers.items() if other == peer]:
            failure = Failed(id, f"its KV could not reach {peer}: {reason}", unreachable=peer)
            self._worker.fail(failure, now)

    def admitted(self, sequence: Sequence, now: float) -> None:
        id = sequence.id
        # Not sooner: a sequence that held decode blocks while it waited for ours could deadlock.
        if id in self._handovers:
            peer, attempt = self._handovers[id]
            self._worker.send(peer, Reserve(attempt), now)

    def advanced(self, sequence: Sequence, now: float) -> None:
        if sequence.id in self._handovers:
            peer, _ = self._handovers[sequence.id]
            self._worker.target.scheduler.pause(sequence)
            self._worker.send(peer, Handover(sequence.id, sequence.tokens[-1]), now)

    def end(self, id: str, now: float) -> None:
        if id in self._handovers:
            self._worker.send(self._handovers.pop(id)[0], Abort(id), now)

    def holds_back(self, id: str) -> bool:
        return id in self._handovers and id not in self._connector.sending

    def pump(self, now: float) -> None:
        if self._remote_ffn:
            self._remote_ffn.pump(now)

    def tick(self, now: float) -> dict[str, LinkState]:
        self._links.tick(now)
        if self._remote_ffn:
            for peer in self._remote_ffn.late_peers(now):
                self._mark_unreachable(peer)
            self._remote_ffn.retry(now)
        return self._links.report()

    def _generate(self, message: Generate, now: float) -> None:
        attempt, kv_target, drafter = message.attempt, message.kv_target, message.drafter
        if attempt.limit <= len(attempt.tokens) + 1:
            kv_target = None  # Its first token is its last.
        for peer in filter(None, (kv_target, drafter)):
            self._worker.transport.dial(peer)
        kind = Kind.PREFILL if kv_target else Kind.WHOLE
        sequence = self._worker.begin(attempt, kind, now, drafter and drafter.id, message.kv_source)
        if not sequence:
            return
        if kv_target:
            self._handovers[attempt.id] = kv_target.id, attempt
        if message.remote_ffn and self._remote_ffn:
            self._remote_ffn.sequences.add(sequence)

    def _begin_sending(self, sequence: Sequence, cached: int) -> None:
        """Its prompt waits for this: a wait before the first token beats one after it."""
        if sequence.id not in self._connector.sending:
            peer, attempt = self._handovers[sequence.id]
            caches, lacking = self._worker.target.backend.caches, range(cached, len(attempt.tokens))
            blocks, computed = sequence.blocks, lambda: sequence.computed
            self._connector.send(Outgoing(sequence.id, peer, caches, blocks, lacking, computed))
            self._worker.resume_if_ready(sequence)

    def _hands_over(self, id: str, peer: str) -> bool:
        is_to_peer = id in self._handovers and self._handovers[id][0] == peer
        return is_to_peer and self._worker.sequences[id].is_placed

    def _mark_unreachable(self, peer: str) -> None:
        """Until it answers a ping."""
        self._links.lose(peer)
        if self._remote_ffn:
            self._remote_ffn.lose(peer)


def _role(worker: Worker) -> Role:
    return PoolingRole(worker, pooler) if (pooler := worker.models.pooler) else PrefillRole(worker)


PREFILL = Pool(
    name="prefill",
    role=_role,
    limits=Limits(sequences=64, decode_rows=64, chunk=192),
    gpu_limits=Limits(sequences=128, decode_rows=256, chunk=4096),
    holdings=(("target", "drafter"), ("target",)),
)

"""The router's side of joining and leaving. No I/O and no clock.

A worker says `Hello`, and `Welcome` tells it what to load. It then asks to `Join`.
"""

import logging
from collections.abc import Callable, Collection

from msgspec.structs import replace

from ...bridge.messages.attempts import Peers
from ...bridge.messages.base import Message
from ...bridge.messages.membership import (
    Deployment,
    Draining,
    Hello,
    Join,
    Joined,
    JoinGroup,
    Left,
    Refused,
    Welcome,
    WorkerInfo,
)
from ...bridge.transport import Transport
from .registry import WorkerRegistry, WorkerState
from .rendezvous import Rendezvous
from .roles import RoleChange, RolePolicy
from .sample import Sample
from .shards import ShardPlanner, held_share

log = logging.getLogger(__name__)


class Membership:
    def __init__(
        self,
        deployment: Deployment,
        registry: WorkerRegistry,
        transport: Transport,
        roles: RolePolicy,
        on_lost: Callable[[str, str, float, bool], None],  # With the arguments of `lose`.
    ) -> None:
        self._deployment, self._registry, self._transport = deployment, registry, transport
        self._on_lost = on_lost
        self._shards = ShardPlanner()
        self._rendezvous = Rendezvous()
        self._roles = roles

    def hear(self, peer: str, message: Message, now: float) -> None:
        is_stranger = peer not in self._registry.workers
        match message:
            case Hello():
                self._answer_stranger(peer, Welcome(self._deployment), now)
            case JoinGroup():
                self._answer_stranger(peer, self._rendezvous.answer(message, now), now)
            case Join(_, deployment) if deployment != self._deployment:
                self.hear(peer, Hello(), now)
            case Join(info) if reason := self._registry.objection(info):
                log.warning("Turned %r away: %s.", peer, reason)
                self._answer_stranger(peer, Refused(reason), now)
            case Join(info) if is_stranger:
                self._join(peer, info, now)
            case Left():
                self.lose(peer, "it stopped", now, orderly=True)
            case _ if is_stranger:
                self._transport.drop(peer)

    def lose(self, worker_id: str, reason: str, now: float, orderly: bool = False) -> None:
        self._transport.drop(worker_id)
        if not self._registry.workers.pop(worker_id, None):
            return
        level, code = (logging.INFO, None) if orderly else (logging.WARNING, "worker_lost")
        log.log(level, "Lost %r: %s.", worker_id, reason, extra={"error": code})
        for other in self._registry.workers:
            self._transport.send(other, Left(worker_id), now)
        self._on_lost(worker_id, reason, now, orderly)
        self.announce_peers(now)
        decoders = self._registry.pool("decode")
        if 0 < held_share(decoders) < 1 and (move := self._shards.next_move(decoders, now)):
            self._transport.send(move[0].id, Welcome(self._deployment, move[1]), now)
            self.lose(move[0].id, "it is to hold other feed-forward weights", now, orderly=True)

    def begin_draining(self, worker: WorkerState, samples: Collection[Sample], now: float) -> None:
        worker.draining = True
        worker.is_needed = self._needs_experts_of(worker, samples)
        self.announce_peers(now)

    def release_drained(self, samples: Collection[Sample], now: float, is_awaited: bool) -> None:
        """Tell those that no sample needs to stop. None may while a sample awaits any worker."""
        for worker in self._registry.workers.values():
            if not worker.draining:
                continue
            if worker.is_needed != self._needs_experts_of(worker, samples):
                worker.is_needed = not worker.is_needed
                self.announce_peers(now)
            # Only we can tell: a sample that the worker has just preempted is on its way back.
            attempts = (sample.current for sample in samples if sample.current)
            in_use = any(a.depends_on(worker.id) or a.fetches_from(worker) for a in attempts)
            if not (worker.is_needed or is_awaited or in_use):
                self._transport.send(worker.id, Draining(), now)

    def review_roles(self, now: float) -> RoleChange | None:
        """Returns the change that it made."""
        if change := self._roles.due(now):
            self._assign(change)
            if change.pool == "decode":
                self._transport.send(change.worker.id, Peers([]), now)
            self.announce_peers(now)
        return change

    def announce_peers(self, now: float) -> None:
        """Tell the prefill workers which decode workers there are."""
        peers = Peers([worker.peer for worker in self._registry.pool("decode")])
        for worker in self._registry.pool("prefill"):
            self._transport.send(worker.id, peers, now)

    def _join(self, peer: str, info: WorkerInfo, now: float) -> None:
        shards, others = info.ffn_shards, self._registry.pool("decode")
        if shards and (first := self._shards.better_start(shards, others, now)) is not None:
            self._answer_stranger(peer, Welcome(self._deployment, first), now)
            return
        self._registry.join(peer, info, now)
        if info.has_free_role:
            self._assign(self._roles.first_role(self._registry.workers[peer]))
        self._transport.send(peer, Joined(), now)
        held = held_share(self._registry.pool("decode"))
        if 0 < held < 1 and not all(w.info.holds_experts for w in self._registry.pool("prefill")):
            log.warning(
                "The decode pool holds %d%% of the feed-forward weights, and the prefill pool "
                "needs all; add decode workers, or raise their --memory.",
                100 * held,
            )
        self.announce_peers(now)

    def _needs_experts_of(self, worker: WorkerState, samples: Collection[Sample]) -> bool:
        staying = [other for other in self._registry.pool("decode") if not other.draining]
        prefills = (s.current.placement.prefill_worker for s in samples if s.current)
        is_only_holder = bool(worker.info.ffn_shards) and held_share(staying) < 1
        return is_only_holder and not all(each.info.holds_experts for each in prefills)

    def _assign(self, change: RoleChange) -> None:
        worker = change.worker
        worker.info, worker.role_reason = replace(worker.info, pool=change.pool), change.reason
        log.info("Put %r in the %s pool: %s.", worker.id, change.pool, change.reason)

    def _answer_stranger(self, peer: str, answer: Message, now: float) -> None:
        self._transport.send(peer, answer, now)
        self.lose(peer, "it started again", now)

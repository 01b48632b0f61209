"""The process around a worker: it finds the router, loads, joins, and then moves messages.

This thread owns the sockets and all state. The compute thread only runs steps.
"""

import gc
import logging
import secrets
import time
from contextlib import closing
from typing import NoReturn

import zmq
from msgspec.structs import replace

from ..bridge.channel import Broken, WrongVersion
from ..bridge.links import LinkError, Links
from ..bridge.membership import HEARTBEAT_SECONDS
from ..bridge.messages import (
    Deployment,
    Heartbeat,
    Hello,
    Join,
    Joined,
    Left,
    Message,
    Peer,
    Refused,
    Welcome,
)
from ..engine.backends.choose import Processor
from .addresses import Addresses
from .base import ROUTER, Worker
from .budget import Budget
from .compute import Compute
from .host import Share
from .loading import load
from .pool import Pool
from .timeline import Timeline

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.002  # How closely we watch a draft's deadline, or a grammar at work.


def run_worker(pool: Pool, addresses: Addresses, memory: int | None, share: Share) -> NoReturn:
    share.move_in()
    busy = share.map_busy_flags()
    processor = Processor.seated(share.seats, busy)
    budget = Budget(memory, share.free_memory, share.workers, share.memory_option)
    compute = Compute()

    def serve(deployment: Deployment) -> Deployment:
        """Across any loss of the router, until it comes back with another deployment."""
        if deployment.precision == "int8" and not processor.tuned:
            log.warning("This CPU has no tuned kernels; the %s pool will be slow.", pool.name)
        loaded = load(pool, deployment, budget, processor)
        while True:
            with closing(Links(_new_identity(pool))) as links:
                offer = replace(loaded.offer, address=addresses.listen(links))
                links.dial(Peer(ROUTER, addresses.router))
                links.send(ROUTER, Join(offer, deployment), time.monotonic())
                timeline = Timeline(deployment.trace)
                links.observe = timeline.message
                worker = pool.worker(links.identity, links, loaded.models)
                end = _Shell(worker, links, compute, busy[share.index :].data, timeline).run()
            if isinstance(end, Welcome):
                return end.deployment
            log.warning("Lost the router (%s); joining again.", end)

    deployment = _ask_deployment(pool, addresses.router)
    while True:
        deployment = serve(deployment)
        log.info("The router has other settings now; loading again.")
        gc.collect()  # The old models' memory is the new ones' budget.


def _new_identity(pool: Pool) -> str:
    return f"{pool.name}-{secrets.token_hex(4)}"


def _ask_deployment(pool: Pool, router: str) -> Deployment:
    while True:
        with closing(Links(_new_identity(pool))) as links:
            links.dial(Peer(ROUTER, router))
            links.send(ROUTER, Hello(), time.monotonic())
            while not (replies := list(links.receive(time.monotonic()))):
                links.poller.poll(int(1000 * HEARTBEAT_SECONDS))
        _, reply = replies[0]
        if isinstance(reply, Welcome):
            return reply.deployment
        _stop_if_refused(reply)
        log.warning("Waiting for the router at %s (%s).", router, reply)
        time.sleep(HEARTBEAT_SECONDS)


def _stop_if_refused(reply: Message | Broken) -> None:
    if isinstance(reply, WrongVersion):
        raise LinkError(f"cannot join the router: {reply}; install the same twinpool on both")
    if isinstance(reply, Refused):
        raise LinkError(
            f"the router turned this worker away: {reply.reason}; "
            "give both the same model files, and start this worker again"
        )


class _Shell:
    def __init__(
        self, worker: Worker, links: Links, compute: Compute, busy: memoryview, timeline: Timeline
    ) -> None:
        self._worker = worker
        self._links = links
        self._compute = compute
        self._busy = busy  # Its first byte keeps borrowers off our cores.
        self._timeline = timeline
        self._beat_at = 0.0
        self._reported_blocks = 0
        links.poller.register(compute.finished, zmq.POLLIN)

    def run(self) -> Broken | Welcome:
        """Serve until the router is lost or wants something else, and say which."""
        try:
            lost = self._serve()
        except BaseException:
            self._links.send(ROUTER, Left(self._worker.id), time.monotonic())
            raise
        finally:
            self._busy[0] = False
        if self._compute.turn:
            self._commit()
        self._worker.clear(time.monotonic())
        return lost

    def _serve(self) -> Broken | Welcome:
        worker, links, compute = self._worker, self._links, self._compute
        wait = 0.0
        while True:
            ready = dict(links.poller.poll(int(1000 * wait)))
            if compute.finished in ready:
                self._commit()
            now = time.monotonic()
            for peer, news in links.receive(now):
                if peer == ROUTER:
                    _stop_if_refused(news)
                    if isinstance(news, Broken | Welcome):
                        return news
                if isinstance(news, Joined):
                    log.info("Joined the router as %s.", worker.id)
                elif isinstance(news, Message):
                    worker.hear(peer, news, now)
                else:
                    worker.lose(peer, str(news), now)
            if not compute.turn:
                if turn := worker.plan(now):
                    compute.launch(turn)
                self._busy[0] = turn is not None
            self._beat(now)
            if worker.pump(now):
                wait = 0.0
            elif worker.has_work_ahead and not compute.turn:
                wait = _POLL_SECONDS
            else:
                wait = HEARTBEAT_SECONDS

    def _commit(self) -> None:
        turn, logits, started, seconds = self._compute.collect()
        self._worker.counts["busy_microseconds"] += round(1e6 * seconds)
        self._timeline.step(turn, turn.engine is self._worker.models.target, started, seconds)
        self._worker.commit(turn, logits, seconds, time.monotonic())

    def _beat(self, now: float) -> None:
        blocks = self._worker.kv_blocks_in_use
        turned_idle_or_busy = bool(blocks) != bool(self._reported_blocks)
        if now < self._beat_at and not turned_idle_or_busy:
            return
        counts = {**self._worker.counts, **self._links.sent_bytes}
        progress = sum(engine.backend.progress for engine in self._worker.models.engines)
        heartbeat = Heartbeat(
            progress, self._compute.turn is not None, blocks, counts, self._timeline.take()
        )
        self._links.send(ROUTER, heartbeat, now)
        self._links.sent_bytes.clear()
        self._worker.counts.clear()
        self._reported_blocks = blocks
        self._beat_at = now + HEARTBEAT_SECONDS

"""The process around a worker: it finds the router, loads, joins, and then moves messages.

This thread owns the sockets and all state. The compute thread only runs tasks. Brief parts of a
step run here instead: handing one over and back would cost as much as the bridge does.
"""

import dataclasses
import gc
import logging
import os
import signal
import time
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
import zmq
from msgspec.structs import replace
from numpy.typing import NDArray

from ..bridge.channel import Broken
from ..bridge.links import LinkError, Links, check_address
from ..bridge.messages.base import HEARTBEAT_SECONDS, KvTransportName, Message
from ..bridge.messages.learned import DrafterChunk, UseDrafter
from ..bridge.messages.membership import Draining, Hello, Join, Joined, Left, Welcome
from ..bridge.secret import Keys
from ..engine.executors.base import Task
from ..engine.loader import Processor
from .budget import Budget
from .compute import Compute
from .dialer import RouterDialer, stop_if_refused
from .kv.transports import transports_for
from .learned.updater import DrafterUpdater
from .loading import LoadSettings, load
from .machine.addresses import Addresses
from .machine.health import HealthFile
from .machine.host import Share
from .models import Models
from .pool import Pool
from .pooled import load_pooled
from .timeline import Timeline
from .timing import time_steps
from .worker import ROUTER, Worker

if TYPE_CHECKING:
    from ..engine.executors.ranks.group import Group

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.002  # How closely we watch a draft's deadline, or another thread's work.
_STEP_SECONDS = 60.0  # For a step to end, once the router has given up on it.
_BRIEF_SECONDS = 0.025
_SPIN_SECONDS = 0.01  # After a layer, the next is usually this near, and an idle core wakes slowly.
_FLUSH_SECONDS = 5.0
# `serve` sends SIGUSR1 once its router is gone. SIGUSR2 says that another rank got SIGTERM.
_STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2


@dataclass(frozen=True)
class WorkerSettings:
    addresses: Addresses
    keys: Keys | None
    memory: int | None
    devices: list[str]  # One for each rank on this machine.
    parallel: Literal["tensor", "context"]
    loading: LoadSettings
    drain_seconds: float
    health: HealthFile
    kv_transport: KvTransportName
    model: str | None  # Which of the router's.

    @property
    def host_ranks(self) -> int:
        """That divide this machine's memory. Beside ranks on the CPU, a GPU's take little."""
        return self.devices.count("cpu") or len(self.devices)


def run_worker(
    pool: Pool, settings: WorkerSettings, share: Share, group: "Group | None"
) -> NoReturn:
    check_address(settings.addresses.router, settings.keys)
    share.move_in()
    flags = share.map_busy_flags()
    busy = share.own_flags(flags)
    processor = Processor.with_threads(share.seats, flags, settings.devices[0])
    processor = dataclasses.replace(processor, group=group, parallel=settings.parallel)
    budget = Budget.of(share, settings.memory, settings.host_ranks)
    compute = Compute()
    card = settings.devices[0] if settings.devices[0].startswith("cuda") and not group else None
    kv_transports = transports_for(settings.kv_transport, not settings.keys, card)
    dialer = RouterDialer(pool.command, settings.addresses.router, settings.keys, settings.health)

    def serve(welcome: Welcome) -> Welcome:
        """Across any loss of the router, until it wants other weights loaded."""
        busy.fill(True)
        if welcome.deployment.task:
            loaded = load_pooled(pool, welcome.deployment, budget, processor, settings.loading)
        else:
            loaded = load(pool, welcome, budget, processor, settings.loading)
        if group and loaded.info.ranks == 1:
            log.warning("This worker holds only the drafter, so all its ranks but one are idle.")
            group.is_loading = False
        time_steps(loaded.models, compute)
        gc.freeze()  # Or a full collection walks all that was imported, between two steps.
        has_listened = False
        while True:
            with closing(dialer.router()) as links:
                try:
                    address = settings.addresses.listen(links)
                except LinkError as error:
                    if not has_listened:
                        raise
                    dialer.failed(Broken(str(error)), after_joining=False)  # The network is down.
                    continue
                has_listened = True
                info = replace(loaded.info, address=address, speed=loaded.models.speed)
                links.send(ROUTER, Join(info, welcome.deployment, settings.model), time.monotonic())
                timeline = Timeline(welcome.deployment.trace)
                links.observe = timeline.message
                worker = Worker(links.identity, links, loaded.models, pool.role, kv_transports)
                shell = _Shell(
                    worker,
                    loaded.updater,
                    links,
                    compute,
                    busy,
                    timeline,
                    settings,
                    share.is_exclusive,
                )
                end = shell.run()
            if end is None:
                _stop(loaded.models)
            if isinstance(end, Welcome):
                return end
            dialer.failed(end, after_joining=shell.has_joined)

    welcome = dialer.ask(Hello(settings.model), Welcome)
    while True:
        welcome = serve(welcome)
        log.info("The router wants other settings or other layers; loading again.")
        gc.unfreeze()
        gc.collect()  # The old models' memory is the new ones' budget.


def _stop(models: Models) -> NoReturn:
    if models.target and models.target.offload:
        models.target.offload.flush(_FLUSH_SECONDS)
    raise SystemExit(0)


class _Shell:
    def __init__(
        self,
        worker: Worker,
        updater: DrafterUpdater | None,
        links: Links,
        compute: Compute,
        busy: NDArray[np.uint8],
        timeline: Timeline,
        settings: WorkerSettings,
        may_spin: bool,
    ) -> None:
        self.has_joined = False
        self._worker = worker
        self._updater = updater
        self._links = links
        self._compute = compute
        self._busy = busy  # Keeps borrowers off our cores.
        self._timeline = timeline
        self._beat_at = 0.0
        self._reported_blocks = 0
        self._brief: dict[str, bool] = {}  # By name: whether the last such task was quick.
        self._may_spin, self._spin_until = may_spin, 0.0
        self._settings = settings
        self._stop_at: float | None = None
        self._has_asked_to_drain = self._may_stop = False
        links.poller.register(compute.finished, zmq.POLLIN)

    def run(self) -> Broken | Welcome | None:
        """Serve until the router is lost, or wants something else, or we are told to stop."""
        usual = {each: signal.signal(each, self._begin_stopping) for each in _STOP_SIGNALS}
        try:
            end = self._serve()
        except KeyboardInterrupt:
            self._links.send(ROUTER, Left(self._worker.id), time.monotonic())
            raise
        finally:
            self._busy.fill(False)
            self._worker.kv_links.clear()
            for each, handler in usual.items():
                signal.signal(each, handler)
        if self._stop_at is not None:
            self._links.send(ROUTER, Left(self._worker.id), time.monotonic())
            end = None
        if self._compute.task:
            if not self._compute.wait(_STEP_SECONDS):
                log.error("A step has not ended in %.0f seconds; stopping.", _STEP_SECONDS)
                raise SystemExit(1)
            self._finish(*self._compute.collect())
        self._worker.clear(time.monotonic())
        return end

    def _serve(self) -> Broken | Welcome | None:
        worker, links, compute = self._worker, self._links, self._compute
        wait = 0.0
        while True:
            polled_at = time.monotonic()
            ready = self._poll(wait)
            if worker.has_admitted and not compute.task:
                worker.counts["waiting_microseconds"] += round(1e6 * (time.monotonic() - polled_at))
            if compute.finished in ready:
                self._finish(*compute.collect())
            now = time.monotonic()
            for peer, news in links.receive(now):
                if peer == ROUTER:
                    stop_if_refused(news)
                    if isinstance(news, Broken | Welcome):
                        return news
                self._hear(peer, news, now)
            if self._stop_at is not None and self._has_drained(self._stop_at, now):
                return None
            if self._updater and not compute.task:
                self._updater.poll(links, now)
            has_run = not compute.task and self._start(worker.next_task(now))
            now = time.monotonic()
            pumped = worker.pump(now)
            self._beat(now)
            if pumped or has_run:
                wait = 0.0
            elif worker.kv_links.is_pulling or (worker.has_work_ahead and not compute.task):
                wait = _POLL_SECONDS
            else:
                wait = max(_POLL_SECONDS, self._beat_at - now)

    def _hear(self, peer: str, news: Message | Broken, now: float) -> None:
        if isinstance(news, Broken):
            self._worker.lose(peer, str(news), now)
        elif peer == ROUTER and isinstance(news, Joined):
            self.has_joined = True
            log.info("Joined the router as %s.", self._worker.id)
        elif peer == ROUTER and isinstance(news, Draining):
            self._may_stop = True
        elif peer == ROUTER and self._updater and isinstance(news, UseDrafter | DrafterChunk):
            self._updater.hear(news, self._links, now)
        else:
            self._worker.hear(peer, news, now)

    def _begin_stopping(self, number: int, frame: object) -> None:
        if number == signal.SIGUSR2 and self._stop_at is not None:
            return
        is_patient = number != signal.SIGUSR1 and self._stop_at is None
        self._stop_at = time.monotonic() + self._settings.drain_seconds * is_patient

    def _has_drained(self, deadline: float, now: float) -> bool:
        if not self._has_asked_to_drain:
            self._has_asked_to_drain = True
            log.info("Handing over %d sequences, and stopping.", len(self._worker.sequences))
            self._links.send(ROUTER, Draining(), now)
        is_done = self._may_stop and not self._worker.sequences
        return is_done or now >= deadline or not self.has_joined

    def _poll(self, seconds: float) -> dict[object, int]:
        poller, deadline = self._links.poller, time.monotonic() + seconds
        while not self._compute.task and time.monotonic() < min(deadline, self._spin_until):
            if ready := poller.poll(0):
                return dict(ready)
            os.sched_yield()
        return dict(poller.poll(max(0, round(1000 * (deadline - time.monotonic())))))

    def _start(self, task: Task | None) -> bool:
        """True if it has also ended."""
        self._busy.fill(task is not None)
        if task and task.may_be_brief and not task.step and self._brief.get(task.name):
            started = time.monotonic()
            self._finish(task, task.run(), started, time.monotonic() - started)
            self._spin_until = time.monotonic() + _SPIN_SECONDS * self._may_spin
            return True
        if task:
            self._compute.launch(task)
        return False

    def _finish(self, task: Task, result: Any, started: float, seconds: float) -> None:
        self._worker.finish(task, result, seconds, time.monotonic())
        if not task.step:
            os.sched_yield()  # To ZeroMQ's thread, which sends what that made.
            # On a GPU, the next could be of a new shape, and have to be compiled.
            self._brief[task.name] = seconds < _BRIEF_SECONDS and self._settings.devices[0] == "cpu"
        self._worker.counts["busy_microseconds"] += round(1e6 * seconds)
        self._timeline.task(task, started, seconds)

    def _beat(self, now: float) -> None:
        blocks = self._worker.kv_blocks_in_use
        turned_idle_or_busy = bool(blocks) != bool(self._reported_blocks)
        if now < self._beat_at and not turned_idle_or_busy:
            return
        self._worker.counts.update(self._links.sent_bytes)
        self._links.sent_bytes.clear()
        heartbeat = self._worker.heartbeat(self._compute.task is not None, now)
        self._links.send(ROUTER, self._timeline.added_to(heartbeat, now), now)
        self._settings.health.say(self.has_joined, now)
        self._reported_blocks = blocks
        self._beat_at = now + HEARTBEAT_SECONDS

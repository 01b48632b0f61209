"""The router's models, wired to one bridge and run on the event loop."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import zmq

from ..bridge.channel import Broken
from ..bridge.links import Links, check_address, is_readable
from ..bridge.messages.base import HEARTBEAT_SECONDS, Message
from ..bridge.messages.membership import Heartbeat, Hello, Join, Refused
from ..bridge.secret import Keys
from .errors import ApiError, shutting_down
from .models.base import ModelSettings, ServedModel
from .models.generative import GenerativeModel
from .models.pooled import PooledModel
from .monitoring.gauges import Gauges
from .monitoring.trace import Trace
from .routing.registry import WorkerState

_TICK_SECONDS = 0.1
_LATE_SECONDS = 1.4 * HEARTBEAT_SECONDS


@dataclass(frozen=True)
class RouterSettings:
    models: list[ModelSettings]
    api_key: str | None
    cors_origins: list[str]
    trace: str | None  # A file.
    quiet: bool
    keys: Keys | None
    drain_seconds: float


class Router:
    def __init__(self, settings: RouterSettings, bridge: str, awaited_workers: int = 0) -> None:
        self.settings = settings
        check_address(bridge, settings.keys)
        self._trace = Trace(settings.trace)
        self._links = links = _LoopLinks("router", settings.keys)
        self.models = [
            PooledModel(each, links)
            if each.task
            else GenerativeModel(each, links, settings.trace is not None)
            for each in settings.models
        ]
        self.generative = [model for model in self.models if isinstance(model, GenerativeModel)]
        self.default = (self.generative or self.models)[0]  # For whoever names none.
        self._by_name = {name: model for model in self.models for name in model.settings.names}
        self._learning = [(each, each.learner) for each in self.generative if each.learner]
        for model in self.models:
            model.metrics.registry.register(Gauges(model))
        self.bridge = links.listen(bridge)
        self._awaited_workers = awaited_workers
        self.is_closing = False

    @property
    def workers(self) -> list[WorkerState]:
        return [worker for model in self.models for worker in model.registry.workers.values()]

    @property
    def started(self) -> bool:
        """Whether the workers that were started with us have all joined, now or earlier."""
        if self._awaited_workers and len(self.workers) >= self._awaited_workers:
            self._awaited_workers = 0
        return self._awaited_workers == 0

    @property
    def open_requests(self) -> int:
        return sum(model.open_requests for model in self.models)

    @property
    def healthy(self) -> bool:
        """One model's failure must not take the others out of a load balancer."""
        return any(map(self.is_serving, self.models))

    def is_serving(self, model: ServedModel) -> bool:
        return model.can_serve and self.started and not self.is_closing

    def model(self, name: str) -> ServedModel:
        if not (model := self._by_name.get(name)):
            message = f"No model {name[:200]!r} here. This server has {self._served_names}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return model

    def turn_all_away(self) -> None:
        for model in self.models:
            model.fail_all(shutting_down(), time.monotonic())

    def check_open(self) -> None:
        """Before a body is read, so whatever its model."""
        if self.is_closing:
            raise shutting_down()
        if not self.started:
            raise ApiError(503, "The workers are still starting.", code="no_worker")
        min(self.models, key=lambda model: model.open_requests).dispatcher.check_room(1, 0)

    def pause_training(self) -> None:
        """A request has arrived."""
        for _, learner in self._learning:
            learner.give_way(time.monotonic())

    async def run(self) -> None:
        """Until cancelled."""
        await asyncio.gather(self._move_messages(), *(each.run() for _, each in self._learning))

    @property
    def _served_names(self) -> str:
        return ", ".join(repr(model.settings.served_name) for model in self.models)

    async def _move_messages(self) -> None:
        """And enforce deadlines."""
        with self._links.watched() as woken, closing(self._trace):
            ticked_at = 0.0
            while True:
                woken.clear()
                now = time.monotonic()
                for peer, message in self._links.receive(now):
                    self._hear(peer, message, now)
                if now - ticked_at >= _TICK_SECONDS:
                    ticked_at = now
                    self._tick(now)
                    asyncio.get_running_loop().call_later(1.1 * _TICK_SECONDS, woken.set)
                has_more = [model.pump(now) for model in self.models]
                more = any(has_more) or self._links.has_mail()
                await (asyncio.sleep(0) if more else woken.wait())

    def _tick(self, now: float) -> None:
        for model in self.models:
            model.tick(now)
        for model, learner in self._learning:
            if self.open_requests > model.open_requests:  # The models share the machine.
                learner.give_way(now)
            learner.tick(model.context, self.is_serving(model), now)
        for worker in self.workers:
            if now - worker.heard_at > _LATE_SECONDS:
                self._links.probe(worker.id)

    def _hear(self, peer: str, message: Message | Broken, now: float) -> None:
        own = next((model for model in self.models if peer in model.registry.workers), None)
        name = message.model if isinstance(message, Hello | Join) else None
        model = own or (self._by_name.get(name) if name else self.default)
        if not model:
            reason = f"the router serves only {self._served_names}; give one of those as --model"
            self._links.send(peer, Refused(reason, is_of_files=False), now)
            self._links.drop(peer)
        elif isinstance(message, Broken):
            model.dispatcher.membership.lose(peer, str(message), now)
        else:
            model.hear(peer, message, now)
            if own and isinstance(message, Heartbeat):
                self._trace.write(peer, message.spans)


class _LoopLinks(Links):
    """Links that wake an event loop. ZeroMQ's descriptor signals edges, and a send can eat one."""

    def __init__(self, identity: str, keys: Keys | None) -> None:
        super().__init__(identity, keys)
        self._woken = asyncio.Event()

    def send(self, peer: str, message: Message, now: float) -> None:
        super().send(peer, message, now)
        self._woken.set()

    def has_mail(self) -> bool:
        return bool(self._losses) or (self._listener is not None and is_readable(self._listener))

    @contextmanager
    def watched(self) -> Iterator[asyncio.Event]:
        assert self._listener, "listen first"
        loop, descriptor = asyncio.get_running_loop(), int(self._listener.getsockopt(zmq.FD))
        loop.add_reader(descriptor, self._woken.set)
        try:
            yield self._woken
        finally:
            loop.remove_reader(descriptor)
            self.close()

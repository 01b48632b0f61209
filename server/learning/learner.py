"""Examples from requests to the trainer, and better drafters from it to the workers."""

import logging
import time
from contextlib import suppress

from ...bridge.messages.base import Message
from ...bridge.messages.learned import DrafterChunk, FetchDrafter, UseDrafter
from ...bridge.messages.membership import Heartbeat
from ...bridge.transport import Transport
from ...checkpoint.learned import DrafterStore, Version
from ...learning.examples import Example, ExampleMaker
from ...learning.trainer import Report
from ..monitoring.metrics import Metrics
from ..routing.dispatcher import Dispatcher
from .general_answers import GeneralAnswers
from .rollout import Change, Rollout
from .trainer_process import TrainerProcess

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.5  # A client that sends one request after another leaves shorter gaps.
_CHUNK_BYTES = 1 << 20
_CHANGES: dict[Change, str] = {
    "returned": "Acceptance fell with version %d of the drafter, so version %d is back.",
    "retired": "Version %d of the drafter is retired: version %d does better on this traffic.",
    "reinstated": "Version %d of the drafter may not be at fault, so version %d is in use again.",
}


class Learner:
    def __init__(
        self,
        store: DrafterStore,
        trainer: TrainerProcess,
        general: GeneralAnswers,
        dispatcher: Dispatcher,
        transport: Transport,
        metrics: Metrics,
    ) -> None:
        self.trainer = trainer
        self.rollout = Rollout(store.latest(), store.proven())
        self._newest = self.rollout.version.number  # That it has ever installed.
        self._store, self._general = store, general
        self._dispatcher, self._transport, self._metrics = dispatcher, transport, metrics
        self._told: dict[str, Version] = {}  # By worker.
        self._busy_at = 0.0
        self._has_examples = self._has_sent_general = False
        metrics.drafter_version.set_function(lambda: self.rollout.version.number)

    async def run(self) -> None:
        await self.trainer.run(self.hear_report, self._forget_trainer)

    @property
    def wants_examples(self) -> bool:
        """Not while the queue is full, so that a server which never idles pays for no labels."""
        return self.trainer.has_room

    def example_maker(self, prompt: list[int], temperature: float) -> ExampleMaker:
        return ExampleMaker(prompt, temperature, self._put)

    def give_way(self, now: float) -> None:
        """A request has arrived."""
        if not self.trainer.settings.has_own_device:
            self._busy_at = now
            self.trainer.pause()
            self._general.give_way(now)

    def tick(self, context: int, can_serve: bool, now: float) -> None:
        self._tell_workers(now)
        general = self._general
        general.collect()
        if not can_serve:  # The trainer would slow a worker that is loading.
            general.give_way(now)
        if not can_serve or self._dispatcher.open_samples > len(general.open):
            self.give_way(now)
        if not (can_serve and self._has_examples and now - self._busy_at >= _IDLE_SECONDS):
            return
        if not general.is_complete:
            general.go_on(context, now)
            return
        for example in () if self._has_sent_general else general.examples:
            self.trainer.put(example)
        self._has_sent_general = True
        self.trainer.resume()

    def hear(self, worker: str, message: Message, now: float) -> None:
        version = self.rollout.version
        match message:
            case FetchDrafter(checksum, offset) if checksum == version.checksum:
                data = b""  # Which tells the worker that the file is gone.
                with suppress(OSError), self._store.weights(version).open("rb") as file:
                    file.seek(offset)
                    data = file.read(_CHUNK_BYTES)
                self._transport.send(worker, DrafterChunk(checksum, offset, data), now)
            case Heartbeat():
                proven = self.rollout.proven.version
                for change, new in filter(None, map(self.rollout.count, message.acceptance)):
                    log.warning(_CHANGES[change], new.number, self.rollout.version.number)
                    self._metrics.drafter_changes[change].inc()
                    if change == "retired":  # With the untried ones that it descends from.
                        with suppress(OSError):
                            self._store.retire(range(version.number + 1, new.number + 1))
                if self.rollout.proven.version != proven:
                    self._record()

    def _put(self, example: Example) -> None:
        self._has_examples = True
        fate = "queued" if self.trainer.put(example) else "dropped"
        self._metrics.example_tokens[fate].inc(example.labels)

    def _tell_workers(self, now: float) -> None:
        version, workers = self.rollout.version, self._dispatcher.registry.workers.values()
        holders = [worker.id for worker in workers if worker.info.drafter]
        message = UseDrafter(self._store.key, version.number, version.checksum, version.size)
        for id in holders:
            if self._told.get(id) != version:
                self._transport.send(id, message, now)
        self._told = dict.fromkeys(holders, version)

    def hear_report(self, report: Report) -> None:
        self._metrics.training_rounds[report.outcome].inc()
        fate = {"no_better": "is not clearly better", "worse": "is worse, and is dropped"}
        log.info(
            "After %d more tokens of training, the drafter %s: held-out acceptance %.3f, was %.3f.",
            report.labels,
            f"is now version {report.version.number}" if report.version else fate[report.outcome],
            report.after,
            report.before,
        )
        if report.version:
            self._install(report.version)

    def _install(self, version: Version) -> None:
        self._newest = version.number
        self.rollout.install(version)
        self._record()
        self._metrics.drafter_changes["installed"].inc()
        self._tell_workers(time.monotonic())

    def _record(self) -> None:
        with suppress(OSError):
            self._store.record(self.rollout.proven)

    def _forget_trainer(self) -> None:
        self._has_sent_general = False
        if (latest := self._store.latest()).number > self._newest:  # It died before it reported.
            self._install(latest)

"""The `attention` path: steps whose feed-forward layers run on FFN workers. No I/O.

While one micro-batch waits for a layer, the next has the compute thread. A layer may have no
holder, or not come back sound and in time. A worker with the whole model then computes it, as it
does for prompts. One without the experts sends its prompts too, and waits for a holder.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from weakref import WeakSet

from ...bridge import activations
from ...bridge.messages.attempts import Peer
from ...bridge.messages.ffn import FfnReply
from ...bridge.transport import Transport
from ...costs.remote import MOST_MICRO_BATCHES, RemoteFfnCosts, RemoteStepTimes
from ..backends.base import Outputs
from ..loop import Engine
from ..sequence import Sequence
from ..slo import micro_batch_load, plain_load
from ..step import Step
from .base import Executor, Task
from .ffn_batches import FfnBatch
from .layerwise import FfnPlacement, LayerwiseStep

FFN_REPLY_SECONDS = 3.0
_LEAST_GAIN = 1.03  # For one more micro-batch, which also takes more of both pools' time.


@dataclass
class _Ticket:
    """An FFN request that has no reply yet."""

    step: LayerwiseStep
    batch: FfnBatch
    peer: str
    since: float
    moved_at: float  # When it was made, or its peer last answered an earlier one.


class MicroBatchExecutor(Executor):
    """The part that only asks the cost model. The planner simulates the rest."""

    @cached_property
    def costs(self) -> RemoteFfnCosts:
        return RemoteFfnCosts(self._slo.costs.assured())

    def round_seconds(self, decoding: list[Sequence]) -> float:
        return min(self._rounds(decoding, rows_each=1).values())

    def _best_micro_batches(self, decoding: list[Sequence]) -> int:
        rounds = self._rounds(decoding, self._slo.rows_each)
        return min(rounds, key=lambda count: rounds[count] * _LEAST_GAIN**count)

    def _rounds(self, decoding: list[Sequence], rows_each: float) -> dict[int, float]:
        """The seconds of a round, for each number of micro-batches that is allowed."""
        plain, rounds = plain_load(decoding), dict[int, float]()
        for number in self._slo.micro_batch_counts(len(decoding), MOST_MICRO_BATCHES):
            largest = micro_batch_load(plain, plain.rows / -(-plain.rows // number), rows_each)
            rounds[number] = self.costs.round_seconds(number, largest)
        return rounds


class RemoteFfnExecutor(MicroBatchExecutor, FfnPlacement):
    def __init__(
        self,
        engine: Engine,
        tasks: deque[Task],
        transport: Transport,
        ffn_workers: Callable[[], list[Peer]],
        counts: Counter[str],
    ) -> None:
        super().__init__(engine.slo)
        assert engine.layerwise, "only our own models can run a layer at a time"
        self.sequences = WeakSet[Sequence]()  # Those that the router has placed on this path.
        self._backend, self._config, self._tasks = engine.layerwise, engine.config, tasks
        self._engine = engine
        self._transport, self._ffn_workers, self._counts = transport, ffn_workers, counts
        self._times: dict[Step, RemoteStepTimes] = {}
        self._serials = count()
        self._tickets: dict[int, _Ticket] = {}
        self._unsent: deque[int] = deque()
        self._owed: Counter[str] = Counter()  # Rows, by FFN worker.
        self._unheld: list[tuple[LayerwiseStep, FfnBatch]] = []
        self.takes_prompts = not engine.config.holds_experts

    @property
    def has_room(self) -> bool:
        if self.takes_prompts:  # A chunk goes beside the micro-batches.
            return len(self.in_flight) <= self.micro_batches
        return bool(self.sequences)

    def takes(self, sequence: Sequence) -> bool:
        return self.takes_prompts or (sequence in self.sequences and bool(self._ffn_workers()))

    def submit(self, step: Step, now: float) -> None:
        super().submit(step, now)
        self._times[step], done = RemoteStepTimes(), partial(self._done, step, self.micro_batches)
        names = "attention", "feed"
        LayerwiseStep(step, self._backend, self._config, self._tasks, done, *names, self).start()

    def clear(self) -> list[Step]:
        for state in self._times, self._tickets, self._owed, self._unheld:
            state.clear()
        return super().clear()

    def holder_of(self, shard: int, rows: int) -> str | None:
        """Of the FFN workers that hold it, the one that owes us least."""
        holders = [peer for peer in self._ffn_workers() if peer.shards[0] <= shard < peer.shards[1]]
        if not holders:
            return None
        peer = min(holders, key=lambda peer: self._owed[peer.id])
        self._transport.dial(peer)
        self._owed[peer.id] += rows
        return peer.id

    def run(self, step: LayerwiseStep, holder: str | None, batch: FfnBatch, now: float) -> None:
        if not holder:
            self._take_back(step, batch)
            return
        self._unsent.append(serial := next(self._serials))
        self._tickets[serial] = _Ticket(step, batch, holder, now, now)
        self.pump(now)

    def hear(self, peer: str, reply: FfnReply, now: float) -> None:
        if not (ticket := self._tickets.get(reply.ticket)) or ticket.peer != peer:
            return
        self._close(reply.ticket)
        for serial, later in self._tickets.items():
            if later.peer == peer and serial > reply.ticket:
                later.moved_at = now
        if (rows := activations.rows_of(reply, *ticket.batch.rows.shape)) is None:
            self._take_back(ticket.step, ticket.batch)
            return
        crossing = max(0.0, now - ticket.since - reply.seconds - reply.waited)
        self._times[ticket.step.step].add(ticket.batch.layer, peer, reply.seconds, crossing)
        self._counts["remote_ffn_rows"] += len(rows)
        ticket.step.absorb(ticket.batch, rows)

    def lose(self, peer: str) -> None:
        for serial, ticket in list(self._tickets.items()):
            if ticket.peer == peer:
                self._close(serial)
                self._take_back(ticket.step, ticket.batch)

    def late_peers(self, now: float) -> set[str]:
        return {t.peer for t in self._tickets.values() if now - t.moved_at > FFN_REPLY_SECONDS}

    def retry(self, now: float) -> None:
        """Offer what waits for a holder again. Its experts may now be with several workers."""
        unheld, self._unheld = self._unheld, []
        ended = {step for step in dict(unheld) if self._engine.drop_if_ended(self, step.step)}
        for step in ended:
            del self._times[step.step]
        for serial in [serial for serial, each in self._tickets.items() if each.step in ended]:
            self._close(serial)
        for step, batch in (each for each in unheld if each[0] not in ended):
            for part in batch.by_expert():
                shard = self._config.shard(part.layer, part.groups[0][0])
                self.run(step, self.holder_of(shard, len(part.rows)), part, now)

    def pump(self, now: float) -> None:
        """Send what the links have room for."""
        for _ in range(len(self._unsent)):
            if not (ticket := self._tickets.get(serial := self._unsent.popleft())):
                continue
            if self._transport.has_room(ticket.peer):
                layer, groups, rows, _ = ticket.batch
                request = activations.request(serial, layer, groups, rows)
                self._transport.send(ticket.peer, request, now)
            else:
                self._unsent.append(serial)

    def _close(self, serial: int) -> None:
        ticket = self._tickets.pop(serial)
        self._owed[ticket.peer] -= len(ticket.batch.rows)

    def _take_back(self, step: LayerwiseStep, batch: FfnBatch) -> None:
        if not self._config.holds_experts:
            self._unheld.append((step, batch))
            return
        self._counts["local_ffn_rows"] += len(batch.rows)
        step.run_here(batch)

    def _done(self, step: Step, count: int, outputs: Outputs, seconds: float, now: float) -> None:
        self.costs.learn(count, step.load, seconds, times := self._times.pop(step))
        if self.takes_prompts:  # Chunks and drafts are then sized for both pools and the link.
            whole = seconds + times.ffn + sum(times.crossings.values())
            self._slo.costs.learn(step.cores, step.load, whole)
        self.finish(step, outputs)
